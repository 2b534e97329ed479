//! Communication over a two-level network.

use crate::cluster::Constant::*;
use crate::cluster::{Cluster, Constants, Span, Unit};
use crate::graph::CollectiveKind;
use crate::units::Picos;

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

/// The links of a cluster. Rates are for each device, in one direction.
#[derive(Debug, Clone, Copy)]
pub struct Fabric<'a> {
    pub constants: &'a Constants,
    pub intra_node: f64,
    pub inter_node: f64,
}

/// The cost of one level of the network.
#[derive(Debug, Clone, Copy, Default)]
struct Leg {
    latency: f64,
    /// Seconds on the wire at the sustained rate.
    wire: f64,
    /// A message reaches half of that rate when its time on the wire is this long.
    ramp: f64,
}

impl Leg {
    fn moving(self) -> f64 {
        self.wire + (self.wire * self.ramp).sqrt()
    }
}

impl<'a> Fabric<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let constants = &cluster.main().device.constants;
        Self {
            constants,
            intra_node: cluster.intra_node(),
            inter_node: cluster.inter_node(),
        }
    }

    /// Latencies add up; the two levels move their bytes side by side.
    pub fn time(&self, kind: CollectiveKind, bytes: u64, span: Span) -> Picos {
        if span.ranks < 2 {
            return Picos::ZERO;
        }
        let (ranks, nodes, bytes) = (span.ranks as f64, span.nodes.clamp(1, span.ranks) as f64, bytes as f64);
        let inside = self.inside(kind, bytes, ranks, nodes);
        let across = if nodes > 1.0 {
            self.across(kind, bytes, ranks, nodes)
        } else {
            Leg::default()
        };
        let latency = self.constants.get(LinkLatency) + inside.latency + across.latency;
        Picos::from_seconds(latency + inside.moving().max(across.moving()))
    }

    /// The time on the wire alone, at the full rate of the links.
    pub fn ideal_time(&self, kind: CollectiveKind, bytes: u64, span: Span) -> Picos {
        let constants = &Constants::from_fn(|constant| if constant.unit() == Unit::Micros { 0.0 } else { 1.0 });
        let ideal = Fabric { constants, ..*self };
        ideal.time(kind, bytes, span) - ideal.time(kind, 0, span)
    }

    fn inside(&self, kind: CollectiveKind, bytes: f64, ranks: f64, nodes: f64) -> Leg {
        let (get, local) = (|constant| self.constants.get(constant), ranks / nodes);
        // Beyond eight ranks, libraries leave one ring for trees or for the axes of a torus.
        let ring = (local - 1.0).min(7.0 * (local / 4.0).log2().max(1.0));
        let share = (local - 1.0) / local;
        let (steps, moved) = match kind {
            CollectiveKind::SendReceive if nodes > 1.0 => return Leg::default(),
            CollectiveKind::SendReceive => {
                return Leg {
                    wire: bytes / (self.intra_node * get(SendFraction)),
                    ..Leg::default()
                };
            }
            // A switch that adds takes part of the traffic off the links.
            CollectiveKind::AllReduce => (
                2.0 * ring,
                2.0 * share / get(SwitchFactor).powf((local.log2() - 2.0).clamp(0.0, 1.0)),
            ),
            CollectiveKind::AllToAll => (ALL_TO_ALL_STEPS, share / nodes),
            CollectiveKind::AllGather | CollectiveKind::ReduceScatter => (ring, share),
        };
        let (from, to, way) = match local.log2() {
            doublings @ ..2.0 => (PairFraction, QuadFraction, doublings - 1.0),
            doublings => (QuadFraction, OctetFraction, doublings - 2.0),
        };
        let fraction = get(from) * (get(to) / get(from)).powf(way.clamp(0.0, 1.0));
        Leg {
            latency: steps * get(LinkStep),
            wire: moved * bytes / (self.intra_node * fraction),
            ramp: get(LinkRamp),
        }
    }

    fn across(&self, kind: CollectiveKind, bytes: f64, ranks: f64, nodes: f64) -> Leg {
        let get = |constant| self.constants.get(constant);
        // A group has the network ports of its own ranks only: the node's other ranks are in groups just as busy.
        let (ports, abroad) = (ranks / nodes, (nodes - 1.0) / nodes);
        let (rounds, hops, moved) = match kind {
            CollectiveKind::SendReceive => (1.0, 1.0, 1.0),
            CollectiveKind::AllReduce => (2.0, nodes.log2(), abroad / ports),
            CollectiveKind::AllToAll => (1.0, nodes.log2(), abroad),
            // One ring passes through every rank.
            CollectiveKind::AllGather | CollectiveKind::ReduceScatter => {
                (1.0, nodes - 1.0, (ranks - 1.0) / ranks / ports)
            }
        };
        Leg {
            latency: rounds * (get(NetworkLatency) + (hops - 1.0) * HOP_SECONDS),
            wire: rounds * moved * bytes / (self.inter_node * get(NetworkFraction)),
            ramp: if kind == CollectiveKind::SendReceive {
                0.0
            } else {
                rounds * get(NetworkRamp)
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use CollectiveKind::*;

    use super::*;

    /// Links of 100 and 10 GB/s at their full rate, with latencies of 5, 1 and 20 us.
    fn micros(kind: CollectiveKind, bytes: u64, ranks: u64, nodes: u64) -> f64 {
        let constants = Constants::from_fn(|constant| match constant {
            LinkLatency => 5.0,
            NetworkLatency => 20.0,
            LinkRamp | NetworkRamp => 0.0,
            _ => 1.0,
        });
        let fabric = Fabric {
            constants: &constants,
            intra_node: 100e9,
            inter_node: 10e9,
        };
        (fabric.time(kind, bytes, Span { ranks, nodes }).seconds() * 1e9).round() / 1e3
    }

    #[test]
    fn worked_examples() {
        let bytes = 80_000_000;
        assert_eq!(micros(AllReduce, bytes, 1, 1), 0.0);
        assert_eq!(micros(AllReduce, bytes, 8, 1), 5.0 + 14.0 + 1400.0);
        assert_eq!(micros(AllGather, bytes, 4, 1), 5.0 + 3.0 + 600.0);
        assert_eq!(micros(SendReceive, bytes, 2, 1), 5.0 + 800.0);
        assert_eq!(micros(SendReceive, bytes, 2, 2), 5.0 + 20.0 + 8000.0);
        // Half of the buffer leaves each node twice, through eight ports or through one.
        assert_eq!(micros(AllReduce, bytes, 16, 2), 5.0 + 14.0 + 40.0 + 1400.0);
        assert_eq!(micros(AllReduce, bytes, 2, 2), 5.0 + 40.0 + 8000.0);
        assert_eq!(micros(AllToAll, bytes, 32, 4), 5.0 + 3.0 + 28.5 + 6000.0);
    }

    #[test]
    fn more_bytes_or_more_nodes_never_take_less() {
        let cluster = Cluster::from_spec("h100-sxm").unwrap();
        for kind in [AllReduce, AllGather, ReduceScatter, AllToAll, SendReceive] {
            for per_node in [1, 2, 3, 8] {
                let time = |bytes, nodes| {
                    collective_time(
                        kind,
                        bytes,
                        Span {
                            ranks: nodes * per_node,
                            nodes,
                        },
                        &cluster,
                    )
                };
                for (bytes, nodes) in (0..34).flat_map(|size| (0..14).map(move |count| (1 << size, 1 << count))) {
                    assert!(
                        time(bytes, nodes) <= time(2 * bytes, nodes).min(time(bytes, 2 * nodes)),
                        "{kind} {bytes} {nodes}"
                    );
                }
            }
        }
    }
}
