//! Live ranges: which buffers exist, and from which point to which.
//!
//! The levels of a timeline are flattened into one list of points, in which a few trips of a `Repeat` stand for all.

use super::{Merge, grappler, tracker};
use crate::graph::{Graph, MemoryKind, Node, NodeId, ValueId};
use crate::runtime::Runtime;
use crate::schedule::{Lane, Timeline};

/// One memory that is planned by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Area {
    pub device: u16,
    /// The device's area for weights, not its working memory.
    pub holds_weights: bool,
}

impl Area {
    /// What a rank keeps in its host's memory.
    pub const HOST: Self = Self {
        device: u16::MAX,
        holds_weights: false,
    };

    pub fn working(device: u16) -> Self {
        Self {
            device,
            holds_weights: false,
        }
    }
}

/// A program point: one run of one node.
#[derive(Debug, Clone, Copy)]
pub struct Point<'a> {
    pub graph: &'a Graph,
    pub id: NodeId,
    pub lane: Lane,
}

impl<'a> Point<'a> {
    pub fn node(&self) -> &'a Node {
        &self.graph[self.id]
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Buffer {
    /// Of one copy, rounded up to the alignment.
    pub size: u64,
    /// More than one for the stored tensors of repeated layers.
    pub copies: u64,
    /// The first and last points at which it is alive.
    pub first: u32,
    pub last: u32,
    /// The point that made it, and the value that it first holds there; no value for a kernel's scratch space.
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

    pub fn is_alive_at(&self, point: u32) -> bool {
        (self.first..=self.last).contains(&point)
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
    pub points: Vec<Point<'a>>,
    pub buffers: Vec<Buffer>,
    pub merges: Vec<Merge<'a>>,
}

impl<'a> Lifetimes<'a> {
    /// Replays a timeline, or else program order.
    pub fn of(graph: &'a Graph, timeline: Option<&'a Timeline>, rules: Rules<'_>) -> Self {
        match timeline.filter(|_| rules.runtime.parity) {
            Some(timeline) => grappler::lifetimes(graph, timeline),
            None => tracker::replay(graph, timeline, rules),
        }
    }

    /// The name that a user knows a buffer by.
    pub fn name_of(&self, buffer: &Buffer) -> String {
        let point = self.points[buffer.origin as usize];
        let (graph, node) = (point.graph, point.node());
        let port = node.outputs.iter().position(|&output| Some(output) == buffer.value);
        match (buffer.value, port) {
            (_, Some(port)) => graph.output_name(node, port).into_owned(),
            (Some(value), None) if !graph[value].name.is_empty() => graph[value].name.to_string(),
            (Some(_), None) => format!("^{}", node.name),
            (None, None) => format!("{}@scratch", node.name),
        }
    }
}
