//! A graph as Vela schedules it: steps in a fixed order, and the feature maps between them.

use rustc_hash::FxHashMap;

use super::job::{BRICK, Job, Kind, Layout};
use crate::graph::{Arena, Graph, MemoryKind, Node, Role, ValueId};

/// One kernel: a job of the NPU, or an op of the CPU.
#[derive(Debug, Clone)]
pub struct Operation {
    /// The nodes before it that do no work.
    pub before: Vec<Node>,
    pub node: Node,
    pub job: Option<Job>,
}

/// One buffer in SRAM, which several values may share.
#[derive(Debug, Clone, Default)]
pub struct FeatureMap {
    pub bytes: u64,
    pub is_linear: bool,
    /// It is there before the first step, or after the last.
    pub is_input: bool,
    pub is_output: bool,
    /// Steps, in order.
    pub writers: Vec<usize>,
    pub readers: Vec<usize>,
}

impl FeatureMap {
    /// Its one reader is the last that needs it.
    pub fn is_passing(&self) -> bool {
        self.readers.len() == 1 && !self.is_output
    }
}

pub struct Program {
    pub steps: Vec<Operation>,
    /// The nodes after the last step.
    pub rest: Vec<Node>,
    /// For each value, the one that owns its buffer.
    pub owners: Arena<ValueId, ValueId>,
    /// By owner. Constants have none.
    pub maps: FxHashMap<ValueId, FeatureMap>,
}

impl Program {
    /// Finds who reads and writes each buffer, and settles its layout.
    pub fn new(graph: &Graph, steps: Vec<Operation>, rest: Vec<Node>) -> Self {
        let mut owners: Arena<ValueId, ValueId> = graph.values.ids().collect();
        let mut maps = FxHashMap::<ValueId, FeatureMap>::default();
        for node in steps
            .iter()
            .flat_map(|step| step.before.iter().chain([&step.node]))
            .chain(&rest)
        {
            for (port, &output) in node.outputs.iter().enumerate() {
                match node.shared_input(port) {
                    Some(input) => owners[output] = owners[input],
                    None if node.is_stored() && graph[output].kind == MemoryKind::Weights => {}
                    None => {
                        let is_input = node.role().is_some();
                        let is_output = node.role() == Some(Role::State);
                        maps.insert(
                            output,
                            FeatureMap {
                                is_input,
                                is_output,
                                is_linear: is_input,
                                ..FeatureMap::default()
                            },
                        );
                    }
                }
            }
        }
        let mut program = Self {
            steps,
            rest,
            owners,
            maps,
        };
        program.link(graph);
        program.choose_layouts(graph);
        program
    }

    pub fn map(&self, value: ValueId) -> Option<&FeatureMap> {
        self.maps.get(&self.owners[value])
    }

    pub fn job(&self, step: usize) -> Option<&Job> {
        self.steps.get(step)?.job.as_ref()
    }

    fn link(&mut self, graph: &Graph) {
        let Self {
            steps, owners, maps, ..
        } = self;
        for (index, Operation { node, job, .. }) in steps.iter().enumerate() {
            // A job that writes a part of a concatenation lists that buffer as an input, and does not read it.
            let read = node.inputs.iter().skip(usize::from(node.in_place && job.is_some()));
            for (&value, is_read) in read
                .map(|value| (value, true))
                .chain(node.outputs.iter().map(|value| (value, false)))
            {
                let Some(map) = maps.get_mut(&owners[value]) else {
                    continue;
                };
                let users = if is_read { &mut map.readers } else { &mut map.writers };
                if users.last() != Some(&index) {
                    users.push(index);
                }
                map.is_linear |= job.as_ref().is_none_or(|job| job.kind == Kind::Transpose);
            }
        }
        for &output in &graph.outputs {
            if let Some(map) = maps.get_mut(&owners[output]) {
                (map.is_output, map.is_linear) = (true, true);
            }
        }
    }

    /// Bricks need every job to agree on where a row and a pixel begin.
    fn choose_layouts(&mut self, graph: &Graph) {
        let Self {
            steps, owners, maps, ..
        } = self;
        let mut seen = FxHashMap::default();
        for Operation { node, job, .. } in steps.iter() {
            let Some(job) = job else { continue };
            for port in job.inputs().chain([&job.output]) {
                let owner = owners[port.value];
                let Some(map) = maps.get_mut(&owner) else { continue };
                let is_part = port == &job.output && (node.in_place || map.writers.len() > 1);
                map.is_linear |= if is_part {
                    port.extent.depth != graph[owner].last_dim() && !port.extent.depth.is_multiple_of(BRICK)
                } else {
                    let row = [port.extent.width, port.extent.depth];
                    *seen.entry(owner).or_insert(row) != row || port.extent.depth != graph[owner].last_dim()
                };
                map.is_linear |= job.kind == Kind::ReduceSum && port == &job.input && port.element_bytes == 4;
            }
        }
        for (&owner, map) in maps.iter_mut() {
            let tensor = &graph[owner];
            let depth = tensor.last_dim().max(1);
            let stored = if map.is_linear {
                depth
            } else {
                depth.next_multiple_of(BRICK)
            };
            map.bytes = tensor
                .dtype
                .bytes(tensor.elements() / depth * stored)
                .next_multiple_of(16);
        }
        for job in steps.iter_mut().filter_map(|step| step.job.as_mut()) {
            for port in [&mut job.input, &mut job.output]
                .into_iter()
                .chain(&mut job.second_input)
            {
                port.layout = match maps.get(&owners[port.value]) {
                    None => Layout::Constant,
                    Some(map) if map.is_linear => Layout::Linear,
                    Some(_) => Layout::Bricks,
                };
            }
        }
    }
}
