//! Fitting constants to measurements.

mod benchmarks;
mod device;
mod errors;
pub mod fit;
#[cfg(test)]
mod fuzz;
mod profiles;
mod reading;
pub mod refit;
mod rows;
mod run_table;
mod runs;
mod sample;
mod tables;

pub use device::calibrate_device;
pub use errors::{Comparison, Errors};
pub use run_table::is_run_table;
pub use runs::calibrate_runtime;
use serde::Serialize;
pub use tables::price_table;

/// What a calibration found.
#[derive(Debug, Clone)]
pub struct Fitted {
    /// Of the device or the runtime.
    pub name: String,
    /// The file to write.
    pub text: String,
    pub moved: Vec<Moved>,
    pub errors: Vec<Comparison>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Moved {
    pub name: &'static str,
    pub before: f64,
    pub after: f64,
}

impl Moved {
    /// With the fitted value rounded to three digits, as it is stored.
    pub fn new(parameter: &fit::Parameter, fitted: f64) -> Self {
        Self {
            name: parameter.name,
            before: parameter.start,
            after: fit::rounded(fitted),
        }
    }
}
