//! Where the ranks of a parallel plan sit.

use crate::graph::Group;

/// The sizes of a plan's axes. Neighbouring ranks differ first in `tensor`, then `context`, `data` and `pipeline`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mesh {
    pub tensor: u64,
    pub context: u64,
    pub data: u64,
    pub pipeline: u64,
    /// Experts are spread over runs of this many neighbouring ranks of a stage.
    pub expert: u64,
    pub per_node: u64,
}

/// The ranks of one group, and the nodes that they are spread over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Span {
    pub ranks: u64,
    pub nodes: u64,
}

impl Mesh {
    pub const SINGLE: Self = Self {
        tensor: 1,
        context: 1,
        data: 1,
        pipeline: 1,
        expert: 1,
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
        (self.tensor / self.expert).max(1)
    }

    /// A group's size, and the distance between its members.
    pub fn size_and_stride(&self, group: Group) -> (u64, u64) {
        match group {
            Group::Tensor => (self.tensor, 1),
            Group::Context => (self.context, self.tensor),
            Group::Expert => (self.expert, self.expert_tensor()),
            Group::Data => (self.context * self.data, self.tensor),
            Group::ExpertData => {
                let copy = self.expert * self.expert_tensor();
                (self.ranks_per_stage() / copy, copy)
            }
            Group::Pipeline => (self.pipeline, self.ranks_per_stage()),
        }
    }

    /// The span of the worst-placed group: groups that do not tile a node straddle two.
    pub fn span(&self, group: Group) -> Span {
        let (ranks, stride) = self.size_and_stride(group);
        let extent = ranks * stride;
        let straddles = self.ranks() > self.per_node && extent < self.per_node && !self.per_node.is_multiple_of(extent);
        Span {
            ranks,
            nodes: (extent.div_ceil(self.per_node) + u64::from(straddles)).min(ranks),
        }
    }

    /// The span of the link between two stages.
    pub fn span_between(&self, stage: u64, other: u64) -> Span {
        let (first, last) = (
            stage.min(other) * self.ranks_per_stage(),
            (stage.max(other) + 1) * self.ranks_per_stage() - 1,
        );
        Span {
            ranks: 2,
            nodes: if first / self.per_node == last / self.per_node {
                1
            } else {
                2
            },
        }
    }

    /// The members of the group that `rank` belongs to.
    pub fn members(&self, group: Group, rank: u64) -> impl Iterator<Item = u64> + use<> {
        let (size, stride) = self.size_and_stride(group);
        let first = rank - (rank / stride % size) * stride;
        (0..size).map(move |index| first + index * stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_follow_the_rank_order() {
        let mesh = Mesh {
            tensor: 4,
            data: 4,
            pipeline: 2,
            per_node: 8,
            ..Mesh::SINGLE
        };
        assert_eq!(mesh.span(Group::Tensor), Span { ranks: 4, nodes: 1 });
        assert_eq!(mesh.span(Group::Data), Span { ranks: 4, nodes: 2 });
        assert_eq!(mesh.members(Group::Data, 21).collect::<Vec<_>>(), [17, 21, 25, 29]);
        assert_eq!(mesh.span_between(0, 1).nodes, 2);
    }
}
