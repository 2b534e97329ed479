//! The flags that change a cluster.

use std::sync::Arc;

use super::level::{Level, check_nesting};
use super::{Cluster, Constant, DeviceKind, Member, Prices};
use crate::error::{Located, Result};

/// No network card carries more for one device, in bytes per second.
const FASTEST_PORT: f64 = 100e9;

/// A cache key too, so the rate is in whole bytes per second.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Overrides {
    pub per_node: Option<u64>,
    pub network: Option<u64>,
    pub capacity: Option<u64>,
    pub host_memory: Option<u64>,
    pub prices: Prices,
}

impl Cluster {
    /// Gives its devices other fitted values than the built-in ones.
    pub(crate) fn use_values(&mut self, values: &crate::evidence::FittedValues) {
        for Member { device, .. } in &mut self.members {
            for (_, key, fitted) in values.of_device(&device.name.clone()) {
                let named = Constant::ALL.iter().filter(|constant| constant.key() == key);
                named.for_each(|&constant| Arc::make_mut(device).constants[constant] = fitted.value);
            }
        }
    }

    pub(crate) fn with(&self, given: &Overrides) -> Result<Self> {
        let mut cluster = self.clone();
        cluster.network.per_node = given.per_node.or(self.network.per_node);
        let levels = cluster.levels();
        if levels[1].size != Level::UNBOUNDED {
            check_nesting(levels[0].size, levels[1].size)
                .map_err(|error| error.with_help("change the first level's `size` in the cluster file instead"))
                .at(|| "--per-node")?;
        }
        if let Some(rate) = given.network {
            cluster.set_network(rate as f64);
        }
        let main = self.main_index();
        for (index, member) in cluster.members.iter_mut().enumerate() {
            let is_cpu = member.device.kind == DeviceKind::Cpu;
            if let Some(bytes) = given.host_memory.filter(|_| !is_cpu) {
                Arc::make_mut(&mut member.device).set_host_memory(bytes);
            }
            let memory = match is_cpu {
                true if index == main => given.capacity.or(given.host_memory),
                true => given.host_memory.or(given.capacity),
                false => given.capacity,
            };
            if let Some(bytes) = memory {
                let device = Arc::make_mut(&mut member.device);
                device.memory = Some(bytes).filter(|&bytes| bytes > 0);
                device.entry.confirm("memory");
            }
        }
        cluster.set_prices(&given.prices);
        Ok(cluster)
    }

    fn set_network(&mut self, rate: f64) {
        let (device, devices) = (&self.main().device, self.per_host());
        let slot = device.host_link.map_or(FASTEST_PORT, |slot| slot.min(FASTEST_PORT));
        if devices > 1 && rate > slot.max(self.inter_node()) {
            let gigabits = rate / 125e6;
            self.warnings.push(format!(
                "--network is for each device, and {gigabits} Gbit/s is more than one {} can send; if that is the \
                rate of a whole server, give {}Gbit/s",
                device.name,
                gigabits / devices as f64
            ));
        }
        self.network.inter_node = Some(rate);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(spec: &str, given: Overrides) -> Cluster {
        Cluster::from_spec(spec).unwrap().with(&given).unwrap()
    }

    #[test]
    fn a_rate_for_a_whole_server_gets_a_warning() {
        let warnings = |spec, gigabits: u64| {
            let network = Some(gigabits * 125_000_000);
            with(
                spec,
                Overrides {
                    network,
                    ..Overrides::default()
                },
            )
            .warnings
        };
        assert!(warnings("16xh100-sxm", 3200)[0].ends_with("give 400Gbit/s"));
        assert!(warnings("16xa100-sxm-80gb", 400)[0].ends_with("give 50Gbit/s"));
        assert!(warnings("16xh100-sxm", 400).is_empty() && warnings("16xb300-sxm", 800).is_empty());
    }

    #[test]
    fn a_smaller_mac_has_a_smaller_gpu() {
        let given = Overrides {
            host_memory: Some(64 << 30),
            ..Overrides::default()
        };
        assert_eq!(with("m3-max", given.clone()).main().device.memory, Some(48 << 30));
        let pc = with("rtx-4090", given);
        assert_eq!(
            (pc.main().device.memory, pc.host_memory()),
            (Some(24_563 << 20), Some(64 << 30))
        );
    }
}
