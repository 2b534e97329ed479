//! Cluster files. The catalogue is one too.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::device::MemoryType;
use super::tensorflow::Properties;
use super::{
    Area, Cluster, Constant, Device, DeviceKind, DeviceName, Evidence, Measured, Member, Network, catalogue,
    check_count, constants,
};
use crate::error::{Error, Located, Result, ensure, error};
use crate::files;
use crate::graph::{DType, Guesses};
use crate::units::{ByteRate, ByteSize, FlopRate, Share};

/// Devices, and the network between them.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterFile {
    /// The version of this format.
    pub format: Option<u64>,
    pub device: Vec<DeviceEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkEntry>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkEntry {
    /// Devices in one node.
    per_node: Option<u64>,
    /// Between the devices of a node, for each device and direction.
    intra_node: Option<ByteRate>,
    /// Between nodes, for each device and direction.
    inter_node: Option<ByteRate>,
}

/// Declares the keys of a device once: each is optional, and falls back to the base's.
macro_rules! device_entry {
    ($($(#[$doc:meta])* $key:ident: $type:ty,)+) => {
        /// One kind of device.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct DeviceEntry {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $key: Option<$type>,)+
        }

        impl DeviceEntry {
            pub(super) fn or(self, base: Self) -> Self {
                Self { $($key: self.$key.or(base.$key),)+ }
            }
        }
    };
}

device_entry! {
    /// A TensorFlow device name here receives the nodes that are placed on it.
    name: String,
    /// The catalogue entry to start from.
    base: String,
    count: u64,
    kind: DeviceKind,
    /// GPUs of one family run the same kernels, so a measured one lends its constants to the others.
    family: String,
    /// Working memory. Absent or 0, with no base: unknown.
    memory: ByteSize,
    /// What the driver takes before the first tensor.
    driver_memory: ByteSize,
    memory_type: MemoryType,
    /// Whether error correction is on, which costs GDDR some of its bandwidth. Absent: it is.
    ecc: bool,
    bandwidth: ByteRate,
    /// Dense peaks by type.
    peak: BTreeMap<DType, FlopRate>,
    /// Streaming multiprocessors, compute units or CPU cores.
    cores: u64,
    /// The last-level cache.
    cache: ByteSize,
    watts: f64,
    /// To the other devices of its node, in one direction.
    link: ByteRate,
    /// To the host's memory, in one direction.
    host_link: ByteRate,
    /// How the links are wired, when not through a switch.
    topology: String,
    /// Devices in its usual node.
    per_node: u64,
    /// The usual rate between nodes, for each device and direction.
    network: ByteRate,
    /// Dollars.
    price_per_hour: f64,
    /// When the price was looked up. A dated price is listed as a guess.
    price_date: String,
    /// Op names as the model file spells them. The rest fall back to the host.
    supported_ops: Vec<String>,
    /// The host works in this device's memory, so falling back copies nothing.
    shared_memory: bool,
    area: Vec<Area>,
    /// TensorFlow's `DeviceProperties`, instead of `peak`, `bandwidth` and `memory`.
    tensorflow: Properties,
    /// How the driver's name for it ends, by which `host` recognises it.
    reports_as: Vec<String>,
    /// Where the figures come from.
    source: String,
    /// Keys whose values are not confirmed by a source.
    unconfirmed: Vec<String>,
    /// The constants that `dryfit calibrate` found.
    fitted: BTreeMap<String, f64>,
    /// By kind of kernel, how far nine in ten measured times lay from their prediction.
    spread: BTreeMap<Measured, Share>,
}

impl Cluster {
    /// The cluster that a parsed cluster file describes. It touches no file system.
    pub fn from_document(document: &Value) -> Result<Self> {
        ClusterFile::from_document(document)?.into_cluster()
    }
}

impl ClusterFile {
    fn from_document(document: &Value) -> Result<Self> {
        files::check_format(document)?;
        ensure!(
            !document["device"].is_object(),
            "`device` must be a list",
            help("write [[device]], with double brackets")
        );
        files::from_json(document)
    }

    pub fn of(entry: DeviceEntry) -> Self {
        Self {
            format: Some(1),
            device: vec![entry],
            network: None,
        }
    }

    /// A file that describes `cluster` in full, with no `base`.
    pub fn describing(cluster: &Cluster) -> Self {
        let entry = |member: &Member| DeviceEntry {
            count: (member.count > 1).then_some(member.count),
            ..member.device.entry.clone()
        };
        let Network {
            per_node,
            intra_node,
            inter_node,
        } = cluster.network;
        let network = NetworkEntry {
            per_node,
            intra_node: intra_node.map(ByteRate),
            inter_node: inter_node.map(ByteRate),
        };
        let network = (cluster.network != Network::default()).then_some(network);
        Self {
            format: Some(1),
            device: cluster.members.iter().map(entry).collect(),
            network,
        }
    }

    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(Error::new)
    }

    pub fn into_cluster(self) -> Result<Cluster> {
        ensure!(
            (1..=1024).contains(&self.device.len()),
            "a cluster file needs from 1 to 1,024 [[device]] tables",
            help("`dryfit devices t4` prints an example")
        );
        let mut members: Vec<Member> = Vec::new();
        let given = self.network.unwrap_or_default();
        for (index, mut entry) in self.device.into_iter().enumerate() {
            // Links at another rate are not those that the base was measured with.
            let usual = entry.base.as_deref().and_then(|base| catalogue::entry(base).ok()?.link);
            entry.link = entry.link.or(given.intra_node.filter(|&rate| Some(rate) != usual));
            let place = || format!("device[{index}]");
            let count = check_count(entry.count.unwrap_or(1)).at(place)?;
            let device = entry.into_device().at(place)?;
            ensure!(
                members.iter().all(|member| member.device.name != device.name),
                "two devices are named `{}`",
                device.name,
                help("give each its own name, or use `count`")
            );
            members.push(Member {
                device: Arc::new(device),
                count,
            });
        }
        ensure!(
            given.per_node != Some(0),
            "`network.per_node` is 0",
            help("a node holds at least one device")
        );
        let rate = |rate: Option<ByteRate>| rate.map(|rate| rate.0);
        let network = Network {
            per_node: given.per_node,
            intra_node: rate(given.intra_node),
            inter_node: rate(given.inter_node),
        };
        Ok(Cluster {
            members,
            network,
            guesses: Guesses::default(),
        })
    }
}

