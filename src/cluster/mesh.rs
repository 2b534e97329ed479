//! Where the ranks of a parallel plan sit.

use super::host::MOST_IN_ONE_MACHINE;
use crate::graph::{Group, Guesses};

/// The sizes of a plan's axes. Neighbouring ranks differ first in `tensor`, then `context`, `data` and `pipeline`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mesh {
    pub tensor: u64,
    pub context: u64,
    pub data: u64,
    pub pipeline: u64,
    /// Experts are spread over runs of this many neighbouring ranks of a stage.
    pub expert: u64,
    /// From `--expert-tp`.
    pub expert_split: Option<u64>,
    /// The devices of a node. Fewer of them may hold a rank.
    pub per_node: u64,
}

/// The ranks of one group, and the nodes that they are spread over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Span {
    pub ranks: u64,
    pub nodes: u64,
    /// The numbers of its outermost nodes, which decide the racks that it touches.
    first_node: u64,
    last_node: u64,
}

impl Span {
    /// On neighbouring nodes.
    pub fn new(ranks: u64, nodes: u64) -> Self {
        Self {
            ranks,
            nodes,
            first_node: 0,
            last_node: nodes.saturating_sub(1),
        }
    }

    /// How many racks hold one of its ranks, where a rack has so many nodes.
    pub fn racks(&self, nodes_in_one: u64) -> u64 {
        (self.last_node / nodes_in_one - self.first_node / nodes_in_one + 1).min(self.nodes)
    }
}

/// The members of a group with which a rank takes part in a collective.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Peers {
    All,
    /// Those that have one copy of a tensor between them, where it has at most so many shards.
    Shards(u64),
    /// Those that have the same one of these shards. They exchange only that.
    Replicas(u64),
    /// The member at the same distance from the other end.
    Mirror,
}

