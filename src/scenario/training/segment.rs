//! A part of the model with its backward pass, scheduled once as blocks.

use std::ops::{AddAssign, Range};

use rustc_hash::FxHashMap;

use super::Compiled;
use super::footprint::Footprint;
use crate::error::Result;
use crate::graph::{
    Arena, Axis, CollectiveKind, DType, Graph, Group, Id, MemoryKind, Node, NodeId, Op, Phase, Value, ValueId,
};
use crate::scenario::Setup;
use crate::schedule::Timeline;
use crate::transform::Destination;
use crate::units::Picos;

/// Bytes that the ranks of a data-parallel group hold in common: dense ones, and those of experts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load([u64; 2]);

impl Load {
    pub fn of(value: &Value, bytes: u64) -> Self {
        if replicas_of(value) == Group::Data {
            Self([bytes, 0])
        } else {
            Self([0, bytes])
        }
    }

    pub fn total(self) -> u64 {
        self.0[0].saturating_add(self.0[1])
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.map(|bytes| bytes.saturating_mul(count)))
    }

    pub fn by_group(self) -> impl Iterator<Item = (Group, u64)> {
        [Group::Data, Group::ExpertData]
            .into_iter()
            .zip(self.0)
            .filter(|&(_, bytes)| bytes > 0)
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.0 = [0, 1].map(|index| self.0[index].saturating_add(other.0[index]));
    }
}

/// The ranks that hold the same stored tensor.
pub fn replicas_of(value: &Value) -> Group {
    if value.axes[0] == Axis::Experts {
        Group::ExpertData
    } else {
        Group::Data
    }
}

/// Nodes between which no data-parallel traffic starts.
pub struct Block {
    pub timeline: Timeline,
    /// The weights that it is the first of its pass to read.
    pub weights: Load,
    /// The gradients that are finished when it ends.
    pub gradients: Load,
}

/// A tensor that outlives the step.
pub struct Stored {
    pub source: NodeId,
    pub value: ValueId,
    /// The type of its finished gradient, if it is trained.
    pub gradient: Option<DType>,
    /// An earlier segment has the same tensor.
    pub is_tied: bool,
}

pub struct Segment {
    pub graph: Graph,
    /// How many of it the model has.
    pub trips: u64,
    /// Forward, then backward.
    pub blocks: [Vec<Block>; 2],
    pub stored: Vec<Stored>,
    /// What it hands to the next segment.
    pub result_bytes: u64,
    pub footprint: Footprint,
}

impl Segment {
    /// `trained` pairs each trained weight with its finished gradient.
    pub fn new(
        setup: &Setup,
        compiled: &Compiled,
        graph: Graph,
        trips: u64,
        trained: &[(ValueId, ValueId)],
        is_tied: &dyn Fn(&Node) -> bool,
    ) -> Result<Self> {
        // The forward pass ends with the node that hands over its results.
        let handover = graph
            .nodes
            .entries()
            .rfind(|(_, node)| node.phase == Phase::Forward)
            .map_or(0, |(id, _)| id.index());
        let gradients: FxHashMap<ValueId, ValueId> = trained.iter().copied().collect();
        let mut stored = Vec::new();
        for (source, node) in graph
            .nodes
            .entries()
            .filter(|(_, node)| node.is_stored() && node.phase == Phase::Forward)
        {
            let gradient = |value| gradients.get(&value).map(|&gradient| graph[gradient].dtype);
            stored.extend(node.outputs.iter().map(|&value| Stored {
                source,
                value,
                gradient: gradient(value),
                is_tied: is_tied(node),
            }));
        }
        // A layer is one block, so that the collectives within it can overlap with its kernels.
        let bucket = if setup.model.architecture.is_some() {
            u64::MAX
        } else {
            setup.runtime.bucket_size.0.max(1)
        };
        let finished = finished_gradients(&graph, trained);
        let schedule = |nodes: Range<usize>| -> Result<Vec<Block>> {
            let cuts = cut(&graph, nodes, &finished, bucket).into_iter();
            setup.with_scheduler(&compiled.placement, |scheduler| {
                cuts.map(|(nodes, weights, gradients)| {
                    Ok(Block {
                        timeline: scheduler.block(&graph, nodes)?,
                        weights,
                        gradients,
                    })
                })
                .collect()
            })
        };
        let blocks = [schedule(0..handover + 1)?, schedule(handover + 1..graph.nodes.len())?];
        let result_bytes = graph[NodeId::new(handover)]
            .inputs
            .iter()
            .map(|&result| graph[result].bytes())
            .sum();
        let footprint = Footprint::of(
            &graph,
            handover as u32,
            setup.memory_rules(&compiled.placement),
            compiled.destination == Destination::Kept,
        );
        Ok(Self {
            graph,
            trips,
            blocks,
            stored,
            result_bytes,
            footprint,
        })
    }

