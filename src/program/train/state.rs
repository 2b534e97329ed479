//! The buffers that training keeps for stored tensors: weights, gradients and the optimizer's state, whole or sharded.

use super::chunks::Portion;
use super::{Context, TrainingPlan, routine_of};
use crate::compile::{Block, GroupBytes, Matrices, Pass, Segment, StoredTensor, replicas_of};
use crate::graph::{CollectiveKind, DType, Group, MemoryKind, Op, Phase, Value};
use crate::machine::{BufferSetId, Library, Lot, RoutineId, SegmentId, StateBuffer, Work};
use crate::memory::Area;
use crate::runtime::Sharder;
use crate::scenario::{Offload, Optimizer, Recompute, Zero};
use crate::transform::Destination;

/// 8-bit Adam leaves smaller tensors in fp32, and keeps one scale for each block of the others.
const LEAST_QUANTIZED_ELEMENTS: u64 = 4096;
const QUANTIZED_BLOCK: u64 = 256;

/// When in a step a buffer exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum During {
    Always,
    Passes,
    Update,
    /// From its segment's forward pass to its backward pass.
    InFlight,
    /// From the end of that backward pass to the end of the step.
    Finished,
}

/// DeepSpeed gathers gradients in a buffer of this many elements (`reduce_bucket_size`).
const DEEPSPEED_BUCKET_ELEMENTS: u64 = 500_000_000;
/// At stage 3 it updates so many elements at a time (`sub_group_size`).
const DEEPSPEED_SUB_GROUP_ELEMENTS: u64 = 1_000_000_000;

/// One buffer that belongs to a stored tensor, before it is sharded.
struct Holding {
    /// Follows the tensor's name.
    suffix: &'static str,
    kind: MemoryKind,
    bytes: u64,
    /// `None` is never.
    sharded_from: Option<Zero>,
    during: During,
}

/// Of one trip of a segment.
pub struct SegmentState {
    /// By when they exist.
    buffers: [Option<BufferSetId>; 5],
    /// Whole weights that were fetched for a block.
    pub fetched: Option<Lot>,
    /// The whole gradients of a block, while they are scattered or sent to the host.
    pub departing: Option<Lot>,
    /// The elements that this rank's optimizer updates.
    pub updated_elements: u64,
    pub offloaded_optimizer_bytes: u64,
    /// The trained weights, whole.
    pub trained_bytes: GroupBytes,
    /// Of weights that an earlier stage has too.
    pub tied_gradient_bytes: u64,
    /// What Muon orthogonalizes, with the ranks that share the work.
    pub matrices: Vec<(Matrices, u64)>,
    /// The trained weights and the optimizer's state, over all ranks of a stage.
    pub checkpoint_bytes: f64,
}

/// The buffers of one kind of stage, and the routines that take and free those which come and go.
pub struct StageBuffers {
    pub resident: Vec<Lot>,
    pub before_passes: RoutineId,
    pub before_update: RoutineId,
    pub after_update: RoutineId,
    pub deferred_bytes: u64,
}

/// The optimizer's state for one weight, in one buffer for each moment.
fn moment_bytes(optimizer: Optimizer, weight: &Value, dtype: DType) -> [u64; 2] {
    let elements = weight.elements();
    match optimizer {
        Optimizer::Adam8Bit if elements >= LEAST_QUANTIZED_ELEMENTS => {
            [elements + DType::Fp32.bytes(elements.div_ceil(QUANTIZED_BLOCK)); 2]
        }
        Optimizer::Adam8Bit => [DType::Fp32.bytes(elements); 2],
        // A matrix has one sum for each row, and one for each column.
        Optimizer::Adafactor => match weight.shape[..] {
            [.., rows, columns] => [columns, rows].map(|summed| dtype.bytes(elements / summed.max(1))),
            _ => [dtype.bytes(elements), 0],
        },
        _ => [0, 1].map(|moment| {
            if moment < optimizer.moments() {
                dtype.bytes(elements)
            } else {
                0
            }
        }),
    }
}

