//! Devices, the links between them, and where their descriptions come from.

pub mod catalogue;
mod constants;
mod device;
mod file;
mod host;
mod mesh;
mod relatives;
mod tensorflow;

use std::path::Path;
use std::sync::Arc;

pub use constants::{Constant, Constants, Measured, Unit};
pub use device::{Area, Device, DeviceKind};
pub use file::{ClusterFile, DeviceEntry};
pub use mesh::{Mesh, Span};
pub use relatives::{Evidence, median, usual_spread};
pub use tensorflow::DeviceName;

use crate::error::{Located, Result, ensure};
use crate::graph::Guesses;
use crate::units::{parse_count, show};

pub const MOST_DEVICES: u64 = 1 << 24;
/// A PCIe 4.0 x16 slot, for a device that names no link.
const DEFAULT_LINK: f64 = 32e9;
const DEFAULT_NETWORK: f64 = 12.5e9;
const DEFAULT_PER_NODE: u64 = 8;

/// Some devices of one kind.
#[derive(Debug, Clone)]
pub struct Member {
    pub device: Arc<Device>,
    pub count: u64,
}

/// Two levels: devices within a node, and nodes. Rates are bytes per second for each device, in one direction.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Network {
    pub per_node: Option<u64>,
    pub intra_node: Option<f64>,
    pub inter_node: Option<f64>,
}

#[derive(Debug, Clone)]
pub struct Cluster {
    /// Never empty.
    pub members: Vec<Member>,
    /// What the user said about the network. The rest comes from the main device.
    pub network: Network,
    /// What was assumed in describing it.
    pub guesses: Guesses,
}

/// Splits `64xh100-sxm` into its count and the rest.
pub fn split_count(spec: &str) -> Result<(Option<u64>, &str)> {
    let digits = spec.bytes().take_while(u8::is_ascii_digit).count();
    match spec[digits..].trim_start().strip_prefix(['x', 'X', '×']) {
        Some(rest) if digits > 0 && !Path::new(spec).is_file() => {
            Ok((Some(parse_count(&spec[..digits])?), rest.trim_start()))
        }
        _ => Ok((None, spec)),
    }
}

fn check_count(count: u64) -> Result<u64> {
    ensure!(
        (1..=MOST_DEVICES).contains(&count),
        "a cluster cannot have {count} devices",
        help("give a count from 1 to {}", show::grouped(MOST_DEVICES))
    );
    Ok(count)
}

impl Cluster {
    /// Reads `h100-sxm`, `64xh100-sxm`, `host`, a file, or `8xFILE`.
    pub fn from_spec(spec: &str) -> Result<Self> {
        Self::from_spec_with(spec, crate::files::read_document)
    }

    /// The same, where `read` supplies the file that the spec names.
    pub fn from_spec_with(spec: &str, read: impl FnOnce(&Path) -> Result<serde_json::Value>) -> Result<Self> {
        let place = || format!("--cluster {spec}");
        let (count, name) = split_count(spec.trim()).at(place)?;
        let mut cluster = match Self::file_in(spec) {
            Some(path) => Self::from_document(&read(path)?).at(|| name)?,
            None if name.eq_ignore_ascii_case("host") => host::detect(),
            None => Self::of(catalogue::entry(name).and_then(DeviceEntry::into_device).at(place)?),
        };
        if let Some(count) = count {
            ensure!(
                cluster.members.len() == 1,
                "`{name}` has several kinds of device, so a count is ambiguous",
                help("set `count` for each device in a cluster file")
            );
            cluster.members[0].count = check_count(count).at(place)?;
        }
        Ok(cluster)
    }

    /// The file that a spec names, if it is not a built-in name.
    pub fn file_in(spec: &str) -> Option<&Path> {
        let (_, name) = split_count(spec.trim()).ok()?;
        let path = Path::new(name);
        let has_ending = path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("toml") || ending.eq_ignore_ascii_case("json"));
        (has_ending || name.contains(['/', '\\']) || (path.is_file() && catalogue::entry(name).is_err()))
            .then_some(path)
    }

    pub fn of(device: Device) -> Self {
        let members = vec![Member {
            device: Arc::new(device),
            count: 1,
        }];
        Self {
            members,
            network: Network::default(),
            guesses: Guesses::default(),
        }
    }

    /// The member that gets every node which is placed nowhere else: the first accelerator, or else the first CPU.
    pub fn main_index(&self) -> usize {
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

    pub fn main(&self) -> &Member {
        &self.members[self.main_index()]
    }

    pub fn per_node(&self) -> u64 {
        self.network
            .per_node
            .or(self.main().device.per_node)
            .unwrap_or(DEFAULT_PER_NODE)
    }

    pub fn intra_node(&self) -> f64 {
        self.network
            .intra_node
            .or(self.main().device.link)
            .unwrap_or(DEFAULT_LINK)
    }

    pub fn inter_node(&self) -> f64 {
        self.network
            .inter_node
            .or(self.main().device.network)
            .unwrap_or(DEFAULT_NETWORK)
    }

    /// The rate between two devices of one node.
    pub fn link_between(&self, a: &Device, b: &Device) -> f64 {
        match (a.kind, b.kind) {
            (DeviceKind::Cpu, _) => b.host_link.or(self.network.intra_node).unwrap_or(DEFAULT_LINK),
            (_, DeviceKind::Cpu) => self.link_between(b, a),
            _ => self.intra_node(),
        }
    }

    /// Lists what was assumed about the links that a run uses.
    pub fn guess_links(&self, crosses_nodes: bool, guesses: &mut Guesses) {
        let device = &self.main().device;
        if self.network.intra_node.or(device.link).or(device.host_link).is_none() {
            guesses.add(
                "link",
                format!(
                    "devices are taken to be linked at {}; set `intra_node` under [network] in a cluster file",
                    show::byte_rate(DEFAULT_LINK)
                ),
            );
        }
        device.guess_if_unconfirmed("link", guesses);
        if let Some(topology) = &device.topology {
            guesses.add(
                "topology",
                format!(
                    "the {topology} of {} is approximated by a two-level switched network",
                    device.name
                ),
            );
        }
        if crosses_nodes && self.network.inter_node.is_none() {
            guesses.add(
                "network",
                format!(
                    "nodes of {} are taken to be linked at {} Gbit/s for each device; set --network and --per-node",
                    self.per_node(),
                    self.inter_node() * 8e-9
                ),
            );
        }
    }

    /// The CPU that takes the ops which the main device does not support.
    pub fn fallback_cpu(&self, guesses: &mut Guesses) -> Arc<Device> {
        let listed = self.members.iter().find(|member| member.device.kind == DeviceKind::Cpu);
        listed.map(|member| member.device.clone()).unwrap_or_else(|| {
            let help = "add a device with `kind = \"cpu\"` to the cluster file";
            guesses.add(
                "fallback",
                format!("unsupported ops are priced on this machine's CPU; {help}"),
            );
            Arc::new(host::cpu())
        })
    }
}
