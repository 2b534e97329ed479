//! One level of a network: how it is described, and what its wiring gives a group of ranks.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::MOST_DEVICES;
use crate::error::{Result, bail, ensure};
use crate::names::choice;
use crate::units::{ByteRate, show};

const MOST_AXES: usize = 6;
/// No network card is this fast, so such a level is made of the devices' own links, with their short latency.
const LEAST_DIRECT_RATE: f64 = 200e9;

choice! {
    /// How the members of a level are wired.
    pub enum Topology as "topology" {
        /// Any member can use all of its bandwidth towards any other.
        Switch = "switch",
        /// Each pair has a link of its own, so the bandwidth is split over the peers.
        Mesh = "mesh",
        /// Each member is linked to two neighbours along each axis.
        Torus = "torus",
    }
}

/// One level of a network. Rates are bytes per second, for one device in one direction.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkLevel {
    /// Devices in one group. The last level needs none.
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    /// For one device, in one direction, to the others of its group.
    bandwidth: ByteRate,
    /// Absent: a switch.
    #[serde(skip_serializing_if = "Option::is_none")]
    topology: Option<Topology>,
    /// The sides of a torus, which count groups of the level inside it.
    #[serde(skip_serializing_if = "Option::is_none")]
    dims: Option<Vec<u64>>,
}

impl NetworkLevel {
    /// A switch that joins all the devices.
    pub fn outermost(bytes_per_second: f64) -> Self {
        Self {
            size: None,
            bandwidth: ByteRate(bytes_per_second),
            topology: None,
            dims: None,
        }
    }

    /// Groups of this many devices, each around a switch.
    pub fn switch(devices: u64, bytes_per_second: f64) -> Self {
        Self {
            size: Some(devices),
            ..Self::outermost(bytes_per_second)
        }
    }

    /// Groups of this many devices with a link between each pair. The rate is the sum over a device's links.
    pub fn mesh(devices: u64, bytes_per_second: f64) -> Self {
        Self {
            topology: Some(Topology::Mesh),
            ..Self::switch(devices, bytes_per_second)
        }
    }

    /// Tori with these sides. The rate is the sum over a device's links.
    pub fn torus(sides: &[u64], bytes_per_second: f64) -> Self {
        Self {
            topology: Some(Topology::Torus),
            dims: Some(sides.to_vec()),
            ..Self::outermost(bytes_per_second)
        }
    }

    /// The level around groups of `inner` devices.
    pub(super) fn around(&self, inner: u64) -> Result<Level> {
        let (bandwidth, topology) = (self.bandwidth.0, self.topology.unwrap_or(Topology::Switch));
        super::check_rate("bandwidth", bandwidth)?;
        ensure!(
            self.dims.is_some() == (topology == Topology::Torus),
            "a torus needs `dims`, and nothing else has them",
            help("write both, as in `topology = \"torus\"` and `dims = [4, 4, 4]`")
        );
        let size = match &self.dims {
            Some(dims) => Some(self.torus_size(dims, inner)?),
            None => self.size,
        };
        if let Some(size) = size {
            check_nesting(inner, size)?;
        }
        let wiring = match (topology, size) {
            (Topology::Switch, _) => Wiring::Switch,
            (Topology::Mesh, Some(size)) => Wiring::mesh(size / inner),
            (Topology::Mesh, None) => bail!(
                "a mesh needs a `size`",
                help("give the devices that are wired together")
            ),
            (Topology::Torus, _) => Wiring::Torus {
                sides: self.dims.iter().flatten().map(|&side| side as f64).collect(),
            },
        };
        Ok(Level {
            size: size.unwrap_or(Level::UNBOUNDED),
            bandwidth,
            wiring,
        })
    }

    fn torus_size(&self, dims: &[u64], inner: u64) -> Result<u64> {
        ensure!(
            (1..=MOST_AXES).contains(&dims.len()) && dims.iter().all(|&side| side >= 2),
            "`dims` is {dims:?}",
            help("give 1 to {MOST_AXES} sides, each of 2 or more")
        );
        let size = dims.iter().copied().fold(inner, u64::saturating_mul);
        ensure!(
            self.size.is_none_or(|given| given == size),
            "`dims` {dims:?} hold {} devices, which is not the `size`",
            show::grouped(size),
            help("correct them, or drop `size`")
        );
        Ok(size)
    }
}