impl Context<'_> {
    /// Every rank has the whole of the fp32 weights, although the optimizer is sharded.
    pub(super) fn keeps_wide_weights(&self) -> bool {
        self.compiled.is_mixed && self.runtime.casts_weights && self.training.sharding == Zero::Optimizer
    }

    /// The ranks over which a buffer of `value` is split, if ZeRO has reached the stage `from`.
    fn shards(&self, value: &Value, from: Zero) -> u64 {
        self.shards_in(replicas_of(value), from)
    }

    pub(super) fn shards_in(&self, group: Group, from: Zero) -> u64 {
        let most = if self.sharding >= from { self.shard_group() } else { 1 };
        self.mesh.size_and_stride(group).0.min(most)
    }

    /// FSDP makes each shard of the gradients anew in a step's first pass, so in its only pass they pile up late.
    fn has_fresh_shards(&self) -> bool {
        let is_one_pass = self.wiring.pipeline.micro_batches == 1 && self.mesh.pipeline == 1;
        is_one_pass
            && self.gathers_in(Pass::Forward)
            && !self.runtime.preallocates_gradients
            && self.runtime.sharder != Sharder::DeepSpeed
            && !self.offloads(Offload::Gradients)
    }

    fn widens_sub_groups(&self) -> bool {
        self.runtime.sharder == Sharder::DeepSpeed
            && self.training.sharding == Zero::Weights
            && !self.offloads(Offload::Optimizer)
            && self.compiled.is_mixed
            && self.gradient_type != Some(DType::Fp32)
    }

    /// Muon takes the matrices of the layers, and leaves all else to AdamW.
    fn optimizer_of(&self, segment: &Segment, value: &Value) -> Optimizer {
        let is_inner = segment.is_layer || self.job.model().architecture.is_none();
        match self.training.optimizer {
            Optimizer::Muon if !is_inner || value.shape.len() < 2 => Optimizer::AdamW,
            optimizer => optimizer,
        }
    }

    /// A buffer that is offloaded lies on the host.
    fn is_on_host(&self, holding: &Holding) -> bool {
        match holding.kind {
            MemoryKind::Weights => self.offloads(Offload::Weights) && holding.during == During::Always,
            MemoryKind::Gradients => self.offloads(Offload::Gradients) && holding.sharded_from == Some(Zero::Gradients),
            MemoryKind::Optimizer => self.offloads(Offload::Optimizer),
            _ => false,
        }
    }

    /// Gives each buffer of one stored tensor.
    fn holdings(&self, value: &Value, optimizer: Optimizer, stored: &StoredTensor, mut visit: impl FnMut(Holding)) {
        use MemoryKind as Kind;
        let runtime = self.runtime;
        let Some(gradient) = stored.gradient else {
            let sharded_from = (value.kind == Kind::Weights).then_some(Zero::Weights);
            let is_widened = self.widens_frozen_rest() && value.kind == Kind::Weights && value.dtype.width() == 2.0;
            return visit(Holding {
                suffix: "",
                kind: value.kind,
                bytes: if is_widened {
                    DType::Fp32.bytes(value.elements())
                } else {
                    value.bytes()
                },
                sharded_from,
                during: During::Always,
            });
        };
        let mut hold = |suffix, kind, bytes, from, during| {
            visit(Holding {
                suffix,
                kind,
                bytes,
                sharded_from: Some(from),
                during,
            })
        };
        let elements = value.elements();
        let wide = if self.compiled.is_mixed {
            DType::Fp32
        } else {
            value.dtype
        };
        if self.compiled.is_mixed && runtime.casts_weights {
            // The optimizer's copy is the only lasting one. FSDP shards it; PyTorch's sharded optimizer alone cannot.
            hold("", Kind::Weights, wide.bytes(elements), Zero::Gradients, During::Always);
            if self.offloads(Offload::Optimizer) && !self.offloads(Offload::Weights) {
                hold(
                    ".master",
                    Kind::Optimizer,
                    wide.bytes(elements),
                    Zero::Optimizer,
                    During::Always,
                );
            }
            if self.shards(value, Zero::Weights) == 1 && !self.offloads(Offload::Weights) {
                let is_gathered = self.gathers_in(Pass::Forward) && self.mesh.pipeline == 1;
                hold(
                    ".cast",
                    Kind::Weights,
                    value.bytes(),
                    Zero::Weights,
                    if is_gathered { During::InFlight } else { During::Passes },
                );
            }
        } else {
            hold("", Kind::Weights, value.bytes(), Zero::Weights, During::Always);
            if wide != value.dtype {
                hold(
                    ".master",
                    Kind::Optimizer,
                    wide.bytes(elements),
                    Zero::Optimizer,
                    During::Always,
                );
            }
        }
        if self.has_reference {
            hold(
                ".reference",
                Kind::Weights,
                value.bytes(),
                Zero::Weights,
                During::Always,
            );
        }
        // The update reads gradients in the type of the weights that it works on, and where those lie.
        let is_widened =
            runtime.sharder == Sharder::DeepSpeed && self.training.sharding > Zero::Off && wide != gradient;
        if (is_widened && !self.widens_sub_groups())
            || (self.training.updates_on_host() && !self.offloads(Offload::Gradients))
        {
            hold(
                ".wide_grad",
                Kind::Optimizer,
                wide.bytes(elements),
                Zero::Optimizer,
                During::Update,
            );
        }
        if self.destination != Destination::Kept && !self.frees_gradients {
            hold(
                ".grad",
                Kind::Gradients,
                gradient.bytes(stored.gradient_elements),
                Zero::Gradients,
                if self.has_fresh_shards() {
                    During::Finished
                } else {
                    During::Always
                },
            );
        }
        if runtime.copies_gradients
            && self.mesh.size_and_stride(replicas_of(value)).0 > 1
            && self.sharding < Zero::Gradients
        {
            let bytes = if runtime.casts_weights {
                gradient.bytes(stored.gradient_elements)
            } else {
                value.dtype.bytes(stored.gradient_elements)
            };
            hold(".bucket", Kind::Gradients, bytes, Zero::Weights, During::Always);
        }

        for (suffix, bytes) in [".moment", ".second_moment"]
            .into_iter()
            .zip(moment_bytes(optimizer, value, wide))
        {
            hold(suffix, Kind::Optimizer, bytes, Zero::Optimizer, During::Always);
        }
        if optimizer
            .needs_temporary(runtime.fused_optimizer || self.frees_gradients || self.offloads(Offload::Optimizer))
        {
            hold(
                ".update",
                Kind::Optimizer,
                wide.bytes(elements),
                Zero::Optimizer,
                During::Update,
            );
        }
    }
}

