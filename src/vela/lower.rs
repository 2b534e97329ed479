//! From the nodes of a TFLite graph to steps: jobs for the NPU, and the ops that are left to the CPU.

use std::collections::BTreeMap;

use arcstr::ArcStr;
use rustc_hash::FxHashMap;

use super::job::{Extent, Job, Kind, Layout, Port};
use super::npu::Npu;
use super::program::{Operation, Program};
use super::support::{self, Refusal};
use super::weights::Weights;
use crate::graph::{
    Arena, ConvResult, Graph, Id, Lists, MemoryKind, Movement, Node, NodeId, Op, Product, Reduction, ValueId,
};

const CLAMPS: [&str; 4] = ["RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"];
const TABLES: [&str; 9] = [
    "LOGISTIC",
    "TANH",
    "HARD_SWISH",
    "LEAKY_RELU",
    "GELU",
    "ELU",
    "EXP",
    "LOG",
    "RSQRT",
];

/// How the ops of the file were shared out.
#[derive(Debug, Default)]
pub struct Tally {
    pub npu_ops: u64,
    /// By cause, the count of each type.
    pub cpu_ops: BTreeMap<Refusal, BTreeMap<ArcStr, u64>>,
    /// Some weights are not in the file, so their compression is unknown.
    pub lacks_values: bool,
}

pub struct Lowering<'a> {
    pub graph: &'a mut Graph,
    pub npu: &'a Npu,
    pub steps: Vec<Operation>,
    /// Free nodes that wait for the next step.
    pub waiting: Vec<Node>,
    tally: &'a mut Tally,
    /// The nodes of the file, with the verdict on each.
    pub nodes: Arena<NodeId, Node>,
    pub verdicts: Arena<NodeId, Result<(), Refusal>>,
    pub producers: Arena<ValueId, Option<NodeId>>,
    pub readers: Lists<ValueId, NodeId>,
    pub roots: Arena<ValueId, ValueId>,
    pub is_output: Arena<ValueId, bool>,
    /// The step that writes a value.
    pub writers: FxHashMap<ValueId, usize>,
    /// For the result of a pad that its readers do by themselves, what they really read.
    pub unpadded: FxHashMap<ValueId, ValueId>,
}

/// Takes the nodes out of `graph`, and adds the values between the jobs of one op.
pub fn lower(graph: &mut Graph, npu: &Npu, tally: &mut Tally) -> Program {
    let mut lowering = Lowering {
        verdicts: graph
            .nodes
            .iter()
            .map(|node| support::check(graph, node, npu.generation))
            .collect(),
        producers: graph.producers(),
        readers: graph.readers(),
        roots: graph.storage_roots(),
        is_output: graph.marking(graph.outputs.iter().copied()),
        nodes: std::mem::take(&mut graph.nodes),
        graph,
        npu,
        tally,
        steps: Vec::new(),
        waiting: Vec::new(),
        writers: FxHashMap::default(),
        unpadded: FxHashMap::default(),
    };
    for id in lowering.nodes.ids() {
        lowering.add(lowering.nodes[id].clone(), lowering.verdicts[id]);
    }
    let Lowering {
        graph, steps, waiting, ..
    } = lowering;
    Program::new(graph, steps, waiting)
}