pub(super) fn check_nesting(inner: u64, size: u64) -> Result<()> {
    ensure!(
        (1..=MOST_DEVICES).contains(&size),
        "a group cannot have {size} devices",
        help("give a `size` from 1 to {}", show::grouped(MOST_DEVICES))
    );
    ensure!(
        size.is_multiple_of(inner),
        "groups of {inner} devices do not nest in groups of {size}",
        help(
            "list the levels innermost first, and count `size` in devices: a multiple of {inner}, such as {}",
            size.next_multiple_of(inner).max(2 * inner)
        )
    );
    Ok(())
}

#[derive(Debug, Clone, PartialEq)]
pub enum Wiring {
    Switch,
    Mesh { peers: f64 },
    Torus { sides: SmallVec<[f64; 3]> },
}

impl Wiring {
    fn mesh(members: u64) -> Self {
        let peers = members.saturating_sub(1).max(1) as f64;
        Self::Mesh { peers }
    }

    /// Reads a device's `topology`, which is free text: `mesh`, `2-D torus`. A torus is taken to have equal sides.
    pub(super) fn from_note(note: &str, members: u64) -> Option<Self> {
        let note = note.to_lowercase();
        let axes = note.chars().find_map(|digit| digit.to_digit(10));
        match axes {
            Some(axes @ 1..) if note.contains("torus") => {
                let side = (members as f64).powf(1.0 / f64::from(axes)).floor().max(2.0);
                let sides = (0..axes).map(|_| side).collect();
                Some(Self::Torus { sides })
            }
            None if note.contains("mesh") => Some(Self::mesh(members)),
            None if note.contains("switch") => Some(Self::Switch),
            _ => None,
        }
    }

    /// The share of a member's bandwidth that one link has.
    pub fn link_share(&self) -> f64 {
        match self {
            Self::Switch => 1.0,
            Self::Mesh { peers } => 1.0 / peers,
            Self::Torus { sides } => 0.5 / sides.len() as f64,
        }
    }

    /// The share of a member's bandwidth that lies on links within a group of so many members.
    pub fn group_share(&self, members: f64) -> f64 {
        let links = match self {
            Self::Switch => 1.0,
            Self::Mesh { .. } => members - 1.0,
            Self::Torus { sides } => {
                // A whole axis is a ring, which runs both ways. Part of one is a line, which does half as well.
                let (mut along_axes, mut left) = (0.0, members);
                for &side in sides {
                    if left > 1.0 {
                        along_axes += if left >= side { 2.0 } else { 1.0 };
                    }
                    left /= side;
                }
                let as_block = members.log2().floor().min(sides.len() as f64);
                as_block.max(along_axes)
            }
        };
        (links.max(1.0) * self.link_share()).min(1.0)
    }

    /// The links that a message crosses on average, between two members of such a group. It takes up each of them.
    pub fn mean_hops(&self, members: f64) -> f64 {
        match self {
            Self::Switch | Self::Mesh { .. } => 1.0,
            Self::Torus { sides } => {
                let axes = sides.len() as f64;
                (axes * members.powf(1.0 / axes) / 4.0).max(1.0)
            }
        }
    }
}

/// A level as it is simulated.
#[derive(Debug, Clone, PartialEq)]
pub struct Level {
    /// Devices in one group.
    pub size: u64,
    pub bandwidth: f64,
    pub wiring: Wiring,
}

impl Level {
    pub const UNBOUNDED: u64 = u64::MAX;

    pub fn is_direct(&self) -> bool {
        self.bandwidth >= LEAST_DIRECT_RATE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mesh_gives_a_group_the_links_between_its_members() {
        let mesh = Wiring::from_note("point-to-point mesh", 8).unwrap();
        assert_eq!(
            [2.0, 4.0, 8.0].map(|ranks| (mesh.group_share(ranks) * 448.0).round()),
            [64.0, 192.0, 448.0]
        );
    }

    #[test]
    fn only_a_whole_axis_of_a_torus_wraps_around() {
        let torus = Wiring::from_note("2-D torus", 256).unwrap();
        assert_eq!(
            [2.0, 8.0, 64.0, 256.0].map(|ranks| torus.group_share(ranks)),
            [0.25, 0.5, 0.75, 1.0]
        );
        // A quarter of each side of 16.
        assert_eq!(torus.mean_hops(256.0), 8.0);
    }
}
