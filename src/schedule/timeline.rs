//! What the scheduler produces: when and where each node ran, with a level for each `Repeat`.

use std::fmt;

use super::block::{Clocks, Moment, Summary};
use crate::cost::Cost;
use crate::graph::{Graph, Node, NodeId};
use crate::names::choice;
use crate::units::Picos;

/// A resource of a device, which does one thing at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    Compute(u16),
    Collective,
    /// The link from another device to this one.
    Link {
        from: u16,
    },
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Compute(0) => f.write_str("compute"),
            Self::Compute(stream) => write!(f, "compute {stream}"),
            Self::Collective => f.write_str("collective"),
            Self::Link { from } => write!(f, "link {from}"),
        }
    }
}

/// One run of one node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Slot {
    pub node: NodeId,
    pub lane: Lane,
    /// The host worker that launched it.
    pub worker: u16,
    /// When the launch began, and when it ended.
    pub launch: (Picos, Picos),
    pub start: Moment,
    pub end: Moment,
    pub cost: Cost,
}

choice! {
    /// What the host does for a node, besides launching it.
    pub enum HostPhase as "host phase" {
        ShapeInference = "shape inference",
        Compile = "compile",
        Callback = "callback",
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HostSpan {
    pub node: NodeId,
    pub phase: HostPhase,
    pub thread: u16,
    pub start: Picos,
    pub end: Picos,
}

/// The life of one chain.
#[derive(Debug, Clone, PartialEq)]
pub struct Chain {
    pub nodes: Vec<NodeId>,
    pub submitted: Picos,
    /// When a worker took it.
    pub taken: Picos,
    /// When the worker was done with it.
    pub released: Picos,
    /// Its last op was launched, not computed by the worker.
    pub is_asynchronous: bool,
    pub succeeded: Picos,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Timeline {
    /// In the order of dispatch, which respects every dependency.
    pub slots: Vec<Slot>,
    /// One trip of each `Repeat`, in the order of their slots.
    pub bodies: Vec<Timeline>,
    pub host_spans: Vec<HostSpan>,
    pub chains: Vec<Chain>,
    pub summary: Summary,
}

/// One run of a node, at absolute times.
#[derive(Debug, Clone, Copy)]
pub struct NodeRun<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub slot: &'a Slot,
    pub launch: (Picos, Picos),
    pub start: Picos,
    pub end: Picos,
    /// The trip of the innermost enclosing `Repeat`.
    pub trip: Option<u64>,
}

impl Timeline {
    /// The length of the pass, from an idle machine.
    pub fn duration(&self) -> Picos {
        self.summary.cold
    }

    /// For how long collectives run beside kernels, outside any `Repeat`.
    pub fn hidden_traffic(&self) -> Picos {
        let collectives = self.slots.iter().filter(|slot| slot.lane == Lane::Collective);
        let traffic: Picos = collectives.map(|slot| slot.cost.total).sum();
        traffic - traffic.min(self.summary.queued - self.summary.compute)
    }

    /// Each slot, with the timeline of its body if it is a `Repeat`.
    pub fn levels<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = (&'a Slot, Option<&'a Self>)> {
        let mut bodies = self.bodies.iter();
        self.slots
            .iter()
            .map(move |slot| (slot, graph[slot.node].repeat().and_then(|_| bodies.next())))
    }

    /// Visits each slot that is not a `Repeat` once, with the number of times that it runs.
    pub fn visit<'a>(&'a self, graph: &'a Graph, runs: u64, visitor: &mut impl FnMut(&'a Graph, &'a Slot, u64)) {
        for (slot, body) in self.levels(graph) {
            match graph[slot.node].repeat().zip(body) {
                Some((repeat, body)) => body.visit(&repeat.body, runs.saturating_mul(repeat.count), visitor),
                None => visitor(graph, slot, runs),
            }
        }
    }

    /// How many runs [`Self::unroll`] would visit.
    pub fn unrolled_len(&self, graph: &Graph) -> u64 {
        let mut total = 0u64;
        self.visit(graph, 1, &mut |_, _, runs| total = total.saturating_add(runs));
        total
    }

    /// Visits every run of every node in the order of dispatch, for a pass that begins at `entry`.
    pub fn unroll<'a>(
        &'a self,
        graph: &'a Graph,
        entry: Clocks,
        trip: Option<u64>,
        visitor: &mut dyn FnMut(NodeRun<'a>),
    ) {
        for (slot, body) in self.levels(graph) {
            let node = &graph[slot.node];
            let (start, end) = (entry.at(slot.start), entry.at(slot.end));
            let launch = (entry.host + slot.launch.0, entry.host + slot.launch.1);
            let Some((repeat, body)) = node.repeat().zip(body) else {
                visitor(NodeRun {
                    graph,
                    node,
                    slot,
                    launch,
                    start,
                    end,
                    trip,
                });
                continue;
            };
            let mut clocks = Clocks {
                host: launch.0,
                device: start,
            };
            for trip in 0..if body.slots.is_empty() { 0 } else { repeat.count } {
                body.unroll(&repeat.body, clocks, Some(trip), visitor);
                clocks = body.summary.advance(clocks, 1);
            }
        }
    }
}
