use proptest::prelude::*;

use super::*;
use crate::cluster::{DeviceSpec, NetworkLevel};
use crate::testing::random::seeded;

const KINDS: [CollectiveKind; 5] = [AllReduce, AllGather, ReduceScatter, AllToAll, SendReceive];

/// Switched levels of these sizes and rates in GB/s, which are fully reached, with latencies of 5, 1 and 20 us.
fn micros_on(levels: &[(u64, f64)], kind: CollectiveKind, bytes: u64, span: Span) -> f64 {
    let constants = &Constants::from_fn(|constant| match constant {
        LinkLatency => 5.0,
        NetworkLatency => 20.0,
        LinkRamp | NetworkRamp => 0.0,
        _ => 1.0,
    });
    let level = |&(size, gigabytes): &(u64, f64)| Level {
        size,
        bandwidth: gigabytes * 1e9,
        wiring: Wiring::Switch,
    };
    let levels = levels.iter().map(level).collect();
    (Fabric { constants, levels }.time(kind, bytes, span).seconds() * 1e9).round() / 1e3
}

fn micros(kind: CollectiveKind, bytes: u64, ranks: u64, nodes: u64) -> f64 {
    micros_on(
        &[(8, 100.0), (Level::UNBOUNDED, 10.0)],
        kind,
        bytes,
        Span::new(ranks, nodes),
    )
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
fn a_small_message_takes_the_tree_and_a_large_one_the_ring() {
    assert_eq!(micros(AllReduce, 80_000, 8, 8), 5.0 + 2.0 * (20.0 + 2.0 * 8.5) + 16.0);
    assert_eq!(
        micros(AllReduce, 80_000_000, 8, 8),
        5.0 + 2.0 * (20.0 + 6.0 * 8.5) + 14_000.0
    );
}

#[test]
fn only_what_leaves_a_rack_feels_the_spine() {
    let levels = [(8, 100.0), (32, 10.0), (Level::UNBOUNDED, 1.0)];
    let (bytes, rack, two_racks) = (80_000_000, Span::new(32, 4), Span::new(64, 8));
    assert_eq!(
        micros_on(&levels, AllToAll, bytes, rack),
        micros(AllToAll, bytes, 32, 4)
    );
    // Half of each rank's buffer goes to the other rack.
    assert_eq!(
        micros_on(&levels, AllToAll, bytes, two_racks),
        5.0 + 3.0 + 37.0 + 40_000.0
    );
    // Half of a 32nd, twice.
    assert_eq!(
        micros_on(&levels, AllReduce, bytes, two_racks),
        5.0 + 14.0 + 74.0 + 2500.0
    );
}

#[test]
fn mi300x_reaches_the_published_bus_bandwidths() {
    let cluster = Cluster::from_spec("8xmi300x").unwrap();
    for (ranks, published) in [(2, 47.7e9), (8, 312.9e9)] {
        let seconds = collective_time(AllReduce, 1 << 32, Span::new(ranks, 1), &cluster).seconds();
        let bus = (1u64 << 33) as f64 * (ranks - 1) as f64 / ranks as f64 / seconds;
        assert!((bus / published - 1.0).abs() < 0.05, "{ranks}: {bus}");
    }
}

#[test]
fn more_bytes_or_more_nodes_never_take_less() {
    let cluster = Cluster::from_spec("h100-sxm").unwrap();
    for kind in KINDS {
        for per_node in [1, 2, 3, 8] {
            let time = |bytes, nodes| {
                let ranks = nodes * per_node;
                collective_time(kind, bytes, Span::new(ranks, nodes), &cluster)
            };
            for (bytes, nodes) in (0..34).flat_map(|size| (0..14).map(move |count| (1 << size, 1 << count))) {
                let least = time(2 * bytes, nodes).min(time(bytes, 2 * nodes));
                assert!(time(bytes, nodes) <= least, "{kind} {bytes} {nodes}");
            }
        }
    }
}

/// A level that joins `members` groups of the one inside it.
#[derive(Debug, Clone, Copy)]
struct Drawn {
    members: u64,
    bandwidth: f64,
    topology: u8,
}

fn networks() -> impl Strategy<Value = Vec<Drawn>> {
    let level = (2..=8u64, 8.0..12.0, 0..3u8).prop_map(|(members, exponent, topology)| Drawn {
        members,
        bandwidth: 10f64.powf(exponent),
        topology,
    });
    prop::collection::vec(level, 1..=4)
}

fn devices() -> impl Strategy<Value = &'static str> {
    prop::sample::select(&["h100-sxm", "a100-sxm-80gb", "b200-sxm", "l40s", "mi300x", "tpu-v5p"][..])
}

/// The cluster that fills the network, and the span of all its devices.
fn fill(device: &str, network: &[Drawn]) -> (Cluster, Span) {
    let (mut builder, mut size) = (Cluster::builder(), 1);
    for level in network {
        size *= level.members;
        builder = builder.level(match level.topology {
            0 => NetworkLevel::switch(size, level.bandwidth),
            1 => NetworkLevel::mesh(size, level.bandwidth),
            _ => NetworkLevel::torus(&[level.members], level.bandwidth),
        });
    }
    let cluster = builder
        .device(DeviceSpec::catalogue(device).count(size))
        .build()
        .unwrap();
    (cluster, Span::new(size, size / network[0].members))
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_transfer_beats_a_link_on_its_path(device in devices(), network in networks(), bytes in 1..1u64 << 36) {
        let (cluster, span) = fill(device, &network);
        let mut inner = 1.0;
        for level in &network {
            // What must leave one group of the level inside, through the ports of all its devices.
            let (bytes, ranks, cut) = (bytes as f64, span.ranks as f64, inner * level.bandwidth);
            let is_within_a_node = inner == 1.0 && network.len() > 1;
            let abroad = 1.0 - inner / if is_within_a_node { level.members as f64 } else { ranks };
            for kind in [AllReduce, AllGather, ReduceScatter, AllToAll] {
                let least = match kind {
                    AllReduce => 2.0 * abroad * bytes,
                    AllToAll if is_within_a_node => (level.members - 1) as f64 / ranks * bytes,
                    AllToAll => inner * abroad * bytes,
                    _ => abroad * bytes,
                } / cut;
                let fabric = Fabric::of(&cluster);
                let ideal = fabric.ideal_time(kind, bytes as u64, span);
                prop_assert!(ideal.seconds() + 1e-12 >= least * (1.0 - 1e-9), "{kind}");
                prop_assert!(fabric.time(kind, bytes as u64, span) >= ideal, "{kind}");
            }
            inner *= level.members as f64;
        }
    }

    #[test]
    fn a_faster_link_never_slows_a_collective(
        device in devices(),
        network in networks(),
        which in any::<prop::sample::Index>(),
        factor in 1.0..20.0,
        doublings in 0..36u32,
    ) {
        let mut faster = network.clone();
        which.get_mut(&mut faster).bandwidth *= factor;
        let ((slow, span), (fast, _)) = (fill(device, &network), fill(device, &faster));
        for kind in KINDS {
            let time = |cluster| collective_time(kind, 1u64 << doublings, span, cluster);
            prop_assert!(time(&fast) <= time(&slow), "{kind}");
        }
    }
}
