//! Communication over a network of levels.

use smallvec::SmallVec;

use crate::cluster::Constant::*;
use crate::cluster::{Cluster, Constants, Level, Levels, Span, Unit, Wiring};
use crate::graph::CollectiveKind::{self, *};
use crate::units::Picos;

#[cfg(test)]
mod tests;

/// Setting up one copy between two devices.
const TRANSFER_LATENCY_SECONDS: f64 = 10e-6;
/// Each hop between nodes after the first. An all-reduce makes two for each doubling of the nodes, and gains about
/// 17 us by it on the Alps system (boeschf/nccl-benchmark-on-alps-2025).
const HOP_SECONDS: f64 = 8.5e-6;
/// An all-to-all sends to every peer at once, and starts as late as a ring of this many steps.
const ALL_TO_ALL_STEPS: f64 = 3.0;

/// One tensor over one link.
pub fn transfer_time(bytes: u64, bytes_per_second: f64) -> Picos {
    Picos::from_seconds(TRANSFER_LATENCY_SECONDS + bytes as f64 / bytes_per_second)
}

/// One collective, where `bytes` is the larger of a rank's input and output.
pub fn collective_time(kind: CollectiveKind, bytes: u64, span: Span, cluster: &Cluster) -> Picos {
    Fabric::of(cluster).time(kind, bytes, span)
}

/// How a collective travels between nodes. Within a node it is always a ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Algorithm {
    /// Each rank sends straight to those that need its data.
    Direct,
    /// One ring through every rank.
    Ring,
    /// A ring at each level, which carries only the shard that the level inside it leaves to a rank.
    Hierarchical,
    /// Two binary trees over the nodes, each with half of the shard: few hops, and some more bytes than a ring.
    Tree,
}

/// One collective.
#[derive(Debug, Clone, Copy)]
struct Traffic {
    kind: CollectiveKind,
    bytes: f64,
    ranks: f64,
}

impl Traffic {
    /// An all-reduce scatters, and then gathers.
    fn rounds(self) -> f64 {
        if self.kind == AllReduce { 2.0 } else { 1.0 }
    }

    /// The share of a member's bandwidth that it can use among so many members of one level.
    fn share_of(self, wiring: &Wiring, members: f64) -> f64 {
        match self.kind {
            _ if members <= 1.0 => 1.0,
            SendReceive => wiring.link_share(),
            AllToAll => wiring.group_share(members) / wiring.mean_hops(members),
            _ => wiring.group_share(members),
        }
    }
}

/// A level beyond the node that a collective passes through.
struct Crossing<'a> {
    level: &'a Level,
    /// What leaves a node passes the levels inside this one too, so it is the least of their rates.
    bandwidth: f64,
    /// How many groups of the level inside it hold a rank, in the whole cluster.
    parts: f64,
    /// How many of those meet in one group of this level.
    members: f64,
}

/// The cost of one part of the way.
#[derive(Debug, Clone, Copy, Default)]
struct Leg {
    latency: f64,
    /// Seconds to move the bytes.
    moving: f64,
}

/// A message reaches half of the sustained rate when its time on the wire is as long as the ramp.
fn ramped(wire: f64, ramp: f64) -> f64 {
    wire + (wire * ramp).sqrt()
}

/// The links of a cluster.
#[derive(Debug, Clone)]
pub struct Fabric<'a> {
    constants: &'a Constants,
    levels: Levels,
}

