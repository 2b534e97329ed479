//! How an engine sizes its cache: by running its largest step, and giving the cache what its rule then leaves. `run` and
//! `serving` both ask here, so they agree on what fits.

use smallvec::smallvec;

use super::{Simulation, Simulator};
use crate::analysis::MemoryVerdict;
use crate::compile::Purpose;
use crate::error::Result;
use crate::evidence::Record;
use crate::graph::Sequences;
use crate::import::transformer::GenerationStep;
use crate::machine::ledger::Ledger;
use crate::machine::{Program, Trace};
use crate::memory::overhead;
use crate::program::generate::pass_key;
use crate::report::{DeviceReport, Report};
use crate::scenario::{Footprint, Generation, Job, MOST_STEP_TOKENS, Scenario};
use crate::units::{ByteSize, show};

/// Caches are measured this many tokens apart, which no compression of them divides unevenly.
const STRIDE: u64 = 1024;
/// The budget of a step under a runtime that sets none, unless a prompt is longer.
const USUAL_STEP_TOKENS: u64 = 8192;
/// The least device for a rejected plan is found to one part in this many, unless so many trials find none.
const NEED_STEPS: u64 = 200;
const MOST_NEED_TRIALS: usize = 16;

/// What a sequence keeps on one device, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct CacheShape {
    /// For each token, in the layers that see the whole context.
    pub token_bytes: u64,
    /// For each token of a sliding window, in the other layers.
    pub window_bytes: u64,
    pub window: u64,
    /// Whatever its length: recurrent state, and the keys of an encoder's output.
    pub state_bytes: u64,
    /// On average, half of a sequence's last page is empty.
    pub slack: u64,
}

impl CacheShape {
    /// The bytes for `context` tokens of a request that will reach `length`. A window is taken whole at the start.
    pub fn bytes(&self, context: u64, length: u64) -> u64 {
        let windowed = self.window_bytes.saturating_mul(length.min(self.window) + self.slack);
        self.token_bytes
            .saturating_mul(context + self.slack)
            .saturating_add(windowed)
            .saturating_add(self.state_bytes)
    }

    /// The longest request that fits alone in `room`. `None` when there is no limit.
    pub fn longest(&self, room: u64) -> Option<u64> {
        match room.checked_sub(self.bytes(self.window, self.window)) {
            Some(spare) => spare.checked_div(self.token_bytes).map(|more| self.window + more),
            None => {
                let tokens = room.saturating_sub(self.state_bytes) / (self.token_bytes + self.window_bytes).max(1);
                Some(tokens.saturating_sub(self.slack))
            }
        }
    }
}

impl Job {
    /// Whether each request starts with a pass through a vision or audio tower.
    pub(crate) fn reads_signal(&self) -> Result<bool> {
        let architecture = self.model().architecture.as_ref();
        architecture.map_or(Ok(false), |own| own.reads_signal(self.variant.binding.build.media))
    }

    /// The most requests whose encoder runs in one step, where the prompts' tokens do not limit them. vLLM gives its
    /// encoders a budget as large as the step's, and always room for one input.
    pub(crate) fn step_encodings(&self) -> Result<u64> {
        let architecture = self.model().architecture.as_ref();
        let each = match architecture {
            Some(own) if self.reads_signal()? => own.encoder_tokens(self.variant.binding.build.media),
            _ => 0,
        };
        Ok(self.served_step_tokens().checked_div(each).unwrap_or(u64::MAX).max(1))
    }

    /// The most tokens in a step of serving.
    pub(crate) fn served_step_tokens(&self) -> u64 {
        match self.engine.step_tokens {
            tokens @ ..=MOST_STEP_TOKENS => tokens,
            _ => self
                .generation()
                .map_or(1, |generation| generation.prompt)
                .clamp(USUAL_STEP_TOKENS, MOST_STEP_TOKENS),
        }
    }
}

pub fn devices_in(job: &Job, program: Program) -> Result<Vec<DeviceReport>> {
    let trace = Trace::of(program)?;
    Ok(MemoryVerdict::of(job, &trace, &Ledger::new(&trace.program, false))?.devices)
}

impl Simulator {
    /// Each stage in a step over `sequences` beside the cache of one sequence of `cached` tokens, and the step's logits.
    fn probe(&self, job: &Job, sequences: Sequences, cached: u64) -> Result<(Vec<DeviceReport>, u64)> {
        let step = GenerationStep {
            batch: smallvec![sequences],
            cached_sequences: 1,
            cached_length: cached,
        };
        let mut key = pass_key(job, step.clone(), Purpose::Forward);
        key.variant.binding.build.step = Some(step);
        let compiled = self.compiler.compile(&key)?;
        let last = compiled.segments.last().map(|segment| &segment.graph);
        let logits = last
            .and_then(|graph| Some(graph[*graph.outputs.first()?].elements()))
            .unwrap_or(0);
        Ok((devices_in(job, Program::of_pass(job, &compiled))?, logits))
    }

