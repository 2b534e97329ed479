//! A device as a file describes it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::device::MemoryType;
use super::host::HostEntry;
use super::network::DEFAULT_PER_NODE;
use super::tensorflow::Properties;
use super::{
    Area, Constant, Device, DeviceKind, DeviceName, Evidence, Measured, Wiring, catalogue, check_rate, constants,
};
use crate::error::{Error, Located, Result, ensure, error};
use crate::graph::DType;
use crate::units::{ByteRate, ByteSize, FlopRate, Share};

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
    /// In lowercase. A GPU borrows constants only from its own vendor. Absent: `nvidia`.
    vendor: String,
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
    /// The multiply-adds of an NPU in one cycle, from which its clock follows.
    macs_per_cycle: u64,
    /// The last-level cache.
    cache: ByteSize,
    watts: f64,
    /// To the other devices of its node, in one direction.
    link: ByteRate,
    /// To the host's memory, in one direction.
    host_link: ByteRate,
    /// How those links are wired, when not through a switch: `mesh`, `2-D torus` or `3-D torus`.
    topology: String,
    /// Devices in its usual node.
    per_node: u64,
    /// The usual rate between nodes, for each device and direction.
    network: ByteRate,
    /// The machine that it sits in.
    host: HostEntry,
    /// Dollars.
    price_per_hour: f64,
    /// When the price was looked up. A dated price is listed as a guess.
    price_date: String,
    /// Op names as the model file spells them. The rest fall back to the host.
    supported_ops: Vec<String>,
    /// The host works in this device's memory, so nothing is copied between them.
    shared_memory: bool,
    area: Vec<Area>,
    /// TensorFlow's `DeviceProperties`, instead of `peak`, `bandwidth` and `memory`.
    tensorflow: Properties,
    /// How the driver's name for it ends, by which `host` recognises it.
    reports_as: Vec<String>,
    /// What the entry simplifies. Each run lists it among its guesses.
    caveat: String,
    /// Where the figures come from.
    source: String,
    /// Keys whose values are not confirmed by a source.
    unconfirmed: Vec<String>,
    /// The constants that `dryfit calibrate` found.
    fitted: BTreeMap<String, f64>,
    /// By kind of kernel, how far nine in ten measured times lay from their prediction.
    spread: BTreeMap<Measured, Share>,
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
            host: self.host.map(|own| own.or(base.host.unwrap_or_default())).or(base.host),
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
            // The same library drives other links with the same latencies, but PCIe scales worse with the ranks.
            if !self.has_direct_links() {
                base.fitted.iter_mut().for_each(|fitted| {
                    fitted.retain(|key, _| !Constant::OF_WIRING.iter().any(|constant| constant.key() == key));
                });
            }
            base.spread.as_mut().map(|spread| spread.remove(&Measured::Collective));
        }
        if let Some(inherited) = &mut base.fitted {
            inherited.extend(self.fitted.take().unwrap_or_default());
        }
    }

    /// The key is now the user's word.
    pub(super) fn confirm(&mut self, key: &str) {
        self.unconfirmed
            .iter_mut()
            .for_each(|keys| keys.retain(|known| known != key));
    }

    fn check(&self, name: &str) -> Result<()> {
        for (key, number) in [("price_per_hour", self.price_per_hour), ("watts", self.watts)] {
            ensure!(
                number.is_none_or(|number| (0.0..1e9).contains(&number)),
                "`{key}` must be a number from 0 up"
            );
        }
        for (key, count) in [
            ("per_node", self.per_node),
            ("cores", self.cores),
            ("macs_per_cycle", self.macs_per_cycle),
            ("host.devices", self.host.and_then(|host| host.devices)),
        ] {
            ensure!(count != Some(0), "`{key}` is 0", help("give 1 or more"));
        }
        self.bandwidth.map_or(Ok(()), |rate| check_rate("bandwidth", rate.0))?;
        for (_, rate) in self.peak.iter().flatten() {
            check_rate("peak", rate.0)?;
        }
        ensure!(
            self.area.as_ref().is_none_or(|areas| areas.len() <= 1),
            "two areas of `{name}` hold the weights",
            help("keep one")
        );
        self.fitted
            .as_ref()
            .map_or(Ok(()), constants::check)
            .at(|| "`fitted`")?;
        ensure!(
            self.spread.iter().flatten().all(|(_, share)| share.0 <= 1000.0),
            "a `spread` is out of range",
            help("write it like `25%`")
        );
        Ok(())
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
        entry.check(&name)?;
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
            wiring: (entry.topology.as_deref())
                .and_then(|note| Wiring::from_note(note, entry.per_node.unwrap_or(DEFAULT_PER_NODE))),
            price_per_hour: entry.price_per_hour,
            weight_area: entry.area.iter().flatten().next().cloned(),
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
