//! The length of a step: the passes through the pipeline, the gradients' traffic, and the update.

use super::Step;
use super::lanes::{Lanes, Network};
use super::segment::Load;
use super::update::Update;
use crate::error::Result;
use crate::graph::CollectiveKind;
use crate::report::TimeSplit;
use crate::schedule::Clocks;
use crate::schedule::pipeline::ChunkTimes;
use crate::units::Picos;

/// One micro-batch through each chunk, forward and backward.
#[derive(Default)]
pub struct Passes {
    pub chunks: Vec<ChunkTimes>,
    /// The time of each in kernels, and in waiting for the host.
    compute_and_host: Vec<(Picos, Picos)>,
    /// One rank's part of the send after each.
    pub sent_bytes: Vec<u64>,
    /// How far the host is ahead when the backward pass starts. In a pipeline it waits for each receive.
    lead: Picos,
}

pub struct Times {
    pub passes: Passes,
    /// When the last backward pass ends.
    passes_end: Picos,
    /// The bytes of tied gradients, which the first and the last stage sum, and when they do.
    pub tied: (u64, Picos, Picos),
    /// Clipping needs the norm of all gradients, so all stages update together.
    pub update_at: Picos,
    /// The distinct updates, and which one each stage has.
    updates: (Vec<Update>, Vec<usize>),
    pub step: Picos,
}

impl Times {
    pub fn update(&self, stage: usize) -> &Update {
        &self.updates.0[self.updates.1[stage]]
    }
}

impl Passes {
    /// The clocks of a pass that the device can start at `start`.
    pub fn entry(&self, start: Picos, is_backward: bool) -> Clocks {
        Clocks {
            host: start - if is_backward { self.lead } else { Picos::ZERO },
            device: start,
        }
    }
}

impl Step {
    pub(super) fn blocks_on_sends(&self) -> bool {
        !self.setup.runtime.overlaps_sends
    }

    fn pass_times(&self) -> Passes {
        let (mut passes, stages) = (Passes::default(), self.pipeline.stages);
        for position in 0..self.chunks.len() {
            let mut lanes = Lanes::new(self, Clocks::default(), Network::default(), None);
            lanes.pass(position, false, false);
            let forward = lanes.clocks.device;
            if stages == 1 {
                passes.lead = forward - lanes.clocks.host;
            }
            lanes.clocks = passes.entry(forward, true);
            lanes.pass(position, true, false);
            // A chunk with no layers passes on what it gets.
            let last_part = self.chunks[..=position].iter().rev().find_map(|chunk| chunk.last());
            let (bytes, send) = match last_part.filter(|_| position + 1 < self.chunks.len()) {
                Some(&(segment, _)) => self.setup.send(
                    self.segment(segment).result_bytes,
                    position % stages,
                    (position + 1) % stages,
                    &self.compiled.placement,
                ),
                None => Default::default(),
            };
            passes.chunks.push(ChunkTimes {
                forward,
                backward: lanes.clocks.device - forward,
                send,
            });
            passes.compute_and_host.push((lanes.compute, lanes.host));
            passes.sent_bytes.push(bytes);
        }
        passes
    }

    /// The time for which one micro-batch occupies a stage.
    fn occupation(&self, passes: &Passes, stage: usize) -> Picos {
        let of_chunk = |position: usize| {
            let (own, back) = (
                passes.chunks[position],
                position
                    .checked_sub(1)
                    .map_or(Picos::ZERO, |before| passes.chunks[before].send),
            );
            own.forward
                + own.backward
                + if self.blocks_on_sends() {
                    own.send + back
                } else {
                    Picos::ZERO
                }
        };
        self.positions(stage).map(of_chunk).sum()
    }

    /// No step is shorter: a stage must wait for the first micro-batch, do all its work, and see the last one out.
    pub fn least_time(&self) -> Picos {
        let (passes, mut around, mut least) = (self.pass_times(), Picos::ZERO, Picos::ZERO);
        for stage in 0..self.pipeline.stages {
            least = least.max(around + self.occupation(&passes, stage) * self.pipeline.micro_batches);
            around += passes.chunks[stage].forward + passes.chunks[stage].backward;
        }
        least
    }