    /// Of each stage. The largest step has the most sequences, or as many images and recordings as its tokens allow.
    pub(crate) fn footprints(&self, job: &Job) -> Result<Vec<Footprint>> {
        let (tokens, reads_signal) = (job.served_step_tokens(), job.reads_signal()?);
        let step = |count: u64, past: u64| Sequences {
            count,
            queries: tokens / count,
            context: tokens / count + past,
        };
        let most = job.engine.step_sequences.min(tokens);
        let mut stages = self.footprints_in(job, step(most, reads_signal.into()))?;
        if let Some(generation) = job.generation().filter(|_| reads_signal) {
            let count = (tokens / generation.prompt).clamp(1, most).min(job.step_encodings()?);
            let starting = self.footprints_in(job, step(count, 0))?;
            for (stage, starting) in stages.iter_mut().zip(starting) {
                stage.transient = stage.transient.max(starting.transient);
            }
        }
        Ok(stages)
    }

    fn footprints_in(&self, job: &Job, step: Sequences) -> Result<Vec<Footprint>> {
        let runtime = &job.target.runtime;
        let (stages, logits) = self.probe(job, step, 1)?;
        let (overhead, driver) = (overhead(job.device(), runtime), job.device().driver_memory());
        let of_stage = |(index, device): (usize, &DeviceReport)| {
            let sampling = if index + 1 == stages.len() {
                logits.saturating_mul(runtime.sampler_bytes)
            } else {
                0
            };
            let weights = device.memory.weights_bytes;
            let step = device
                .reserved_bytes
                .saturating_sub(weights.saturating_add(device.memory.kv_cache_bytes));
            Footprint {
                weights,
                transient: step.max(sampling),
                libraries: overhead.saturating_sub(driver),
                driver,
            }
        };
        Ok(stages.iter().enumerate().map(of_stage).collect())
    }

    /// Of each stage, from the graph's own caches at three lengths.
    pub(crate) fn cache_shapes(&self, job: &Job) -> Result<Vec<CacheShape>> {
        let runtime = &job.target.runtime;
        let window = job
            .model()
            .architecture
            .as_ref()
            .and_then(|own| own.window())
            .unwrap_or(0);
        let held = |tokens: u64| -> Result<Vec<u64>> {
            let (stages, _) = self.probe(
                job,
                Sequences {
                    count: 1,
                    queries: 1,
                    context: 1,
                },
                tokens,
            )?;
            Ok(stages.iter().map(|device| device.memory.kv_cache_bytes).collect())
        };
        let (near, far) = (held(window.max(1))?, held(window.max(1) + STRIDE)?);
        let first = held(1)?;
        let of_stage = |stage: usize| {
            let token_bytes = (far[stage] - near[stage]) / STRIDE;
            let all_layers = (near[stage] - first[stage])
                .checked_div(window.saturating_sub(1))
                .unwrap_or(token_bytes);
            let window_bytes = all_layers.saturating_sub(token_bytes);
            let state_bytes = first[stage].saturating_sub(token_bytes + window_bytes);
            let shape = CacheShape {
                token_bytes,
                window_bytes,
                window,
                state_bytes,
                slack: runtime.page_tokens / 2,
            };
            runtime.window_share.map_or(shape, |share| CacheShape {
                token_bytes: token_bytes + (share.0 * window_bytes as f64) as u64,
                window_bytes: 0,
                window: 0,
                ..shape
            })
        };
        Ok((0..first.len()).map(of_stage).collect())
    }

