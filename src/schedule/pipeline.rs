//! The outer level of a training step: passes over micro-batches, on stages that each work in the 1F1B order.
//!
//! A stage's order is fixed, so no ready queue is needed: each task starts when its stage is free and its input has
//! arrived.

use crate::units::Picos;

/// Longer schedules are extrapolated from two that differ by whole periods.
const MOST_SIMULATED_TASKS: u64 = 600_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pipeline {
    pub stages: usize,
    /// Each stage holds this many chunks of the model. Above 1, `micro_batches` is a multiple of `stages`.
    pub chunks: usize,
    pub micro_batches: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Task {
    pub stage: usize,
    /// The chunk's place in the whole model.
    pub position: usize,
    pub micro_batch: u64,
    pub is_backward: bool,
}

/// The times of one chunk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ChunkTimes {
    pub forward: Picos,
    pub backward: Picos,
    /// Over the link to the next chunk, either way.
    pub send: Picos,
}

/// When a task ran, and when its result was on the link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timing {
    pub start: Picos,
    pub end: Picos,
    pub sent: (Picos, Picos),
}

#[derive(Debug, Clone, Copy, Default)]
struct Stage {
    /// Passes done, forward and backward.
    done: [usize; 2],
    free_at: Picos,
    links_free_at: [Picos; 2],
}

impl Pipeline {
    /// The forward passes of each stage, and as many backward ones.
    pub fn passes(&self) -> usize {
        (self.micro_batches as usize).saturating_mul(self.chunks)
    }

    /// The forward passes that a stage runs ahead of its backward ones, as Megatron-LM counts them.
    pub fn warm_up(&self, stage: usize) -> usize {
        let later = self.stages - stage - 1;
        if self.chunks == 1 {
            later
        } else {
            2 * later + (self.chunks - 1) * self.stages
        }
    }

    fn is_backward_next(&self, done: [usize; 2], warm_up: usize) -> bool {
        done[0] == self.passes() || done[0] > done[1] + warm_up
    }

    /// Micro-batches go through the chunks in groups of one for each stage.
    fn task(&self, stage: usize, index: usize, is_backward: bool) -> Task {
        let (group, within) = (index / self.stages, index % self.stages);
        let chunk = if is_backward {
            self.chunks - 1 - group % self.chunks
        } else {
            group % self.chunks
        };
        Task {
            stage,
            position: chunk * self.stages + stage,
            micro_batch: (group / self.chunks * self.stages + within) as u64,
            is_backward,
        }
    }

    /// One stage's tasks, in its order.
    pub fn order(self, stage: usize) -> impl Iterator<Item = Task> {
        let (mut done, warm_up) = ([0, 0], self.warm_up(stage));
        std::iter::from_fn(move || {
            let is_backward = self.is_backward_next(done, warm_up);
            let index = done[usize::from(is_backward)];
            done[usize::from(is_backward)] += 1;
            (index < self.passes()).then(|| self.task(stage, index, is_backward))
        })
    }

    /// The same pipeline with just enough micro-batches to reach its steady state.
    pub fn shortened(self, rounds: u64) -> Self {
        Self {
            micro_batches: self.micro_batches.min(rounds * self.stages as u64),
            ..self
        }
    }

    /// Runs every task, parents first. With `blocking` sends, a stage waits until its result has arrived.
    /// `record` gets the stage, the pass's number there, whether it is backward, and its times.
    fn simulate(&self, times: &[ChunkTimes], blocking: bool, mut record: impl FnMut(usize, usize, bool, Timing)) {
        let (stages, passes, last) = (self.stages, self.passes(), times.len() - 1);
        let chunk_of: Vec<usize> = (0..passes).map(|index| index / stages % self.chunks).collect();
        // No stage gets further ahead of its neighbour than its warm-up, so arrivals fit in a ring.
        let ring = (self.warm_up(0) + stages + 2).min(passes + stages).next_power_of_two();
        let mut arrivals = vec![[Picos::ZERO; 2]; stages * ring];
        let mut states = vec![Stage::default(); stages];
        while states.iter().any(|state| state.done[1] < passes) {
            for stage in (0..stages).chain((0..stages).rev()) {
                let (mut state, warm_up) = (states[stage], self.warm_up(stage));
                while state.done[1] < passes {
                    let is_backward = self.is_backward_next(state.done, warm_up);
                    let (way, index) = (usize::from(is_backward), state.done[usize::from(is_backward)]);
                    let position = stage
                        + stages
                            * if is_backward {
                                self.chunks - 1 - chunk_of[index]
                            } else {
                                chunk_of[index]
                            };
                    let (own, (first_stage, first, final_position)) = (
                        &times[position],
                        if is_backward {
                            (stages - 1, last, 0)
                        } else {
                            (0, 0, last)
                        },
                    );
                    let mut start = state.free_at;
                    if position != first {
                        // Between chunks, the work comes round from the other end of the pipeline, one group later.
                        let (from, sent) = match (stage == first_stage, is_backward) {
                            (true, _) => (stages - 1 - first_stage, index - stages),
                            (false, true) => (stage + 1, index),
                            (false, false) => (stage - 1, index),
                        };
                        if states[from].done[way] <= sent {
                            break;
                        }
                        start = start.max(arrivals[from * ring + (sent & (ring - 1))][way]);
                    }
                    let end = start + if is_backward { own.backward } else { own.forward };
                    let send = if position == final_position {
                        Picos::ZERO
                    } else {
                        times[position - way].send
                    };
                    let leaves = if send == Picos::ZERO {
                        end
                    } else {
                        end.max(state.links_free_at[way])
                    };
                    state.links_free_at[way] = state.links_free_at[way].max(leaves + send);
                    state.free_at = if blocking { leaves + send } else { end };
                    state.done[way] += 1;
                    arrivals[stage * ring + (index & (ring - 1))][way] = leaves + send;
                    record(
                        stage,
                        index,
                        is_backward,
                        Timing {
                            start,
                            end,
                            sent: (leaves, leaves + send),
                        },
                    );
                }
                states[stage] = state;
            }
        }
    }

