//! Generating one batch: the prompts in chunks, then one step for each further token.
//!
//! No two steps are alike, since the context grows. A few are simulated, and those between are interpolated.

use std::sync::Arc;

use smallvec::smallvec;

use super::Extent;
use super::forward::Forward;
use super::outcome::Outcome;
use super::setup::Setup;
use super::simulation::{Event, PassLabel, Replay};
use crate::error::Result;
use crate::graph::Sequences;
use crate::import::transformer::GenerationStep;
use crate::report::Report;
use crate::runtime::Balance;
use crate::units::{Picos, show};

/// Intervals between the simulated steps of a run of steps.
const INTERVALS: u64 = 4;

/// Steps that differ only in their context, which grows by `sequences.queries` from one to the next.
#[derive(Debug, Clone, Copy)]
struct Steps {
    sequences: Sequences,
    count: u64,
    /// How often the whole run of steps happens.
    repeats: u64,
    is_decode: bool,
}

impl Steps {
    fn at(&self, index: u64) -> Sequences {
        Sequences {
            context: self.sequences.context + index * self.sequences.queries,
            ..self.sequences
        }
    }

    /// The steps to simulate, each with the number of steps that it stands for under linear interpolation.
    fn samples(&self) -> Vec<(u64, f64)> {
        let last = self.count - 1;
        // Kernels change their ways most at short contexts, so a run that grows manyfold is sampled more finely.
        let intervals = (INTERVALS
            * if self.at(last).context > 8 * self.sequences.context {
                3
            } else {
                1
            })
        .min(last.max(1));
        let mut points: Vec<u64> = (0..=intervals)
            .map(|point| (u128::from(last) * u128::from(point) / u128::from(intervals)) as u64)
            .collect();
        points.dedup();
        let between = |a: Option<&u64>, b: Option<&u64>| a.zip(b).map_or(0.0, |(a, b)| (b - a - 1) as f64 / 2.0);
        let weight = |at: usize| {
            1.0 + between(at.checked_sub(1).map(|before| &points[before]), points.get(at))
                + between(points.get(at), points.get(at + 1))
        };
        (0..points.len())
            .map(|at| (points[at], weight(at) * self.repeats as f64))
            .collect()
    }
}

/// Builds the steps of one model on one replica.
pub struct Generator {
    pub setup: Arc<Setup>,
    /// The same, with the kernels and the launches of decoding.
    decoding: Arc<Setup>,
}

impl Generator {
    pub fn new(setup: &Arc<Setup>) -> Self {
        // Every step must find the layers where the others left them, whatever its own costs.
        let mut setup = Setup::clone(setup);
        setup.runtime.stage_balance = Balance::Layers;
        let mut decoding = setup.clone();
        decoding.runtime.product_speed = setup.runtime.decode_product_speed;
        decoding.runtime.attention_speed = setup.runtime.decode_attention_speed;
        if setup.runtime.captures_decode && setup.scenario.settings.launch_time.is_none() {
            (decoding.runtime.launch_time, decoding.runtime.view_time) = Default::default();
        }
        Self {
            setup: Arc::new(setup),
            decoding: Arc::new(decoding),
        }
    }

    /// One step over `sequences`, with a cache for `cached.0` sequences of `cached.1` tokens.
    pub fn step(&self, sequences: Sequences, is_decode: bool, cached: (u64, u64)) -> Result<Forward> {
        let mut binding = self.setup.settings.binding(&self.setup.runtime);
        (binding.sizes.batch, binding.sizes.seq) = (Some(sequences.count), Some(sequences.queries));
        let cached_length = cached.1.next_multiple_of(self.setup.runtime.page_tokens);
        binding.build.step = Some(GenerationStep {
            batch: smallvec![sequences],
            cached_sequences: cached.0,
            cached_length,
        });
        Forward::build(if is_decode { &self.decoding } else { &self.setup }, &binding)
    }

    /// The engine's own work around a step of this many sequences.
    pub fn host_time(&self, sequences: u64) -> Picos {
        self.setup.runtime.schedule_time.0 + self.setup.runtime.sequence_time.0 * sequences
    }
}

struct Generation {
    generator: Generator,
    runs: Vec<Steps>,
    cached: (u64, u64),
}

fn plan_steps(batch: u64, prompt: u64, output: u64, step_tokens: u64) -> Vec<Steps> {
    let steps = |count, queries, context, steps, repeats| Steps {
        sequences: Sequences {
            count,
            queries,
            context,
        },
        count: steps,
        repeats,
        is_decode: false,
    };
    let mut runs = match (step_tokens / prompt).min(batch) {
        0 => vec![
            steps(1, step_tokens, step_tokens, prompt / step_tokens, batch),
            steps(1, prompt % step_tokens, prompt, 1, batch),
        ],
        together => {
            vec![
                steps(together, prompt, prompt, 1, batch / together),
                steps(batch % together, prompt, prompt, 1, 1),
            ]
        }
    };
    runs.push(Steps {
        is_decode: true,
        ..steps(batch, 1, prompt + 1, output - 1, 1)
    });
    runs.retain(|run| run.count > 0 && run.sequences.count > 0 && run.sequences.queries > 0);
    runs
}

