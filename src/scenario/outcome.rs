//! What every workload hands back, and the figures that follow from it: rates, rent, the interval, and the guesses.

use super::setup::Setup;
use super::simulation::{Replay, Simulation};
use super::{Extent, Settings, Workload, plan};
use crate::cluster::DeviceKind;
use crate::cost::KernelClass;
use crate::error::{Result, ensure, error};
use crate::graph::{DType, Guesses};
use crate::import::{Facts, Inputs};
use crate::report::{Budget, Report, Tally, guess_calibration, interval};
use crate::runtime::EstimatorKind;
use crate::transform::Placement;
use crate::units::{Picos, show};

/// A runtime whose kernels are slower than this stands for older software than the devices were calibrated on.
const SLOW_KERNELS: f64 = 0.8;
/// Of the kernels' time.
const NOTABLE_SHARE: f64 = 0.1;

pub struct Outcome {
    /// With the time split, the counts, the devices and the lists filled in.
    pub report: Report,
    pub step: Picos,
    /// Over the whole cluster, in one step.
    pub samples: Option<f64>,
    pub tokens: Option<f64>,
    /// Of one device, or of one device of each stage.
    pub tally: Tally,
    pub guesses: Guesses,
    pub placement: Placement,
    pub inputs: Inputs,
    /// The type that most of the model is in.
    pub dtype: Option<DType>,
    pub replay: Option<Box<dyn Replay>>,
}

impl Outcome {
    pub fn new(facts: &Facts, dtype: Option<DType>, guesses: Guesses, placement: Placement) -> Self {
        let (report, step, tally) = Default::default();
        Self {
            report,
            step,
            samples: None,
            tokens: None,
            tally,
            guesses,
            placement,
            inputs: facts.inputs.clone(),
            dtype,
            replay: None,
        }
    }

    pub fn into_simulation(mut self, setup: &Setup) -> Result<Simulation> {
        ensure!(
            self.step < Picos::MAX,
            "one step would take more than 200 days",
            help("check the sizes, or use a smaller batch")
        );
        let dollars_per_hour = rent(setup, &mut self.guesses);
        self.guess_about_devices(setup);
        let scenario = self.resolved_scenario(setup);
        let (mut report, seconds) = (self.report, self.step.seconds());
        let per_second = |amount: Option<f64>| amount.filter(|_| seconds > 0.0).map(|amount| amount / seconds);
        let (low, high) = interval(&self.tally, &report.time, &setup.cluster.main().device, &setup.runtime);
        report.scenario = scenario;
        report.warnings.extend_from_slice(&setup.warnings);
        report
            .warnings
            .extend(plan::position_warning(self.inputs.seq, &setup.model));
        report.budget = setup
            .settings
            .tokens
            .map(|tokens| budget(tokens, self.tokens.or(self.samples), seconds, dollars_per_hour, setup))
            .transpose()?;
        report.fits = report.devices.iter().all(|device| device.fits);
        (report.step_seconds, report.step_low_seconds, report.step_high_seconds) =
            (seconds, seconds * low, seconds * high);
        report.bound = self.tally.bound(&report.time);
        (report.ops, report.costliest) = self.tally.lists();
        let device_count = if self.placement.is_spread {
            report.devices.len() as f64
        } else {
            setup.mesh.pipeline as f64
        };
        report.utilization =
            per_second((report.matmul_flops > 0.0).then_some(self.tally.seconds_at_peak / device_count));
        (report.samples_per_second, report.tokens_per_second) = (per_second(self.samples), per_second(self.tokens));
        (report.dollars_per_hour, report.dollars_per_step) =
            (dollars_per_hour, dollars_per_hour.map(|rate| rate * seconds / 3600.0));
        report.guesses = self.guesses.into_vec();
        let replay = self.replay.ok_or_else(|| error!("the run has no timeline"))?;
        let files = setup
            .scenario
            .files()
            .into_iter()
            .chain(setup.model.path.clone())
            .collect();
        let device = self.placement.devices[0].clone();
        Ok(Simulation {
            report,
            mesh: setup.mesh,
            device,
            parity: setup.runtime.parity,
            files,
            replay,
        })
    }

    fn resolved_scenario(&self, setup: &Setup) -> serde_json::Map<String, serde_json::Value> {
        let settings = Settings {
            batch: setup.settings.batch.or(self.inputs.batch.map(Extent::Exactly)),
            seq: setup.settings.seq.or(self.inputs.seq.map(Extent::Exactly)),
            precision: setup.settings.precision.or(self.dtype),
            kv_precision: setup
                .settings
                .kv_precision
                .or(self.dtype.filter(|_| setup.workload == Workload::Generate)),
            global_batch: setup.settings.global_batch.or(self
                .samples
                .filter(|_| setup.settings.train)
                .map(|samples| samples as u64)),
            dims: self.inputs.dims.clone().into_iter().collect(),
            ..setup.settings.clone()
        };
        let mut scenario = serde_json::Map::from_iter([("model".to_owned(), setup.model.name.clone().into())]);
        scenario.extend(settings.json());
        if setup.custom_estimator.is_some() {
            scenario.insert("estimator".to_owned(), "custom".into());
        }
        scenario
    }

