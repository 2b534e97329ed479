//! A part of the model, scheduled once as blocks.

use std::ops::{AddAssign, Range};
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::cut::{Cut, Piece};
use super::training::Trained;
use super::{Key, Purpose, Site};
use crate::cache::Shared;
use crate::error::Result;
use crate::graph::{Arena, Axis, DType, Graph, Group, Id, MemoryKind, NodeId, Phase, Value, ValueId};
use crate::memory::{Footprint, Level, Lifetimes, Rules};
use crate::schedule::{KernelCache, Timeline};
use crate::transform::{self, Destination};
use crate::units::Picos;

/// Bytes that the ranks of a data-parallel group hold in common.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GroupBytes {
    dense: u64,
    /// Experts have fewer replicas.
    experts: u64,
}

impl GroupBytes {
    pub fn of(value: &Value, bytes: u64) -> Self {
        match replicas_of(value) {
            Group::Data => Self {
                dense: bytes,
                experts: 0,
            },
            _ => Self {
                dense: 0,
                experts: bytes,
            },
        }
    }

    pub fn total(self) -> u64 {
        self.dense.saturating_add(self.experts)
    }

    pub fn times(self, count: u64) -> Self {
        Self {
            dense: self.dense.saturating_mul(count),
            experts: self.experts.saturating_mul(count),
        }
    }

    pub fn halved(self) -> Self {
        Self {
            dense: self.dense / 2,
            experts: self.experts / 2,
        }
    }

    pub fn by_group(self) -> impl Iterator<Item = (Group, u64)> {
        [(Group::Data, self.dense), (Group::ExpertData, self.experts)]
            .into_iter()
            .filter(|&(_, bytes)| bytes > 0)
    }
}

impl AddAssign for GroupBytes {
    fn add_assign(&mut self, other: Self) {
        self.dense = self.dense.saturating_add(other.dense);
        self.experts = self.experts.saturating_add(other.experts);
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

/// What a stage does in one go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    Backward,
    /// The second half of a backward pass, where a schedule splits it.
    WeightGradients,
    Update,
}

/// Nodes between which no task of another resource starts.
#[derive(Clone)]
pub struct Block {
    pub timeline: Timeline,
    pub pass: Pass,
    pub nodes: Range<usize>,
    /// The weights that it is the first of its pass to read.
    pub weights: GroupBytes,
    /// The gradients that are finished when it ends.
    pub gradients: GroupBytes,
    /// Likewise, of weights that an earlier segment has too.
    pub tied_gradients: GroupBytes,
    /// The activations that it sends to the host, or in a backward pass needs from there.
    pub offloaded_bytes: u64,
    /// For how long its own collectives run beside its kernels.
    pub hidden_traffic: Picos,
}

impl Block {
    pub(super) fn new(timeline: Timeline, pass: Pass, nodes: Range<usize>) -> Self {
        Self {
            timeline,
            pass,
            nodes,
            weights: GroupBytes::default(),
            gradients: GroupBytes::default(),
            tied_gradients: GroupBytes::default(),
            offloaded_bytes: 0,
            hidden_traffic: Picos::ZERO,
        }
    }
}

/// A tensor that outlives a training step.
pub struct StoredTensor {
    pub source: NodeId,
    pub value: ValueId,
    /// The type of its finished gradient, if it is trained.
    pub gradient: Option<DType>,
    /// Of that gradient. A sparse one has fewer than the tensor.
    pub gradient_elements: u64,
    /// An earlier segment has the same tensor.
    pub is_tied: bool,
}

/// Which of a segment's tensors its footprint has. The program holds buffers for the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tracking {
    /// It is one block, with its weights and caches.
    All,
    /// Not the stored ones, which may be sharded or in other types. With `keeps_gradients`, these and the inputs stay
    /// until the step ends.
    Transient {
        keeps_gradients: bool,
    },
    None,
}

pub struct Segment {
    pub graph: Graph,
    pub site: Shared<Site>,
    /// How many of it the model has.
    pub trips: u64,
    pub is_layer: bool,
    /// More than one where kinds of layer alternate, and none outside the layers.
    pub layers_per_trip: u64,
    /// Its trips are spread evenly among those of the segment before, which is the same layer without recomputation.
    pub is_interspersed: bool,

    /// One trip runs each of these once, in order.
    pub blocks: Vec<Block>,
    pub tracking: Tracking,
    /// Listed only where the footprint leaves them out.
    pub stored: Vec<StoredTensor>,
    /// What it hands to the next segment.
    pub result_bytes: u64,
    levels: OnceLock<Vec<Level>>,
}

