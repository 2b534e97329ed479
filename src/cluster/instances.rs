//! The clouds' instance types.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::host::HostEntry;
use super::{Cluster, DeviceEntry, catalogue};
use crate::error::Result;
use crate::units::{ByteRate, ByteSize, show};
use crate::{files, names};

const FILE: &str = include_str!("../../datasets/instances.toml");

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    price_date: String,
    instances: BTreeMap<String, Instance>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instance {
    #[serde(skip)]
    pub name: String,
    pub device: String,
    pub count: u64,
    /// The host's.
    pub memory: ByteSize,
    /// For all its devices together.
    pub network: ByteRate,
    /// Dollars an hour.
    pub price: Option<f64>,
}

static INSTANCES: LazyLock<File> = LazyLock::new(|| {
    let mut file: File = files::from_toml(FILE).expect("the instances are tested");
    file.instances
        .iter_mut()
        .for_each(|(name, instance)| instance.name.clone_from(name));
    file
});

pub fn all() -> impl Iterator<Item = &'static Instance> {
    INSTANCES.instances.values()
}

/// Azure's names may be written without their `Standard_`.
pub fn find(name: &str) -> Option<&'static Instance> {
    let short = |name: &str| names::fold(name).trim_start_matches("standard-").to_owned();
    let wanted = short(name);
    // A device's name is the usual case, and needs no parsing here.
    catalogue::find(name)
        .is_none()
        .then(|| all().find(|instance| short(&instance.name) == wanted))?
}

impl Instance {
    pub fn entry(&self) -> Result<DeviceEntry> {
        let (usual, count) = (catalogue::entry(&self.device)?, self.count as f64);
        // The trays of a rack are rented one by one, and stay in one node.
        let is_tray = usual.host.and_then(|host| host.devices) == Some(self.count);
        let mut entry = DeviceEntry {
            count: Some(self.count),
            per_node: if is_tray { usual.per_node } else { Some(self.count) },
            network: Some(ByteRate(self.network.0 / count)),
            host: Some(HostEntry {
                devices: Some(self.count),
                memory: Some(self.memory),
                ..usual.host.unwrap_or_default()
            }),
            price_per_hour: self.price.map(|price| price / count),
            price_date: self.price.map(|_| INSTANCES.price_date.clone()),
            ..usual
        };
        entry.confirm("price_per_hour");
        Ok(entry)
    }

    pub(super) fn cluster(&'static self) -> Result<Cluster> {
        let mut cluster = Cluster::of(self.entry()?.into_device()?);
        cluster.members[0].count = self.count;
        cluster.instance = Some(self);
        cluster.guesses.add(
            &self.name,
            format!(
                "taken to have {} {}, {} of host memory and {} Gbit/s; `dryfit devices {}` prints a file to correct",
                self.count,
                self.device,
                show::bytes(self.memory.0),
                self.network.0 / 125e6,
                self.name
            ),
        );
        Ok(cluster)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instance_is_one_host() {
        for instance in all() {
            let cluster = Cluster::from_spec(&format!("2x{}", instance.name)).unwrap();
            assert_eq!(
                (cluster.main().count, cluster.host().devices),
                (2 * instance.count, instance.count)
            );
        }
    }

    #[test]
    fn an_instance_shares_its_network_and_price_among_its_devices() {
        let cluster = Cluster::from_spec("4xP5.48xlarge").unwrap();
        assert_eq!(
            (cluster.inter_node(), cluster.main().device.price_per_hour),
            (50e9, Some(6.88))
        );
        assert_eq!(Cluster::from_spec("ND128isr_NDR_GB200_v6").unwrap().per_node(), 72);
    }
}