impl<'a> Fabric<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        Self {
            constants: &cluster.main().device.constants,
            levels: cluster.levels(),
        }
    }

    /// With another rate between nodes.
    pub fn with_network(mut self, bytes_per_second: Option<f64>) -> Self {
        self.levels[1].bandwidth = bytes_per_second.unwrap_or(self.levels[1].bandwidth);
        self
    }

    /// The time of the fastest algorithm. Latencies add up; the levels move their bytes side by side.
    pub fn time(&self, kind: CollectiveKind, bytes: u64, span: Span) -> Picos {
        self.fastest(kind, bytes, span, |inside, across| {
            self.constants.get(LinkLatency) + inside.latency + across.latency + inside.moving.max(across.moving)
        })
    }

    /// The time on the wire alone, at the full rate of the links.
    pub fn ideal_time(&self, kind: CollectiveKind, bytes: u64, span: Span) -> Picos {
        let constants = &Constants::from_fn(|constant| if constant.unit() == Unit::Micros { 0.0 } else { 1.0 });
        let levels = self.levels.clone();
        Fabric { constants, levels }.fastest(kind, bytes, span, |inside, across| inside.moving.max(across.moving))
    }

    fn fastest(&self, kind: CollectiveKind, bytes: u64, span: Span, seconds: impl Fn(Leg, Leg) -> f64) -> Picos {
        if span.ranks < 2 {
            return Picos::ZERO;
        }
        let traffic = Traffic {
            kind,
            bytes: bytes as f64,
            ranks: span.ranks as f64,
        };
        let nodes = span.nodes.clamp(1, span.ranks) as f64;
        let (inside, crossings) = (self.inside(traffic, nodes), self.crossings(span));
        let times = self
            .algorithms(kind, span)
            .iter()
            .map(|&algorithm| seconds(inside, self.across(traffic, algorithm, &crossings)));
        Picos::from_seconds(times.fold(f64::INFINITY, f64::min))
    }

    /// Those that the libraries offer.
    fn algorithms(&self, kind: CollectiveKind, span: Span) -> &'static [Algorithm] {
        use Algorithm::*;
        // XLA gathers along one axis after another. NCCL has a tree for it only with one rank in each node.
        let is_torus = matches!(self.levels[0].wiring, Wiring::Torus { .. });
        match kind {
            SendReceive | AllToAll => &[Direct],
            AllGather | ReduceScatter if span.nodes < span.ranks && !is_torus => &[Ring],
            AllGather | ReduceScatter | AllReduce => &[Hierarchical, Tree],
        }
    }

    fn inside(&self, traffic: Traffic, nodes: f64) -> Leg {
        let (get, local) = (|constant| self.constants.get(constant), traffic.ranks / nodes);
        let node = &self.levels[0];
        let wire = traffic.bytes / (node.bandwidth * traffic.share_of(&node.wiring, local));
        // Beyond eight ranks, libraries leave one ring for trees or for the axes of a torus.
        let ring = (local - 1.0).min(7.0 * (local / 4.0).log2().max(1.0));
        let share = (local - 1.0) / local;
        let (steps, moved) = match traffic.kind {
            SendReceive if nodes > 1.0 => return Leg::default(),
            SendReceive => {
                return Leg {
                    latency: 0.0,
                    moving: wire / get(SendFraction),
                };
            }
            // A switch that adds takes part of the traffic off the links.
            AllReduce if node.wiring == Wiring::Switch => {
                let gain = get(SwitchFactor).powf((local.log2() - 2.0).clamp(0.0, 1.0));
                (2.0 * ring, 2.0 * share / gain)
            }
            AllToAll => (ALL_TO_ALL_STEPS, share / nodes),
            AllReduce | AllGather | ReduceScatter => (traffic.rounds() * ring, traffic.rounds() * share),
        };
        let (from, to, way) = match local.log2() {
            doublings @ ..2.0 => (PairFraction, QuadFraction, doublings - 1.0),
            doublings => (QuadFraction, OctetFraction, doublings - 2.0),
        };
        let fraction = get(from) * (get(to) / get(from)).powf(way.clamp(0.0, 1.0));
        Leg {
            latency: steps * get(LinkStep),
            moving: ramped(moved * wire / fraction, get(LinkRamp)),
        }
    }

    fn crossings(&self, span: Span) -> SmallVec<[Crossing<'_>; 2]> {
        let node = &self.levels[0];
        let mut bandwidth = if node.size > 1 { node.bandwidth } else { f64::INFINITY };
        let mut parts = span.nodes.clamp(1, span.ranks);
        let mut crossings = SmallVec::new();
        for level in &self.levels[1..] {
            if parts == 1 {
                break;
            }
            let groups = span.racks((level.size / node.size).max(1)).clamp(1, parts);
            bandwidth = bandwidth.min(level.bandwidth);
            crossings.push(Crossing {
                level,
                bandwidth,
                parts: parts as f64,
                members: parts as f64 / groups as f64,
            });
            parts = groups;
        }
        crossings
    }

    fn across(&self, traffic: Traffic, algorithm: Algorithm, crossings: &[Crossing<'_>]) -> Leg {
        let (get, rounds) = (|constant| self.constants.get(constant), traffic.rounds());
        let (mut direct_hops, mut network_hops, mut moving) = (0.0, 0.0, 0.0_f64);
        for &Crossing {
            level,
            bandwidth,
            parts,
            members,
        } in crossings
        {
            // A group has the ports of its own ranks only: the other ranks there are in groups just as busy.
            let ports = traffic.ranks / parts;
            // A level carries all that leaves a part, however far it goes.
            let abroad = (parts - 1.0) / parts;
            let (hops, moved) = match algorithm {
                Algorithm::Direct if traffic.kind == SendReceive => (members.log2(), 1.0),
                Algorithm::Direct => (members.log2(), abroad),
                Algorithm::Ring => (parts - parts / members, (traffic.ranks - 1.0) / traffic.ranks / ports),
                Algorithm::Hierarchical => (members - 1.0, abroad / ports),
                Algorithm::Tree => (members.log2(), if parts > 2.0 { 1.0 } else { abroad } / ports),
            };
            let ramp = if level.is_direct() {
                direct_hops += hops;
                get(LinkRamp).min(get(NetworkRamp))
            } else {
                network_hops += hops;
                get(NetworkRamp)
            };
            let rate = bandwidth * traffic.share_of(&level.wiring, members) * get(NetworkFraction);
            let ramp = if traffic.kind == SendReceive { 0.0 } else { ramp };
            moving = moving.max(rounds * ramped(moved * traffic.bytes / rate, ramp));
        }
        let network_latency = match network_hops {
            0.0 => 0.0,
            hops => get(NetworkLatency) + (hops - 1.0).max(0.0) * HOP_SECONDS,
        };
        Leg {
            latency: rounds * (direct_hops * get(LinkStep) + network_latency),
            moving,
        }
    }
}
