//! Pipeline schedules. Each is one file, which only says in what order a stage does its passes.

mod dual_pipe;
mod folding;
mod one_forward_one_backward;
#[cfg(test)]
mod testing;
mod wiring;
mod zero_bubble;

pub use folding::FoldedOrder;
use one_forward_one_backward::OneForwardOneBackward;
pub use wiring::Wiring;

use self::dual_pipe::DualPipe;
use self::zero_bubble::ZeroBubble;
use crate::compile::Pass;
use crate::scenario::Schedule;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pipeline {
    pub stages: usize,
    /// Each stage holds this many chunks of the model.
    pub chunks: usize,
    pub micro_batches: u64,
}

/// The next pass through one of a stage's chunks. Micro-batches never overtake each other, so it needs no number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Action {
    pub chunk: u16,
    pub pass: Pass,
}

pub trait PipelineSchedule: Sync {
    /// All that a stage does in a step. Each further round, of as many micro-batches as there are stages, must add the
    /// same actions once there are [`Self::settling_rounds`].
    fn order(&self, pipeline: Pipeline, stage: usize) -> Vec<Action>;

    fn settling_rounds(&self) -> u64 {
        2
    }

    /// No stage waits for the others at the end of a step, so each starts the next one as far behind as it was.
    fn is_staggered(&self) -> bool {
        false
    }

    /// Of the whole model. Each takes an equal part of the micro-batches.
    fn copies(&self) -> usize {
        1
    }

    /// The place of a stage's chunk in the whole model. The places of a second copy follow those of the first.
    fn position(&self, pipeline: Pipeline, stage: usize, chunk: usize) -> usize {
        chunk * pipeline.stages + stage
    }
}

pub fn order_of(schedule: Schedule) -> &'static dyn PipelineSchedule {
    match schedule {
        Schedule::OneForwardOneBackward | Schedule::Interleaved => &OneForwardOneBackward,
        Schedule::ZeroBubble => &ZeroBubble { memory: 1 },
        Schedule::ZeroBubbleDouble => &ZeroBubble { memory: 2 },
        Schedule::DualPipe => &DualPipe,
    }
}
