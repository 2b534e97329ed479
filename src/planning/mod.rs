//! Decisions. Everything here only builds jobs and reads what they come to.

mod answer;
pub mod calibration;
pub mod cheapest;
pub mod check;
pub mod diff;
mod fixes;
mod idle_flags;
mod largest;
pub mod pack;
pub mod search;

mod sweep;
mod watch;

pub use sweep::Sweep;
pub(crate) use watch::Watch;