pub fn run(setup: &Arc<Setup>) -> Result<Outcome> {
    let settings = &setup.settings;
    let [batch, prompt, output] =
        [settings.batch.and_then(Extent::exact), settings.prompt, settings.output].map(|size| size.unwrap_or(1));
    let runs = plan_steps(batch, prompt, output, setup.runtime.step_tokens);
    let generation = Generation {
        generator: Generator::new(setup),
        runs,
        cached: (batch, prompt + output),
    };
    let mut outcome: Option<Outcome> = None;
    let mut phases = [setup.runtime.admit_time.0, Picos::ZERO];
    // The chunks of the prompts follow each other through a pipeline, so it fills only once.
    let mut filling = Picos::ZERO;
    for steps in &generation.runs {
        let (samples, host) = (steps.samples(), generation.generator.host_time(steps.sequences.count));
        for (position, &(index, weight)) in samples.iter().enumerate() {
            let forward = generation
                .generator
                .step(steps.at(index), steps.is_decode, generation.cached)?;
            let outcome = outcome.get_or_insert_with(|| forward.empty_outcome());
            let (length, alone) = if steps.is_decode {
                (forward.latency(), weight)
            } else {
                (forward.pace(), 0.0)
            };
            filling = filling.max(forward.latency() - length);
            phases[usize::from(steps.is_decode)] += (length + host).scaled(weight);
            forward.count_into(weight, alone, &mut outcome.report.time, &mut outcome.tally);
            outcome.report.time.host_seconds += host.seconds() * weight;
            outcome.report.matmul_flops += forward.matmul_flops * weight * setup.mesh.data as f64;
            if position + 1 == samples.len() {
                keep_fuller(&mut outcome.report, &forward);
            }
        }
    }
    let mut outcome = outcome.ok_or_else(|| crate::error::error!("there is nothing to generate"))?;
    let (report, replicas) = (&mut outcome.report, setup.mesh.data as f64);
    report.time.host_seconds += setup.runtime.admit_time.0.seconds();
    report.time.bubble_seconds += filling.seconds();
    phases[0] += filling;
    report.first_token_seconds = Some(phases[0].seconds());
    report.per_token_seconds = (output > 1).then(|| phases[1].seconds() / (output - 1) as f64);
    let fraction = setup.runtime.memory_fraction;
    let is_tight = |device: &crate::report::DeviceReport| {
        device.fits
            && device
                .capacity_bytes
                .is_some_and(|room| device.required_bytes as f64 > room as f64 * fraction.0)
    };
    if setup.runtime.page_tokens > 1 && report.devices.iter().any(is_tight) {
        report.warnings.push(format!(
            "this needs more than the {} of memory that the engine takes by default",
            show::percent(fraction.0)
        ));
    }
    if setup.mesh.pipeline > 1 && output > 1 {
        let message = "the batch decodes as one, so all stages but one are idle; `dryfit serving` keeps them busy";
        outcome.guesses.add("pp", message);
    }
    let given = &setup.scenario.settings;
    for (flag, is_given, size) in [
        ("prompt", given.prompt.is_some() || given.seq.is_some(), prompt),
        ("output", given.output.is_some(), output),
    ] {
        if !is_given {
            outcome
                .guesses
                .add(flag, format!("taken as {size} tokens; set it with --{flag}"));
        }
    }
    outcome.step = phases[0] + phases[1];
    (outcome.samples, outcome.tokens) = (
        Some(batch as f64 * replicas),
        Some(batch as f64 * output as f64 * replicas),
    );
    (outcome.inputs.seq, outcome.inputs.dims) = Default::default();
    outcome.replay = Some(Box::new(generation));
    Ok(outcome)
}

/// Takes a step's memory for each device where it needs more than the steps before. Its nodes are listed in any case.
fn keep_fuller(report: &mut Report, forward: &Forward) {
    let earlier = std::mem::take(&mut report.devices);
    forward.describe(report);
    for (device, earlier) in report
        .devices
        .iter_mut()
        .zip(earlier)
        .filter(|(device, earlier)| earlier.required_bytes >= device.required_bytes)
    {
        *device = earlier;
    }
}

impl Replay for Generation {
    fn event_count(&self) -> u64 {
        let events = |steps: &Steps| {
            self.generator
                .step(steps.at(0), steps.is_decode, self.cached)
                .map_or(0, |forward| forward.event_count())
        };
        self.runs.iter().fold(0, |total, steps| {
            total.saturating_add(events(steps).saturating_mul(steps.count).saturating_mul(steps.repeats))
        })
    }

    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let setup = &self.generator.setup;
        let (mut time, mut free_at) = (
            setup.runtime.admit_time.0,
            vec![Picos::ZERO; setup.mesh.pipeline as usize],
        );
        let mut end = time;
        for steps in &self.runs {
            for index in (0..steps.repeats).flat_map(|_| 0..steps.count) {
                let forward = self.generator.step(steps.at(index), steps.is_decode, self.cached)?;
                let token = PassLabel::Token(if steps.is_decode { index + 1 } else { 0 });
                let start = if steps.is_decode { end } else { time } + self.generator.host_time(steps.sequences.count);
                end = forward.unroll(start, &mut free_at, token, visitor);
                time = start + forward.pace();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_cover_every_token_once() {
        for (batch, prompt, output, budget) in [
            (5, 100, 1, 256),
            (3, 1000, 77, 256),
            (1, 512, 2, 256),
            (64, 1, 1000, 8192),
        ] {
            let tokens = |steps: &Steps| {
                steps
                    .samples()
                    .iter()
                    .map(|(_, weight)| weight * (steps.sequences.count * steps.sequences.queries) as f64)
                    .sum::<f64>()
            };
            assert_eq!(
                plan_steps(batch, prompt, output, budget)
                    .iter()
                    .map(tokens)
                    .sum::<f64>(),
                (batch * (prompt + output - 1)) as f64
            );
        }
    }
}