pub fn least_common_multiple(a: u64, b: u64) -> u64 {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

impl Mesh {
    pub const SINGLE: Self = Self {
        tensor: 1,
        context: 1,
        data: 1,
        pipeline: 1,
        expert: 1,
        expert_split: None,
        per_node: 1,
    };

    pub fn ranks_per_stage(&self) -> u64 {
        self.tensor * self.context * self.data
    }

    pub fn ranks(&self) -> u64 {
        self.ranks_per_stage() * self.pipeline
    }

    /// How many ranks share the width of one expert.
    pub fn expert_tensor(&self) -> u64 {
        self.expert_split.unwrap_or((self.tensor / self.expert).max(1))
    }

    /// A group's size, and the distance between its members.
    pub fn size_and_stride(&self, group: Group) -> (u64, u64) {
        match group {
            Group::Tensor => (self.tensor, 1),
            Group::Context => (self.context, self.tensor),
            Group::Expert => (self.expert, self.expert_tensor()),
            Group::ExpertTensor => (self.expert_tensor(), 1),
            Group::Data => (self.context * self.data, self.tensor),
            Group::ExpertData => {
                let copy = self.expert * self.expert_tensor();
                (self.ranks_per_stage() / copy, copy)
            }
            Group::Pipeline => (self.pipeline, self.ranks_per_stage()),
        }
    }

    /// How many ranks a node holds. Devices are left out where that keeps the chattiest groups from straddling two
    /// nodes: freely in a rack, and in a single machine, which is rented whole, only if it takes no further one.
    pub fn seats(&self) -> u64 {
        let (ranks, per_node) = (self.ranks(), self.per_node);
        if ranks <= per_node {
            return per_node;
        }
        let (mut seats, mut block) = (per_node, 1);
        for group in [Group::Tensor, Group::Expert, Group::Context, Group::Data] {
            let (size, stride) = self.size_and_stride(group);
            let with_group = least_common_multiple(block, size * stride);
            let fewer = per_node / with_group * with_group;
            if fewer > 0 && (per_node > MOST_IN_ONE_MACHINE || ranks.div_ceil(fewer) == ranks.div_ceil(per_node)) {
                (seats, block) = (fewer, with_group);
            }
        }
        seats
    }

    pub fn guess_placement(&self, guesses: &mut Guesses) {
        let (seats, per_node) = (self.seats(), self.per_node);
        if seats < per_node {
            guesses.add(
                "placement",
                format!(
                    "{seats} of the {per_node} devices of each node hold a rank, so that no busy group straddles two \
                    nodes; the others are taken to cost nothing"
                ),
            );
        }
    }

    /// The span of the worst-placed group.
    pub fn span(&self, group: Group) -> Span {
        let (ranks, stride) = self.size_and_stride(group);
        self.span_of(ranks, stride)
    }

    /// Likewise for some peers in it. The shards of a tensor are neighbours, and their count must divide the group.
    pub fn span_among(&self, group: Group, peers: Peers) -> Span {
        let (ranks, stride) = self.size_and_stride_among(group, peers);
        self.span_of(ranks, stride)
    }

    /// Mirrored members go by the whole group, which the outermost two span.
    fn size_and_stride_among(&self, group: Group, peers: Peers) -> (u64, u64) {
        let (ranks, stride) = self.size_and_stride(group);
        match peers {
            Peers::All | Peers::Mirror => (ranks, stride),
            Peers::Shards(most) => (most.clamp(1, ranks), stride),
            Peers::Replicas(most) => (ranks / most.clamp(1, ranks), stride * most.clamp(1, ranks)),
        }
    }

    fn span_of(&self, ranks: u64, stride: u64) -> Span {
        let (extent, seats) = (ranks * stride, self.seats());
        // Groups that do not tile a node straddle two.
        let straddles = self.ranks() > seats && extent < seats && !seats.is_multiple_of(extent);
        let covered = extent.div_ceil(seats) + u64::from(straddles);
        Span {
            nodes: covered.min(ranks),
            ..Span::new(ranks, covered)
        }
    }

    /// The span of the link between two stages.
    pub fn span_between(&self, stage: u64, other: u64) -> Span {
        let (ranks, seats) = (self.ranks_per_stage(), self.seats());
        let first_node = stage.min(other) * ranks / seats;
        let last_node = ((stage.max(other) + 1) * ranks - 1) / seats;
        Span {
            ranks: 2,
            nodes: if first_node == last_node { 1 } else { 2 },
            first_node,
            last_node,
        }
    }

    /// `rank` and its peers, in order.
    pub fn members(&self, group: Group, peers: Peers, rank: u64) -> Vec<u64> {
        let (size, stride) = self.size_and_stride_among(group, peers);
        let own = rank / stride % size;
        let takes_part = |&index: &u64| peers != Peers::Mirror || index == own || index == size - 1 - own;
        let members = (0..size).filter(takes_part);
        members.map(|index| rank - own * stride + index * stride).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mesh(tensor: u64, data: u64, pipeline: u64, per_node: u64) -> Mesh {
        Mesh {
            tensor,
            data,
            pipeline,
            per_node,
            ..Mesh::SINGLE
        }
    }

    #[test]
    fn groups_follow_the_rank_order() {
        let mesh = mesh(4, 4, 2, 8);
        assert_eq!(mesh.span(Group::Tensor), Span::new(4, 1));
        assert_eq!(mesh.span(Group::Data), Span::new(4, 2));
        assert_eq!(mesh.members(Group::Data, Peers::All, 21), [17, 21, 25, 29]);
        assert_eq!(mesh.members(Group::Data, Peers::Shards(2), 21), [17, 21]);
        assert_eq!(mesh.members(Group::Data, Peers::Replicas(2), 21), [21, 29]);
        assert_eq!(mesh.members(Group::Data, Peers::Mirror, 21), [21, 25]);
        assert_eq!(mesh.span_between(0, 1).nodes, 2);
    }

    #[test]
    fn experts_stay_inside_a_rack() {
        let mesh = Mesh {
            expert: 64,
            ..mesh(1, 256, 4, 72)
        };
        assert_eq!((mesh.seats(), mesh.span(Group::Expert).nodes), (64, 1));
    }

    #[test]
    fn a_machine_is_left_partly_empty_only_if_that_takes_no_further_one() {
        assert_eq!(mesh(3, 4, 1, 8).span(Group::Tensor).nodes, 1);
        assert_eq!(mesh(3, 8, 1, 8).span(Group::Tensor).nodes, 2);
    }

    #[test]
    fn a_group_with_gaps_touches_every_rack_on_its_way() {
        // Stages of one node each, in racks of four nodes.
        let stages = mesh(8, 1, 8, 8);
        assert_eq!(
            [2, 3, 4].map(|stage| stages.span_between(stage, stage + 1).racks(4)),
            [1, 2, 1]
        );
        let [shards, replicas] =
            [Peers::Shards(32), Peers::Replicas(32)].map(|peers| mesh(1, 64, 1, 8).span_among(Group::Data, peers));
        assert_eq!((shards.nodes, shards.racks(4)), (4, 1));
        assert_eq!((replicas.nodes, replicas.racks(4)), (2, 2));
    }
}