    /// The activations that one trip gathers from other ranks, in the phases that `counts`.
    pub fn gathered_bytes(&self, counts: impl Fn(Phase) -> bool) -> u64 {
        let gathers = |node: &&Node| match node.op {
            Op::Collective(collective) => collective.forward == Some(CollectiveKind::AllGather),
            _ => false,
        };
        self.graph
            .nodes
            .iter()
            .filter(gathers)
            .filter(|node| counts(node.phase))
            .map(|node| self.graph[node.outputs[0]].bytes())
            .sum()
    }

    pub fn weight_bytes(&self) -> u64 {
        self.blocks[0].iter().map(|block| block.weights.total()).sum()
    }

    /// Of one trip, forward and backward.
    pub fn device_time(&self) -> Picos {
        self.blocks
            .iter()
            .flatten()
            .map(|block| block.timeline.summary.queued)
            .sum()
    }
}

/// The gradients that each node is the last to work on.
fn finished_gradients(graph: &Graph, trained: &[(ValueId, ValueId)]) -> Arena<NodeId, Load> {
    let mut last_users = Arena::<ValueId, NodeId>::filled(graph.values.len(), NodeId::new(0));
    for (id, node) in graph.nodes.entries() {
        node.inputs
            .iter()
            .chain(&node.outputs)
            .for_each(|&value| last_users[value] = id);
    }
    let mut finished = Arena::filled(graph.nodes.len(), Load::default());
    for &(weight, gradient) in trained {
        finished[last_users[gradient]] += Load::of(&graph[weight], graph[gradient].bytes());
    }
    finished
}

/// Cuts a pass wherever a bucket of weights has been read, or one of gradients is finished. Gives at least one block.
fn cut(
    graph: &Graph,
    nodes: Range<usize>,
    finished: &Arena<NodeId, Load>,
    bucket: u64,
) -> Vec<(Range<usize>, Load, Load)> {
    let (roots, mut is_read) = (graph.storage_roots(), graph.marking([]));
    let (mut blocks, mut start, mut weights, mut gradients) =
        (Vec::new(), nodes.start, Load::default(), Load::default());
    for id in nodes.clone().map(NodeId::new) {
        for root in graph[id].inputs.iter().map(|&input| roots[input]) {
            if graph[root].kind == MemoryKind::Weights && !std::mem::replace(&mut is_read[root], true) {
                weights += Load::of(&graph[root], graph[root].bytes());
            }
        }
        gradients += finished[id];
        let filled = if graph[id].phase == Phase::Forward {
            weights
        } else {
            gradients
        };
        if filled.total() >= bucket && id.index() + 1 < nodes.end {
            blocks.push((
                start..id.index() + 1,
                std::mem::take(&mut weights),
                std::mem::take(&mut gradients),
            ));
            start = id.index() + 1;
        }
    }
    blocks.push((start..nodes.end, weights, gradients));
    blocks
}
