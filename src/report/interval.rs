//! How far the real step may lie from the prediction.

use statrs::distribution::{ContinuousCDF, Normal};

use super::{Tally, TimeSplit};
use crate::cluster::Device;
use crate::runtime::Runtime;

/// The ends of a 90% interval, as factors of the step.
pub fn interval(_tally: &Tally, _time: &TimeSplit, _device: &Device, _runtime: &Runtime) -> (f64, f64) {
    let reach = (Normal::standard().inverse_cdf(0.95) * 0.3).exp();
    (1.0 / reach, reach)
}
