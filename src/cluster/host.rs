//! The machine that devices sit in: its memory, its processor and its link to each of them.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::network::{DEFAULT_LINK, DEFAULT_PER_NODE};
use super::{Cluster, Constant, Device, DeviceEntry, DeviceKind, catalogue, local};
use crate::graph::{DType, Guesses};
use crate::units::{ByteRate, ByteSize, FlopRate, Picos, show};

/// A node with more devices than this is a rack or a pod, made of several machines.
pub(super) const MOST_IN_ONE_MACHINE: u64 = 16;
// A host that nobody described is a desktop, or a share for each device of a server with two sockets, if that is more.
const DESKTOP: Processor = Processor {
    cores: 12,
    bandwidth: 80e9,
};
const SERVER_SHARE: Processor = Processor {
    cores: 12,
    bandwidth: 50e9,
};
/// Two fused multiply-adds of eight lanes, at 2.5 GHz.
const FLOPS_PER_CORE: f64 = 80e9;
/// What runs the ops that a small NPU cannot.
const USUAL_MICROCONTROLLER: &str = "cortex-m55";

struct Processor {
    cores: u64,
    bandwidth: f64,
}

/// The machine that a device sits in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostEntry {
    /// Devices in one machine. Absent: those of a node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices: Option<u64>,
    /// Absent or 0: unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<ByteSize>,
    /// To that memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<ByteRate>,
    /// Of all its cores, in fp32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<FlopRate>,
}

impl HostEntry {
    pub(super) fn or(self, base: Self) -> Self {
        Self {
            devices: self.devices.or(base.devices),
            memory: self.memory.or(base.memory),
            bandwidth: self.bandwidth.or(base.bandwidth),
            peak: self.peak.or(base.peak),
        }
    }
}

/// One of a cluster's machines, which are all alike.
#[derive(Debug, Clone)]
pub struct Host {
    /// Its processor and memory, as a device that any estimator can price work on.
    pub cpu: Arc<Device>,
    /// How many of the cluster's devices sit in it.
    pub devices: u64,
    /// The data sheet's rate to one of them, in one direction.
    pub link: f64,
    /// Its devices work in its own memory, so moving a tensor to it frees nothing.
    pub is_unified: bool,
    /// What was assumed. It belongs in the report of a run that uses the host.
    pub guesses: Guesses,
}

impl Host {
    /// One copy from pinned memory to a device or back, while each of the host's devices makes one too.
    pub fn copy_time(&self, bytes: u64) -> Picos {
        if self.is_unified {
            return Picos::ZERO;
        }
        let get = |constant| self.cpu.constants.get(constant);
        let of_memory = self.cpu.bandwidth * get(Constant::MemoryFraction) / self.devices as f64;
        let rate = of_memory.min(self.link * get(Constant::SendFraction));
        Picos::from_seconds(get(Constant::LinkLatency) + bytes as f64 / rate)
    }
}

impl Cluster {
    fn listed_cpu(&self) -> Option<&Arc<Device>> {
        let mut devices = self.members.iter().map(|member| &member.device);
        devices.find(|device| device.kind == DeviceKind::Cpu)
    }

    /// How many devices one full machine holds.
    pub(crate) fn per_host(&self) -> u64 {
        let per_node = self.per_node();
        let usual = if per_node > MOST_IN_ONE_MACHINE {
            DEFAULT_PER_NODE
        } else {
            per_node
        };
        let said = self.main().device.entry.host.and_then(|host| host.devices);
        said.unwrap_or(usual).min(per_node)
    }

    pub(crate) fn host_memory(&self) -> Option<u64> {
        let described = || {
            self.main()
                .device
                .entry
                .host?
                .memory
                .map(|size| size.0)
                .filter(|&bytes| bytes > 0)
        };
        self.listed_cpu().map_or_else(described, |cpu| cpu.memory)
    }

    /// The first CPU that the cluster lists, or else the `host` of its main device, completed with typical values.
    pub(crate) fn host(&self) -> Host {
        let (main, mut guesses) = (self.main(), Guesses::default());
        let devices = self.per_host().min(main.count);
        let cpu = match self.listed_cpu() {
            Some(cpu) => cpu.clone(),
            None => Arc::new(usual_cpu(&main.device, devices, &mut guesses)),
        };
        if cpu.memory.is_none() {
            guesses.add(
                "host memory",
                "unknown, so nothing is rejected there; set it with --host-memory",
            );
        }
        let is_unified = main.device.shares_memory() || main.device.kind == DeviceKind::Cpu;
        if main.device.host_link.is_none() && !is_unified {
            let rate = show::byte_rate(DEFAULT_LINK);
            guesses.add(
                "host link",
                format!("taken to be {rate}; set `host_link` in a cluster file"),
            );
        }
        Host {
            cpu,
            devices,
            link: main.device.host_link.unwrap_or(DEFAULT_LINK),
            is_unified,
            guesses,
        }
    }

