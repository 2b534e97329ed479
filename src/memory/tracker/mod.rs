//! The replay that finds the live ranges.

mod in_place;
mod overlap;
mod repeats;

pub use in_place::Merge;

use self::in_place::{Candidates, Storage};
use self::overlap::Overlap;
use super::{Area, Buffer, Lifetimes, Point, Rules};
use crate::graph::{Arena, Graph, MemoryKind, Node, NodeId, Op, Role, ValueId};
use crate::schedule::{Clocks, Lane, Timeline};
use crate::units::Picos;

/// The buffer of each value of one level.
type Homes = Arena<ValueId, Option<u32>>;
/// Stands for the last point, until that is known.
const END: u32 = u32::MAX;

/// What a level inherits from those around it.
#[derive(Clone, Copy)]
struct Level<'a> {
    graph: &'a Graph,
    timeline: Option<&'a Timeline>,
    entry: Clocks,
    /// Of each stored tensor. 0 in a trip after the first, which has counted them.
    copies: u64,
}

struct Tracker<'a, 'r> {
    rules: Rules<'r>,
    found: Lifetimes<'a>,
    /// One for each buffer.
    storages: Vec<Storage>,
    candidates: Candidates,
    /// Pairs of a buffer and a point that uses it, if they are asked for.
    uses: Option<Vec<(u32, u32)>>,
}

pub fn replay<'a>(graph: &'a Graph, timeline: Option<&'a Timeline>, rules: Rules<'_>) -> Lifetimes<'a> {
    let (mut found, _) = track(graph, timeline, rules, None);
    let last_point = found.points.len().saturating_sub(1) as u32;
    found.buffers.retain(|buffer| buffer.size > 0);
    found
        .buffers
        .iter_mut()
        .for_each(|buffer| buffer.last = buffer.last.min(last_point));
    found
}

/// Replays program order, and pairs each buffer with the points that use it. A point past the last is the caller.
pub fn uses<'a>(graph: &'a Graph, rules: Rules<'_>) -> (Lifetimes<'a>, Vec<(u32, u32)>) {
    track(
        graph,
        None,
        Rules {
            explains: false,
            ..rules
        },
        Some(Vec::new()),
    )
}

fn track<'a>(
    graph: &'a Graph,
    timeline: Option<&'a Timeline>,
    rules: Rules<'_>,
    uses: Option<Vec<(u32, u32)>>,
) -> (Lifetimes<'a>, Vec<(u32, u32)>) {
    let mut tracker = Tracker {
        rules,
        found: Lifetimes::default(),
        storages: Vec::new(),
        candidates: Candidates::default(),
        uses,
    };
    tracker.found.points.reserve(graph.nodes.len());
    tracker.found.buffers.reserve(graph.values.len());
    tracker.storages.reserve(graph.values.len());
    let mut homes = Homes::filled(graph.values.len(), None);
    tracker.walk(
        Level {
            graph,
            timeline,
            entry: Clocks::default(),
            copies: 1,
        },
        &mut homes,
    );
    for &output in &graph.outputs {
        tracker.keep(graph, &homes, output, END);
        homes[output]
            .into_iter()
            .for_each(|buffer| tracker.storages[buffer as usize].is_output = true);
    }
    drop(homes);
    tracker.merge_in_place();
    (tracker.found, tracker.uses.unwrap_or_default())
}

/// One node of a level, as it ran.
#[derive(Clone, Copy)]
struct Task<'a> {
    point: Point<'a>,
    start: Picos,
    end: Picos,
    launched: Picos,
    body: Option<&'a Timeline>,
}

impl<'a> Level<'a> {
    /// In the order of dispatch.
    fn tasks(self) -> impl Iterator<Item = Task<'a>> {
        let Self { graph, entry, .. } = self;
        let unscheduled = graph
            .nodes
            .ids()
            .take(if self.timeline.is_some() { 0 } else { usize::MAX });
        let unscheduled = unscheduled.map(move |id| Task {
            point: Point {
                graph,
                id,
                lane: Lane::Compute(0),
            },
            start: Picos::ZERO,
            end: Picos::ZERO,
            launched: Picos::ZERO,
            body: None,
        });
        let slots = self.timeline.into_iter().flat_map(|timeline| timeline.levels(graph));
        unscheduled.chain(slots.map(move |(slot, body)| Task {
            point: Point {
                graph,
                id: slot.node,
                lane: slot.lane,
            },
            start: entry.at(slot.start),
            end: entry.at(slot.end),
            launched: entry.host + slot.launch.0,
            body,
        }))
    }

    /// Some kernel starts before an earlier one has ended.
    fn has_overlap(self) -> bool {
        let slots = self.timeline.into_iter().flat_map(|timeline| &timeline.slots);
        overlap::any_overtakes(slots.map(|slot| self.entry.at(slot.start)..self.entry.at(slot.end)))
    }
}

