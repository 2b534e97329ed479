//! From a trace to a report.

mod budget;
mod failure;
mod guesses;
mod hosts;
mod interval;
mod memory;
mod nodes;
mod rent;
mod setup;
mod tally;

pub use failure::injected_failure;
pub use memory::MemoryVerdict;
pub use rent::{per_hour as rent_per_hour, price_deviation};
use tally::Tally;

use crate::error::{Result, ensure};
use crate::evidence::{Quantity, Record};
use crate::machine::ledger::Ledger;
use crate::machine::{Split, Trace};
use crate::program::StepOutput;
use crate::report::{Bound, DeviceReport, Report, TimeSplit};
use crate::scenario::{Extent, Job, Settings, Training, defaults};
use crate::units::Picos;

/// The report of a step, with every setting as it was resolved.
pub fn report(job: &Job, output: &StepOutput, trace: &Trace) -> Result<(Report, Settings)> {
    ensure!(
        trace.duration < Picos::MAX,
        "one step would take more than 200 days",
        help("check the sizes, or use a smaller batch")
    );
    let seconds = trace.duration.seconds();
    let per_second = |amount: Option<f64>| amount.filter(|_| seconds > 0.0).map(|amount| amount / seconds);
    let ledger = Ledger::new(&trace.program, job.lists_nodes);
    let memory = MemoryVerdict::of(job, trace, &ledger)?;
    let tally = Tally::of(&trace.program);
    let time = TimeSplit::of(trace.split());

    let mut guesses = output.guesses.clone();
    guesses::about_the_peak(job, &memory, &mut guesses);
    let dollars_per_hour = rent::per_hour(&job.target.cluster, &mut guesses);
    let doubts = interval::Doubts::of(job, &tally, &time);
    guesses::about_the_target(job, output, &tally, &time, &doubts, &mut guesses);
    let (basis, record) = (doubts.basis(job, &tally), Record::built_in());
    basis.guess().into_iter().for_each(|guess| guesses.push(guess));
    let [step, first, further] =
        [Quantity::Step, Quantity::FirstToken, Quantity::PerToken].map(|quantity| basis.ratios(record, quantity));
    let first_token = output.first_token_section.map(|section| trace.section_ends[section]);
    // The measured batches are mostly decoding, which says too little about one that is mostly prompts.
    let prompts = first_token.map_or(0.0, |time| time.seconds() / seconds.max(f64::MIN_POSITIVE));
    let step = step.or(first.blended(prompts, step));
    let cost = step.widened(rent::price_deviation(&job.target.cluster));
    let dollars_per_step = dollars_per_hour.map(|rate| rate * seconds / 3600.0);
    let (ops, costliest) = tally.lists();
    let busy_devices = if ledger.site().placement.is_spread {
        memory.devices.len()
    } else {
        trace.splits.len()
    };
    let at_peak = tally.seconds_at_peak / busy_devices as f64;
    let further_tokens = job
        .generation()
        .map(|generation| generation.output - 1)
        .filter(|&tokens| tokens > 0);
    let first_token_seconds = first_token.map(Picos::seconds);
    let per_token_seconds =
        (first_token.zip(further_tokens)).map(|(first, tokens)| (trace.duration - first).seconds() / tokens as f64);
    let times = |figure: Option<f64>, ratio: f64| figure.map(|figure| figure * ratio);
    let resolved = resolved_settings(job, output);

    let warnings = warnings(job, output, &memory.devices);
    let mut report = Report {
        scenario: echo(job, &resolved),
        fits: memory.devices.iter().chain(&memory.hosts).all(|device| device.fits),
        is_training: job.training().is_some(),
        launchable: job.is_launchable(),
        step_seconds: seconds,
        step_low_seconds: seconds * step.low,
        step_high_seconds: seconds * step.high,
        first_token_seconds,
        first_token_low_seconds: times(first_token_seconds, first.low),
        first_token_high_seconds: times(first_token_seconds, first.high),
        per_token_seconds,
        per_token_low_seconds: times(per_token_seconds, further.low),
        per_token_high_seconds: times(per_token_seconds, further.high),
        evidence: basis.evidence(),
        basis,
        time,
        bound: bound(job, &tally, &time),
        parameters: output.compiled.parameters,
        matmul_flops: output.matmul_flops,
        utilization: per_second((output.matmul_flops > 0.0).then_some(at_peak)),
        samples_per_second: per_second(output.samples),
        tokens_per_second: per_second(output.tokens),
        dollars_per_hour,
        dollars_per_step,
        low_dollars_per_step: times(dollars_per_step, cost.low),
        high_dollars_per_step: times(dollars_per_step, cost.high),
        budget: budget::budget(job, output, seconds, dollars_per_hour, [step, cost], &mut guesses)?,
        warnings,
        devices: memory.devices,
        layers_by_chunk: output.layers_by_chunk.clone(),
        hosts: memory.hosts,
        failure: memory.failure,
        ops,
        costliest,
        guesses: guesses.into_vec(),
        ..Report::default()
    };
    report.add_memory_intervals(record);
    if job.lists_nodes {
        nodes::list(&output.listed, trace, &ledger, &mut report)?;
    }
    Ok((report, resolved))
}

