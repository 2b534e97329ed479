//! The doubts that come of a step's own kernels and traffic, and which of its kernels nobody measured.

use super::Tally;
use super::setup::setup_of;
use crate::cluster::{Constant, Device, DeviceKind, Measured, usual_spread};
use crate::cost::KernelClass;
use crate::evidence::{Basis, MemoryDoubt, OwnSpread, Ratios, deviation};
use crate::graph::{DType, Guesses};
use crate::memory::overhead;
use crate::report::TimeSplit;
use crate::runtime::EstimatorKind;
use crate::scenario::Job;

// Each is a spread: nine in ten real times lie within this share of the prediction.
/// What borrowing another GPU's constants adds; `docs/accuracy.md` has the errors on devices left out of the fit.
const BORROWED_GPU: f64 = 0.3;
/// Assumed: half of that, where a GPU of its own family was measured.
const BORROWED_IN_FAMILY: f64 = 0.15;
/// Assumed: all measured kernels are NVIDIA's, and other vendors' GPUs have only a few published readings.
const OTHER_VENDOR: f64 = 0.7;
/// Assumed: no other kind of device is measured in the catalogue.
const UNMEASURED_KIND: f64 = 1.0;
/// Assumed: launch costs follow the host's CPU and the framework's version.
const HOST: f64 = 0.5;
/// Assumed: on a slow host or under more Python, launches take this many times as long.
const SLOW_LAUNCHES: f64 = 2.5;
/// What a network adds whose latency is not that of the measured ones.
const NETWORK: f64 = 0.4;
/// Real kernels take up to three times the data sheet's time.
const DATA_SHEET: f64 = 2.0;
/// Assumed: PCIe servers differ by several times.
const PCIE: f64 = 2.0;
/// Published runs with learned routing take up to this much longer than with even routing.
const ROUTING: f64 = 0.24;

/// The types of the step's products in which the device was not measured.
fn unmeasured_types(tally: &Tally, device: &Device) -> Vec<DType> {
    let mut types: Vec<DType> = tally
        .product_types
        .iter()
        .map(|&(_, dtype)| device.nearest_type(dtype))
        .collect();
    types.retain(|&dtype| device.entry.fitted_value(Constant::fraction_for(dtype)).is_none());
    types.sort();
    types.dedup();
    types
}

/// The deviations of one kind of kernel: its residuals, and what comes of not having measured it here.
fn deviations(kind: Measured, tally: &Tally, device: &Device) -> (f64, f64) {
    let has_types = !matches!(kind, Measured::Product | Measured::Conv) || unmeasured_types(tally, device).is_empty();
    match device.entry.spread_of(kind).filter(|_| has_types) {
        Some(spread) => (deviation(spread), 0.0),
        None if device.kind == DeviceKind::Gpu => (
            deviation(usual_spread(kind).unwrap_or(BORROWED_GPU)),
            deviation(
                match (
                    device.entry.has_measured_vendor(),
                    device.entry.measured_relatives().next(),
                ) {
                    (true, Some(_)) => BORROWED_IN_FAMILY,
                    (true, None) => BORROWED_GPU,
                    (false, _) => OTHER_VENDOR,
                },
            ),
        ),
        None => (0.0, deviation(UNMEASURED_KIND)),
    }
}

/// Deviations of the logarithm of the step. A library that is slow on one layer is slow on the next, so those of the
/// kernels are added, not their variances.
#[derive(Debug, Clone, Copy, Default)]
pub struct Doubts {
    /// From the residuals of single kernels, borrowed or not.
    kernels: f64,
    /// From kernels and collectives that were not timed on this device.
    pub borrowed: f64,
    /// From pricing kernels by the data sheet.
    off_sheet: f64,
    /// From the residuals of collectives.
    collectives: f64,
    /// From networks and PCIe servers, which differ.
    pub links: f64,
    host: f64,
    /// From launches that the device may have to wait for. It only makes a step longer.
    launches: f64,
    /// From a router that the user said nothing about.
    pub routing: f64,
}

