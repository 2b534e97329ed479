//! A cluster's network: what the user said of it, completed from the main device.

use smallvec::{SmallVec, smallvec};

use super::level::{Level, NetworkLevel, Wiring};
use super::{Cluster, Device, DeviceKind};
use crate::error::{Located, Result, ensure};
use crate::graph::Guesses;
use crate::units::show;

pub const MOST_LEVELS: usize = 8;
/// A PCIe 4.0 x16 slot, for a device that names no link.
pub(super) const DEFAULT_LINK: f64 = 32e9;
const DEFAULT_NETWORK: f64 = 12.5e9;
pub(super) const DEFAULT_PER_NODE: u64 = 8;

/// Innermost first. There are at least two, and the last holds everything.
pub type Levels = SmallVec<[Level; 3]>;

/// What the user said. Rates are bytes per second for each device, in one direction.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Network {
    /// The size of the first level, whose groups are called nodes.
    pub per_node: Option<u64>,
    /// The rate of the first level, which is then a switch.
    pub intra_node: Option<f64>,
    /// The rate of the second level.
    pub inter_node: Option<f64>,
    /// As written.
    pub(super) described: Vec<NetworkLevel>,
    levels: Vec<Level>,
}

impl Network {
    pub(super) fn of_levels(described: Vec<NetworkLevel>) -> Result<Self> {
        ensure!(
            described.len() <= MOST_LEVELS,
            "the network has {} levels",
            described.len(),
            help("give at most {MOST_LEVELS}")
        );
        let mut levels: Vec<Level> = Vec::new();
        for (index, level) in described.iter().enumerate() {
            let place = || format!("`network.level[{index}]`");
            let level = level.around(levels.last().map_or(1, |inner| inner.size)).at(place)?;
            ensure!(
                level.size != Level::UNBOUNDED || index + 1 == described.len(),
                "{} has no `size`",
                place(),
                help("give the devices in one group; only the last level needs none")
            );
            levels.push(level);
        }
        Ok(Self {
            described,
            levels,
            ..Self::default()
        })
    }

    /// The rate within a node, if the user gave one.
    pub(super) fn first_rate(&self) -> Option<f64> {
        self.levels.first().map(|level| level.bandwidth).or(self.intra_node)
    }
}

impl Cluster {
    pub(crate) fn levels(&self) -> Levels {
        let (said, main) = (&self.network, self.main());
        let mut levels: Levels = match &said.levels[..] {
            [] => smallvec![Level {
                size: main.device.per_node.unwrap_or(DEFAULT_PER_NODE),
                bandwidth: said.intra_node.or(main.device.link).unwrap_or(DEFAULT_LINK),
                wiring: match &main.device.wiring {
                    Some(wiring) if said.intra_node.is_none() => wiring.clone(),
                    _ => Wiring::Switch,
                },
            }],
            described => described.iter().cloned().collect(),
        };
        if levels[0].size == Level::UNBOUNDED {
            levels[0].size = main.count;
        }
        levels[0].size = said.per_node.unwrap_or(levels[0].size);
        if levels.last().is_some_and(|last| last.size != Level::UNBOUNDED) {
            levels.push(Level {
                size: Level::UNBOUNDED,
                bandwidth: main.device.network.unwrap_or(DEFAULT_NETWORK),
                wiring: Wiring::Switch,
            });
        }
        levels[1].bandwidth = said.inter_node.unwrap_or(levels[1].bandwidth);
        levels
    }

    pub(crate) fn per_node(&self) -> u64 {
        self.levels()[0].size
    }

    pub(crate) fn intra_node(&self) -> f64 {
        self.levels()[0].bandwidth
    }

    pub(crate) fn inter_node(&self) -> f64 {
        self.levels()[1].bandwidth
    }

    /// The rate between two devices of one node.
    pub(crate) fn link_between(&self, a: &Device, b: &Device) -> f64 {
        match (a.kind, b.kind) {
            (DeviceKind::Cpu, _) => b.host_link.or(self.network.first_rate()).unwrap_or(DEFAULT_LINK),
            (_, DeviceKind::Cpu) => self.link_between(b, a),
            _ => {
                let node = &self.levels()[0];
                node.bandwidth * node.wiring.link_share()
            }
        }
    }

