//! Cascades: chains of jobs that pass stripes through rolling buffers, so that no feature map between them is whole.

use std::ops::RangeInclusive;

use super::job::Layout;
use super::plan::{Choice, Plan, Usage};

/// The most heights that are tried for one cascade's stripes.
const MOST_HEIGHTS: u64 = 256;

pub struct Cascader<'a> {
    /// Every job by itself, with its whole result.
    plain: Plan<'a>,
    usage: Usage,
}

impl<'a> Cascader<'a> {
    pub fn new(plain: Plan<'a>) -> Self {
        Self {
            usage: plain.usage(),
            plain,
        }
    }

    /// The thinnest stripes, chained wherever that helps to stay within `limit`, or within the peak so far.
    pub fn thinnest(&self, limit: u64) -> Plan<'a> {
        let program = self.plain.program;
        let mut plan = Plan::new(self.plain.npu, program, |step| {
            program.job(step + 1).map_or(1, |next| next.down.stride)
        });
        if let Some(last) = program.steps.len().checked_sub(1) {
            self.chain(&mut plan, 0..=last, limit);
        }
        plan
    }

    /// Gives a cascade the tallest stripes that `limit` allows, since each stripe reads the weights again.
    pub fn widen(&self, plan: &mut Plan<'a>, cascade: RangeInclusive<usize>, limit: u64) {
        let last = *cascade.end();
        let (Some(job), Some(thinnest)) = (plan.program.job(last), plan.choice(last)) else {
            return;
        };
        let tallest = job.output.extent.height.div_ceil(2);
        let heights = (thinnest.rows + 1..=tallest).step_by(tallest.div_ceil(MOST_HEIGHTS) as usize);
        let mut buffered = plan.clone();
        buffered.buffer_weights(cascade.clone(), limit);
        let mut most_cascades = 0;
        for rows in heights {
            let mut trial = buffered.with_stripes(cascade.clone(), rows);
            self.chain(&mut trial, cascade.clone(), limit);
            let cascades = cascade
                .clone()
                .filter(|&step| !trial.is_cascaded(step) && trial.is_cascaded(step + 1))
                .count();
            if most_cascades == 0 {
                most_cascades = cascades;
            }
            let usage = trial.usage();
            if cascades > most_cascades || cascade.clone().any(|step| usage.at(step) > limit) {
                break;
            }
            *plan = trial;
            if cascades == 0 {
                break;
            }
        }
    }

    /// Chains the striped jobs of `steps`, and gives the others their whole results back.
    fn chain(&self, plan: &mut Plan<'a>, steps: RangeInclusive<usize>, mut limit: u64) {
        let mut first = *steps.start();
        while first <= *steps.end() {
            let (last, bytes) = self.best_chain(plan, first, *steps.end(), limit);
            if last == first {
                plan.choices[first] = self.plain.choices[first].clone();
            }
            for choice in plan.choices[first + 1..=last].iter_mut().flatten() {
                choice.is_cascaded = true;
            }
            if plan.choices[first].is_some() {
                limit = limit.max(bytes);
            }
            first = last + 1;
        }
    }

    /// The last step of the best cascade from `first`, and the bytes that are alive while it runs.
    fn best_chain(&self, plan: &Plan<'a>, first: usize, end: usize, limit: u64) -> (usize, u64) {
        let program = plan.program;
        let (mut best, mut least) = (first, self.usage.at(first));
        let source = program
            .job(first)
            .filter(|_| is_striped(plan, first))
            .and_then(|job| program.map(job.input.value));
        let Some(source) = source else { return (best, least) };
        let weight_bytes = |step| plan.choice(step).map_or(0, Choice::buffer_bytes);
        let (mut held, mut beside) = (source.bytes + weight_bytes(first), self.beside(first));
        for step in (first + 1..=end).take_while(|&step| is_striped(plan, step) && is_fed_by_last(plan, step)) {
            let is_reused = step > first + 1 && plan.reuses_rolling_buffer(step - 1);
            held += weight_bytes(step) + if is_reused { 0 } else { plan.rolling_bytes(step) };
            // The cascade's own input is counted once, although later steps may need it too.
            let is_source_alive = source.is_output || source.readers.last().is_some_and(|&reader| reader >= step);
            beside = beside.max(
                self.beside(step)
                    .saturating_sub(if is_source_alive { source.bytes } else { 0 }),
            );
            let (together, alone) = (held + beside + self.result_bytes(step), self.usage.at(step));
            if together < least.max(alone) {
                (best, least) = (step, together);
            }
            if alone.max(least) < limit || held + beside > least {
                break;
            }
        }
        (best, least)
    }

    fn result_bytes(&self, step: usize) -> u64 {
        let program = self.plain.program;
        program
            .job(step)
            .and_then(|job| program.map(job.output.value))
            .map_or(0, |map| map.bytes)
    }

    /// What is alive at a step beside its main input and its result.
    fn beside(&self, step: usize) -> u64 {
        let program = self.plain.program;
        let Some(job) = program.job(step) else { return 0 };
        let input = program.map(job.input.value).map_or(0, |map| map.bytes);
        let is_in_place = self.plain.overwritable(step) == Some(&job.input);
        self.usage
            .at(step)
            .saturating_sub(input + if is_in_place { 0 } else { self.result_bytes(step) })
    }
}

fn is_striped(plan: &Plan<'_>, step: usize) -> bool {
    let pair = plan.program.job(step).zip(plan.choice(step));
    pair.is_some_and(|(job, choice)| job.can_cascade() && choice.rows < job.output.extent.height)
}

/// Whether a step's main input is the result of the step before, which nothing else needs.
fn is_fed_by_last(plan: &Plan<'_>, step: usize) -> bool {
    let program = plan.program;
    program
        .job(step - 1)
        .zip(program.job(step))
        .is_some_and(|(writer, reader)| {
            program.owners[reader.input.value] == writer.output.value
                && reader.input.extent == writer.output.extent
                && reader.input.layout == Layout::Bricks
                && program.map(reader.input.value).is_some_and(|map| map.is_passing())
        })
}

impl Plan<'_> {
    /// Unchained stripes for `steps`, from `rows` at the last one back. Whole weights keep their buffers.
    fn with_stripes(&self, steps: RangeInclusive<usize>, mut rows: u64) -> Self {
        let mut plan = self.clone();
        for step in steps.rev() {
            let (Some(job), Some(choice)) = (self.program.job(step), &mut plan.choices[step]) else {
                continue;
            };
            let mut buffers = choice.buffers.take();
            buffers.iter_mut().for_each(|buffers| buffers.is_prefetched = false);
            *choice = Choice {
                buffers,
                ..Choice::new(self.npu, job, rows)
            };
            rows = rows.saturating_mul(job.down.stride);
        }
        plan
    }
}
