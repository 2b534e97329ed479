//! Devices, the links between them, and where their descriptions come from.

mod builder;
pub mod catalogue;
mod constants;
mod device;
mod entry;
mod file;
#[cfg_attr(not(test), allow(dead_code))]
mod host;
mod level;
mod local;
mod mesh;
mod network;
#[cfg_attr(not(test), allow(dead_code))]
mod pool;
mod relatives;
mod tensorflow;

use std::path::Path;
use std::sync::Arc;

pub use builder::{ClusterBuilder, DeviceSpec};
pub use constants::{Constant, Constants, Measured, Unit};
pub use device::{Area, Device, DeviceKind};
pub use entry::DeviceEntry;
pub use file::ClusterFile;
pub use level::{Level, NetworkLevel, Wiring};
pub use mesh::{Mesh, Span};
pub use network::{Levels, Network};
pub use relatives::{Evidence, median, usual_spread};
pub use tensorflow::DeviceName;

use crate::error::{Located, Result, ensure};
use crate::graph::Guesses;
use crate::units::{parse_count, show};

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
    /// Reads `h100-sxm`, `64xh100-sxm`, `host`, a file, or `8xFILE`.
    pub(crate) fn from_spec(spec: &str) -> Result<Self> {
        Self::from_spec_with(spec, crate::files::read_document)
    }

    /// The same, where `read` supplies the file that the spec names.
    pub(crate) fn from_spec_with(spec: &str, read: impl FnOnce(&Path) -> Result<serde_json::Value>) -> Result<Self> {
        let place = || format!("--cluster {spec}");
        let (count, name) = split_count(spec.trim()).at(place)?;
        let mut cluster = match Self::file_in(spec) {
            Some(path) => Self::from_document(&read(path)?).at(|| name)?,
            None if name.eq_ignore_ascii_case("host") => local::detect(),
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
    pub(crate) fn file_in(spec: &str) -> Option<&Path> {
        let (_, name) = split_count(spec.trim()).ok()?;
        let path = Path::new(name);
        let has_ending = path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("toml") || ending.eq_ignore_ascii_case("json"));
        (has_ending || name.contains(['/', '\\']) || (path.is_file() && catalogue::find(name).is_none()))
            .then_some(path)
    }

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