    fn guess_about_devices(&mut self, setup: &Setup) {
        let (guesses, runtime) = (&mut self.guesses, &setup.runtime);
        guesses.extend(&setup.cluster.guesses);
        for device in &self.placement.devices {
            let name = &device.name;
            ["memory", "bandwidth"]
                .iter()
                .for_each(|key| device.guess_if_unconfirmed(key, guesses));
            if device.memory.is_none() {
                guesses.add(
                    format!("{name} capacity"),
                    "unknown, so nothing is rejected; set it with --capacity",
                );
            }
            if device
                .entry
                .tensorflow
                .as_ref()
                .and_then(|properties| properties.ratings().ok())
                .is_some_and(|ratings| ratings.is_default)
            {
                let (peak, bandwidth) = (
                    show::flops(device.vector_flops_per_second()),
                    show::byte_rate(device.bandwidth),
                );
                let rating = format!("Grappler's rules rate it at {peak}/s and {bandwidth}");
                guesses.add(
                    name,
                    format!("{rating}, which may be far off; give `peak` and `bandwidth`"),
                );
            }
        }
        for &(device, dtype) in self
            .tally
            .product_types
            .iter()
            .filter(|_| runtime.estimator != EstimatorKind::Grappler)
        {
            self.placement.devices[usize::from(device)].guess_type(dtype, guesses);
        }
        if runtime.estimator == EstimatorKind::Roofline && setup.custom_estimator.is_none() {
            guesses.add(
                "roofline",
                "every kernel is taken to run at the data sheet's limit, so real times are longer",
            );
        }
        if runtime.estimator == EstimatorKind::Calibrated && setup.custom_estimator.is_none() {
            guess_calibration(&self.tally, &self.report.time, &setup.cluster.main().device, guesses);
        }
        let attention = self
            .tally
            .seconds_by_class
            .get(&KernelClass::Attention)
            .copied()
            .unwrap_or(0.0);
        if runtime.attention_speed < SLOW_KERNELS && attention > NOTABLE_SHARE * self.tally.kernel_seconds() {
            guesses.add(
                "attention speed",
                format!(
                    "this runtime's kernels were fitted at {} of the speed of recent FlashAttention; if yours are \
                    recent, set `attention_speed = 1` in a runtime file",
                    show::percent(runtime.attention_speed)
                ),
            );
        }
        if runtime.parity {
            guesses.add(
                "grappler",
                "as in Grappler, weights and unread outputs take no memory, transfers are free, \
                and calls and loops are not entered",
            );
        } else if self.report.time.communication_seconds > 0.0 {
            setup.cluster.guess_links(self.tally.crosses_nodes, guesses);
        }
        if setup.settings.tokens.is_some() {
            let unit = if self.tokens.is_some() {
                ""
            } else {
                "each sample counts as one token, and "
            };
            guesses.add(
                "tokens",
                format!("{unit}the run is taken to lose no time to data loading, checkpoints, evaluation or failures"),
            );
        }
        if runtime.streams > 1 {
            guesses.add(
                "streams",
                "kernels on different streams are taken not to slow each other, which is true only of small ones",
            );
        }
    }
}

/// A whole training run of `tokens`, at `per_step` of them in each step.
fn budget(
    tokens: u64,
    per_step: Option<f64>,
    step_seconds: f64,
    dollars_per_hour: Option<f64>,
    setup: &Setup,
) -> Result<Budget> {
    let per_step = per_step.ok_or_else(|| {
        error!(
            "--tokens needs to know the batch",
            help("add --batch, and --seq for a sequence model")
        )
    })?;
    let steps = (tokens as f64 / per_step).ceil();
    let hours = steps * step_seconds / 3600.0;
    let (device_hours, dollars) = (
        hours * setup.mesh.ranks() as f64,
        dollars_per_hour.map(|rate| rate * hours),
    );
    Ok(Budget {
        tokens,
        steps: steps as u64,
        days: hours / 24.0,
        device_hours,
        dollars,
    })
}

/// The rent of the whole cluster, if every accelerator has a price.
pub fn rent(setup: &Setup, guesses: &mut Guesses) -> Option<f64> {
    let (cluster, mut total) = (&setup.cluster, 0.0);
    for (index, member) in cluster.members.iter().enumerate() {
        let device = &member.device;
        let is_included = index != cluster.main_index() && device.kind == DeviceKind::Cpu;
        let price = device.price_per_hour.or(is_included.then_some(0.0))?;
        if let Some(date) = &device.entry.price_date {
            guesses.add(
                if index == cluster.main_index() {
                    "price".to_owned()
                } else {
                    format!("{} price", device.name)
                },
                format!(
                    "{} an hour for each {} is a median of rates from {date}; set yours with --price",
                    show::dollars(price),
                    device.name
                ),
            );
            device.guess_if_unconfirmed("price_per_hour", guesses);
        }
        total += price * member.count as f64;
    }
    Some(total)
}