    /// Gives every task with its times, parents first.
    pub fn unroll(&self, times: &[ChunkTimes], blocking: bool, mut visitor: impl FnMut(Task, Timing)) {
        self.simulate(times, blocking, |stage, index, is_backward, timing| {
            visitor(self.task(stage, index, is_backward), timing)
        });
    }

    /// When each chunk starts its last backward pass, from which the end of the step follows.
    pub fn last_backward_starts(&self, times: &[ChunkTimes], blocking: bool) -> Vec<Picos> {
        let tasks_per_round = 2 * (times.len() * self.stages) as u64;
        let period = if self.stages == 1 {
            1
        } else {
            self.stages as u64 * (MOST_SIMULATED_TASKS / 8 / tasks_per_round).max(2)
        };
        let exactly = |micro_batches| {
            let (pipeline, mut starts) = (Self { micro_batches, ..*self }, vec![Picos::ZERO; times.len()]);
            let last_group = pipeline.passes().saturating_sub(times.len());
            pipeline.simulate(times, blocking, |stage, index, is_backward, timing| {
                if is_backward && index >= last_group {
                    starts[pipeline.task(stage, index, true).position] = timing.start;
                }
            });
            starts
        };
        if self.micro_batches <= 8 * period {
            return exactly(self.micro_batches);
        }
        let base = 2 * period + self.micro_batches % period;
        let periods = (self.micro_batches - base) / period;
        exactly(base)
            .into_iter()
            .zip(exactly(base + period))
            .map(|(first, second)| first + (second - first) * periods)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::random::seeded;

    fn end(pipeline: Pipeline, times: &[ChunkTimes], blocking: bool) -> Picos {
        pipeline.last_backward_starts(times, blocking)[0] + times[0].backward
    }

    #[test]
    fn even_stages_have_the_bubble_of_the_megatron_paper() {
        for (stages, chunks, micro_batches) in [(1, 1, 5), (4, 1, 1), (4, 1, 8), (4, 3, 8), (8, 2, 8_000_000)] {
            let times = vec![
                ChunkTimes {
                    forward: Picos(10),
                    backward: Picos(20),
                    send: Picos::ZERO
                };
                stages * chunks
            ];
            let slots = micro_batches * chunks as u64 + stages as u64 - 1;
            assert_eq!(
                end(
                    Pipeline {
                        stages,
                        chunks,
                        micro_batches
                    },
                    &times,
                    true
                ),
                Picos(30 * slots)
            );
        }
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn each_task_starts_as_soon_as_its_stage_and_its_input_allow(
            stages in 2..6usize, chunks in 1..4usize, rounds in 1..40u64, blocking: bool,
            costs in prop::collection::vec((50..100u64, 0..30u64), 15),
        ) {
            let chunk = |&(work, send): &(u64, u64)| {
                ChunkTimes { forward: Picos(work), backward: Picos(2 * work), send: Picos(send) }
            };
            let times: Vec<ChunkTimes> = costs[..stages * chunks].iter().map(chunk).collect();
            let micro_batches = rounds * if chunks > 1 { stages as u64 } else { 3 };
            let pipeline = Pipeline { stages, chunks, micro_batches };
            let (mut arrivals, mut free_at) = (HashMap::new(), vec![Picos::ZERO; stages]);
            let mut orders: Vec<_> = (0..stages).map(|stage| pipeline.order(stage)).collect();
            pipeline.unroll(&times, blocking, |task, timing| {
                assert_eq!(orders[task.stage].next(), Some(task));
                let parent = match task.is_backward {
                    true => Some(task.position + 1).filter(|&next| next < times.len()),
                    false => task.position.checked_sub(1),
                };
                let input =
                    parent.map_or(Picos::ZERO, |parent| arrivals[&(parent, task.micro_batch, task.is_backward)]);
                assert_eq!(timing.start, free_at[task.stage].max(input));
                arrivals.insert((task.position, task.micro_batch, task.is_backward), timing.sent.1);
                free_at[task.stage] = if blocking { timing.sent.1 } else { timing.end };
            });
            prop_assert_eq!(arrivals.len() as u64, 2 * times.len() as u64 * pipeline.micro_batches);
            prop_assert_eq!(end(pipeline, &times, blocking), free_at[0]);
        }
    }
}
