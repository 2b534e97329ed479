//! Clusters built in code.

use super::file::NetworkEntry;
use super::{Cluster, ClusterFile, DeviceEntry, DeviceKind, NetworkLevel};
use crate::error::Result;
use crate::graph::DType;
use crate::units::{ByteRate, ByteSize, FlopRate};

/// Some devices of one kind, for a [`ClusterBuilder`]. Each method replaces what the catalogue says.
#[derive(Debug, Clone)]
#[must_use]
pub struct DeviceSpec(DeviceEntry);

impl DeviceSpec {
    /// One device of the catalogue, by the name that `dryfit devices` lists.
    pub fn catalogue(name: &str) -> Self {
        Self(DeviceEntry {
            base: Some(name.to_owned()),
            ..DeviceEntry::default()
        })
    }

    /// One device of your own. It needs [`flops_per_second`](Self::flops_per_second) for at least one type, and
    /// [`bytes_per_second`](Self::bytes_per_second).
    pub fn new(name: &str, kind: DeviceKind) -> Self {
        let entry = DeviceEntry {
            kind: Some(kind),
            ..DeviceEntry::default()
        };
        Self(entry).name(name)
    }

    /// What reports call it. A TensorFlow device name, such as `/device:GPU:0`, receives the nodes placed on it.
    pub fn name(mut self, name: &str) -> Self {
        self.0.name = Some(name.to_owned());
        self
    }

    /// How many there are.
    pub fn count(mut self, count: u64) -> Self {
        self.0.count = Some(count);
        self
    }

    /// The size of its working memory. If that is unknown, nothing is rejected.
    pub fn capacity_bytes(mut self, bytes: u64) -> Self {
        self.0.memory = Some(ByteSize(bytes));
        self
    }

    /// The data sheet's bandwidth to that memory.
    pub fn bytes_per_second(mut self, rate: f64) -> Self {
        self.0.bandwidth = Some(ByteRate(rate));
        self
    }

    /// The data sheet's dense peak in one type.
    pub fn flops_per_second(mut self, dtype: DType, rate: f64) -> Self {
        self.0.peak.get_or_insert_default().insert(dtype, FlopRate(rate));
        self
    }

    /// The rent of one device.
    pub fn dollars_per_hour(mut self, dollars: f64) -> Self {
        self.0.price_per_hour = Some(dollars);
        self
    }

    /// The memory of each machine that holds these devices.
    pub fn host_capacity_bytes(mut self, bytes: u64) -> Self {
        self.0.host.get_or_insert_default().memory = Some(ByteSize(bytes));
        self
    }
}

/// Builds a [`Cluster`] under the rules of a cluster file.
///
/// ```
/// use dryfit::{Cluster, DeviceSpec, NetworkLevel};
///
/// let cluster = Cluster::builder()
///     .device(DeviceSpec::catalogue("h100-sxm").count(64).dollars_per_hour(2.0))
///     .level(NetworkLevel::switch(8, 450e9))
///     .level(NetworkLevel::switch(32, 50e9))
///     .level(NetworkLevel::outermost(12.5e9))
///     .build()?;
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
#[non_exhaustive]
pub struct ClusterBuilder {
    devices: Vec<DeviceEntry>,
    levels: Vec<NetworkLevel>,
}

impl Cluster {
    /// Starts a cluster with no devices.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }
}

impl ClusterBuilder {
    /// Adds a kind of device. The first that is no CPU runs whatever asks for no other.
    pub fn device(mut self, device: DeviceSpec) -> Self {
        self.devices.push(device.0);
        self
    }

    /// Adds a level around those before it. Without any, the devices have their usual nodes and network.
    pub fn level(mut self, level: NetworkLevel) -> Self {
        self.levels.push(level);
        self
    }

    /// Fails on an unknown device, a missing or impossible figure, or levels that do not nest.
    pub fn build(self) -> Result<Cluster> {
        let file = ClusterFile {
            format: None,
            device: self.devices,
            network: Some(NetworkEntry {
                level: self.levels,
                ..NetworkEntry::default()
            }),
        };
        file.into_cluster()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mine(bandwidth: f64) -> DeviceSpec {
        let device = DeviceSpec::new("mine", DeviceKind::Gpu).flops_per_second(DType::Bf16, 1e15);
        device.bytes_per_second(bandwidth).capacity_bytes(1 << 30).count(64)
    }

    #[test]
    fn code_and_file_describe_the_same_cluster() {
        let built = Cluster::builder()
            .device(mine(2e12))
            .level(NetworkLevel::torus(&[4, 4], 1e11));
        let text = "[[device]]\nname = 'mine'\nkind = 'gpu'\ncount = 64\nmemory = '1 GiB'\nbandwidth = '2 TB/s'\n\
                    peak = { bf16 = '1 PFLOP/s' }\n\
                    [[network.level]]\nbandwidth = '100 GB/s'\ntopology = 'torus'\ndims = [4, 4]";
        let read = Cluster::from_document(&crate::files::from_toml(text).unwrap()).unwrap();
        let built = built.build().unwrap();
        assert_eq!(
            (&built.main().device, built.levels()),
            (&read.main().device, read.levels())
        );
        assert_eq!(built.per_node(), 16);
    }

    #[test]
    fn impossible_rates_are_refused() {
        for rate in [0.0, -1.0, f64::NAN, f64::INFINITY] {
            assert!(Cluster::builder().device(mine(rate)).build().is_err());
            assert!(
                Cluster::builder()
                    .device(mine(1e9).flops_per_second(DType::Fp32, rate))
                    .build()
                    .is_err()
            );
            assert!(
                Cluster::builder()
                    .device(mine(1e9))
                    .level(NetworkLevel::outermost(rate))
                    .build()
                    .is_err()
            );
        }
    }
}
