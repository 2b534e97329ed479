//! One optimizer step of a parallel plan.
//!
//! The model is compiled once into segments, each with its forward and backward blocks. A plan then deals the segments
//! to stages, and its time and memory follow from the blocks' summaries, so that the plans of a search share the work.

mod compile;
mod footprint;
mod lanes;
mod memory;
mod replay;
mod segment;
mod state;
#[cfg(test)]
mod tests;
mod timing;
mod update;

use std::sync::Arc;

pub use compile::{Compiled, Key};
use smallvec::SmallVec;

use self::segment::Segment;
use self::state::State;
use super::outcome::Outcome;
use super::plan::{self, divisors, listed};
use super::{Scenario, Setup, Simulator};
use crate::error::{Result, ensure};
use crate::report::DeviceReport;
use crate::runtime::{Allocator, Balance};
use crate::schedule::pipeline::Pipeline;

/// Consecutive segments, each with its number of trips.
type Chunk = SmallVec<[(usize, u64); 3]>;

pub struct Step {
    pub setup: Arc<Setup>,
    compiled: Arc<Compiled>,
    pipeline: Pipeline,
    /// In the model's order; stage `s` has every `stages`-th, from `s` on.
    chunks: Vec<Chunk>,
    /// What one trip of each segment keeps between steps.
    states: Vec<State>,
}

impl Simulator {
    /// Lays out a training step without simulating it, for a search to take its bounds.
    pub(crate) fn training_step(&self, scenario: &Scenario) -> Result<Step> {
        Step::plan(self, &Arc::new(Setup::resolve(self, scenario)?))
    }
}

impl Step {
    pub fn plan(simulator: &Simulator, setup: &Arc<Setup>) -> Result<Self> {
        let compiled = Compiled::cached(simulator, setup)?;
        let (stages, chunks) = (setup.mesh.pipeline, setup.settings.virtual_stages.unwrap_or(1));
        let micro_batches = plan::micro_batches(&setup.settings, &setup.mesh, compiled.facts.inputs.batch)?;
        ensure!(
            chunks == 1 || micro_batches.is_multiple_of(stages),
            "an interleaved schedule needs a multiple of {stages} micro-batches on each replica, not {micro_batches}",
            help(
                "change --global-batch or --batch, or drop --virtual-stages; with these, --pp can be {}",
                listed(divisors(micro_batches))
            )
        );
        let pipeline = Pipeline {
            stages: stages as usize,
            chunks: chunks as usize,
            micro_batches,
        };
        let chunks = deal(setup, &compiled, pipeline.stages * pipeline.chunks)?;
        let states = compiled
            .segments
            .iter()
            .map(|segment| State::of(segment, &compiled, setup))
            .collect();
        Ok(Self {
            setup: setup.clone(),
            compiled,
            pipeline,
            chunks,
            states,
        })
    }

    fn segment(&self, index: usize) -> &Segment {
        &self.compiled.segments[index]
    }

