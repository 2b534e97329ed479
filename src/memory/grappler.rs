//! Live ranges as Grappler counts them: nothing is shared, and weights and unread outputs are left out.

use super::{Area, Buffer, Lifetimes, Point};
use crate::cost::grappler_bytes;
use crate::graph::{Arena, Graph, MemoryKind, Node, Op, Transfer, ValueId};
use crate::schedule::Timeline;

/// Having control readers counts as one more output, of this size.
const CONTROL_BYTES: u64 = 4;

impl Node {
    /// Grappler keeps its outputs out of the peak.
    pub fn is_persistent_to_grappler(&self) -> bool {
        self.is_stored() || matches!(self.op_name.as_str(), "ReadVariableOp" | "_ReadVariablesOp")
    }
}

pub fn lifetimes<'a>(graph: &'a Graph, timeline: &'a Timeline) -> Lifetimes<'a> {
    let point = |slot: &crate::schedule::Slot| Point {
        graph,
        id: slot.node,
        lane: slot.lane,
    };
    let points: Vec<Point<'a>> = timeline.slots.iter().map(point).collect();
    let mut last_readers = Arena::<ValueId, Option<u32>>::filled(graph.values.len(), None);
    for (at, point) in (0..).zip(&points) {
        point.node().awaited().for_each(|value| last_readers[value] = Some(at));
    }
    let mut buffers = Vec::with_capacity(graph.values.len());
    for (at, node) in (0..).zip(points.iter().map(Point::node)) {
        // What a send holds is in the channel, which has no capacity.
        if node.is_persistent_to_grappler() || matches!(node.op, Op::Transfer(Transfer::Send { .. })) {
            continue;
        }
        for (value, last) in node.produced().filter_map(|value| Some((value, last_readers[value]?))) {
            let size = if node.token == Some(value) {
                CONTROL_BYTES
            } else {
                grappler_bytes(&graph[value])
            };
            let (area, kind, value) = (Area::working(node.device), MemoryKind::Activations, Some(value));
            buffers.push(Buffer {
                size,
                copies: 1,
                first: at,
                last,
                origin: at,
                value,
                last_reader: Some(last),
                kind,
                area,
                is_stored: false,
            });
        }
    }
    buffers.retain(|buffer| buffer.size > 0);
    Lifetimes {
        points,
        buffers,
        merges: Vec::new(),
    }
}
