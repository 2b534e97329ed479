//! How far the real step may lie from the prediction, and which of its kernels nobody measured.

use statrs::distribution::{ContinuousCDF, Normal};

use super::Tally;
use crate::cluster::{Constant, Device, DeviceKind, Measured, usual_spread};
use crate::cost::KernelClass;
use crate::graph::{DType, Guesses};
use crate::report::TimeSplit;
use crate::runtime::{EstimatorKind, Runtime};

// Each is a spread: nine in ten real times lie within this share of the prediction.
/// What borrowing another GPU's constants adds; `docs/accuracy.md` has the errors on devices left out of the fit.
const BORROWED_GPU: f64 = 0.3;
/// Assumed: all measured kernels are NVIDIA's, and other vendors' GPUs have only a few published readings.
const OTHER_VENDOR: f64 = 0.7;
/// Assumed: no other kind of device is measured in the catalogue.
const UNMEASURED_KIND: f64 = 1.0;
/// Assumed: launch costs follow the host's CPU and the framework's version.
const HOST: f64 = 0.5;
/// What a network adds whose latency is not that of the measured ones.
const NETWORK: f64 = 0.4;
/// Real kernels take up to three times the data sheet's time.
const DATA_SHEET: f64 = 2.0;
/// Assumed: PCIe servers differ by several times.
const PCIE: f64 = 2.0;

/// The deviation of the logarithm of the time.
fn deviation(spread: f64) -> f64 {
    spread.ln_1p() / Normal::standard().inverse_cdf(0.95)
}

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
            deviation(if device.entry.has_measured_vendor() {
                BORROWED_GPU
            } else {
                OTHER_VENDOR
            }),
        ),
        None => (0.0, deviation(UNMEASURED_KIND)),
    }
}

/// The ends of a 90% interval, as factors of the step.
///
/// A library that is slow on one layer is slow on the next, so the deviations of the parts are added, not their
/// variances.
pub fn interval(tally: &Tally, time: &TimeSplit, device: &Device, runtime: &Runtime) -> (f64, f64) {
    let step = time.compute_seconds + time.bubble_seconds + time.communication_seconds + time.host_seconds;
    if step <= 0.0 {
        return (1.0, 1.0);
    }
    // A bubble is made of other stages' kernels. Times from `--costs` are in no class, and so count as exact.
    let scale = (time.compute_seconds + time.bubble_seconds) / step / tally.kernel_seconds().max(f64::MIN_POSITIVE);
    let kernels = tally
        .seconds_by_class
        .iter()
        .map(|(&class, seconds)| (class.measured(), seconds * scale));
    let (communication, host) = (time.communication_seconds / step, time.host_seconds / step);
    let (link, borrowed_link) = deviations(Measured::Collective, tally, device);
    let network = if tally.crosses_nodes { deviation(NETWORK) } else { 0.0 };
    let server = if device.has_unmeasured_pcie() {
        deviation(PCIE)
    } else {
        0.0
    };
    let around_kernels =
        communication * link.hypot(borrowed_link).hypot(network).hypot(server) + host * deviation(HOST);

    let (below, above) = if runtime.estimator == EstimatorKind::Calibrated {
        let (mut total, mut borrowed) = (around_kernels, communication * server);
        for (kind, share) in kernels {
            let (residual, unmeasured) = deviations(kind, tally, device);
            total += share * residual.hypot(unmeasured);
            borrowed += share * unmeasured;
        }
        let total = runtime
            .spread
            .map_or(total, |spread| deviation(spread.0).hypot(borrowed));
        (total, total)
    } else {
        let off_sheet = kernels.map(|(_, share)| share).sum::<f64>() * deviation(DATA_SHEET);
        let is_lower_bound = runtime.estimator == EstimatorKind::Roofline;
        (
            around_kernels + if is_lower_bound { 0.0 } else { off_sheet },
            around_kernels + off_sheet,
        )
    };
    let normal = Normal::standard();
    (
        (normal.inverse_cdf(0.05) * below).exp(),
        (normal.inverse_cdf(0.95) * above).exp(),
    )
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
            format!("{name} is known only by its data sheet and a few published readings")
        }
        None => format!("{name} is known only by its data sheet"),
        Some(_) => format!("no {} kernels were measured on {name}", missing.join(" or ")),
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
            format!("{what}, so the constants {source}; `dryfit calibrate` fits them"),
        );
    }
}
