//! Devices, the links between them, and where their descriptions come from.

mod builder;
pub mod catalogue;
mod constants;
mod device;
mod entry;
mod file;
mod host;
pub mod instances;
mod level;
mod local;
mod mesh;
mod network;
mod overrides;
mod pool;
mod prices;
mod relatives;
mod spec;
mod tensorflow;

use std::sync::Arc;

pub use builder::{ClusterBuilder, DeviceSpec};
pub use constants::{Constant, Constants, Measured, Unit};
pub use device::{Area, Device, DeviceKind};
pub use entry::DeviceEntry;
pub use file::ClusterFile;
pub(crate) use host::Host;
pub use level::{Level, NetworkLevel, Wiring};
pub use mesh::{Mesh, Peers, Span, least_common_multiple};
pub use network::{Levels, Network};
pub use overrides::Overrides;
pub use pool::{Pool, Route};
pub use prices::Prices;
pub use relatives::{Evidence, median, usual_spread};
pub use spec::{resized, split_count, unknown_hardware};
pub use tensorflow::DeviceName;

use crate::error::{Result, ensure};
use crate::graph::Guesses;
use crate::units::show;

pub const MOST_DEVICES: u64 = 1 << 24;

/// Some devices of one kind.
#[derive(Debug, Clone)]
pub struct Member {
    pub device: Arc<Device>,
    pub count: u64,
}

/// Devices and the network between them. [`Cluster::builder`] makes one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Cluster {
    /// Never empty.
    pub(crate) members: Vec<Member>,
    /// What the user said about the network. The rest comes from the main device.
    pub(crate) network: Network,
    /// What was assumed in describing it.
    pub(crate) guesses: Guesses,
    /// About the flags that changed it.
    pub(crate) warnings: Vec<String>,
    /// The cloud's type that it is rented as.
    pub(crate) instance: Option<&'static instances::Instance>,
}

fn check_count(count: u64) -> Result<u64> {
    ensure!(
        (1..=MOST_DEVICES).contains(&count),
        "a cluster cannot have {count} devices",
        help("give a count from 1 to {}", show::grouped(MOST_DEVICES))
    );
    Ok(count)
}

/// For rates that come from code, which no parser has seen.
fn check_rate(key: &str, rate: f64) -> Result<()> {
    ensure!(
        rate >= 1.0 && rate.is_finite(),
        "`{key}` is {rate}",
        help("give a finite rate above zero")
    );
    Ok(())
}

impl Cluster {
    pub(crate) fn of(device: Device) -> Self {
        let device = Arc::new(device);
        Self::new(vec![Member { device, count: 1 }], Network::default())
    }

    fn new(members: Vec<Member>, network: Network) -> Self {
        let mut guesses = Guesses::default();
        for Member { device, .. } in &members {
            if let Some(caveat) = &device.entry.caveat {
                guesses.add(&device.name, caveat);
            }
        }
        Self {
            members,
            network,
            guesses,
            warnings: Vec::new(),
            instance: None,
        }
    }

    /// The member that gets every node which is placed nowhere else: the first accelerator, or else the first CPU.
    pub(crate) fn main_index(&self) -> usize {
        if self.members.len() == 1 {
            return 0;
        }
        let rank = |member: &Member| {
            let ordinal = DeviceName::parse(&member.device.name).map_or(0, |name| name.index);
            (member.device.kind == DeviceKind::Cpu, ordinal)
        };
        (0..self.members.len())
            .min_by_key(|&index| rank(&self.members[index]))
            .unwrap_or(0)
    }

    pub(crate) fn main(&self) -> &Member {
        &self.members[self.main_index()]
    }
}