/// A lasting copy of a weight lies in its device's area for weights, if there is one.
fn area_of(segment: &Segment, stored: &StoredTensor, holding: &Holding) -> Area {
    let (device, has_weight_area) = segment.site.placement.homes[usize::from(segment.graph[stored.source].device)];
    Area {
        device,
        holds_weights: has_weight_area && holding.kind == MemoryKind::Weights && holding.during == During::Always,
    }
}

impl SegmentState {
    /// The buffers of one trip.
    pub fn lot(&self, during: During) -> Option<Lot> {
        self.buffers[during as usize].map(|set| Lot { set, copies: 1 })
    }

    pub(super) fn add(context: &Context<'_>, id: SegmentId, library: &mut Library) -> Self {
        let segment = &library.segments[id];
        let mut sets: [Vec<StateBuffer>; 5] = Default::default();
        // A weight, its master copy, its gradient and two moments.
        sets[During::Always as usize].reserve(5 * segment.stored.len());
        let mut state = Self {
            buffers: [None; 5],
            fetched: None,
            departing: None,
            updated_elements: 0,
            offloaded_optimizer_bytes: 0,
            trained_bytes: GroupBytes::default(),
            tied_gradient_bytes: 0,
            matrices: Vec::new(),
            checkpoint_bytes: 0.0,
        };
        // On one stage, tied weights are one tensor.
        for stored in segment
            .stored
            .iter()
            .filter(|stored| !stored.is_tied || context.mesh.pipeline > 1)
        {
            let value = &segment.graph[stored.value];
            let optimizer = context.optimizer_of(segment, value);
            context.holdings(value, optimizer, stored, |holding| {
                let bytes = holding
                    .bytes
                    .div_ceil(holding.sharded_from.map_or(1, |from| context.shards(value, from)));
                if holding.kind == MemoryKind::Optimizer && context.is_on_host(&holding) {
                    state.offloaded_optimizer_bytes = state.offloaded_optimizer_bytes.saturating_add(bytes);
                }
                sets[holding.during as usize].extend((bytes > 0).then(|| StateBuffer {
                    owner: Some((id, stored.source)),
                    name: holding.suffix,
                    kind: holding.kind,
                    bytes,
                    area: if context.is_on_host(&holding) {
                        Area::HOST
                    } else {
                        area_of(segment, stored, &holding)
                    },
                }));
            });
            let Some(gradient) = stored.gradient else { continue };
            let elements = value.elements();
            let updated = stored
                .gradient_elements
                .div_ceil(context.shards(value, Zero::Optimizer));
            state.updated_elements = state.updated_elements.saturating_add(updated);
            if let (Optimizer::Muon, &[.., rows, columns]) = (optimizer, &value.shape[..]) {
                let matrices = Matrices {
                    count: elements / (rows * columns).max(1),
                    short_side: rows.min(columns),
                    long_side: rows.max(columns),
                };
                state.matrices.push((matrices, context.shards(value, Zero::Optimizer)));
            }
            let wide = if context.compiled.is_mixed {
                DType::Fp32
            } else {
                value.dtype
            };
            let saved = wide.bytes(elements) + moment_bytes(optimizer, value, wide).iter().sum::<u64>();
            let parts = context.mesh.ranks_per_stage() / context.mesh.size_and_stride(replicas_of(value)).0;
            state.checkpoint_bytes += if stored.is_tied {
                0.0
            } else {
                saved as f64 * parts as f64
            };
            let dtype = if context.keeps_wide_weights() {
                DType::Fp32
            } else {
                value.dtype
            };
            state.trained_bytes += GroupBytes::of(value, dtype.bytes(elements));
            if stored.is_tied {
                let bytes = gradient
                    .bytes(elements)
                    .div_ceil(context.shards(value, Zero::Gradients));
                state.tied_gradient_bytes = state.tied_gradient_bytes.saturating_add(bytes);
            }
        }
        if context.holds_input_gradients() && segment.is_layer {
            sets[During::Passes as usize].push(StateBuffer::of_stage(
                "gradients of the layers' inputs",
                MemoryKind::Activations,
                segment.result_bytes,
            ));
        }
        if context.widens_frozen_rest() && segment.is_layer && context.training.recompute == Recompute::Full {
            let name = "the layers' inputs in fp32, beyond 16 bits";
            sets[During::Passes as usize].push(StateBuffer::of_stage(
                name,
                MemoryKind::Activations,
                segment.result_bytes,
            ));
        }
        let largest = |applies: bool, bytes_of: fn(&Block) -> u64| {
            segment
                .blocks
                .iter()
                .map(bytes_of)
                .max()
                .filter(|&bytes| applies && bytes > 0)
        };
        let streams_weights = context.gathers_in(Pass::Backward) || context.offloads(Offload::Weights);
        let weights = largest(streams_weights, |block| block.weights.total());
        let streams_gradients = context.sharding >= Zero::Gradients || context.offloads(Offload::Gradients);
        let mut gradients = largest(streams_gradients, |block| {
            block.gradients.total() + block.tied_gradients.total()
        });
        // The next block's weights are there too.
        let mut blocks = segment.blocks_in(Pass::Forward).count() as u64 * segment.trips;
        if context.runtime.sharder == Sharder::Xla {
            let trained = segment.stored.iter().filter(|stored| stored.gradient.is_some());
            gradients = gradients.and(trained.map(|stored| segment.graph[stored.value].bytes()).max());
            blocks = blocks.min(1);
        }
        let mut lot = |name, kind, bytes, copies| Lot {
            set: library.buffer_sets.push(vec![StateBuffer::of_stage(name, kind, bytes)]),
            copies,
        };
        state.fetched = weights.map(|bytes| lot("gathered weights", MemoryKind::Weights, bytes, blocks.min(2)));
        state.departing = gradients.map(|bytes| lot("gradients to scatter", MemoryKind::Gradients, bytes, 1));
        state.buffers = sets.map(|set| (!set.is_empty()).then(|| library.buffer_sets.push(set)));
        state
    }
}

