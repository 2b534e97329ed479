//! A virtual cluster cost simulator: does a model fit, how long is a step, and what does it cost?
//!
//! Describe a [`Scenario`] with the flags of `dryfit run`, and [`simulate`] it:
//!
//! ```
//! use dryfit::{Scenario, Verdict};
//!
//! let scenario = Scenario::new("datasets/fixtures/resnet50.pb").with("cluster", "t4")?.with("capacity", "512MiB")?;
//! match dryfit::simulate(&scenario)? {
//!     Verdict::Fits(report) => println!("a step takes {} s", report.step_seconds),
//!     Verdict::Rejected(rejection) => {
//!         assert_eq!(rejection.excess_bytes(), rejection.needed_bytes() - (512 << 20));
//!         // A plan that does not fit still has a step time.
//!         assert!(rejection.report().step_seconds > 0.0);
//!     }
//! }
//! # Ok::<(), dryfit::Error>(())
//! ```
//!
//! A [`Simulator`] parses each file once for many scenarios, and takes your own [`Estimator`] and [`ReadyOrder`].
//! [`api`] has every command as a request and a response, with progress and cancelling.

#![warn(missing_docs)]

mod analysis;
pub mod api;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod cluster;
mod compile;
mod cost;
mod error;
mod export;
mod files;
#[cfg(test)]
mod fuzz;
mod graph;
mod import;
mod machine;
mod memory;
mod names;
mod planning;
mod program;
mod protobuf;
#[cfg(feature = "python")]
mod python;
pub mod report;
mod runtime;
mod scenario;
mod schedule;
mod serving;
mod simulator;
#[cfg(test)]
mod testing;
mod transform;
mod units;
mod vela;

#[cfg(feature = "cli")]
pub use cli::run_command_line;
pub use cluster::{Cluster, ClusterBuilder, Device, DeviceKind, DeviceSpec, NetworkLevel};
pub use cost::{Cost, Estimator, Kernel};
pub use error::{Error, ErrorKind, Result};
pub use export::{CostEdge, CostGraph, CostNode, CostOutput, Export};
pub use graph::DType;
pub use planning::Sweep;
pub use planning::cheapest::ServiceSearch;
pub use planning::search::Search;
pub use report::{Rejection, Report, Verdict};
pub use scenario::Scenario;
pub use schedule::{Ready, ReadyOrder, ReadyQueue};
pub use serving::Service;
pub use simulator::{Simulation, Simulator};
pub use units::Picos;

/// Answers one scenario. See [`Simulator::simulate`].
pub fn simulate(scenario: &Scenario) -> Result<Verdict> {
    Simulator::new().simulate(scenario)
}