    pub fn time(&self) -> Result<Picos> {
        Ok(self.times()?.step)
    }

    /// Under ZeRO 1 and 2, each rank updates a part of the weights and gathers the rest.
    pub(super) fn gather_weights(&self, stage: usize, lanes: &mut Lanes<'_>) -> Picos {
        let mut load = Load::default();
        self.parts(stage)
            .filter(|_| matches!(self.zero(), 1 | 2))
            .for_each(|(segment, trips)| load += self.states[segment].trained.times(trips));
        lanes.communicate("weights", CollectiveKind::AllGather, load, lanes.clocks.device)
    }

    pub(super) fn times(&self) -> Result<Times> {
        let (passes, setup, last_stage) = (self.pass_times(), &self.setup, self.pipeline.stages - 1);
        let starts = self
            .pipeline
            .last_backward_starts(&passes.chunks, self.blocks_on_sends());
        let reduced_at: Vec<Picos> = (0..=last_stage)
            .map(|stage| {
                let mut lanes = Lanes::new(self, Clocks::default(), Network::default(), None);
                for position in self.positions(stage).rev() {
                    lanes.clocks = passes.entry(starts[position], true);
                    lanes.pass(position, true, true);
                }
                lanes.drain();
                lanes.clocks.device
            })
            .collect();

        let tied_bytes = self
            .states
            .iter()
            .fold(0u64, |total, state| total.saturating_add(state.tied_bytes));
        let tied_at = reduced_at[0].max(reduced_at[last_stage]);
        let span = setup.mesh.span_between(0, last_stage as u64);
        let tied_time = if tied_bytes > 0 {
            setup
                .pricer(&self.compiled.placement)
                .collective(CollectiveKind::AllReduce, tied_bytes, span)
        } else {
            Picos::ZERO
        };
        let update_at = reduced_at.iter().copied().fold(tied_at + tied_time, Picos::max) + setup.runtime.step_time.0;

        let (mut updates, mut step) = ((Vec::<Update>::new(), Vec::new()), update_at);
        for stage in 0..=last_stage {
            let elements = self.parts(stage).fold(0u64, |total, (segment, trips)| {
                total.saturating_add(self.states[segment].updated.saturating_mul(trips))
            });
            let index = updates
                .0
                .iter()
                .position(|update| update.elements == elements)
                .unwrap_or(updates.0.len());
            if index == updates.0.len() {
                updates.0.push(Update::new(elements, &self.compiled, setup)?);
            }
            updates.1.push(index);
            let gathering = self.gather_weights(
                stage,
                &mut Lanes::new(self, Clocks::default(), Network::default(), None),
            );
            step = step.max(update_at + updates.0[index].timeline.duration() + gathering);
        }
        let passes_end = starts[0] + passes.chunks[0].backward;
        Ok(Times {
            passes,
            passes_end,
            tied: (tied_bytes, tied_at, tied_at + tied_time),
            update_at,
            updates,
            step,
        })
    }

    /// The step as the busiest stage sees it.
    pub(super) fn split(&self, times: &Times) -> TimeSplit {
        let (passes, count) = (&times.passes, self.pipeline.micro_batches);
        let busiest = (0..self.pipeline.stages)
            .max_by_key(|&stage| self.occupation(passes, stage))
            .unwrap_or(0);
        let update = times.update(busiest).timeline.summary;
        let (mut compute, mut host) = (
            update.compute,
            update.cold - update.queued + self.setup.runtime.step_time.0,
        );
        for (own_compute, own_host) in self
            .positions(busiest)
            .map(|position| passes.compute_and_host[position])
        {
            compute += own_compute * count;
            host += own_host * count;
        }
        let bubble = times.passes_end - self.occupation(passes, busiest) * count;
        TimeSplit {
            compute_seconds: compute.seconds(),
            communication_seconds: (times.step - compute - host - bubble).seconds(),
            bubble_seconds: bubble.seconds(),
            host_seconds: host.seconds(),
        }
    }
}
