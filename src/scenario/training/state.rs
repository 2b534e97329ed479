//! What training keeps for each stored tensor: weights, gradients and the optimizer's state, whole or sharded.

use super::Compiled;
use super::segment::{Load, Segment, Stored, replicas_of};
use crate::graph::{DType, MemoryKind, Value};
use crate::memory::ByKind;
use crate::scenario::{Optimizer, Setup};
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
}

/// One buffer that belongs to a stored tensor.
#[derive(Debug, Clone, Copy)]
pub struct Holding {
    /// Follows the tensor's name.
    pub suffix: &'static str,
    pub kind: MemoryKind,
    pub bytes: u64,
    pub during: During,
}

/// The sums over one trip of a segment.
#[derive(Debug, Clone, Copy, Default)]
pub struct State {
    pub in_passes: ByKind,
    pub in_update: ByKind,
    /// Elements that this rank's optimizer updates.
    pub updated: u64,
    /// The trained weights, whole.
    pub trained: Load,
    /// The gradients of weights that an earlier stage has too.
    pub tied_bytes: u64,
}

impl Optimizer {
    /// Tensors of the weights' size that an update reads and writes beside them.
    pub(super) fn moments(self) -> u64 {
        match self {
            Self::AdamW | Self::Adam | Self::Adam8Bit => 2,
            Self::Momentum => 1,
            Self::Adafactor | Self::Sgd => 0,
        }
    }

    /// Its state for one weight, in one buffer for each moment.
    fn moment_bytes(self, weight: &Value, dtype: DType) -> [u64; 2] {
        let elements = weight.elements();
        match self {
            Self::Adam8Bit if elements >= LEAST_QUANTIZED_ELEMENTS => {
                [elements + DType::Fp32.bytes(elements.div_ceil(QUANTIZED_BLOCK)); 2]
            }
            Self::Adam8Bit => [DType::Fp32.bytes(elements); 2],
            // A matrix has one sum for each row, and one for each column.
            Self::Adafactor => match weight.shape[..] {
                [.., rows, columns] => [columns, rows].map(|summed| dtype.bytes(elements / summed.max(1))),
                _ => [dtype.bytes(elements), 0],
            },
            _ => [0, 1].map(|moment| {
                if moment < self.moments() {
                    dtype.bytes(elements)
                } else {
                    0
                }
            }),
        }
    }

    /// An update that is not one kernel needs room for its denominators.
    pub(super) fn needs_temporary(self, is_fused: bool) -> bool {
        !is_fused && matches!(self, Self::AdamW | Self::Adam | Self::Adafactor)
    }
}

/// A rank's part of `amount`, which is split over the tensor's replicas from this stage of ZeRO on.
fn share(amount: u64, from_stage: u64, value: &Value, setup: &Setup) -> u64 {
    if setup.settings.zero >= Some(from_stage) {
        amount.div_ceil(setup.mesh.size_and_stride(replicas_of(value)).0)
    } else {
        amount
    }
}

/// On one stage, tied weights are one tensor.
fn is_counted(stored: &Stored, setup: &Setup) -> bool {
    !stored.is_tied || setup.mesh.pipeline > 1
}

/// Gives each buffer of each stored tensor of one trip.
pub fn holdings(segment: &Segment, compiled: &Compiled, setup: &Setup, mut visit: impl FnMut(&Stored, Holding)) {
    use {During::*, MemoryKind as Kind};
    let (runtime, optimizer) = (&setup.runtime, setup.settings.optimizer.unwrap_or(Optimizer::AdamW));
    for stored in segment.stored.iter().filter(|stored| is_counted(stored, setup)) {
        let value = &segment.graph[stored.value];
        let mut hold = |suffix, kind, bytes, from_stage, during| {
            let bytes = share(bytes, from_stage, value, setup);
            (bytes > 0).then(|| {
                visit(
                    stored,
                    Holding {
                        suffix,
                        kind,
                        bytes,
                        during,
                    },
                )
            });
        };
        let Some(gradient) = stored.gradient else {
            hold(
                "",
                value.kind,
                value.bytes(),
                if value.kind == Kind::Weights { 3 } else { u64::MAX },
                Always,
            );
            continue;
        };
        let (elements, wide) = (
            value.elements(),
            if compiled.is_mixed { DType::Fp32 } else { value.dtype },
        );
        if compiled.is_mixed && runtime.casts_weights {
            // The optimizer's copy is the only lasting one. FSDP shards it; PyTorch's sharded optimizer alone cannot.
            hold("", Kind::Weights, wide.bytes(elements), 2, Always);
            if share(elements, 3, value, setup) == elements {
                hold(".cast", Kind::Weights, value.bytes(), 3, Passes);
            }
        } else {
            hold("", Kind::Weights, value.bytes(), 3, Always);
            hold(
                ".master",
                Kind::Optimizer,
                if wide == value.dtype { 0 } else { wide.bytes(elements) },
                1,
                Always,
            );
        }
        if compiled.destination != Destination::Kept {
            hold(".grad", Kind::Gradients, gradient.bytes(elements), 2, Always);
        }
        let has_buckets = setup.mesh.size_and_stride(replicas_of(value)).0 > 1 && setup.settings.zero < Some(2);
        if runtime.copies_gradients && has_buckets {
            hold(
                ".bucket",
                Kind::Gradients,
                if runtime.casts_weights {
                    gradient.bytes(elements)
                } else {
                    value.bytes()
                },
                2,
                Always,
            );
        }
        for (suffix, bytes) in [".moment", ".second_moment"]
            .into_iter()
            .zip(optimizer.moment_bytes(value, wide))
        {
            hold(suffix, Kind::Optimizer, bytes, 1, Always);
        }
        if optimizer.needs_temporary(runtime.fused_optimizer) {
            hold(".update", Kind::Optimizer, wide.bytes(elements), 1, Update);
        }
    }
}

impl Compiled {
    /// Every rank has the whole of the fp32 weights, although the optimizer is sharded.
    pub(super) fn keeps_wide_weights(&self, setup: &Setup) -> bool {
        self.is_mixed && setup.runtime.casts_weights && setup.settings.zero == Some(1)
    }
}

impl State {
    pub fn of(segment: &Segment, compiled: &Compiled, setup: &Setup) -> Self {
        let mut state = Self::default();
        holdings(segment, compiled, setup, |_, holding| {
            for (sum, absent) in [
                (&mut state.in_passes, During::Update),
                (&mut state.in_update, During::Passes),
            ] {
                if holding.during != absent {
                    *sum = *sum + ByKind::of(holding.kind, holding.bytes);
                }
            }
        });
        for stored in segment.stored.iter().filter(|stored| is_counted(stored, setup)) {
            let (value, Some(gradient)) = (&segment.graph[stored.value], stored.gradient) else {
                continue;
            };
            state.updated = state.updated.saturating_add(share(value.elements(), 1, value, setup));
            let dtype = if compiled.keeps_wide_weights(setup) {
                DType::Fp32
            } else {
                value.dtype
            };
            state.trained += Load::of(value, dtype.bytes(value.elements()));
            if stored.is_tied {
                state.tied_bytes =
                    state
                        .tied_bytes
                        .saturating_add(share(gradient.bytes(value.elements()), 2, value, setup));
            }
        }
        state
    }
}
