//! Generating one batch: the prompts in chunks, then one pass for each further token.
//!
//! No two passes are alike, since the context grows. A few are compiled, and each stands for those nearest to it.

use smallvec::smallvec;

use super::{Step, StepOutput};
use crate::compile::{Compiler, Cut, Key, Purpose};
use crate::error::{Result, error};
use crate::graph::Sequences;
use crate::import::transformer::GenerationStep;
use crate::machine::{Call, Channel, ChannelId, Program, Routine, Series, Work};
use crate::runtime::Balance;
use crate::scenario::{Generation, Job};

/// Intervals between the compiled passes of a stretch.
const INTERVALS: u64 = 4;
/// Kernels change their ways most at short contexts, so a stretch that grows this many times has more intervals.
const STEEP_GROWTH: u64 = 8;
const STEEP_INTERVALS: u64 = 12;

/// Passes that differ only in their context, which grows by `first.queries` from one to the next.
#[derive(Debug, Clone, Copy)]
struct Stretch {
    first: Sequences,
    passes: u64,
    /// How often the whole of it happens.
    repeats: u64,
}

/// A pass that stands for `count` of them.
#[derive(Debug, Clone, Copy)]
struct Sample {
    sequences: Sequences,
    count: u64,
}

impl Stretch {
    fn at(&self, index: u64) -> Sequences {
        Sequences {
            context: self.first.context + index * self.first.queries,
            ..self.first
        }
    }

    /// Its two ends and some passes between, each counted for those nearest to it. They are an odd number of passes
    /// apart, so that none lies in the very middle, and whatever is linear in the context adds up exactly.
    fn samples(&self) -> Vec<Sample> {
        let Some(last) = self
            .passes
            .checked_sub(1)
            .filter(|_| self.first.count > 0 && self.first.queries > 0)
        else {
            return Vec::new();
        };
        let is_steep = self.at(last).context > STEEP_GROWTH * self.first.context;
        let intervals = last.min(if is_steep { STEEP_INTERVALS } else { INTERVALS } + last % 2);
        let pairs = u128::from((last - intervals) / 2);
        let pairs_before =
            |number: u64| (pairs * u128::from(number.min(intervals)) / u128::from(intervals.max(1))) as u64;
        let sample = |number: u64| {
            let count = 1 + pairs_before(number + 1) - pairs_before(number.saturating_sub(1));
            Sample {
                sequences: self.at(number + 2 * pairs_before(number)),
                count: self.repeats.saturating_mul(count),
            }
        };
        (0..=intervals).map(sample).collect()
    }
}

/// The prompts, within a budget of tokens for each pass.
fn prefill(&Generation { batch, prompt, .. }: &Generation, budget: u64) -> [Stretch; 2] {
    let whole = |count| Sequences {
        count,
        queries: prompt,
        context: prompt,
    };
    let chunk = |queries, context| Sequences {
        count: 1,
        queries,
        context,
    };
    match (budget / prompt).min(batch) {
        0 => [
            Stretch {
                first: chunk(budget, budget),
                passes: prompt / budget,
                repeats: batch,
            },
            Stretch {
                first: chunk(prompt % budget, prompt),
                passes: 1,
                repeats: batch,
            },
        ],
        together => [
            Stretch {
                first: whole(together),
                passes: 1,
                repeats: batch / together,
            },
            Stretch {
                first: whole(batch % together),
                passes: 1,
                repeats: 1,
            },
        ],
    }
}

fn decode(generation: &Generation) -> Stretch {
    let first = Sequences {
        count: generation.batch,
        queries: 1,
        context: generation.prompt + 1,
    };
    Stretch {
        first,
        passes: generation.output - 1,
        repeats: 1,
    }
}

/// The key of one pass of a job's model over a batch, which may be ragged. The cache is rounded up to whole pages.
pub fn pass_key(job: &Job, mut pass: GenerationStep, purpose: Purpose) -> Key {
    // Every pass must find the layers where the others left them, whatever its own costs.
    let cut = Cut::Into {
        parts: job.target.mesh.pipeline,
        balance: Balance::Layers,
    };
    let mut key = Key {
        purpose,
        cut,
        ..Key::forward(job)
    };
    let binding = &mut key.variant.binding;
    binding.sizes.batch = Some(pass.batch[0].count);
    binding.sizes.seq = Some(pass.batch[0].queries);
    pass.cached_length = pass.cached_length.next_multiple_of(job.target.runtime.page_tokens);
    binding.build.step = Some(pass);
    key
}

struct Builder<'a> {
    compiler: &'a Compiler,
    job: &'a Job,
    generation: &'a Generation,
    program: Program,
    output: Option<StepOutput>,
    /// In a pipeline: what tells the first stage that the last has made a token.
    token: Option<ChannelId>,
}

