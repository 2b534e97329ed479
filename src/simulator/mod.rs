//! The entry point: from a scenario to a simulation.

mod engine;
mod host_split;
mod inspect;
mod iterations;
mod simulation;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::engine::{CacheShape, context_refusal, devices_in};
pub use self::simulation::Simulation;
use crate::cache::{Cache, Shared};
use crate::cluster::Cluster;
use crate::compile::{Compiler, Key};
use crate::cost::Estimator;
use crate::error::Result;
use crate::evidence::{FittedValues, Record};
use crate::machine::Trace;
use crate::program::Step;
use crate::runtime::Runtime;
use crate::scenario::{Given, Job, Scenario, Settings, Sources, Workload};
use crate::schedule::ReadyOrder;
use crate::serving::StepTable;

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
    pub(crate) sources: Sources,
    pub(crate) compiler: Compiler,
    /// By the key of a replica's forward pass.
    pub(crate) step_tables: Cache<Key, StepTable>,
    /// Fixes take far longer than a verdict, so the browser's page asks for them afterwards.
    pub(crate) skips_fixes: bool,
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

    /// A simulator with nothing cached, that is given what this one was, after `change`.
    fn changed(self, change: impl FnOnce(&mut Given)) -> Self {
        let mut given = self.sources.given;
        change(&mut given);
        Self {
            sources: Sources::new(given),
            ..Self::default()
        }
    }

    /// Prices every kernel with `estimator`, whatever the scenario asks for. No factor of a runtime rescales it.
    pub fn with_estimator(self, estimator: impl Estimator + 'static) -> Self {
        self.changed(|given| given.estimator = Some(Shared(Arc::new(estimator))))
    }

    /// Dispatches the nodes of a pass in this order, whatever the scenario asks for. A training step, and a runtime
    /// with chains or host phases, keep their own order.
    pub fn with_order(self, order: impl ReadyOrder + 'static) -> Self {
        self.changed(|given| given.order = Some(Shared(Arc::new(order))))
    }

    /// Gives the content of a model, cluster, runtime or table that scenarios call `name`, in place of a file. A
    /// cluster's name must end in `.toml` or `.json`.
    pub fn with_file(self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.changed(|given| _ = given.files.insert(name.into(), bytes.into().into()))
    }

    /// Gives a cluster that was built in code, which scenarios then call `name`, or `8xNAME` for another count.
    pub fn with_cluster(self, name: impl Into<String>, cluster: Cluster) -> Self {
        self.changed(|given| _ = given.clusters.insert(name.into(), cluster))
    }

    /// A simulator that shares this one's models and clusters, and for which `spec` names `runtime`.
    pub(crate) fn with_profile(&self, spec: &str, runtime: Runtime) -> Result<Self> {
        Ok(Self {
            sources: self.sources.with_profile(spec, runtime)?,
            ..Self::default()
        })
    }

    /// Likewise, one whose profiles and devices have other fitted values.
    pub(crate) fn with_values(&self, values: FittedValues) -> Self {
        Self {
            sources: self.sources.with_values(values),
            ..Self::default()
        }
    }

    #[cfg(test)]
    pub(crate) fn with_model(self, model: crate::import::Model) -> Result<Self> {
        self.sources.add_model(model)?;
        Ok(self)
    }

    /// A copy of the cluster that some settings describe. Fills in the settings that it decides.
    pub(crate) fn cluster(&self, settings: &mut Settings) -> Result<Cluster> {
        Ok(Cluster::clone(&*self.sources.cluster(settings)?))
    }

    /// Likewise for the runtime of one device.
    pub(crate) fn runtime(&self, settings: &mut Settings, default: &str) -> Result<Runtime> {
        Ok(Runtime::clone(&*self.sources.runtime(settings, default, false)?))
    }

    pub(crate) fn job(&self, scenario: &Scenario) -> Result<Job> {
        Job::resolve(&self.sources, scenario)
    }

    /// Simulates a scenario whose sizes are all numbers, and looks for no fixes.
    pub(crate) fn evaluate(&self, scenario: &Scenario) -> Result<Simulation> {
        if scenario.settings.gpu_layers == Some(crate::scenario::Extent::Max) {
            return self.most_gpu_layers(scenario);
        }
        let job = self.job(scenario)?;
        if let Workload::Forward(iterations) = &job.workload {
            return self.iterate(&job, iterations);
        }
        let Step { program, output } = Step::of(&self.compiler, &job)?;
        let mut simulation = Simulation::of(&job, &output, Trace::of(program)?)?;
        host_split::add_host(&job, output.compiled.on_host, &mut simulation.report);
        if let Some(generation) = job.generation().filter(|_| job.target.runtime.is_paged()) {
            self.apply_engine(&job, generation, &mut simulation.report)?;
        }
        simulation.report.add_memory_intervals(Record::built_in());
        Ok(simulation)
    }
}