    /// The places in the model of a stage's chunks.
    fn positions(&self, stage: usize) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (stage..self.chunks.len()).step_by(self.pipeline.stages)
    }

    /// The segments of a stage, with their trips.
    fn parts(&self, stage: usize) -> impl Iterator<Item = (usize, u64)> + '_ {
        self.positions(stage)
            .flat_map(|position| self.chunks[position].iter().copied())
    }

    /// The samples of one step, over all replicas.
    pub fn samples(&self) -> Option<f64> {
        self.compiled
            .facts
            .inputs
            .batch
            .map(|batch| batch as f64 * self.passes())
    }

    fn passes(&self) -> f64 {
        self.pipeline.micro_batches as f64 * self.setup.mesh.data as f64
    }

    pub fn into_outcome(self) -> Result<Outcome> {
        let (setup, compiled, times) = (&self.setup, &self.compiled, self.times()?);
        let mut outcome = Outcome::new(
            &compiled.facts,
            compiled.dtype,
            compiled.guesses.clone(),
            compiled.placement.clone(),
        );
        (outcome.step, outcome.report.time) = (times.step, self.split(&times));
        outcome.samples = self.samples();
        outcome.tokens = outcome
            .samples
            .zip(compiled.facts.inputs.seq)
            .map(|(samples, length)| samples * length as f64);
        outcome.report.parameters = compiled.parameters;
        outcome.report.matmul_flops = compiled.matmul_flops * self.passes();
        outcome.report.devices = (0..self.pipeline.stages)
            .map(|stage| self.memory_report(stage))
            .collect();

        let pricer = setup.pricer(&compiled.placement);
        for segment in &compiled.segments {
            let runs = segment.trips as f64 * self.pipeline.micro_batches as f64;
            segment
                .blocks
                .iter()
                .flatten()
                .for_each(|block| outcome.tally.add(&segment.graph, &block.timeline, runs, &pricer));
        }
        for stage in 0..self.pipeline.stages {
            let update = times.update(stage);
            outcome.tally.add(&update.graph, &update.timeline, 1.0, &pricer);
        }
        outcome.tally.crosses_nodes |= setup.mesh.ranks() > setup.mesh.per_node;
        if matches!(setup.runtime.allocator, Allocator::Greedy | Allocator::Best) {
            outcome.guesses.add(
                "allocator",
                "no static plan is made for a training step: the arena is taken to be as high as the peak",
            );
        }
        if compiled.keeps_wide_weights(setup) && setup.mesh.data > 1 {
            outcome.guesses.add(
                "zero",
                "stage 1 is PyTorch's sharded optimizer, which leaves the fp32 weights whole; \
                --runtime deepspeed or megatron shards them too",
            );
        }
        let peaks_at_loss =
            |device: &DeviceReport| device.peak_node.as_ref().is_some_and(|node| node.starts_with("loss/"));
        if setup.model.architecture.is_some()
            && !setup.runtime.fused_loss
            && outcome.report.fullest_device().is_some_and(peaks_at_loss)
        {
            outcome.guesses.add(
                "loss",
                "the peak is at a plain fp32 cross-entropy, which holds three copies of the logits; \
                a fused or chunked loss needs less",
            );
        }
        let replay = replay::Unroller { step: self, times };
        outcome.report.nodes = replay.step.setup.settings.nodes.then(|| replay.nodes());
        outcome.replay = Some(Box::new(replay));
        Ok(outcome)
    }
}

/// Deals the segments to the chunks of a pipeline.
fn deal(setup: &Setup, compiled: &Compiled, count: usize) -> Result<Vec<Chunk>> {
    let segments = &compiled.segments;
    if setup.model.architecture.is_none() {
        // A graph file was cut for this very pipeline.
        return Ok((0..count).map(|index| Chunk::from_slice(&[(index, 1)])).collect());
    }
    let head = segments.len() - 1;
    let layers: Vec<usize> = (1..head)
        .flat_map(|index| std::iter::repeat_n(index, segments[index].trips as usize))
        .collect();
    let by_weights = setup.runtime.stage_balance == Balance::Weights;
    let cost = |segment: &Segment| {
        if by_weights {
            segment.weight_bytes() as f64
        } else {
            segment.device_time().seconds()
        }
    };
    let each: Vec<f64> = segments.iter().map(cost).collect();
    let costs: Vec<f64> = layers.iter().map(|&index| each[index]).collect();
    let shares = if count == 1 {
        vec![layers.len() as u64]
    } else {
        setup.layer_shares(&costs, (each[0], each[head]), count)?
    };
    let (mut chunks, mut rest) = (Vec::with_capacity(count), &layers[..]);
    for share in shares {
        let (own, later) = rest.split_at(share as usize);
        chunks.push(
            own.chunk_by(|a, b| a == b)
                .map(|run| (run[0], run.len() as u64))
                .collect::<Chunk>(),
        );
        rest = later;
    }
    chunks[0].insert(0, (0, 1));
    chunks[count - 1].push((head, 1));
    Ok(chunks)
}
