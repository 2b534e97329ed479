//! The buffers that training keeps for stored tensors: weights, gradients and the optimizer's state, whole or sharded.

use super::chunks::Portion;
use super::{Context, TrainingPlan, routine_of};
use crate::compile::{Block, GroupBytes, Segment, StoredTensor, replicas_of};
use crate::graph::{CollectiveKind, DType, MemoryKind, Op, Phase, Value};
use crate::machine::{BufferSetId, Library, Lot, RoutineId, SegmentId, StateBuffer, Work};
use crate::memory::Area;
use crate::scenario::{Optimizer, Zero};
use crate::transform::Destination;

/// 8-bit Adam leaves smaller tensors in fp32, and keeps one scale for each block of the others.
const LEAST_QUANTIZED_ELEMENTS: u64 = 4096;
const QUANTIZED_BLOCK: u64 = 256;

/// When in a step a buffer exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum During {
    Always,
    Passes,
    Update,
}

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
    buffers: [Option<BufferSetId>; 3],
    /// The elements that this rank's optimizer updates.
    pub updated_elements: u64,
    /// The trained weights, whole.
    pub trained_bytes: GroupBytes,
    /// Of weights that an earlier stage has too.
    pub tied_gradient_bytes: u64,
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
        if self.sharding >= from {
            self.mesh.size_and_stride(replicas_of(value)).0
        } else {
            1
        }
    }

    /// Gives each buffer of one stored tensor, whose finished gradient has this type if it is trained.
    fn holdings(&self, value: &Value, gradient: Option<DType>, mut visit: impl FnMut(Holding)) {
        use MemoryKind as Kind;
        let runtime = self.runtime;
        let Some(gradient) = gradient else {
            let sharded_from = (value.kind == Kind::Weights).then_some(Zero::Weights);
            return visit(Holding {
                suffix: "",
                kind: value.kind,
                bytes: value.bytes(),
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
            if self.shards(value, Zero::Weights) == 1 {
                hold(".cast", Kind::Weights, value.bytes(), Zero::Weights, During::Passes);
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
        if self.destination != Destination::Kept {
            hold(
                ".grad",
                Kind::Gradients,
                gradient.bytes(elements),
                Zero::Gradients,
                During::Always,
            );
        }
        if runtime.copies_gradients && self.shards(value, Zero::Off) > 1 && self.sharding < Zero::Gradients {
            let bytes = if runtime.casts_weights {
                gradient.bytes(elements)
            } else {
                value.bytes()
            };
            hold(".bucket", Kind::Gradients, bytes, Zero::Gradients, During::Always);
        }
        let optimizer = self.training.optimizer;
        for (suffix, bytes) in [".moment", ".second_moment"]
            .into_iter()
            .zip(moment_bytes(optimizer, value, wide))
        {
            hold(suffix, Kind::Optimizer, bytes, Zero::Optimizer, During::Always);
        }
        if optimizer.needs_temporary(runtime.fused_optimizer) {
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
    pub(super) fn add(context: &Context<'_>, id: SegmentId, library: &mut Library) -> Self {
        let segment = &library.segments[id];
        let mut sets: [Vec<StateBuffer>; 3] = Default::default();
        let mut state = Self {
            buffers: [None; 3],
            updated_elements: 0,
            trained_bytes: GroupBytes::default(),
            tied_gradient_bytes: 0,
        };
        // On one stage, tied weights are one tensor.
        for stored in segment
            .stored
            .iter()
            .filter(|stored| !stored.is_tied || context.mesh.pipeline > 1)
        {
            let value = &segment.graph[stored.value];
            context.holdings(value, stored.gradient, |holding| {
                let bytes = holding
                    .bytes
                    .div_ceil(holding.sharded_from.map_or(1, |from| context.shards(value, from)));
                sets[holding.during as usize].extend((bytes > 0).then(|| StateBuffer {
                    owner: Some((id, stored.source)),
                    name: holding.suffix,
                    kind: holding.kind,
                    bytes,
                    area: area_of(segment, stored, &holding),
                }));
            });
            let Some(gradient) = stored.gradient else { continue };
            let elements = value.elements();
            let updated = elements.div_ceil(context.shards(value, Zero::Optimizer));
            state.updated_elements = state.updated_elements.saturating_add(updated);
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
        let mut in_passes = self.add_unsharded_buffers(stage);
        in_passes.extend(self.lots(stage, During::Passes));
        let in_update = self.lots(stage, During::Update);
        let resident = self.lots(stage, During::Always);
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
            after_update: routines.push(routine_of(in_update.into_iter().map(Work::Free))),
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

    /// Under ZeRO, the whole weights of two blocks are there at a time, and the whole gradients of one.
    fn add_unsharded_buffers(&mut self, stage: usize) -> Vec<Lot> {
        let largest = |from: Zero, bytes_of: fn(&Block) -> u64| {
            let sharded = self.portions(stage).filter(|_| self.context.sharding >= from);
            let blocks = sharded.flat_map(|portion| &self.library.segments[portion.segment].blocks);
            blocks.map(bytes_of).max().unwrap_or(0)
        };
        let buffer = |name, kind, bytes| StateBuffer {
            owner: None,
            name,
            kind,
            bytes,
            area: Area::working(0),
        };
        let weights = buffer(
            "gathered weights",
            MemoryKind::Weights,
            largest(Zero::Weights, |block| block.weights.total()),
        );
        let gradient_bytes = largest(Zero::Gradients, |block| {
            block.gradients.total() + block.tied_gradients.total()
        });
        let gradients = buffer("gradients to scatter", MemoryKind::Gradients, gradient_bytes);
        let needed = [(weights, 2), (gradients, 1)]
            .into_iter()
            .filter(|(buffer, _)| buffer.bytes > 0);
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