impl DeviceEntry {
    /// Fills in what the base knows. Whatever this entry sets is the user's word, and no longer a guess.
    fn merged(mut self) -> Result<Self> {
        let Some(name) = self.base.take() else { return Ok(self) };
        let mut base = catalogue::entry(&name).at(|| "`base`")?;
        let own = serde_json::to_value(&self).map_err(Error::new)?;
        if let Some(keys) = &mut base.unconfirmed {
            keys.retain(|key| own.pointer(&format!("/{}", key.replace('.', "/"))).is_none());
        }
        if self.price_per_hour.is_some() {
            base.price_date = None;
        }
        // The table stands for these keys, so they count as given.
        if let Some(properties) = &self.tensorflow {
            (base.kind, base.peak, base.bandwidth) = (None, None, None);
            base.memory = base.memory.filter(|_| properties.memory_size == 0);
        }
        self.inherit_measurements(&mut base);
        let mut peaks = base.peak.take().unwrap_or_default();
        peaks.extend(self.peak.take().unwrap_or_default());
        Ok(Self {
            peak: Some(peaks),
            ..self.or(base)
        })
    }

    /// Measurements hold for the hardware that they were made on. With another data sheet, the base is only a relative.
    fn inherit_measurements(&mut self, base: &mut Self) {
        let has_peak = self.peak.is_some() || self.tensorflow.is_some();
        if has_peak || self.bandwidth.is_some() || self.watts.is_some() || self.cores.is_some() {
            (base.fitted, base.spread) = (None, None);
        }
        if has_peak {
            base.watts = None;
        }
        if self.link.is_some() {
            for constant in Constant::ALL.iter().filter(|constant| constant.is_of_links()) {
                base.fitted.as_mut().map(|fitted| fitted.remove(constant.key()));
            }
            base.spread.as_mut().map(|spread| spread.remove(&Measured::Collective));
        }
        if let Some(inherited) = &mut base.fitted {
            inherited.extend(self.fitted.take().unwrap_or_default());
        }
    }

