//! Decisions. Everything here only builds scenarios and reads reports.

mod answer;
pub mod calibration;
pub mod check;
pub mod diff;
mod fixes;
mod largest;
pub mod pack;
pub mod search;
pub mod serving;
mod sweep;

pub use sweep::Sweep;
