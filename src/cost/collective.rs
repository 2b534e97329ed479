//! Communication over a two-level network.

use crate::cluster::{Cluster, Span};
use crate::graph::CollectiveKind;
use crate::units::Picos;

/// Setting up one copy between two devices.
const TRANSFER_LATENCY_SECONDS: f64 = 10e-6;

/// One tensor over one link.
pub fn transfer_time(bytes: u64, bytes_per_second: f64) -> Picos {
    Picos::from_seconds(TRANSFER_LATENCY_SECONDS + bytes as f64 / bytes_per_second)
}

/// One collective, where `bytes` is the larger of a rank's input and output.
pub fn collective_time(kind: CollectiveKind, bytes: u64, span: Span, cluster: &Cluster) -> Picos {
    if span.ranks < 2 {
        return Picos::ZERO;
    }
    let (ranks, nodes, bytes) = (span.ranks as f64, span.nodes as f64, bytes as f64);
    let rounds = if kind == CollectiveKind::AllReduce { 2.0 } else { 1.0 };
    let moved = if kind == CollectiveKind::SendReceive { bytes } else { rounds * bytes * (ranks - 1.0) / ranks };
    let inside = moved / (0.8 * cluster.intra_node());
    let across = match kind {
        _ if span.nodes == 1 => 0.0,
        CollectiveKind::SendReceive => bytes / cluster.inter_node(),
        CollectiveKind::AllToAll => bytes * (nodes - 1.0) / nodes / cluster.inter_node(),
        _ => moved / (cluster.inter_node() * ranks / nodes),
    };
    Picos::from_seconds(TRANSFER_LATENCY_SECONDS * (1.0 + 2.0 * nodes.log2()) + inside.max(across))
}
