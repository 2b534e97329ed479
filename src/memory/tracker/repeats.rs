//! A `Repeat`, in a few of its trips.
//!
//! The first trip reads the outer tensors, and the last lets them go. Those between differ only in the slices that they
//! have stacked, so the last of them holds the most and stands for all.

use super::{Homes, Level, Task, Tracker};
use crate::graph::{Graph, Repeat, ValueId};
use crate::memory::Point;
use crate::schedule::Clocks;

/// A loop whose variables hand their tensors down a longer line than this is not followed to its steady state.
const MOST_HANDOVERS: usize = 8;
/// Past this, deeply nested loops are walked for one trip each.
const MOST_POINTS: usize = 1 << 22;
/// More than any device has, and little enough to add up.
const MOST_LUMP_BYTES: u64 = 1 << 56;

/// The buffers of a value and of its companion.
type Held = (Option<u32>, Option<u32>);

fn held(graph: &Graph, homes: &Homes, value: ValueId) -> Held {
    (
        homes[value],
        graph[value].companion.and_then(|companion| homes[companion]),
    )
}

fn bind(graph: &Graph, homes: &mut Homes, value: ValueId, (data, shape): Held) {
    homes[value] = data;
    if let Some(companion) = graph[value].companion {
        homes[companion] = homes[companion].or(shape);
    }
}

/// The trips at each end of a loop that differ from those between. A variable that takes over another's tensor keeps
/// it for one more.
fn special_trips(repeat: &Repeat) -> u64 {
    let (body, roots) = (&repeat.body, repeat.body.storage_roots());
    let is_argument = body.marking(body.inputs.iter().copied());
    let variables = body.inputs.iter().zip(&body.outputs).take(repeat.carried);
    let handovers = variables.filter(|&(&input, &output)| is_argument[roots[output]] && roots[output] != input);
    1 + handovers.take(MOST_HANDOVERS).count() as u64
}

impl<'a> Tracker<'a, '_> {
    pub(super) fn walk_repeat(&mut self, task: Task<'a>, repeat: &'a Repeat, copies: u64, homes: &mut Homes) {
        let (point, body) = (task.point, &repeat.body);
        let (graph, node) = (point.graph, point.node());
        let entry = self.begin(point);
        node.inputs
            .iter()
            .for_each(|&input| self.read(graph, homes, input, entry, false));
        let mut state: Vec<Held> = node.inputs.iter().map(|&input| held(graph, homes, input)).collect();
        self.mark_edge(repeat, &state);

        let (special, is_cut_short) = (special_trips(repeat), self.found.points.len() > MOST_POINTS);
        // Two variables that swap their tensors come back to them every other trip.
        let middle = 1 + u64::from(special > 1 && repeat.count.is_multiple_of(2));
        let walked = repeat.count.min(if is_cut_short { 1 } else { 2 * special + middle });
        let (skipped, leading) = (repeat.count - walked, special.min(walked));
        let (mut copies, mut resumed) = (copies.saturating_mul(repeat.copies()), entry);
        let mut slices: Vec<Vec<Held>> = Vec::new();
        for index in 0..walked {
            if index == leading {
                resumed = self.found.points.len() as u32;
            }
            let mut inner = Homes::filled(body.values.len(), None);
            body.inputs
                .iter()
                .zip(&state)
                .for_each(|(&argument, &buffers)| bind(body, &mut inner, argument, buffers));
            let (trip, start) = (if index < leading { index } else { index + skipped }, task.start);
            let clocks = Clocks {
                host: task.launched,
                device: start,
            };
            let entry = task
                .body
                .map_or(clocks, |timeline| timeline.summary.advance(clocks, trip));
            self.walk(
                Level {
                    graph: body,
                    timeline: task.body,
                    entry,
                    copies: std::mem::take(&mut copies),
                },
                &mut inner,
            );
            let mut results: Vec<Held> = body.outputs.iter().map(|&output| held(body, &inner, output)).collect();
            self.mark_edge(repeat, &results);
            slices.push(results.split_off(repeat.carried));
            state[..repeat.carried].copy_from_slice(&results);
        }
        if walked == 0 && copies > 0 {
            self.walk_stored(body, point, copies);
        }
        if is_cut_short {
            let last = self.found.points.len() as u32 - 1;
            node.inputs
                .iter()
                .for_each(|&input| self.keep(graph, homes, input, last));
        }
        self.stack(point, repeat, &slices, (skipped, entry, resumed), homes);
        let at = self.begin(point);
        for (index, (&output, buffers)) in node.outputs.iter().zip(state).take(repeat.carried).enumerate() {
            bind(graph, homes, output, buffers);
            self.grow(buffers.0, body[body.outputs[index]].bytes(), graph[output].bytes());
            self.write(graph, homes, output, at);
        }
    }

    /// Layers are folded only to save work. The body of a loop is a subgraph, whose ends are never overwritten.
    fn mark_edge(&mut self, repeat: &Repeat, crossing: &[Held]) {
        for buffer in crossing.iter().filter_map(|&(data, _)| data) {
            self.storages[buffer as usize].crosses_loop |= !repeat.layers;
        }
    }

    /// A loop that never runs still has its weights.
    fn walk_stored(&mut self, graph: &'a Graph, outer: Point<'a>, copies: u64) {
        let mut homes = Homes::filled(graph.values.len(), None);
        for (id, node) in graph.nodes.entries() {
            if let Some(repeat) = node.repeat() {
                self.walk_stored(&repeat.body, outer, copies.saturating_mul(repeat.copies()));
            } else if node.is_stored() {
                self.walk_node(Point { graph, id, ..outer }, copies, None, &mut homes);
            }
        }
    }

    /// Joins the slices of each stacked result, as ONNX Runtime does when a loop ends. Those of the `skipped` trips are
    /// one buffer, from the point at which the walk `resumed`.
    fn stack(
        &mut self,
        exit: Point<'a>,
        repeat: &Repeat,
        slices: &[Vec<Held>],
        (skipped, entry, resumed): (u64, u32, u32),
        homes: &mut Homes,
    ) {
        let mut lumps = rustc_hash::FxHashMap::default();
        for (stack, &output) in exit.node().outputs[repeat.carried..].iter().enumerate() {
            let at = self.begin(exit);
            for &(data, shape) in slices.iter().map(|trip| &trip[stack]) {
                [data, shape]
                    .into_iter()
                    .flatten()
                    .for_each(|buffer| self.keep_buffer(buffer, at));
                data.into_iter()
                    .for_each(|buffer| self.storages[buffer as usize].note_reader(exit.node(), at));
            }
            let last = slices.last().map_or([None; 2], |trip| trip[stack].into());
            for buffer in last.into_iter().flatten().filter(|_| skipped > 0) {
                let slice = self.found.buffers[buffer as usize];
                if slice.origin > entry && !slice.is_stored {
                    let bytes = slice.size.saturating_mul(skipped).min(MOST_LUMP_BYTES);
                    let lump = *lumps
                        .entry(buffer)
                        .or_insert_with(|| self.allocate(at, bytes, Some(output)));
                    let buffer = &mut self.found.buffers[lump as usize];
                    (buffer.first, buffer.area) = (resumed, slice.area);
                    self.keep_buffer(lump, at);
                }
            }
            homes[output] = Some(self.allocate(at, exit.graph[output].bytes(), Some(output)));
            self.write(exit.graph, homes, output, at);
        }
    }
}
