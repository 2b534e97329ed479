//! Megatron-LM's 1F1B: some forward passes, then a forward and a backward one in turn, then the backward ones that are
//! left. With several chunks on a stage it is the interleaved schedule.

use super::{Action, Pipeline, PipelineSchedule};
use crate::compile::Pass;

pub struct OneForwardOneBackward;

impl PipelineSchedule for OneForwardOneBackward {
    fn order(&self, pipeline: Pipeline, stage: usize) -> Vec<Action> {
        let Pipeline {
            stages,
            chunks,
            micro_batches,
        } = pipeline;
        let passes = micro_batches as usize * chunks;
        let later_stages = stages - stage - 1;
        let warm_up = if chunks == 1 {
            later_stages
        } else {
            2 * later_stages + (chunks - 1) * stages
        };
        let warm_up = warm_up.min(passes);
        // Micro-batches go through the chunks in groups of one for each stage.
        let mut turns = Vec::with_capacity(passes + stages);
        for chunk in (0..chunks as u16).cycle().take(passes.div_ceil(stages)) {
            turns.extend(std::iter::repeat_n(chunk, stages));
        }
        let forward = |&chunk: &u16| Action {
            chunk,
            pass: Pass::Forward,
        };
        let backward = |&turn: &u16| Action {
            chunk: chunks as u16 - 1 - turn,
            pass: Pass::Backward,
        };

        let mut order = Vec::with_capacity(2 * passes);
        order.extend(turns[..warm_up].iter().map(forward));
        order.extend(
            turns[warm_up..passes]
                .iter()
                .zip(&turns)
                .flat_map(|(next, oldest)| [forward(next), backward(oldest)]),
        );
        order.extend(turns[passes - warm_up..passes].iter().map(backward));
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::pipeline::testing::slots;
    use crate::scenario::Schedule;

    /// Narayanan et al. 2021, section 2.2: the bubble is `stages - 1` passes of one chunk.
    #[test]
    fn even_stages_have_the_bubble_of_the_megatron_paper() {
        for (stages, chunks, micro_batches) in [
            (1, 1, 5),
            (4, 1, 1),
            (4, 1, 8),
            (4, 1, 99),
            (4, 3, 8),
            (8, 2, 8_000_000),
        ] {
            let pipeline = Pipeline {
                stages,
                chunks,
                micro_batches,
            };
            let passes = micro_batches * chunks as u64 + stages as u64 - 1;
            assert_eq!(slots(Schedule::Interleaved, pipeline), 3 * passes, "{pipeline:?}");
        }
    }
}