impl Doubts {
    pub fn of(job: &Job, tally: &Tally, time: &TimeSplit) -> Self {
        let step = time.compute_seconds + time.bubble_seconds + time.communication_seconds + time.host_seconds;
        if step <= 0.0 {
            return Self::default();
        }
        let device = job.device();
        let communication = time.communication_seconds / step;
        let (link, borrowed_link) = deviations(Measured::Collective, tally, device);
        let if_so = |applies: bool, spread: f64| if applies { deviation(spread) } else { 0.0 };
        let guesses_routing = job.training().is_some() && job.scenario.settings.routing.is_none();
        let mut doubts = Self {
            borrowed: communication * borrowed_link,
            collectives: communication * link.hypot(borrowed_link),
            links: communication * if_so(tally.crosses_nodes, NETWORK).hypot(if_so(device.has_unmeasured_pcie(), PCIE)),
            host: time.host_seconds / step * deviation(HOST),
            launches: deviation((SLOW_LAUNCHES * tally.launch_seconds / step - 1.0).max(0.0)),
            routing: if_so(guesses_routing && job.target.mesh.expert > 1, ROUTING),
            ..Self::default()
        };
        // A bubble is made of other stages' kernels. Times from `--costs` are in no class, and so count as exact.
        let scale = (time.compute_seconds + time.bubble_seconds) / step / tally.kernel_seconds().max(f64::MIN_POSITIVE);
        for (class, seconds) in &tally.seconds_by_class {
            let (residual, unmeasured) = deviations(class.measured(), tally, device);
            doubts.kernels += seconds * scale * residual.hypot(unmeasured);
            doubts.borrowed += seconds * scale * unmeasured;
            doubts.off_sheet += seconds * scale * deviation(DATA_SHEET);
        }
        doubts
    }

    fn by_kernels(&self, estimator: EstimatorKind) -> Ratios {
        let around_kernels = self.collectives.hypot(self.links) + self.host;
        let (below, above) = match estimator {
            EstimatorKind::Calibrated => (self.kernels, self.kernels),
            // It is a lower bound.
            EstimatorKind::Roofline => (0.0, self.off_sheet),
            EstimatorKind::Grappler => (self.off_sheet, self.off_sheet),
        };
        Ratios::of_deviations(around_kernels + below, around_kernels + above)
    }

    pub fn basis(&self, job: &Job, tally: &Tally) -> Basis {
        let (runtime, device) = (&job.target.runtime, job.device());
        let is_estimated = job.target.estimator.is_none() && job.resolved.costs.is_none();
        let own = runtime.spread.map(|spread| OwnSpread {
            spread: spread.0,
            setups: runtime.calibration.iter().flat_map(|own| own.setups.clone()).collect(),
        });
        Basis {
            setup: setup_of(job, tally),
            by_kernels: Some(self.by_kernels(runtime.estimator)),
            is_calibrated: runtime.estimator == EstimatorKind::Calibrated && is_estimated,
            has_timed_kernels: device.entry.spread.is_some(),
            has_timed_vendor: device.kind == DeviceKind::Gpu && device.entry.has_measured_vendor(),
            borrowed: self.borrowed,
            guessed: self.links.hypot(self.host).hypot(self.routing),
            slower: self.launches,
            own,
            memory: match job.training() {
                _ if runtime.parity || runtime.persistent_arena => MemoryDoubt::None,
                Some(_) => MemoryDoubt::Training,
                None => MemoryDoubt::Working {
                    overhead: overhead(device, runtime),
                },
            },
        }
    }
}

/// Lists what the step runs that was never timed on its device.
pub fn guess_calibration(tally: &Tally, time: &TimeSplit, device: &Device, guesses: &mut Guesses) {
    let (entry, name) = (&device.entry, &device.name);
    let communicates = time.communication_seconds > 0.0;
    let kinds = tally.seconds_by_class.keys().map(|class| class.measured());
    let kinds = kinds.chain(communicates.then_some(Measured::Collective));
    let mut missing: Vec<String> = kinds
        .filter(|&kind| entry.spread_of(kind).is_none())
        .map(|kind| kind.name().replace('_', "-"))
        .collect();
    let multiplies = [KernelClass::Product, KernelClass::Conv]
        .iter()
        .any(|class| tally.seconds_by_class.contains_key(class));
    missing.extend(
        unmeasured_types(tally, device)
            .iter()
            .filter(|_| multiplies)
            .map(|dtype| dtype.to_string()),
    );
    let what = match entry.spread {
        None if entry.fitted.is_some() => {
            format!("single kernels were not timed on {name}, but for a few published readings")
        }
        None => format!("single kernels were not timed on {name}"),
        Some(_) => format!("no {} kernels were timed on {name}", missing.join(" or ")),
    };
    if !missing.is_empty() {
        let source = if device.kind == DeviceKind::Gpu && entry.has_measured_vendor() {
            let relatives: Vec<&str> = entry.measured_relatives().filter(|relative| relative != name).collect();
            format!(
                "come from {}",
                [&relatives[..], &["other measured GPUs"]].concat().join(", then ")
            )
        } else if device.kind == DeviceKind::Gpu {
            "are typical values, or follow from readings of its vendor's GPUs".to_owned()
        } else {
            "are typical values".to_owned()
        };
        guesses.add(
            format!("{name} calibration"),
            format!(
                "{what}, so the efficiencies that are applied to its data sheet {source}; `dryfit calibrate` fits them"
            ),
        );
    }
}
