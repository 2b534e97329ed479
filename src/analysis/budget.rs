//! A whole training run: its steps, and what checkpoints and failures add to them.

use crate::error::{Result, ensure, error};
use crate::evidence::Ratios;
use crate::graph::Guesses;
use crate::program::StepOutput;
use crate::report::Budget;
use crate::scenario::Job;
use crate::units::show;

/// Llama 3 had 419 unexpected interruptions in 54 days on 16,384 GPUs.
const USUAL_LIFETIME_SECONDS: f64 = 50_000.0 * 3600.0;
/// For each node.
const USUAL_STORAGE_RATE: f64 = 1e9;
/// To notice a failure, replace the node, and start again.
const RESTART_SECONDS: f64 = 600.0;
const LEAST_GOODPUT: f64 = 0.01;

/// Where the job says how much data there is.
pub fn budget(
    job: &Job,
    output: &StepOutput,
    step_seconds: f64,
    dollars_per_hour: Option<f64>,
    [time, cost]: [Ratios; 2],
    guesses: &mut Guesses,
) -> Result<Option<Budget>> {
    let settings = &job.resolved;
    let Some(amount) = settings.tokens.or(settings.samples) else {
        return Ok(None);
    };
    let step_tokens = output.tokens.or(output.samples).ok_or_else(|| {
        error!(
            "a budget needs to know the batch",
            help("add --batch, and --seq for a sequence model")
        )
    })?;
    let per_step = if settings.tokens.is_some() {
        step_tokens
    } else {
        output.samples.unwrap_or(1.0)
    };
    let amount = amount as f64 * settings.epochs.unwrap_or(1.0);
    let steps = (amount / per_step).ceil();
    let goodput = goodput(job, output.checkpoint_bytes, step_seconds, guesses);
    ensure!(
        goodput.is_none_or(|share| share >= LEAST_GOODPUT),
        "with failures so frequent and checkpoints so slow, the run would never end",
        help("--mtbf is that of one device, and --storage the rate of the whole cluster")
    );
    let hours = steps * step_seconds / goodput.unwrap_or(1.0) / 3600.0;

    let unit = match (settings.tokens, output.tokens) {
        (Some(_), None) => "each sample counts as one token, and ",
        (None, Some(_)) => "each sample fills the sequence, and ",
        _ => "",
    };
    let losses = if goodput.is_some() {
        "data loading or evaluation"
    } else {
        "data loading, evaluation, checkpoints or failures; --mtbf adds the last two"
    };
    guesses.add("tokens", format!("{unit}the run is taken to lose no time to {losses}"));
    Ok(Some(Budget {
        tokens: (amount * (step_tokens / per_step)).round() as u64,
        steps: steps as u64,
        days: hours / 24.0,
        low_days: hours / 24.0 * time.low,
        high_days: hours / 24.0 * time.high,
        device_hours: hours * job.target.mesh.ranks() as f64,
        dollars: dollars_per_hour.map(|rate| rate * hours),
        low_dollars: dollars_per_hour.map(|rate| rate * hours * cost.low),
        high_dollars: dollars_per_hour.map(|rate| rate * hours * cost.high),
        goodput,
        checkpoint_bytes: goodput.map(|_| output.checkpoint_bytes),
    }))
}

/// Where the job asks for it.
fn goodput(job: &Job, checkpoint_bytes: u64, step_seconds: f64, guesses: &mut Guesses) -> Option<f64> {
    let (lifetime, storage) = (job.resolved.mtbf, job.resolved.storage);
    if lifetime.is_none() && storage.is_none() {
        return None;
    }
    let mesh = &job.target.mesh;
    let lifetime = lifetime.map_or(USUAL_LIFETIME_SECONDS, |time| time.0);
    let rate = storage.map_or(
        USUAL_STORAGE_RATE * mesh.ranks().div_ceil(mesh.per_node) as f64,
        |rate| rate.0,
    );
    let between_failures = lifetime / mesh.ranks() as f64;
    let saving = checkpoint_bytes as f64 / rate;
    // Young's interval, which loses least.
    let interval = (2.0 * saving * between_failures).sqrt().max(step_seconds);
    let message = format!(
        "a device fails once in {} hours, training stops every {} to write a checkpoint at {}, and a restart takes {} \
        besides reading one",
        show::grouped((lifetime / 3600.0).round() as u64),
        show::seconds(interval),
        show::byte_rate(rate),
        show::seconds(RESTART_SECONDS)
    );
    guesses.add("failures", message);
    Some(useful_share(
        interval,
        saving,
        RESTART_SECONDS + saving,
        between_failures,
    ))
}

/// Of the time on the clock, with failures that come at random: equation 20 of Daly 2006.
fn useful_share(interval: f64, saving: f64, restart: f64, between_failures: f64) -> f64 {
    let on_the_clock =
        between_failures * (restart / between_failures).exp() * ((interval + saving) / between_failures).exp_m1();
    (interval / on_the_clock).min(1.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn rare_failures_cost_a_restart_and_half_an_interval_each() {
        // 10 s in each 1,010 go to checkpoints, and each failure in 1,000,000 s costs 600 + 505.
        let expected = 1000.0 / 1010.0 * (1.0 - 1105.0 / 1e6);
        assert!((super::useful_share(1000.0, 10.0, 600.0, 1e6) - expected).abs() < 1e-5);
    }
}