impl Segment {
    pub(super) fn new(piece: Piece, blocks: Vec<Block>, tracking: Tracking, site: &Shared<Site>) -> Self {
        Self {
            layers_per_trip: piece.layers_per_trip(),
            result_bytes: piece
                .graph
                .outputs
                .iter()
                .map(|&output| piece.graph[output].bytes())
                .sum(),
            graph: piece.graph,
            site: site.clone(),
            trips: piece.trips,
            is_layer: piece.is_layer,
            is_interspersed: piece.is_interspersed,
            blocks,
            tracking,
            stored: Vec::new(),
            levels: OnceLock::new(),
        }
    }

    /// In the steady state. `is_open` says that the model leaves some input size open.
    pub(super) fn forward(piece: Piece, site: &Shared<Site>, is_open: bool) -> Result<Self> {
        let timeline = site.schedule(&piece.graph, &mut KernelCache::warm(is_open))?;
        let block = Block::new(timeline, Pass::Forward, 0..piece.graph.nodes.len());
        Ok(Self::new(piece, vec![block], Tracking::All, site))
    }

    /// One block with no kernels.
    pub fn idle(site: &Shared<Site>) -> Result<Self> {
        let graph = Graph::default();
        let block = Block::new(site.schedule_block(&graph, 0..0)?, Pass::Update, 0..0);
        Ok(Self::new(Piece::once(graph), vec![block], Tracking::None, site))
    }

    /// The forward pass alone, for a frozen copy of the model. It saves nothing, so no peak of a step lies in it.
    pub fn frozen(&self) -> Self {
        let blocks = self.blocks_in(Pass::Forward).map(|(_, block)| Block {
            offloaded_bytes: 0,
            ..block.clone()
        });
        Self::new(
            Piece::once(self.graph.clone()),
            blocks.collect(),
            Tracking::None,
            &self.site,
        )
    }

    pub(super) fn with_backward(mut piece: Piece, trained: &Trained, key: &Key, site: &Shared<Site>) -> Result<Self> {
        let Purpose::Train(backward) = &key.purpose else {
            unreachable!("only training differentiates")
        };
        // What the loss saves is read at once.
        let offloads = backward.offloads_activations && (piece.is_layer || key.cut != Cut::AtLayers);
        let offloaded = if offloads {
            transform::offload_activations(&mut piece.graph)
        } else {
            Vec::new()
        };
        let finished = trained.gradients.iter().map(|&(_, gradient)| gradient);
        let deferred = backward
            .is_split
            .then(|| transform::defer_weight_gradients(&mut piece.graph, finished));
        let graph = &piece.graph;
        // The forward pass ends with the node that hands over its results.
        let last_forward = graph.nodes.entries().rfind(|(_, node)| node.phase == Phase::Forward);
        let handover = last_forward.map_or(0, |(id, _)| id.index());
        let cutter = BlockCutter {
            graph,
            site,
            finished: finished_gradients(graph, trained),
            is_offloaded: graph.marking(offloaded.iter().flat_map(|pair| [pair.saved, pair.fetched])),
            // A layer is one block, so that the collectives within it can overlap with its kernels.
            bucket: if key.cut == Cut::AtLayers {
                u64::MAX
            } else {
                site.target.runtime.bucket_size.0.max(1)
            },
        };
        let mut blocks = cutter.cut(0..handover + 1, Pass::Forward)?;
        blocks.extend(cutter.cut(handover + 1..deferred.unwrap_or(graph.nodes.len()), Pass::Backward)?);
        if let Some(start) = deferred {
            blocks.extend(cutter.cut(start..graph.nodes.len(), Pass::WeightGradients)?);
        }
        let keeps_gradients = backward.destination == Destination::Kept && !backward.frees_gradients;
        let result_bytes = graph[NodeId::new(handover)]
            .inputs
            .iter()
            .map(|&result| graph[result].bytes())
            .sum();
        let stored = stored_tensors(graph, trained);
        Ok(Self {
            stored,
            result_bytes,
            ..Self::new(piece, blocks, Tracking::Transient { keeps_gradients }, site)
        })
    }

    /// The blocks of one pass, with their indices.
    pub fn blocks_in(&self, pass: Pass) -> impl Iterator<Item = (usize, &Block)> {
        self.blocks
            .iter()
            .enumerate()
            .filter(move |(_, block)| block.pass == pass)
    }

    pub fn weight_bytes(&self) -> u64 {
        self.blocks_in(Pass::Forward)
            .map(|(_, block)| block.weights.total())
            .sum()
    }

    /// Of one trip, when no kernel waits for the host.
    pub fn device_time(&self) -> Picos {
        self.blocks.iter().map(|block| block.timeline.summary.queued).sum()
    }

