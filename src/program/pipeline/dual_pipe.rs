//! DeepSeek's DualPipe. The stages hold two copies of the model, which lie in opposite directions, and half of the
//! micro-batches enter at each end.

use super::{Action, Pipeline, PipelineSchedule};
use crate::compile::Pass;

pub struct DualPipe;

/// A stage's order as it is written. Its near chunk belongs to the copy that starts at its own end of the pipeline.
struct Script {
    actions: Vec<Action>,
    /// The chunks whose weights' gradients were put off, oldest first.
    owed: std::collections::VecDeque<u16>,
}

impl Script {
    fn forward(&mut self, chunk: u16) {
        self.actions.push(Action {
            chunk,
            pass: Pass::Forward,
        });
    }

    fn backward(&mut self, chunk: u16, defers: bool) {
        self.actions.push(Action {
            chunk,
            pass: Pass::Backward,
        });
        if defers {
            self.owed.push_back(chunk);
        } else {
            self.actions.push(Action {
                chunk,
                pass: Pass::WeightGradients,
            });
        }
    }

    fn catch_up(&mut self) {
        let oldest = self.owed.pop_front();
        self.actions.extend(oldest.map(|chunk| Action {
            chunk,
            pass: Pass::WeightGradients,
        }));
    }
}

impl PipelineSchedule for DualPipe {
    fn order(
        &self,
        Pipeline {
            stages, micro_batches, ..
        }: Pipeline,
        stage: usize,
    ) -> Vec<Action> {
        let (near, far) = if stage < stages / 2 { (0, 1) } else { (1, 0) };
        // The stages from the nearer end to this one, and those that are left until the middle.
        let outer = stage.min(stages - 1 - stage) + 1;
        let inner = stages / 2 - outer;
        let mut script = Script {
            actions: Vec::new(),
            owed: Default::default(),
        };
        (0..2 * inner).for_each(|_| script.forward(near));
        for _ in 0..outer {
            script.forward(near);
            script.forward(far);
        }
        for _ in 0..inner {
            script.backward(far, false);
            script.forward(far);
        }
        for _ in 0..micro_batches as usize / 2 + outer - stages {
            script.forward(near);
            script.backward(far, false);
            script.forward(far);
            script.backward(near, false);
        }
        for _ in 0..inner {
            script.backward(far, false);
            script.forward(far);
            script.backward(near, false);
        }
        for pass in 0..2 * outer {
            script.backward([far, near][pass % 2], pass >= outer);
        }
        for _ in 0..inner {
            script.catch_up();
            script.backward(near, true);
        }
        (0..outer).for_each(|_| script.catch_up());
        script.actions
    }

    fn settling_rounds(&self) -> u64 {
        3
    }

    fn copies(&self) -> usize {
        2
    }

    fn position(&self, pipeline: Pipeline, stage: usize, chunk: usize) -> usize {
        if chunk == 0 {
            stage
        } else {
            2 * pipeline.stages - 1 - stage
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::pipeline::testing::slots;
    use crate::scenario::Schedule;

    /// Table 2 of the DeepSeek-V3 report: the bubble is (stages / 2 - 1) x (F&B + B - 3W), which here is 2 slots each.
    #[test]
    fn even_stages_have_at_most_the_bubble_of_the_report() {
        for (stages, micro_batches) in [(2, 4), (4, 8), (8, 20), (8, 120), (16, 8_000_000)] {
            let pipeline = Pipeline {
                stages,
                chunks: 2,
                micro_batches,
            };
            let bubble = slots(Schedule::DualPipe, pipeline) - 3 * micro_batches;
            let waits = stages as u64 / 2 - 1;
            assert!((waits..=2 * waits).contains(&bubble), "{pipeline:?}: {bubble}");
        }
    }
}
