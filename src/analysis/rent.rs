//! What a cluster costs: by the hour, and for a whole training run.

use crate::cluster::{Cluster, DeviceKind};
use crate::error::{Result, error};
use crate::graph::Guesses;
use crate::program::StepOutput;
use crate::report::Budget;
use crate::scenario::Job;
use crate::units::show;

/// The rent of the whole cluster, if every accelerator has a price.
pub fn per_hour(cluster: &Cluster, guesses: &mut Guesses) -> Option<f64> {
    let mut total = 0.0;
    for (index, member) in cluster.members.iter().enumerate() {
        let device = &member.device;
        let is_main = index == cluster.main_index();
        let is_included = !is_main && device.kind == DeviceKind::Cpu;
        let price = device.price_per_hour.or(is_included.then_some(0.0))?;
        if let Some(date) = &device.entry.price_date {
            let (each, name, origin) = match cluster.instance {
                Some(instance) => (price * instance.count as f64, &instance.name, "its on-demand rate"),
                None => (price, &device.name, "a median of rates"),
            };
            let each = show::dollars(each);
            guesses.add(
                if is_main {
                    "price".to_owned()
                } else {
                    format!("{name} price")
                },
                format!("{each} an hour for each {name} is {origin} from {date}; set yours with --price"),
            );
            device.guess_if_unconfirmed("price_per_hour", guesses);
        }
        total += price * member.count as f64;
    }
    Some(total)
}

/// The whole training run, where the job has a budget of tokens.
pub fn budget(
    job: &Job,
    output: &StepOutput,
    step_seconds: f64,
    dollars_per_hour: Option<f64>,
) -> Result<Option<Budget>> {
    let Some(tokens) = job.training().and_then(|training| training.token_budget) else {
        return Ok(None);
    };
    let per_step = output.tokens.or(output.samples).ok_or_else(|| {
        error!(
            "--tokens needs to know the batch",
            help("add --batch, and --seq for a sequence model")
        )
    })?;
    let steps = (tokens as f64 / per_step).ceil();
    let hours = steps * step_seconds / 3600.0;
    Ok(Some(Budget {
        tokens,
        steps: steps as u64,
        days: hours / 24.0,
        device_hours: hours * job.target.mesh.ranks() as f64,
        dollars: dollars_per_hour.map(|rate| rate * hours),
    }))
}