pub fn step(compiler: &Compiler, job: &Job, generation: &Generation) -> Result<Step> {
    let stages = job.target.mesh.pipeline as usize;
    let mut program = Program::empty(stages);
    let mut admission = Routine::waiting_for_device();
    admission.push(Work::Host(job.target.runtime.admission_time(generation.prompt)));
    let admission = Call::of(program.library.routines.push(admission));
    program.add_section(&[admission], 1);
    let token = (stages > 1).then(|| program.library.channels.push(Channel::signal(0)));

    let mut builder = Builder {
        compiler,
        job,
        generation,
        program,
        output: None,
        token,
    };
    for stretch in prefill(generation, job.engine.step_tokens) {
        let is_captured = job.target.runtime.captures(stretch.first.count * stretch.first.queries);
        builder.add(
            &stretch,
            if is_captured {
                Purpose::Captured
            } else {
                Purpose::Forward
            },
        )?;
    }
    let mut announcement = vec![Call::default(); stages];
    announcement[stages - 1].sends = token;
    builder.program.add_section(&announcement, 1);
    let first_token_section = builder.program.stages[0].sections.len() - 1;
    builder.add(&decode(generation), Purpose::Decode)?;

    let mut output = builder.output.ok_or_else(|| error!("there is nothing to generate"))?;
    let requests = generation.batch as f64 * job.target.mesh.data as f64;
    output.samples = Some(requests);
    output.tokens = Some(requests * generation.output as f64);
    output.first_token_section = Some(first_token_section);
    add_guesses(job, generation, &mut output);
    Ok(Step {
        program: builder.program,
        output,
    })
}

impl Builder<'_> {
    fn add(&mut self, stretch: &Stretch, purpose: Purpose) -> Result<()> {
        let job = self.job;
        let samples = stretch.samples();
        for (index, &Sample { sequences, count }) in samples.iter().enumerate() {
            let batch = GenerationStep {
                batch: smallvec![sequences],
                cached_sequences: self.generation.batch,
                cached_length: self.generation.prompt + self.generation.output,
            };
            let mut key = pass_key(job, batch, purpose);
            key.variant.binding.build.cells = job.target.runtime.cells();
            let compiled = self.compiler.compile(&key)?;
            let series = if purpose == Purpose::Decode {
                Series::Decode
            } else {
                Series::Prefill
            };
            let on_device = compiled
                .segments
                .iter()
                .map(|segment| segment.blocks[0].timeline.summary.queued);
            let host_time = job.target.runtime.scheduling_time(sequences.count, on_device.sum());
            let mut pass = self.program.add_pass(job, &compiled, host_time, series);
            // The chunks of the prompts follow each other through a pipeline, but each token needs the one before.
            if let (Purpose::Decode, [first, .., last]) = (purpose, &mut pass.calls[..]) {
                first.receives = self.token;
                last.sends = self.token;
            }
            self.program.add_section(&pass.calls, count);
            let output = self.output.get_or_insert_with(|| StepOutput::of_passes(&compiled, 0.0));
            output.matmul_flops += compiled.matmul_flops * count as f64 * job.target.mesh.data as f64;
            if index + 1 == samples.len() {
                output.listed.extend(pass.listed());
            }
        }
        Ok(())
    }
}

fn add_guesses(job: &Job, generation: &Generation, output: &mut StepOutput) {
    if job.target.mesh.pipeline > 1 && generation.output > 1 {
        let message = "the batch decodes as one, so all stages but one are idle; `dryfit serving` keeps them busy";
        output.guesses.add("pp", message);
    }
    let most = job.engine.step_sequences;
    if job.target.runtime.is_paged() && generation.batch > most {
        let message = format!(
            "these figures are for {} sequences at once, but the engine would run {most} at a time and queue the rest; \
            raise --step-sequences, or let `dryfit serving` simulate the queue",
            generation.batch
        );
        output.guesses.warn(message);
    }
    let given = &job.scenario.settings;
    let mut assume = |flag: &str, size: u64| {
        output
            .guesses
            .add(flag, format!("taken as {size} tokens; set it with --{flag}"))
    };
    if given.prompt.is_none() && given.seq.is_none() {
        assume("prompt", generation.prompt);
    }
    if given.output.is_none() {
        assume("output", generation.output);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_passes_cover_every_token_once() {
        for (batch, prompt, output, budget) in [
            (5, 100, 1, 256),
            (3, 1000, 77, 256),
            (1, 512, 2, 256),
            (64, 1, 1000, 8192),
        ] {
            let generation = Generation { batch, prompt, output };
            let stretches = prefill(&generation, budget).into_iter().chain([decode(&generation)]);
            let samples = stretches.flat_map(|stretch| stretch.samples());
            let tokens: u64 = samples
                .map(|sample| sample.count * sample.sequences.count * sample.sequences.queries)
                .sum();
            assert_eq!(tokens, batch * (prompt + output - 1));
        }
    }

    #[test]
    fn the_samples_have_the_mean_context_of_their_stretch() {
        for output in 2..400 {
            let stretch = decode(&Generation {
                batch: 1,
                prompt: 20,
                output,
            });
            let sampled: u64 = stretch
                .samples()
                .iter()
                .map(|sample| sample.count * sample.sequences.context)
                .sum();
            let exact: u64 = (21..20 + output).sum();
            assert_eq!(sampled, exact, "{output}");
        }
    }
}