impl Lowering<'_> {
    fn add(&mut self, mut node: Node, verdict: Result<(), Refusal>) {
        let is_reshape = node.op == Op::View && node.inputs.first().is_some_and(|&input| !self.is_constant(input));
        if node.is_free() && !is_reshape {
            return self.waiting.push(node);
        }
        if let Err(refusal) = verdict {
            if is_reshape {
                node.op = Op::Copy(Movement::Plain);
            }
            // The ops in a loop's body are counted there.
            if node.repeat().is_none() {
                *self
                    .tally
                    .cpu_ops
                    .entry(refusal)
                    .or_default()
                    .entry(node.op_name.clone())
                    .or_default() += 1;
            }
            return self.push(node, None);
        }
        self.tally.npu_ops += 1;
        match (node.op.clone(), node.op_name.as_str()) {
            (Op::View, _) => self.reshape(node),
            (Op::Conv(_) | Op::Pool(_), _) => self.window(node),
            (Op::Contract(product), "FULLY_CONNECTED") if self.is_constant(node.inputs[1]) => {
                self.dense(node, *product)
            }
            (Op::Contract(product), _) => self.matrix_product(node, *product),
            (Op::Softmax { .. }, _) => self.softmax(node),
            (Op::Recurrent(layer), _) => self.lstm(node, *layer),
            (Op::Reduce(Reduction::Mean), _) => self.mean(node),
            (Op::Reduce(_), _) => self.reduce(node),
            (Op::Copy(Movement::Resize { .. }), _) => self.resize(node),
            (_, "PAD") => self.pad(node),
            (_, "CONCATENATION" | "PACK") => self.concatenate(node),
            (_, "SLICE" | "STRIDED_SLICE" | "SPLIT" | "SPLIT_V" | "UNPACK") => self.slice(node),
            (_, op) if CLAMPS.contains(&op) || TABLES.contains(&op) => self.activation(node),
            (_, "TRANSPOSE") => self.simple(node, Kind::Transpose),
            (_, "ADD" | "SUB") => self.elementwise(node, Kind::Add),
            (_, "MUL") => self.elementwise(node, Kind::Multiply),
            (Op::Map(_), op) if op != "QUANTIZE" => self.elementwise(node, Kind::OtherElementwise),
            _ => self.copy(node),
        }
    }

    pub fn push(&mut self, node: Node, job: Option<Job>) {
        self.writers
            .extend(node.outputs.iter().map(|&output| (output, self.steps.len())));
        self.steps.push(Operation {
            before: std::mem::take(&mut self.waiting),
            node,
            job,
        });
    }

    pub fn is_constant(&self, value: ValueId) -> bool {
        self.graph[value].kind == MemoryKind::Weights
    }

    /// Whether one op of the file reads a value, and nothing else does.
    pub fn has_one_reader(&self, value: ValueId) -> bool {
        value.index() < self.is_output.len() && self.readers[value].len() == 1 && !self.is_output[value]
    }

    pub fn port(&self, value: ValueId) -> Port {
        self.port_as(value, Extent::of(&self.graph[value]))
    }

    /// The layout is settled once every job is known.
    pub fn port_as(&self, value: ValueId, extent: Extent) -> Port {
        Port {
            value,
            extent,
            element_bytes: self.graph[value].dtype.bytes(1).min(4),
            layout: Layout::Linear,
        }
    }

    /// Gives a job the constant `value` as its weights.
    pub fn with_weights(&mut self, job: Job, value: ValueId) -> Job {
        let root = self.roots[value];
        let histogram = self.producers[root].and_then(|source| self.nodes[source].attributes().ints("histogram"));
        self.tally.lacks_values |= histogram.is_none();
        Job {
            weights: Some(Weights::encode(&job, self.npu, Some(root), histogram)),
            ..job
        }
    }

    fn simple(&mut self, node: Node, kind: Kind) {
        let job = Job::new(kind, self.port(node.inputs[0]), self.port(node.outputs[0]));
        self.push(node, Some(job));
    }

    /// Any op that only moves data is priced as a copy of its results.
    pub fn copy(&mut self, node: Node) {
        let source = self.data_input(&node);
        let output = self.port(node.outputs[0]);
        let job = Job {
            repeats: node.outputs.len() as u64,
            ..Job::new(Kind::Copy, self.port_as(source, output.extent), output)
        };
        self.push(node, Some(job));
    }

    /// The first input that is no constant.
    pub fn data_input(&self, node: &Node) -> ValueId {
        node.inputs
            .iter()
            .copied()
            .find(|&input| !self.is_constant(input))
            .unwrap_or(node.inputs[0])
    }

    fn elementwise(&mut self, node: Node, kind: Kind) {
        let output = self.port(node.outputs[0]);
        let mut ports: Vec<Port> = node.inputs.iter().map(|&input| self.port(input)).collect();
        ports.sort_by_key(|port| (self.is_constant(port.value), port.extent != output.extent));
        let job = Job {
            second_input: ports.get(1).copied(),
            ..Job::new(kind, ports[0], output)
        };
        self.push(node, Some(job));
    }

    /// The job before applies an activation to its results as they leave, if nothing else reads those.
    fn activation(&mut self, node: Node) {
        let (input, output) = (node.inputs[0], self.port(node.outputs[0]));
        let has_table = TABLES.contains(&node.op_name.as_str());
        let can_fuse = self.has_one_reader(input) && node.token.is_none();
        let writer = self
            .writers
            .get(&input)
            .copied()
            .filter(|&step| can_fuse && step + 1 == self.steps.len());
        if let Some(Operation {
            node: host,
            job: Some(job),
            ..
        }) = writer.map(|step| &mut self.steps[step])
            && host.details.absorbed.is_none()
            && host.outputs.len() == 1
            && job.output.value == input
        {
            host.outputs[0] = output.value;
            host.details.absorbed.get_or_insert_default().names.push(node.name);
            job.output = Port {
                extent: job.output.extent,
                ..output
            };
            job.has_table = has_table;
            self.writers.insert(output.value, self.steps.len() - 1);
            return;
        }
        let job = Job {
            has_table,
            ..Job::new(Kind::Copy, self.port(input), output)
        };
        self.push(node, Some(job));
    }

    /// A convolution or a pool, which runs once for each sample and each group.
    fn window(&mut self, node: Node) {
        let source = self.unpadded.get(&node.inputs[0]).copied().unwrap_or(node.inputs[0]);
        let image = |value: ValueId| {
            let shape = &self.graph[value].shape;
            self.port_as(value, Extent::new(shape[1], shape[2], shape[3]))
        };
        let [down, across] = support::window(&node);
        let repeats = self.graph[source].shape[0];
        let mut job = Job {
            down,
            across,
            repeats,
            ..Job::new(Kind::Conv, image(source), image(node.outputs[0]))
        };
        match &node.op {
            Op::Pool(pool) => job.kind = if pool.is_max { Kind::MaxPool } else { Kind::AveragePool },
            Op::Conv(conv) if conv.result == ConvResult::Input => {
                job.upscale = down.stride.max(across.stride);
                (job.down.stride, job.across.stride) = (1, 1);
            }
            Op::Conv(conv) if conv.groups > 1 && conv.groups == conv.in_channels => job.kind = Kind::Depthwise,
            Op::Conv(conv) => job.input.extent.depth /= conv.groups,
            _ => {}
        }
        if matches!(node.op, Op::Conv(_)) {
            job = self.with_weights(job, node.inputs[1]);
        }
        self.push(node, Some(job));
    }

    /// The rows of a product are laid out as an image, about square.
    fn dense(&mut self, node: Node, product: Product) {
        let rows = product.batch * product.m;
        let least = (rows / 16).max((rows as f64).sqrt().ceil() as u64);
        let height = (1..=rows / least)
            .rfind(|&height| rows.is_multiple_of(height))
            .unwrap_or(1);
        let image = |value, depth| self.port_as(value, Extent::new(height, rows / height, depth));
        let job = Job::new(
            Kind::Dense,
            image(node.inputs[0], product.k),
            image(node.outputs[0], product.n),
        );
        let job = self.with_weights(job, node.inputs[1]);
        self.push(node, Some(job));
    }
}
