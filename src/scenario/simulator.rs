//! The entry point: from a scenario to a simulation.

use std::sync::Arc;

use super::cache::Cache;
use super::setup::Setup;
use super::{Scenario, Simulation, Workload, generation, iterations, steps, training};
use crate::cluster::Cluster;
use crate::cost::{Estimator, KnownCosts};
use crate::error::Result;
use crate::import::Model;
use crate::runtime::Runtime;
use crate::schedule::ReadyOrder;

/// Answers scenarios. It reads each file once and keeps it, so make a new one to see a file's changes.
///
/// It can be shared between threads, and takes your own cost model and ready order:
///
/// ```
/// use dryfit::{Cost, Device, Estimator, Kernel, Picos, Ready, ReadyOrder, ReadyQueue, Scenario, Simulator};
///
/// /// Every kernel takes a millisecond.
/// struct Flat;
///
/// impl Estimator for Flat {
///     fn estimate(&self, _: &Kernel<'_>, _: &Device) -> Cost {
///         Cost::overlapped(Picos::from_seconds(1e-3), Picos::ZERO)
///     }
/// }
///
/// /// Of the ready nodes, the one whose name sorts last goes next.
/// struct LastName;
/// struct Queue<'a>(Vec<Ready<'a>>);
///
/// impl ReadyOrder for LastName {
///     fn queue<'a>(&self) -> Box<dyn ReadyQueue<'a> + 'a> {
///         Box::new(Queue(Vec::new()))
///     }
/// }
///
/// impl<'a> ReadyQueue<'a> for Queue<'a> {
///     fn push(&mut self, node: Ready<'a>) {
///         self.0.push(node);
///         self.0.sort_by_key(Ready::name);
///     }
///     fn pop(&mut self, _free_at: &[Picos]) -> Option<Ready<'a>> {
///         self.0.pop()
///     }
/// }
///
/// let scenario = Scenario::new("datasets/fixtures/diamond.pbtxt").with("cluster", "t4")?.with("nodes", true)?;
/// let report = Simulator::new().with_estimator(Flat).with_order(LastName).simulate(&scenario)?.into_report();
/// assert_eq!(report.step_seconds, 3e-3);
/// let names: Vec<String> = report.nodes.unwrap().into_iter().map(|node| node.name).collect();
/// assert_eq!(names, ["x", "w", "right", "left", "join"]);
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Default)]
pub struct Simulator {
    pub(super) estimator: Option<Arc<dyn Estimator>>,
    pub(super) order: Option<Arc<dyn ReadyOrder>>,
    pub(super) models: Arc<Cache<String, Model>>,
    pub(super) clusters: Arc<Cache<String, Cluster>>,
    pub(super) runtimes: Cache<String, Runtime>,
    pub(super) trainings: Cache<training::Key, training::Compiled>,
    pub(super) step_tables: Cache<steps::Key, steps::StepTable>,
    pub(super) costs: Cache<Option<String>, KnownCosts>,
}

impl std::fmt::Debug for Simulator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulator").finish_non_exhaustive()
    }
}

impl Simulator {
    /// A simulator with the built-in estimators and orders.
    pub fn new() -> Self {
        Self::default()
    }

    /// Prices every kernel with `estimator`, whatever the scenario asks for.
    pub fn with_estimator(self, estimator: impl Estimator + 'static) -> Self {
        Self {
            estimator: Some(Arc::new(estimator)),
            order: self.order,
            ..Self::default()
        }
    }

    /// Dispatches the nodes of a pass in this order, whatever the scenario asks for. A training step, and a runtime
    /// with chains or host phases, keep their own order.
    pub fn with_order(self, order: impl ReadyOrder + 'static) -> Self {
        Self {
            order: Some(Arc::new(order)),
            estimator: self.estimator,
            ..Self::default()
        }
    }

    /// A simulator that shares this one's models and clusters, and for which `spec` names `runtime`.
    pub(crate) fn with_profile(&self, spec: &str, runtime: Runtime) -> Result<Self> {
        let simulator = Self {
            models: self.models.clone(),
            clusters: self.clusters.clone(),
            ..Self::default()
        };
        simulator.runtimes.get(spec.to_owned(), || Ok(runtime))?;
        Ok(simulator)
    }

    #[cfg(test)]
    pub(crate) fn with_model(self, model: Model) -> Result<Self> {
        self.models.get(model.name.clone(), || Ok(model))?;
        Ok(self)
    }

    pub(crate) fn model(&self, name: &str) -> Result<Arc<Model>> {
        self.models.get(name.to_owned(), || Model::open(name))
    }

    /// Simulates a scenario whose sizes are all numbers, and looks for no fixes.
    pub(crate) fn evaluate(&self, scenario: &Scenario) -> Result<Simulation> {
        let setup = Arc::new(Setup::resolve(self, scenario)?);
        let outcome = match setup.workload {
            Workload::Train => training::Step::plan(self, &setup)?.into_outcome()?,
            Workload::Generate => generation::run(&setup)?,
            Workload::Pass => iterations::run(&setup)?,
        };
        outcome.into_simulation(&setup)
    }
}