    /// The CPU that takes the ops which the main device does not support.
    pub(crate) fn fallback_cpu(&self, guesses: &mut Guesses) -> Arc<Device> {
        if let Some(cpu) = self.listed_cpu() {
            return cpu.clone();
        }
        let core = (self.main().device.kind == DeviceKind::Microcontroller).then(|| {
            let entry = DeviceEntry {
                // It works in the memory of the main device.
                area: None,
                ..catalogue::entry(USUAL_MICROCONTROLLER).expect("the catalogue is tested")
            };
            entry.into_device().expect("the catalogue is tested")
        });
        let on = core
            .as_ref()
            .map_or("this machine's CPU".to_owned(), |core| format!("a {}", core.name));
        let help = "add a device with `kind = \"cpu\"` to the cluster file";
        guesses.add("fallback", format!("unsupported ops are priced on {on}; {help}"));
        Arc::new(core.unwrap_or_else(local::cpu))
    }
}

fn usual_cpu(device: &Device, devices: u64, guesses: &mut Guesses) -> Device {
    let said = device.entry.host.unwrap_or_default();
    let shares = devices.min(DEFAULT_PER_NODE);
    let cores = DESKTOP.cores.max(SERVER_SHARE.cores * shares);
    let mut usual_bandwidth = DESKTOP.bandwidth.max(SERVER_SHARE.bandwidth * shares as f64);
    if device.shares_memory() {
        usual_bandwidth = usual_bandwidth.min(device.bandwidth);
    }
    let bandwidth = said.bandwidth.unwrap_or(ByteRate(usual_bandwidth));
    let peak = said.peak.unwrap_or(FlopRate(cores as f64 * FLOPS_PER_CORE));
    if said.bandwidth.is_none() || said.peak.is_none() {
        guesses.add(
            "host",
            format!(
                "its CPU is taken to have {}/s and {} to its memory; set `host` in a cluster file",
                show::flops(peak.0),
                show::byte_rate(bandwidth.0)
            ),
        );
    }
    let entry = DeviceEntry {
        name: Some("host".to_owned()),
        kind: Some(DeviceKind::Cpu),
        memory: said.memory,
        bandwidth: Some(bandwidth),
        peak: Some([(DType::Fp32, peak)].into()),
        cores: Some(cores),
        ..DeviceEntry::default()
    };
    entry.into_device().expect("the entry is complete")
}

/// macOS gives the GPU two thirds of a machine up to this size, and three quarters of a larger one.
const SMALL_MAC_BYTES: u64 = 36 << 30;

impl Device {
    /// Puts it in a machine with this much memory. If the two share it, the device keeps its proportion.
    pub(super) fn set_host_memory(&mut self, bytes: u64) {
        let host = self.entry.host.get_or_insert_default();
        let before = host.memory.replace(ByteSize(bytes)).filter(|size| size.0 > 0);
        if let (Some(own), Some(before), true) = (self.memory, before, self.shares_memory()) {
            let share = match self.entry.is_apple() {
                true if bytes <= SMALL_MAC_BYTES => 2.0 / 3.0,
                true => 0.75,
                false => (own as f64 / before.0 as f64).min(1.0),
            };
            self.memory = Some((share * bytes as f64) as u64).filter(|&bytes| bytes > 0);
            self.entry.memory = self.memory.map(ByteSize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(spec: &str) -> Host {
        Cluster::from_spec(spec).unwrap().host()
    }

    #[test]
    fn a_small_mac_gives_its_gpu_two_thirds_whatever_its_chip() {
        let mut device = Device::clone(&Cluster::from_spec("m2-max").unwrap().main().device);
        device.set_host_memory(24 << 30);
        assert_eq!(device.memory, Some(16 << 30));
    }

    #[test]
    fn a_rack_is_made_of_trays() {
        let tray = host("72xgb200");
        assert_eq!((tray.devices, tray.cpu.memory), (4, Some(960_000_000_000)));
        assert_eq!(host("2xh100-sxm").devices, 2);
        assert!(host("h100-sxm").guesses.has("host memory"));
    }

    #[test]
    fn copies_are_bound_by_the_link_or_by_the_memory_that_they_share() {
        let gigabytes_a_second = |spec| (100.0 / host(spec).copy_time(100_000_000_000).seconds()).round();
        // 78% of a link of 64 GB/s, and an eighth of 80% of 400 GB/s.
        assert_eq!(
            [gigabytes_a_second("h100-sxm"), gigabytes_a_second("8xh100-sxm")],
            [50.0, 40.0]
        );
        assert_eq!(host("m2-ultra").copy_time(1 << 30), Picos::ZERO);
    }
}
