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
//!
//! # In memory
//!
//! What TensorFlow's `VirtualCluster` does needs no file: give a model's bytes, a [`Cluster`] built in code, an
//! estimator and an order, and get the [`CostGraph`].
//!
//! ```
//! use dryfit::{Cluster, Cost, Device, DeviceSpec, Estimator, Kernel, Picos, Scenario, Simulator};
//! use dryfit::{Ready, ReadyOrder, ReadyQueue};
//!
//! /// Every kernel takes a millisecond.
//! struct Flat;
//!
//! impl Estimator for Flat {
//!     fn estimate(&self, _: &Kernel<'_>, _: &Device) -> Cost {
//!         Cost::overlapped(Picos::from_seconds(1e-3), Picos::ZERO)
//!     }
//! }
//!
//! /// The node that became ready last goes first.
//! struct Lifo;
//! struct Stack<'a>(Vec<Ready<'a>>);
//!
//! impl ReadyOrder for Lifo {
//!     fn queue<'a>(&self) -> Box<dyn ReadyQueue<'a> + 'a> {
//!         Box::new(Stack(Vec::new()))
//!     }
//! }
//!
//! impl<'a> ReadyQueue<'a> for Stack<'a> {
//!     fn push(&mut self, node: Ready<'a>) {
//!         self.0.push(node);
//!     }
//!     fn pop(&mut self, _free_at: &[Picos]) -> Option<Ready<'a>> {
//!         self.0.pop()
//!     }
//! }
//!
//! let model: &[u8] = include_bytes!("../datasets/fixtures/diamond.pbtxt");
//! let cluster = Cluster::builder().device(DeviceSpec::catalogue("t4").capacity_bytes(1 << 30)).build()?;
//! let simulator = Simulator::new()
//!     .with_file("diamond", model)
//!     .with_cluster("lab", cluster)
//!     .with_estimator(Flat)
//!     .with_order(Lifo);
//!
//! let nodes = simulator.run(&Scenario::new("diamond").with("cluster", "lab")?)?.cost_graph()?.nodes;
//! let join = nodes.last().unwrap();
//! let inputs: Vec<&str> = join.inputs.iter().map(|edge| nodes[edge.node].name.as_str()).collect();
//! assert_eq!(inputs, ["left", "right"]);
//! assert_eq!(join.cost, Picos::from_seconds(1e-3));
//! # Ok::<(), dryfit::Error>(())
//! ```

#![warn(missing_docs)]

mod analysis;
pub mod api;
#[cfg(any(test, target_family = "wasm"))]
mod browser;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod cluster;
mod compile;
mod cost;
mod error;
mod evidence;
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
mod quantization;
mod recipes;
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