    /// With `explains`, it records why each in-place merge was made or refused.
    pub fn footprint(&self, explains: bool) -> Footprint<'_> {
        let rules = Rules {
            explains,
            ..self.site.memory_rules()
        };
        match self.tracking {
            Tracking::All => Footprint::whole(Lifetimes::of(&self.graph, Some(&self.blocks[0].timeline), rules)),
            Tracking::Transient { keeps_gradients } => {
                let blocks = self
                    .blocks
                    .iter()
                    .map(|block| block.nodes.start as u32..block.nodes.end as u32);
                Footprint::transient(
                    Lifetimes::of(&self.graph, None, rules),
                    blocks.collect(),
                    keeps_gradients,
                )
            }
            Tracking::None => Footprint::whole(Lifetimes::default()),
        }
    }

    /// The level of each block on the main device. They are kept, since a search asks for them once for each plan.
    pub fn levels(&self) -> &[Level] {
        self.levels
            .get_or_init(|| self.footprint(false).levels(crate::memory::Area::working(0)))
    }
}

fn stored_tensors(graph: &Graph, trained: &Trained) -> Vec<StoredTensor> {
    let gradients: FxHashMap<ValueId, ValueId> = trained.gradients.iter().copied().collect();
    let mut stored = Vec::new();
    for (source, node) in graph
        .nodes
        .entries()
        .filter(|(_, node)| node.is_stored() && node.phase == Phase::Forward)
    {
        stored.extend(node.outputs.iter().map(|&value| StoredTensor {
            source,
            value,
            gradient: gradients.get(&value).map(|&gradient| graph[gradient].dtype),
            gradient_elements: gradients.get(&value).map_or(0, |&gradient| graph[gradient].elements()),
            is_tied: trained.tied.contains(&value),
        }));
    }
    stored
}

/// The gradients that one node is the last to work on.
#[derive(Debug, Clone, Copy, Default)]
struct Finished {
    own: GroupBytes,
    tied: GroupBytes,
}

fn finished_gradients(graph: &Graph, trained: &Trained) -> Arena<NodeId, Finished> {
    let mut last_users = Arena::<ValueId, NodeId>::filled(graph.values.len(), NodeId::new(0));
    for (id, node) in graph.nodes.entries() {
        node.inputs
            .iter()
            .chain(&node.outputs)
            .for_each(|&value| last_users[value] = id);
    }
    let mut finished = Arena::filled(graph.nodes.len(), Finished::default());
    for &(weight, gradient) in &trained.gradients {
        let bytes = GroupBytes::of(&graph[weight], graph[gradient].bytes());
        let at: &mut Finished = &mut finished[last_users[gradient]];
        if trained.tied.contains(&weight) {
            at.tied += bytes
        } else {
            at.own += bytes
        }
    }
    finished
}

/// Cuts a pass wherever a bucket of weights has been read, one of gradients is finished, or one of activations has moved.
struct BlockCutter<'a> {
    graph: &'a Graph,
    site: &'a Site,
    finished: Arena<NodeId, Finished>,
    is_offloaded: Arena<ValueId, bool>,
    bucket: u64,
}

impl BlockCutter<'_> {
    /// Gives at least one block.
    fn cut(&self, nodes: Range<usize>, pass: Pass) -> Result<Vec<Block>> {
        let graph = self.graph;
        let roots = graph.storage_roots();
        let mut is_read = graph.marking([]);
        let starting_at = |start| Block::new(Timeline::default(), pass, start..nodes.end);
        let mut blocks = Vec::new();
        let mut block = starting_at(nodes.start);
        for id in nodes.clone().map(NodeId::new) {
            for root in graph[id].inputs.iter().map(|&input| roots[input]) {
                if graph[root].kind == MemoryKind::Weights && !std::mem::replace(&mut is_read[root], true) {
                    block.weights += GroupBytes::of(&graph[root], graph[root].bytes());
                }
            }
            let offloaded = graph[id].outputs.iter().filter(|&&output| self.is_offloaded[output]);
            block.offloaded_bytes += offloaded.map(|&output| graph[output].bytes()).sum::<u64>();
            block.gradients += self.finished[id].own;
            block.tied_gradients += self.finished[id].tied;
            let filled = if pass == Pass::Forward {
                block.weights
            } else {
                block.gradients
            };
            let end = id.index() + 1;
            if filled.total().max(block.offloaded_bytes) >= self.bucket && end < nodes.end {
                block.nodes.end = end;
                blocks.push(std::mem::replace(&mut block, starting_at(end)));
            }
        }
        blocks.push(block);
        for block in &mut blocks {
            block.timeline = self.site.schedule_block(graph, block.nodes.clone())?;
            block.hidden_traffic = block.timeline.hidden_traffic();
        }
        Ok(blocks)
    }
}