    /// Under a paged engine, a device needs the memory at which the engine's cache would hold the batch.
    pub(super) fn apply_engine(&self, job: &Job, generation: &Generation, report: &mut Report) -> Result<()> {
        let (runtime, length) = (&job.target.runtime, generation.prompt + generation.output);
        let has_window = job
            .model()
            .architecture
            .as_ref()
            .is_some_and(|own| own.window().is_some());
        let context = job.resolved.max_model_len.filter(|_| runtime.needs_whole_context);
        let needs_shapes = context.is_some() || (has_window && runtime.window_share.is_some());
        let shapes = needs_shapes.then(|| self.cache_shapes(job)).transpose()?;
        let mut longest = None;
        for (stage, (device, model)) in report.devices.iter_mut().zip(self.footprints(job)?).enumerate() {
            let shape = shapes.as_ref().map(|shapes| shapes[stage]);
            let each = shape.map(|shape| shape.bytes(length, length));
            let cache = each.map_or(device.memory.kv_cache_bytes, |bytes| {
                bytes.saturating_mul(generation.batch)
            });
            device.engine_bytes = job
                .engine
                .least_capacity(&model, cache)
                .saturating_sub(device.required_bytes);
            device.required_bytes += device.engine_bytes;
            let Some(capacity) = device.capacity_bytes else {
                continue;
            };
            device.excess_bytes = device.required_bytes.saturating_sub(capacity);
            device.fits &= device.excess_bytes == 0;
            let held = shape.and_then(|shape| shape.longest(job.engine.room(&model, capacity) as u64));
            longest = longest.into_iter().chain(held).min();
        }
        report.fits = report.devices.iter().all(|device| device.fits);
        if let Some(refusal) = context_refusal(context, longest).filter(|_| report.fits) {
            report.launchable = false;
            report.warnings.push(refusal);
        }
        Ok(())
    }

    /// An engine's default budget and fraction follow the device's memory, so what a plan lacks on this device is not
    /// what it needs of a larger one. Only a trial can tell.
    pub(crate) fn settle_engine_need(&self, scenario: &Scenario, simulation: &mut Simulation) {
        let is_paged = simulation.resolved.memory_fraction.is_some();
        let report = &mut simulation.report;
        let lacking = report
            .devices
            .iter()
            .filter(|device| is_paged && device.excess_bytes > 0);
        let Some((need, room)) = lacking
            .map(|device| (device.required_bytes, device.required_bytes - device.excess_bytes))
            .max()
        else {
            return;
        };
        let Some(least) = self.least_device(scenario, room, need) else {
            return;
        };
        for device in report.devices.iter_mut().filter(|device| device.excess_bytes > 0) {
            let (room, own) = (device.required_bytes - device.excess_bytes, device.required_bytes);
            device.required_bytes = if own == need { least } else { own.min(least) };
            device.engine_bytes = device.required_bytes.saturating_sub(own - device.engine_bytes);
            device.excess_bytes = device.required_bytes.saturating_sub(room);
        }
        report.add_memory_intervals(Record::built_in());
    }

    /// The least capacity above `too_small` in which a scenario fits, from a `guess`.
    fn least_device(&self, scenario: &Scenario, mut too_small: u64, guess: u64) -> Option<u64> {
        let (mut scenario, mut capacity, mut enough) = (scenario.clone(), guess, None);
        for _ in 0..MOST_NEED_TRIALS {
            scenario.settings.capacity = Some(ByteSize(capacity));
            let devices = self.evaluate(&scenario).ok()?.report.devices;
            let need = devices.iter().map(|device| device.required_bytes).max()?;
            let step = capacity / NEED_STEPS;
            if need <= capacity {
                enough = Some(capacity);
            } else {
                too_small = capacity;
            }
            capacity = match enough {
                None => need,
                Some(enough) if enough - too_small <= step || (capacity - step..=capacity).contains(&need) => break,
                Some(enough) if (too_small + 1..enough).contains(&need) => need,
                Some(enough) => too_small.midpoint(enough),
            };
        }
        enough
    }
}

/// For an engine that does not start unless its cache holds one request of the longest `context` that it accepts.
pub fn context_refusal(context: Option<u64>, longest: Option<u64>) -> Option<String> {
    let (context, longest) = context.zip(longest).filter(|(context, longest)| longest < context)?;
    Some(format!(
        "the engine refuses to start, since its KV cache holds {} of the {} tokens that a request may have; launch it with \
        --max-model-len {longest} or less",
        show::grouped(longest),
        show::grouped(context)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_request_is_the_last_that_fits() {
        for (room, token_bytes, window_bytes, window) in
            [(1000, 3, 0, 0), (1000, 1, 5, 50), (200, 1, 5, 50), (200, 0, 5, 50)]
        {
            let cache = CacheShape {
                token_bytes,
                window_bytes,
                window,
                state_bytes: 11,
                slack: 8,
            };
            let longest = cache.longest(room).unwrap();
            assert!(
                cache.bytes(longest, longest) <= room && cache.bytes(longest + 1, longest + 1) > room,
                "{cache:?}"
            );
        }
        assert_eq!(
            CacheShape {
                window_bytes: 5,
                window: 50,
                ..CacheShape::default()
            }
            .longest(1000),
            None
        );
    }
}