impl<'a> Tracker<'a, '_> {
    fn walk(&mut self, level: Level<'a>, homes: &mut Homes) {
        let explains = self.rules.explains && self.rules.runtime.in_place && level.copies > 0;
        let producers = explains.then(|| level.graph.producers());
        let mut walk_task = |tracker: &mut Self, task: Task<'a>| match task.point.node().repeat() {
            Some(repeat) => tracker.walk_repeat(task, repeat, level.copies, homes),
            None => tracker.walk_node(task.point, level.copies, producers.as_ref(), homes),
        };
        if !level.has_overlap() {
            return level.tasks().for_each(|task| walk_task(self, task));
        }
        let mut tasks: Vec<Task<'a>> = level.tasks().collect();
        let mut overlap = Overlap::of(&mut tasks);
        for &task in &tasks {
            overlap.mark(&self.found);
            walk_task(self, task);
        }
        self.widen(overlap, &tasks, homes);
    }

    fn begin(&mut self, point: Point<'a>) -> u32 {
        self.found.points.push(point);
        self.found.points.len() as u32 - 1
    }

    fn keep_buffer(&mut self, buffer: u32, until: u32) {
        let last = &mut self.found.buffers[buffer as usize].last;
        *last = until.max(*last);
        self.uses.iter_mut().for_each(|uses| uses.push((buffer, until)));
    }

    /// Keeps a value, and its companion, alive until a point.
    fn keep(&mut self, graph: &Graph, homes: &Homes, value: ValueId, until: u32) {
        let buffers = [
            homes[value],
            graph[value].companion.and_then(|companion| homes[companion]),
        ];
        buffers
            .into_iter()
            .flatten()
            .for_each(|buffer| self.keep_buffer(buffer, until));
    }

    /// Like [`Self::keep`], for an input of the point. `needs_data` is false for a view, or a question about its shape.
    fn read(&mut self, graph: &Graph, homes: &Homes, input: ValueId, at: u32, needs_data: bool) {
        self.keep(graph, homes, input, at);
        if let Some(buffer) = homes[input] {
            self.found.buffers[buffer as usize].last_reader = Some(at);
            if needs_data {
                self.storages[buffer as usize].note_reader(self.found.points[at as usize].node(), at);
            }
        }
    }

    fn allocate(&mut self, at: u32, bytes: u64, value: Option<ValueId>) -> u32 {
        let point = self.found.points[at as usize];
        let (graph, node) = (point.graph, point.node());
        let kind = value.map_or(MemoryKind::Other, |value| graph[value].kind);
        let (device, has_weight_area) = self.rules.homes[usize::from(node.device)];
        let (is_stored, is_input) = (node.is_stored(), node.role() == Some(Role::Input));
        self.found.buffers.push(Buffer {
            size: bytes.next_multiple_of(self.rules.runtime.alignment.0),
            copies: 1,
            first: if is_stored || is_input { 0 } else { at },
            last: at,
            origin: at,
            value,
            last_reader: None,
            kind,
            area: Area {
                device,
                holds_weights: has_weight_area && is_stored && kind == MemoryKind::Weights,
            },
            is_stored,
        });
        self.storages.push(Storage::made_by(node));
        let buffer = self.found.buffers.len() as u32 - 1;
        self.keep_buffer(
            buffer,
            if is_stored || (is_input && self.rules.runtime.holds_inputs) {
                END
            } else {
                at
            },
        );
        buffer
    }

    /// Notes that a point has written a value, whose buffer is known by now.
    fn write(&mut self, graph: &Graph, homes: &mut Homes, output: ValueId, at: u32) {
        if let Some(companion) = graph[output].companion.filter(|&companion| homes[companion].is_none()) {
            homes[companion] = Some(self.allocate(at, graph[companion].bytes(), Some(companion)));
        }
        self.keep(graph, homes, output, at);
    }

    /// A list grows as it is filled. Its buffer is as large as it ever gets.
    fn grow(&mut self, buffer: Option<u32>, from: u64, to: u64) {
        if let Some(buffer) = buffer.map(|buffer| &mut self.found.buffers[buffer as usize])
            && to > from
            && !buffer.is_stored
        {
            buffer.size = to.next_multiple_of(self.rules.runtime.alignment.0).max(buffer.size);
        }
    }

    /// `producers` are there if merges are to be explained.
    fn walk_node(
        &mut self,
        point: Point<'a>,
        copies: u64,
        producers: Option<&Arena<ValueId, Option<NodeId>>>,
        homes: &mut Homes,
    ) {
        let (graph, node, at) = (point.graph, point.node(), self.begin(point));
        let is_bound = node.role() == Some(Role::Argument) && !std::ptr::eq(graph, self.found.points[0].graph);
        if is_bound || (node.is_stored() && copies == 0) {
            return;
        }
        node.inputs
            .iter()
            .for_each(|&input| self.read(graph, homes, input, at, !node.is_free()));
        for (port, &output) in node.outputs.iter().enumerate() {
            if let Some(input) = node.shared_input(port) {
                homes[output] = homes[input];
                if node.op != Op::View {
                    self.grow(homes[input], graph[input].bytes(), graph[output].bytes());
                }
            } else {
                let buffer = self.allocate(at, graph[output].bytes(), Some(output));
                self.found.buffers[buffer as usize].copies = if node.is_stored() { copies } else { 1 };
                homes[output] = Some(buffer);
            }
            self.write(graph, homes, output, at);
        }
        if self.rules.runtime.in_place {
            self.candidates.add(node, at, homes, producers);
        }
        if self.rules.runtime.kernel_scratch {
            scratch(graph, node).for_each(|bytes| _ = self.allocate(at, bytes, None));
        }
    }
}

/// An LSTM kernel keeps its four gates apart, in at least 16 bits.
fn scratch(graph: &Graph, node: &Node) -> impl Iterator<Item = u64> {
    let gate_bytes = match (&node.op, node.outputs.first().map(|&output| &graph[output])) {
        (Op::Recurrent(layer), Some(output)) => Some(
            layer
                .batch
                .saturating_mul(output.last_dim())
                .saturating_mul(output.dtype.bytes(1).max(2)),
        ),
        _ => None,
    };
    gate_bytes.into_iter().flat_map(|bytes| [bytes; 4])
}