    pub fn into_device(self) -> Result<Device> {
        let entry = self.merged()?;
        let name = entry
            .name
            .clone()
            .ok_or_else(|| error!("the device has no `name`", help("add `name = \"mine\"`")))?;
        let properties = entry
            .tensorflow
            .as_ref()
            .map(Properties::ratings)
            .transpose()
            .at(|| "`tensorflow`")?;
        let mut peaks: BTreeMap<DType, f64> = entry
            .peak
            .iter()
            .flatten()
            .map(|(&dtype, rate)| (dtype, rate.0))
            .collect();
        if let Some(ratings) = &properties {
            peaks.entry(DType::Fp32).or_insert(ratings.gigaops * 1e9);
        }
        ensure!(
            !peaks.is_empty(),
            "`{name}` has no `peak`",
            help("add one, as in `peak = {{ fp32 = \"67 TFLOP/s\" }}`, or a `base`")
        );
        let bandwidth = entry
            .bandwidth
            .map(|rate| rate.0)
            .or(properties.as_ref().map(|ratings| ratings.gigabytes * 1e9));
        let bandwidth = bandwidth.ok_or_else(|| {
            error!(
                "`{name}` has no `bandwidth`",
                help("add one, as in `bandwidth = \"900 GB/s\"`")
            )
        })?;
        for (key, number) in [("price_per_hour", entry.price_per_hour), ("watts", entry.watts)] {
            ensure!(
                number.is_none_or(|number| (0.0..1e9).contains(&number)),
                "`{key}` must be a number from 0 up"
            );
        }
        ensure!(
            entry.per_node != Some(0) && entry.cores != Some(0),
            "`per_node` and `cores` cannot be 0"
        );
        let areas = entry.area.as_deref().unwrap_or_default();
        ensure!(
            areas.len() <= 1,
            "two areas of `{name}` hold the weights",
            help("keep one")
        );
        let is_named_cpu = DeviceName::parse(&name).is_some_and(|name| name.is_cpu());
        let implied_kind = properties
            .as_ref()
            .map(|ratings| ratings.kind)
            .or(is_named_cpu.then_some(DeviceKind::Cpu));
        let memory = entry
            .memory
            .map(|size| size.0)
            .or(entry.tensorflow.as_ref().map(|given| given.memory_size));
        let rate = |rate: Option<ByteRate>| rate.map(|rate| rate.0);
        let kind = entry.kind.or(implied_kind).unwrap_or(DeviceKind::Gpu);
        entry
            .fitted
            .as_ref()
            .map_or(Ok(()), constants::check)
            .at(|| "`fitted`")?;
        ensure!(
            entry.spread.iter().flatten().all(|(_, share)| share.0 <= 1000.0),
            "a `spread` is out of range",
            help("write it like `25%`")
        );
        Ok(Device {
            name,
            kind,
            cores: if kind == DeviceKind::Gpu {
                entry.gpu_cores()
            } else {
                entry.cores.unwrap_or(1) as f64
            },
            constants: entry.constants(kind, Evidence::All),
            memory: memory.filter(|&size| size > 0),
            bandwidth,
            peaks,
            link: rate(entry.link),
            host_link: rate(entry.host_link),
            network: rate(entry.network),
            per_node: entry.per_node,
            topology: entry.topology.clone(),
            price_per_hour: entry.price_per_hour,
            weight_area: areas.first().cloned(),
            entry,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensorflow_table_overrides_the_base() {
        let text = "base = 't4'\n[tensorflow]\ntype = 'GPU'\nnum_cores = 1\nfrequency = 125\nbandwidth = 2000000\n\
                    memory_size = 1000000\nenvironment = { architecture = '7' }";
        let device = toml::from_str::<DeviceEntry>(text).unwrap().into_device().unwrap();
        // 125 MHz, 64 lanes and two operations in a multiply-add.
        assert_eq!(device.peaks, BTreeMap::from([(DType::Fp32, 125e6 * 64.0 * 2.0)]));
        assert_eq!((device.bandwidth, device.memory), (2e9, Some(1_000_000)));
    }
}
