//! TensorFlow's way to describe and to name a device.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DeviceKind;
use crate::error::{Result, ensure};

/// `DeviceProperties`, in its own units. The fields that Grappler ignores are accepted and ignored too.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Properties {
    r#type: String,
    num_cores: u64,
    /// MHz.
    frequency: u64,
    /// kB/s.
    bandwidth: u64,
    /// Bytes; 0 is unknown.
    pub memory_size: u64,
    environment: BTreeMap<String, String>,
    vendor: Option<String>,
    model: Option<String>,
    num_registers: Option<u64>,
    l1_cache_size: Option<u64>,
    l2_cache_size: Option<u64>,
    l3_cache_size: Option<u64>,
    shared_memory_size_per_multiprocessor: Option<u64>,
}

/// Operations and bytes per nanosecond, as Grappler rates a device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ratings {
    pub kind: DeviceKind,
    pub gigaops: f64,
    pub gigabytes: f64,
    /// A fixed default stands in for a figure that is missing or ignored.
    pub is_default: bool,
}

impl Properties {
    pub fn ratings(&self) -> Result<Ratings> {
        let cycles = (self.num_cores as f64 * self.frequency as f64) * 1e-3;
        let bandwidth_or = |default: f64| {
            if self.bandwidth > 0 {
                self.bandwidth as f64 / 1e6
            } else {
                default
            }
        };
        let is_incomplete = cycles == 0.0 || self.bandwidth == 0;
        let (kind, gigaops, gigabytes, is_default) = match (self.r#type.as_str(), self.environment.get("architecture"))
        {
            ("CPU", _) => (
                DeviceKind::Cpu,
                if cycles > 0.0 { cycles } else { 1.0 },
                bandwidth_or(32.0),
                is_incomplete,
            ),
            ("GPU", Some(architecture)) => {
                ensure!(
                    cycles > 0.0,
                    "a GPU with no cores or no frequency would never finish",
                    help("set `num_cores` and `frequency`")
                );
                // Grappler compares the architecture as text, so "10.0" is older than "3".
                let generations = [("3", 32.0), ("4", 192.0), ("6", 128.0)];
                let lanes = generations
                    .iter()
                    .find(|(next, _)| architecture.as_str() < *next)
                    .map_or(64.0, |(_, lanes)| *lanes);
                let is_misread = architecture.split('.').next().is_some_and(|major| major.len() > 1);
                (
                    DeviceKind::Gpu,
                    cycles * lanes * 2.0,
                    bandwidth_or(100.0),
                    is_incomplete || is_misread,
                )
            }
            ("GPU", None) => (DeviceKind::Gpu, 100.0, 12.0, true),
            _ => (DeviceKind::Accelerator, 1.0, 12.0, true),
        };
        Ok(Ratings {
            kind,
            gigaops,
            gigabytes,
            is_default,
        })
    }
}

/// A parsed `/job:worker/replica:0/task:1/device:GPU:0`, in lowercase. `/gpu:0`, `GPU:0` and `gpu` are read too.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DeviceName {
    job: Option<String>,
    replica: u64,
    task: u64,
    kind: String,
    pub index: u64,
}

impl DeviceName {
    pub fn parse(text: &str) -> Option<Self> {
        let mut name = Self::default();
        for part in text.to_lowercase().split('/').filter(|part| !part.is_empty()) {
            let is_explicit = part.starts_with("device:");
            let part = part.trim_start_matches("device:");
            let (key, value) = part.split_once(':').unwrap_or((part, "0"));
            let number = || if value == "*" { Some(0) } else { value.parse().ok() };
            match key {
                "job" => name.job = Some(value.to_owned()),
                "replica" => name.replica = number()?,
                "task" => name.task = number()?,
                _ if is_explicit || ["cpu", "gpu", "tpu"].contains(&key) => {
                    (name.kind, name.index) = (key.to_owned(), number()?)
                }
                _ => return None,
            }
        }
        (!name.kind.is_empty()).then_some(name)
    }

    pub fn is_cpu(&self) -> bool {
        self.kind == "cpu"
    }

    /// How many places after `first` this device comes, if both are of one type on one task.
    pub fn offset_from(&self, first: &Self) -> Option<u64> {
        let same_job = self.job.is_none() || first.job.is_none() || self.job == first.job;
        let same_place = same_job && (self.replica, self.task, &self.kind) == (first.replica, first.task, &first.kind);
        self.index.checked_sub(first.index).filter(|_| same_place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_full_names_agree() {
        let full = DeviceName::parse("/job:localhost/replica:0/task:0/device:CPU:0").unwrap();
        for short in ["/cpu:0", "CPU:0", "cpu", "/device:CPU:0"] {
            assert_eq!(DeviceName::parse(short).unwrap().offset_from(&full), Some(0), "{short}");
        }
        assert_eq!(DeviceName::parse("/gpu:0").unwrap().offset_from(&full), None);
        assert_eq!(DeviceName::parse("h100-sxm"), None);
    }
}
