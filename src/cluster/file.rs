//! Cluster files. The catalogue is one too.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Cluster, DeviceEntry, Member, Network, NetworkLevel, catalogue, check_count};
use crate::error::{Error, Located, Result, ensure};
use crate::files;
use crate::units::ByteRate;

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

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkEntry {
    /// Devices in one node.
    pub(super) per_node: Option<u64>,
    /// Between the devices of a node, for each device and direction.
    pub(super) intra_node: Option<ByteRate>,
    /// Between nodes, for each device and direction.
    pub(super) inter_node: Option<ByteRate>,
    /// Any number of levels, innermost first, instead of the keys above.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) level: Vec<NetworkLevel>,
}

impl NetworkEntry {
    fn into_network(self) -> Result<Network> {
        ensure!(
            self.per_node != Some(0),
            "`network.per_node` is 0",
            help("a node holds at least one device")
        );
        ensure!(
            self.level.is_empty() || (self.per_node.is_none() && self.intra_node.or(self.inter_node).is_none()),
            "the network has levels, and also `per_node`, `intra_node` or `inter_node`",
            help("keep only the levels: those keys stand for the first two")
        );
        let mut network = Network::of_levels(self.level)?;
        network.per_node = self.per_node;
        network.intra_node = self.intra_node.map(|rate| rate.0);
        network.inter_node = self.inter_node.map(|rate| rate.0);
        Ok(network)
    }
}

impl Cluster {
    /// The cluster that a parsed cluster file describes. It touches no file system.
    pub(crate) fn from_document(document: &Value) -> Result<Self> {
        ClusterFile::from_document(document)?.into_cluster()
    }
}

impl ClusterFile {
    fn from_document(document: &Value) -> Result<Self> {
        files::check_format(document)?;
        for (key, value) in [
            ("device", &document["device"]),
            ("network.level", &document["network"]["level"]),
        ] {
            ensure!(
                !value.is_object(),
                "`{key}` must be a list",
                help("write [[{key}]], with double brackets")
            );
        }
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
        let network = NetworkEntry {
            per_node: cluster.network.per_node,
            intra_node: cluster.network.intra_node.map(ByteRate),
            inter_node: cluster.network.inter_node.map(ByteRate),
            level: cluster.network.described.clone(),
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
        let network = self.network.unwrap_or_default().into_network()?;
        for (index, mut entry) in self.device.into_iter().enumerate() {
            // Links at another rate are not those that the base was measured with.
            let usual = entry.base.as_deref().and_then(|base| catalogue::find(base)?.link);
            entry.link = entry
                .link
                .or(network.first_rate().map(ByteRate).filter(|&rate| Some(rate) != usual));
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
        Ok(Cluster::new(members, network))
    }
}