    /// Lists what was assumed about the links that a run uses.
    pub(crate) fn guess_links(&self, crosses_nodes: bool, guesses: &mut Guesses) {
        if self.network.first_rate().is_none() {
            self.main().device.guess_link(guesses);
        }
        let (levels, main) = (self.levels(), self.main());
        if let Wiring::Torus { .. } = levels[0].wiring {
            guesses.add(
                "topology",
                "each group of ranks is taken to get the best part of the torus that its size allows",
            );
        }
        if levels[0].size > 1 && main.count > 1 && main.device.has_unmeasured_pcie() {
            guesses.add(
                "PCIe",
                "how fast cards talk over PCIe depends on the server, and a poor one is several times slower than \
                the ordinary one taken here; `dryfit calibrate` fits yours from nccl-tests",
            );
        }
        let [.., inner, outermost] = &levels[..] else { return };
        let is_said =
            levels.len() == self.network.levels.len() || (levels.len() == 2 && self.network.inter_node.is_some());
        if crosses_nodes && !is_said && (levels.len() == 2 || main.count > inner.size) {
            let (groups, help) = match levels.len() {
                2 => ("nodes", "set --network and --per-node"),
                _ => ("groups", "add a [[network.level]]"),
            };
            let (size, gigabits) = (inner.size, outermost.bandwidth / 125e6);
            guesses.add(
                "network",
                format!("{groups} of {size} are taken to be linked at {gigabits} Gbit/s for each device; {help}"),
            );
        }
    }
}

impl Device {
    fn guess_link(&self, guesses: &mut Guesses) {
        let help = "describe them under [network] in a cluster file";
        if self.link.or(self.host_link).is_none() && self.per_node != Some(1) {
            let rate = show::byte_rate(DEFAULT_LINK);
            guesses.add("link", format!("devices are taken to be linked at {rate}; {help}"));
        }
        self.guess_if_unconfirmed("link", guesses);
        if let (Some(topology), None) = (&self.entry.topology, &self.wiring) {
            let name = &self.name;
            guesses.add(
                "topology",
                format!("the links of {name} ({topology}) are taken to be switched; {help}"),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(levels: &str) -> Result<Cluster> {
        let text = format!("device = [{{ base = 'h100-sxm', count = 64 }}]\n[network]\n{levels}");
        Cluster::from_document(&crate::files::from_toml(&text)?)
    }

    #[test]
    fn what_lies_beyond_the_last_level_is_a_guess() {
        let racks = "level = [{ size = 8, bandwidth = '450 GB/s' }, { size = 32, bandwidth = '100 GB/s' }]";
        let (cluster, mut guesses) = (cluster(racks).unwrap(), Guesses::default());
        let rates: Vec<f64> = cluster.levels().iter().map(|level| level.bandwidth).collect();
        assert_eq!(rates, [450e9, 100e9, 50e9]);
        cluster.guess_links(true, &mut guesses);
        assert!(guesses.has("network"));
    }

    #[test]
    fn a_wrong_level_is_refused_with_its_fix() {
        let rate = "bandwidth = '1 GB/s'";
        for (levels, help) in [
            (
                format!("level = [{{ size = 8, {rate} }}, {{ size = 12, {rate} }}]"),
                "such as 16",
            ),
            (
                format!("level = [{{ size = 8, {rate} }}, {{ size = 4, {rate} }}]"),
                "innermost first",
            ),
            (format!("level = [{{ {rate} }}, {{ {rate} }}]"), "only the last"),
            (format!("level = [{{ size = 0, {rate} }}]"), "from 1"),
            ("level = [{ bandwidth = '0 GB/s' }]".to_owned(), "above zero"),
            (format!("level = [{{ {rate}, topology = 'mesh' }}]"), "wired together"),
            (format!("level = [{{ {rate}, topology = 'tours' }}]"), "torus"),
            (format!("level = [{{ {rate}, topology = 'torus' }}]"), "dims"),
            (
                format!("level = [{{ {rate}, topology = 'torus', dims = [4, 4], size = 8 }}]"),
                "drop `size`",
            ),
            (format!("per_node = 8\nlevel = [{{ {rate} }}]"), "only the levels"),
            (format!("level = {{ {rate} }}"), "double brackets"),
        ] {
            let error = cluster(&levels).unwrap_err();
            assert!(
                error.help().is_some_and(|given| given.contains(help)),
                "{levels}: {error}"
            );
        }
    }
}
