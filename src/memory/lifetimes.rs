//! Live ranges: which buffers exist, and from which step to which.
//!
//! The levels of a timeline are flattened into one list of steps, in which one trip of a `Repeat` stands for all.

use super::in_place::{InPlace, Merge};
use super::parity;
use crate::graph::{Arena, Graph, MemoryKind, Node, Op, Repeat, Role, ValueId};
use crate::runtime::Runtime;
use crate::schedule::{Lane, Timeline};
use crate::units::Picos;

/// One memory that is planned by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Area {
    pub device: u16,
    /// The device's area for weights, not its working memory.
    pub holds_weights: bool,
}

impl Area {
    pub fn working(device: u16) -> Self {
        Self { device, holds_weights: false }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Step<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub lane: Lane,
    pub start: Picos,
    pub end: Picos,
}

#[derive(Debug, Clone, Copy)]
pub struct Buffer {
    /// Of one copy, rounded up to the alignment.
    pub size: u64,
    /// More than one for the stored tensors of repeated layers.
    pub copies: u64,
    /// The first and last steps at which it is alive.
    pub first: u32,
    pub last: u32,
    /// The step that made it, and the value that it first holds there; no value for a kernel's scratch space.
    pub origin: u32,
    pub value: Option<ValueId>,
    pub last_reader: Option<u32>,
    pub kind: MemoryKind,
    pub area: Area,
    /// It is there before the pass and after it, outside any arena.
    pub is_stored: bool,
}

impl Buffer {
    pub fn bytes(&self) -> u64 {
        self.size.saturating_mul(self.copies)
    }

    pub fn is_alive_at(&self, step: u32) -> bool {
        (self.first..=self.last).contains(&step)
    }
}

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub runtime: &'a Runtime,
    /// For each device of the run: the device whose memory it works in, and whether that has an area for weights.
    pub homes: &'a [(u16, bool)],
    /// Record why each in-place merge was made or refused.
    pub explains: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Lifetimes<'a> {
    pub steps: Vec<Step<'a>>,
    pub buffers: Vec<Buffer>,
    pub merges: Vec<Merge<'a>>,
}

/// The buffer of each value of one level.
type Homes = Arena<ValueId, Option<u32>>;
/// Stands for the last step, until that is known.
const END: u32 = u32::MAX;

/// What a level inherits from those around it.
#[derive(Clone, Copy)]
struct Level<'a> {
    graph: &'a Graph,
    timeline: Option<&'a Timeline>,
    offset: Picos,
    copies: u64,
}

struct Tracker<'a, 'r> {
    rules: Rules<'r>,
    /// Kernels overlap in time, so that the order of dispatch does not tell what is alive together.
    is_concurrent: bool,
    found: Lifetimes<'a>,
    /// Pairs of a buffer and a step that uses it, kept only when kernels overlap.
    uses: Vec<(u32, u32)>,
}

impl<'a> Lifetimes<'a> {
    /// Replays a timeline, or else program order.
    pub fn of(graph: &'a Graph, timeline: Option<&'a Timeline>, rules: Rules<'_>) -> Self {
        if let Some(timeline) = timeline.filter(|_| rules.runtime.parity) {
            return parity::lifetimes(graph, timeline);
        }
        let runtime = rules.runtime;
        let has_streams =
            runtime.streams > 1 || (runtime.workers > 1 && runtime.executor == crate::runtime::Executor::Chains);
        let is_concurrent = timeline.is_some() && (rules.homes.len() > 1 || has_streams);
        let mut tracker = Tracker { rules, is_concurrent, found: Self::default(), uses: Vec::new() };
        tracker.found.steps.reserve(graph.nodes.len());
        let mut homes = Homes::filled(graph.values.len(), None);
        tracker.walk(Level { graph, timeline, offset: Picos::ZERO, copies: 1 }, &mut homes);
        graph.outputs.iter().for_each(|&output| tracker.keep(graph, &homes, output, END));
        tracker.finish()
    }
}

