//! A failed run: nothing new is launched, and the work under way drains.

use super::{Clocks, Slot, Timeline};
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

pub struct Stop {
    pub failed: Picos,
    /// When the work that was under way has ended.
    pub drained: Picos,
}

/// How a block that was entered at `entry` stops, if the node in slot `index` fails.
///
/// Nothing that happens after a failure can move what happened before it, so the whole timeline is simply cut.
pub fn cut_at(graph: &Graph, timeline: &Timeline, entry: Clocks, index: usize, when: FailWhen) -> Stop {
    let failing = &timeline.slots[index];
    // With free launches, a kernel is launched at the moment that it starts.
    let launched = |slot: &Slot| {
        if slot.launch.0 == slot.launch.1 {
            entry.at(slot.start)
        } else {
            entry.host + slot.launch.1
        }
    };
    let failed = match when {
        _ if graph[failing.node].repeat().is_some() => entry.at(failing.start),
        FailWhen::Launch => launched(failing),
        FailWhen::End => entry.at(failing.end),
    };
    let mut lost = graph.marking([]);
    let mut drained = failed.max(entry.device);
    for (position, slot) in timeline.slots.iter().enumerate() {
        let node = &graph[slot.node];
        let too_late = launched(slot) > failed || (launched(slot) == failed && position > index);
        if position == index || too_late || node.awaited().any(|value| lost[value]) {
            node.produced().for_each(|value| lost[value] = true);
        } else {
            drained = drained.max(entry.at(slot.end));
        }
    }
    Stop { failed, drained }
}