fn bound(job: &Job, tally: &Tally, time: &TimeSplit) -> Bound {
    match tally.bound(time) {
        // The host's time goes on sweeping its memory, and not on launches.
        Bound::Launch if job.training().is_some_and(Training::updates_on_host) => Bound::Memory,
        bound => bound,
    }
}

impl TimeSplit {
    fn of(split: Split) -> Self {
        Self {
            compute_seconds: split.compute.seconds(),
            communication_seconds: split.communication.seconds(),
            bubble_seconds: split.bubble.seconds(),
            host_seconds: split.host.seconds(),
        }
    }
}

/// Adds the settings that the graph decides.
fn resolved_settings(job: &Job, output: &StepOutput) -> Settings {
    let mut settings = job.resolved.clone();
    let compiled = &output.compiled;
    settings.precision = settings.precision.or(compiled.dtype);
    if job.generation().is_some() {
        settings.kv_precision = settings.kv_precision.or(compiled.dtype);
        return settings;
    }
    let inputs = &compiled.facts.inputs;
    settings.batch = settings.batch.or(inputs.batch.map(Extent::Exactly));
    settings.seq = settings.seq.or(inputs.seq.map(Extent::Exactly));
    settings.dims = inputs.dims.clone().into_iter().collect();
    if job.training().is_some() {
        settings.global_batch = settings.global_batch.or(output.samples.map(|samples| samples as u64));
    }
    settings
}

fn echo(job: &Job, resolved: &Settings) -> serde_json::Map<String, serde_json::Value> {
    let mut scenario = serde_json::Map::from_iter([("model".to_owned(), job.model().name.clone().into())]);
    scenario.extend(resolved.json());
    if job.target.estimator.is_some() {
        scenario.insert("estimator".to_owned(), "custom".into());
    }
    scenario
}

/// A stack that deals layers by their weights may use them up before its stages.
fn empty_stages_warning(devices: &[DeviceReport]) -> Option<String> {
    let empty = devices.iter().filter(|device| device.peak_bytes == 0);
    let stages: Vec<String> = empty.filter_map(|device| Some(device.stage?.to_string())).collect();
    let subject = match &stages[..] {
        [] => return None,
        [stage] => format!("stage {stage} gets"),
        _ => format!("stages {} get", stages.join(", ")),
    };
    Some(format!(
        "{subject} no layers under this runtime's split; lower --pp, or choose another --runtime"
    ))
}

fn warnings(job: &Job, output: &StepOutput, devices: &[DeviceReport]) -> Vec<String> {
    let length = output.compiled.facts.inputs.seq.filter(|_| job.generation().is_none());
    let too_long = length.and_then(|length| defaults::position_warning(length, job.model()));
    job.refusals()
        .into_iter()
        .chain(job.warnings.iter().cloned())
        .chain(too_long)
        .chain(empty_stages_warning(devices))
        .chain(output.guesses.warnings().iter().cloned())
        .collect()
}
