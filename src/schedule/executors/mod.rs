//! Executors: how a host turns dispatched nodes into kernels on streams.

pub mod chains;
mod direct;
mod kernel_cache;
pub mod phases;

pub use direct::Direct;
pub use kernel_cache::KernelCache;
use rustc_hash::FxHashMap;

use super::{Lane, Slot, Summary, Timeline};
use crate::graph::{Node, NodeId, Op, Transfer};
use crate::runtime::Runtime;
use crate::units::Picos;

/// The lane of a node that does not run on a compute stream.
fn special_lane(node: &Node, runtime: &Runtime) -> Option<Lane> {
    match node.op {
        Op::Transfer(Transfer::Send { from }) => Some(Lane::Link { from }),
        Op::Collective(_) if runtime.collective_stream => Some(Lane::Collective),
        _ => None,
    }
}

fn is_communication(node: &Node) -> bool {
    matches!(node.op, Op::Transfer(_) | Op::Collective(_))
}

/// The index of the clock that is free first.
fn earliest<T: Ord>(clocks: impl Iterator<Item = T>) -> usize {
    clocks
        .enumerate()
        .min_by(|a, b| a.1.cmp(&b.1))
        .map_or(0, |(index, _)| index)
}

/// The time that at least one of the spans covers.
fn covered(mut spans: Vec<(Picos, Picos)>) -> Picos {
    spans.sort_unstable();
    let mut reached = Picos::ZERO;
    let fresh = |(start, end): (Picos, Picos)| {
        let part = end - start.max(reached);
        reached = reached.max(end);
        part
    };
    spans.into_iter().map(fresh).sum()
}

/// In-order streams, for executors that work in plain times.
#[derive(Default)]
struct Streams(FxHashMap<(u16, Lane), Picos>);

impl Streams {
    /// Queues a kernel, and returns its start and end.
    fn run(&mut self, device: u16, lane: Lane, earliest: Picos, duration: Picos) -> (Picos, Picos) {
        let clock = self.0.entry((device, lane)).or_default();
        let start = earliest.max(*clock);
        *clock = start + duration;
        (start, *clock)
    }
}

/// Completes a timeline in plain times, which ends at `end`.
fn finish(
    graph: &crate::graph::Graph,
    mut timeline: Timeline,
    bodies: Vec<(NodeId, Timeline)>,
    end: Picos,
) -> Timeline {
    let mut bodies: FxHashMap<NodeId, Timeline> = bodies.into_iter().collect();
    timeline.bodies = timeline
        .slots
        .iter()
        .filter_map(|slot| bodies.remove(&slot.node))
        .collect();
    let busy = |counts: &dyn Fn(&&Slot) -> bool| {
        covered(
            timeline
                .slots
                .iter()
                .filter(counts)
                .map(|slot| (slot.start.cold, slot.end.cold))
                .collect(),
        )
    };
    let compute = busy(&|slot| !is_communication(&graph[slot.node]));
    timeline.summary = Summary {
        host: end,
        cold: end,
        queued: busy(&|_| true),
        compute,
    };
    timeline
}