impl<'a> Tracker<'a, '_> {
    fn walk(&mut self, level: Level<'a>, homes: &mut Homes) {
        let graph = level.graph;
        let in_place = self.rules.runtime.in_place.then(|| InPlace::new(graph));
        let mut order: Vec<(Step<'a>, Option<&'a Timeline>)> = match level.timeline {
            Some(timeline) => (timeline.levels(graph))
                .map(|(slot, body)| {
                    let (start, end) = (level.offset + slot.start.cold, level.offset + slot.end.cold);
                    (Step { graph, node: &graph[slot.node], lane: slot.lane, start, end }, body)
                })
                .collect(),
            None => (graph.nodes.iter())
                .map(|node| (Step { graph, node, lane: Lane::Compute(0), start: Picos::ZERO, end: Picos::ZERO }, None))
                .collect(),
        };
        if self.is_concurrent {
            order.sort_by_key(|(step, _)| step.start);
        }
        for (step, body) in order {
            match step.node.repeat() {
                Some(repeat) => self.walk_repeat(step, repeat, Level { timeline: body, ..level }, homes),
                None => self.walk_node(step, level.copies, in_place.as_ref(), homes),
            }
        }
    }

    fn begin(&mut self, step: Step<'a>) -> u32 {
        self.found.steps.push(step);
        self.found.steps.len() as u32 - 1
    }

    fn keep(&mut self, graph: &Graph, homes: &Homes, value: ValueId, until: u32) {
        for buffer in [Some(value), graph[value].companion].into_iter().flatten().filter_map(|value| homes[value]) {
            let last = &mut self.found.buffers[buffer as usize].last;
            *last = until.max(*last);
            if self.is_concurrent && until != END {
                self.uses.push((buffer, until));
            }
        }
    }

    fn read(&mut self, step: Step<'a>, homes: &Homes, at: u32) {
        for &input in &step.node.inputs {
            self.keep(step.graph, homes, input, at);
            if let Some(buffer) = homes[input] {
                self.found.buffers[buffer as usize].last_reader = Some(at);
            }
        }
    }

    fn allocate(&mut self, at: u32, bytes: u64, value: Option<ValueId>) -> u32 {
        let Step { graph, node, .. } = self.found.steps[at as usize];
        let kind = value.map_or(MemoryKind::Other, |value| graph[value].kind);
        let (device, has_weight_area) = self.rules.homes[usize::from(node.device)];
        let is_stored = node.is_stored();
        let holds_weights = has_weight_area && is_stored && kind == MemoryKind::Weights;
        let is_input = node.role() == Some(Role::Input);
        let first = if is_stored || is_input { 0 } else { at };
        let last = if is_stored || (is_input && self.rules.runtime.holds_inputs) { END } else { at };
        let size = bytes.next_multiple_of(self.rules.runtime.alignment.0);
        let area = Area { device, holds_weights };
        self.found.buffers.push(Buffer {
            size,
            copies: 1,
            first,
            last,
            origin: at,
            value,
            last_reader: None,
            kind,
            area,
            is_stored,
        });
        self.found.buffers.len() as u32 - 1
    }

    fn walk_node(&mut self, step: Step<'a>, copies: u64, in_place: Option<&InPlace<'a>>, homes: &mut Homes) {
        let (Step { graph, node, .. }, at) = (step, self.begin(step));
        self.read(step, homes, at);
        let merge = in_place.and_then(|in_place| in_place.judge(node));
        let overwritten = merge.as_ref().filter(|merge| merge.refused.is_none()).map(|merge| merge.input);
        self.found.merges.extend(merge.filter(|_| self.rules.explains));
        for (port, &output) in node.outputs.iter().enumerate() {
            if let Some(input) = node.shared_input(port).or(overwritten.filter(|_| port == 0)) {
                homes[output] = homes[input];
            } else if homes[output].is_none() {
                let buffer = self.allocate(at, graph[output].bytes(), Some(output));
                self.found.buffers[buffer as usize].copies = if node.is_stored() { copies } else { 1 };
                homes[output] = Some(buffer);
            }
            if let Some(companion) = graph[output].companion.filter(|&companion| homes[companion].is_none()) {
                homes[companion] = Some(self.allocate(at, graph[companion].bytes(), Some(companion)));
            }
            self.keep(graph, homes, output, at);
        }
        if let (Op::Recurrent(layer), Some(&output), true) =
            (&node.op, node.outputs.first(), self.rules.runtime.kernel_scratch)
        {
            // An LSTM kernel keeps its four gates apart, in at least 16 bits.
            let gate_bytes = layer
                .batch
                .saturating_mul(graph[output].last_dim())
                .saturating_mul(graph[output].dtype.bytes(1).max(2));
            (0..4).for_each(|_| _ = self.allocate(at, gate_bytes, None));
        }
    }

    fn walk_repeat(&mut self, step: Step<'a>, repeat: &'a Repeat, outer: Level<'a>, homes: &mut Homes) {
        let (Step { graph, node, .. }, body) = (step, &repeat.body);
        let entry = self.begin(Step { end: step.start, ..step });
        self.read(step, homes, entry);
        for &stacked in node.outputs.iter().skip(repeat.carried) {
            homes[stacked] = Some(self.allocate(entry, graph[stacked].bytes(), Some(stacked)));
        }
        // A variable that the body hands on in the same storage stays in its outer buffer.
        let roots = body.storage_roots();
        let stays = |index: usize| index >= repeat.carried || roots[body.outputs[index]] == body.inputs[index];
        let mut inner = Homes::filled(body.values.len(), None);
        for (index, (&argument, &input)) in body.inputs.iter().zip(&node.inputs).enumerate() {
            inner[argument] = homes[input].filter(|_| stays(index));
        }
        let copies = outer.copies.saturating_mul(repeat.copies());
        self.walk(Level { graph: body, timeline: outer.timeline, offset: step.start, copies }, &mut inner);
        let last_inside = self.found.steps.len() as u32 - 1;
        body.outputs.iter().for_each(|&output| self.keep(body, &inner, output, last_inside));

        let exit = self.begin(Step { start: step.end, ..step });
        for (index, &input) in node.inputs.iter().enumerate().filter(|&(index, _)| stays(index)) {
            self.keep(graph, homes, input, if index < repeat.carried { exit } else { last_inside });
        }
        for (index, &output) in node.outputs.iter().enumerate() {
            if index < repeat.carried {
                let buffer = homes[node.inputs[index]].filter(|_| stays(index));
                let buffer = buffer.unwrap_or_else(|| self.allocate(exit, graph[output].bytes(), Some(output)));
                // A list grows as the loop fills it.
                let size = &mut self.found.buffers[buffer as usize].size;
                *size = graph[output].bytes().next_multiple_of(self.rules.runtime.alignment.0).max(*size);
                homes[output] = Some(buffer);
            }
            self.keep(graph, homes, output, exit);
        }
    }

    fn finish(mut self) -> Lifetimes<'a> {
        let Lifetimes { steps, buffers, .. } = &mut self.found;
        if self.is_concurrent {
            // A buffer stays until its user has ended, so it overlaps every step that starts before then.
            let mut starts: Vec<Picos> = steps.iter().map(|step| step.start).collect();
            (1..starts.len()).for_each(|index| starts[index] = starts[index].max(starts[index - 1]));
            for (buffer, at) in self.uses {
                let overlapped =
                    starts.partition_point(|&start| start < steps[at as usize].end).saturating_sub(1) as u32;
                buffers[buffer as usize].last = buffers[buffer as usize].last.max(overlapped);
            }
        }
        let last_step = steps.len().saturating_sub(1) as u32;
        buffers.retain(|buffer| buffer.size > 0);
        buffers.iter_mut().for_each(|buffer| buffer.last = buffer.last.min(last_step));
        self.found
    }
}
