//! Pipeline schedules. Each is one file, which only says in what order a stage does its passes.

mod folding;
mod one_forward_one_backward;
#[cfg(test)]
mod testing;
mod wiring;

pub use folding::FoldedOrder;
use one_forward_one_backward::OneForwardOneBackward;
pub use wiring::Wiring;

use crate::graph::Phase;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pipeline {
    pub stages: usize,
    /// Each stage holds this many chunks of the model.
    pub chunks: usize,
    pub micro_batches: u64,
}

/// The next pass through one of a stage's chunks. Micro-batches never overtake each other, so it needs no number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Action {
    pub chunk: u16,
    pub phase: Phase,
}

pub trait PipelineSchedule: Sync {
    /// All that a stage does in a step. Each further round, of as many micro-batches as there are stages, must add the
    /// same actions once there are [`Self::settling_rounds`].
    fn order(&self, pipeline: Pipeline, stage: usize) -> Vec<Action>;

    fn settling_rounds(&self) -> u64 {
        2
    }

    /// The place of a stage's chunk in the whole model.
    fn position(&self, pipeline: Pipeline, stage: usize, chunk: usize) -> usize {
        chunk * pipeline.stages + stage
    }
}

pub fn default_schedule() -> &'static dyn PipelineSchedule {
    &OneForwardOneBackward
}