impl TrainingPlan<'_> {
    /// The segments of a stage, with their trips.
    pub(super) fn portions(&self, stage: usize) -> impl Iterator<Item = Portion> + '_ {
        self.context
            .wiring
            .positions(stage)
            .flat_map(|position| self.chunks.at(position).iter().copied())
    }

    pub(super) fn add_stage_buffers(&mut self, stage: usize) -> StageBuffers {
        let mut in_passes = self.add_traffic_buffers(stage);
        in_passes.extend(self.lots(stage, During::Passes));
        let mut in_update = self.lots(stage, During::Update);
        in_update.extend(self.add_sub_group(stage));
        let resident = self.lots(stage, During::Always);
        let one_by_one = |lot: Lot| (0..lot.copies).map(move |_| Lot { copies: 1, ..lot });
        let finished: Vec<Lot> = self
            .lots(stage, During::Finished)
            .into_iter()
            .flat_map(one_by_one)
            .collect();
        let routines = &mut self.library.routines;
        let swap = in_passes
            .iter()
            .copied()
            .map(Work::Free)
            .chain(in_update.iter().copied().map(Work::Take));
        StageBuffers {
            resident,
            before_update: routines.push(routine_of(swap)),
            before_passes: routines.push(routine_of(in_passes.into_iter().map(Work::Take))),
            after_update: routines.push(routine_of(in_update.into_iter().chain(finished).map(Work::Free))),
            deferred_bytes: if self.context.runtime.defers_frees {
                self.deferred_bytes(stage)
            } else {
                0
            },
        }
    }

    /// One lot for each of the stage's segments.
    fn lots(&self, stage: usize, during: During) -> Vec<Lot> {
        let mut lots: Vec<Lot> = Vec::new();
        for portion in self.portions(stage) {
            let Some(set) = self.states[portion.segment].buffers[during as usize] else {
                continue;
            };
            match lots.iter_mut().find(|lot| lot.set == set) {
                Some(lot) => lot.copies += portion.trips,
                None => lots.push(Lot {
                    set,
                    copies: portion.trips,
                }),
            }
        }
        lots
    }

    fn add_sub_group(&mut self, stage: usize) -> Option<Lot> {
        if !self.context.widens_sub_groups() {
            return None;
        }
        let elements = |portion: Portion| {
            self.states[portion.segment]
                .updated_elements
                .saturating_mul(portion.trips)
        };
        let elements = self.portions(stage).map(elements).fold(0, u64::saturating_add);
        let bytes = DType::Fp32.bytes(elements.min(DEEPSPEED_SUB_GROUP_ELEMENTS));
        let buffer = StateBuffer::of_stage("widened gradients", MemoryKind::Optimizer, bytes);
        Some(Lot {
            set: self.library.buffer_sets.push(vec![buffer]),
            copies: 1,
        })
    }

    /// Buffers for traffic that are there throughout the passes.
    fn add_traffic_buffers(&mut self, stage: usize) -> Vec<Lot> {
        let context = &self.context;
        let has_bucket = context.runtime.sharder == Sharder::DeepSpeed && context.sharding >= Zero::Gradients;
        let gradient_type = context.gradient_type.or(context.compiled.dtype).unwrap_or(DType::Fp32);
        let bucket = if has_bucket {
            gradient_type.bytes(DEEPSPEED_BUCKET_ELEMENTS)
        } else {
            0
        };
        let blocks = self
            .portions(stage)
            .flat_map(|portion| &self.library.segments[portion.segment].blocks);
        let activations = blocks.map(|block| block.offloaded_bytes).max().unwrap_or(0);
        let needed = [
            (
                StateBuffer::of_stage("bucket of gradients", MemoryKind::Gradients, bucket),
                1,
            ),
            (
                StateBuffer::of_stage("activations on their way", MemoryKind::Activations, activations),
                1,
            ),
        ];
        let needed = needed.into_iter().filter(|(buffer, _)| buffer.bytes > 0);
        needed
            .map(|(buffer, copies)| Lot {
                set: self.library.buffer_sets.push(vec![buffer]),
                copies,
            })
            .collect()
    }

    /// What was gathered since the device was last level with the host. The host runs a forward pass ahead, or one
    /// layer where a pipeline's receives hold it back.
    fn deferred_bytes(&self, stage: usize) -> u64 {
        let gathered = |portion: &Portion, only: Option<Phase>| -> u64 {
            let graph = &self.library.segments[portion.segment].graph;
            let gathers = graph.nodes.iter().filter(|node| {
                matches!(node.op, Op::Collective(collective) if collective.forward == Some(CollectiveKind::AllGather))
                    && only.is_none_or(|phase| node.phase == phase)
            });
            gathers.map(|node| graph[node.outputs[0]].bytes()).sum()
        };
        if self.context.mesh.pipeline > 1 {
            return self
                .portions(stage)
                .map(|portion| gathered(&portion, None))
                .max()
                .unwrap_or(0);
        }
        let each = self
            .portions(stage)
            .map(|portion| gathered(&portion, Some(Phase::Forward)).saturating_mul(portion.trips));
        each.fold(0, u64::saturating_add)
    }
}
