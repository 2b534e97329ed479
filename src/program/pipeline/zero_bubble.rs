//! The handcrafted schedules of Qi et al. 2024, "Zero Bubble Pipeline Parallelism". The weights' gradients hold up no
//! other stage, so later stages put them off, and fill their last waits with them.

use super::{Action, Pipeline, PipelineSchedule};
use crate::compile::Pass;

pub struct ZeroBubble {
    /// The micro-batches in flight, as a multiple of those of 1F1B.
    pub memory: usize,
}

impl PipelineSchedule for ZeroBubble {
    fn order(&self, pipeline: Pipeline, stage: usize) -> Vec<Action> {
        let count = pipeline.micro_batches as usize;
        let backward_lag = self.memory * (pipeline.stages - stage - 1);
        let weight_lag = backward_lag + self.memory * stage;
        let lags = [
            (Pass::Forward, 0),
            (Pass::Backward, backward_lag),
            (Pass::WeightGradients, weight_lag),
        ];
        let turn = |turn: usize| {
            let due = lags
                .into_iter()
                .filter(move |&(_, lag)| (lag..lag + count).contains(&turn));
            due.map(|(pass, _)| Action { chunk: 0, pass })
        };
        (0..count + weight_lag).flat_map(turn).collect()
    }

    fn is_staggered(&self) -> bool {
        self.memory > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::pipeline::testing::slots;
    use crate::scenario::Schedule;

    /// Table 2 of the paper, with three passes of one slot: a bubble of `stages - 1` slots, and none.
    #[test]
    fn even_stages_have_the_bubbles_of_the_paper() {
        for (stages, micro_batches) in [(4, 8), (4, 99), (8, 16), (8, 8_000_000)] {
            let pipeline = Pipeline {
                stages,
                chunks: 1,
                micro_batches,
            };
            let work = 3 * micro_batches;
            assert_eq!(
                slots(Schedule::ZeroBubble, pipeline),
                work + stages as u64 - 1,
                "{pipeline:?}"
            );
            assert_eq!(slots(Schedule::ZeroBubbleDouble, pipeline), work, "{pipeline:?}");
        }
    }
}
