//! A failed run: nothing new is launched, and the work under way drains.

use super::Timeline;
use crate::graph::Graph;
use crate::names::choice;
use crate::units::Picos;

choice! {
    /// The moment at which a node fails.
    pub enum FailWhen as "moment of failure" {
        Launch = "launch",
        /// A device fault, as the kernel ends.
        End = "end",
    }
}

/// When a run fails and when it has drained, if the node in slot `index` fails.
///
/// Nothing that happens after a failure can move what happened before it, so the whole timeline is simply cut.
pub fn cut_at(graph: &Graph, timeline: &Timeline, index: usize, when: FailWhen) -> (Picos, Picos) {
    let failing = &timeline.slots[index];
    // With free launches, a kernel is launched at the moment that it starts.
    let launched = |slot: &super::Slot| {
        if slot.launch.0 == slot.launch.1 {
            slot.start.cold
        } else {
            slot.launch.1
        }
    };
    let failed = match when {
        _ if graph[failing.node].repeat().is_some() => failing.start.cold,
        FailWhen::Launch => launched(failing),
        FailWhen::End => failing.end.cold,
    };
    let mut lost = graph.marking([]);
    let mut drained = failed;
    for (position, slot) in timeline.slots.iter().enumerate() {
        let node = &graph[slot.node];
        let too_late = launched(slot) > failed || (launched(slot) == failed && position > index);
        if position == index || too_late || node.awaited().any(|value| lost[value]) {
            node.produced().for_each(|value| lost[value] = true);
        } else {
            drained = drained.max(slot.end.cold);
        }
    }
    (failed, drained)
}
