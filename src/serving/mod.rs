//! Continuous batching under load: a seeded simulation of a fleet of inference servers.
//!
//! A `scheduler` has one cache, an `engine` is the schedulers that step together, and a `fleet` is all engines on one
//! clock. None of them knows a model: a `pool` gives them their rules and the times of their steps.

mod bounds;
mod capacity;
mod deployment;
mod engine;
mod findings;
mod fleet;
mod layout;
mod load;
mod log;
mod measurement;
mod options;
mod pool;
mod prefixes;
mod random;
mod reporting;
mod request;
mod router;
mod runs;
mod scheduler;
mod steps;
#[cfg(test)]
mod tests;
mod timer;

use std::fmt::Display;

pub use self::capacity::MOST_UTILIZATION;
pub use self::deployment::{Deployment, Size};
pub use self::findings::Findings;
pub use self::layout::Layout;
pub use self::load::{Arrivals, Load};
pub use self::options::Options;
pub use self::steps::StepTable;
use crate::error::{Result, bail, ensure};
use crate::names;
use crate::report::ServingReport;
use crate::scenario::{Flag, Scenario};
use crate::simulator::{Simulation, Simulator};

/// The largest batch of a model that generates nothing.
const MOST_SAMPLES: u64 = 1 << 16;

/// A scenario under a load, with its latency limits.
///
/// ```
/// use dryfit::{Scenario, Service, Simulator};
///
/// let scenario = Scenario::new("llama-3-8b").with("cluster", "h100-sxm")?.with("prompt", 512)?.with("output", 64)?;
/// let service = Service::new(scenario).with("concurrency", 4)?.with("per-token-limit", "50ms")?;
/// assert!(Simulator::new().serve(&service)?.meets_limits);
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Service {
    pub(crate) scenario: Scenario,
    pub(crate) options: Options,
}

impl Service {
    /// The settings that [`Self::with`] takes beside those of a [`Scenario`].
    pub(crate) const FLAGS: &[Flag] = Options::FLAGS;

    /// The settings of a scenario that apply to a server.
    pub(crate) const SCENARIO_FLAGS: &[&str] = &[
        "download",
        "family",
        "cluster",
        "per-node",
        "network",
        "capacity",
        "host-memory",
        "price",
        "runtime",
        "estimator",
        "allocator",
        "launch-time",
        "precision",
        "weight-precision",
        "kv-precision",
        "seq",
        "dim",
        "prompt",
        "output",
        "images",
        "image-size",
        "audio",
        "step-tokens",
        "step-sequences",
        "memory-fraction",
        "max-model-len",
        "gpu-layers",
        "cpu-experts",
        "tp",
        "pp",
        "ep",
    ];

    /// A service with no load yet: set `concurrency`, `rate` or `requests`.
    pub fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            options: Options::default(),
        }
    }

    /// Sets one flag of `dryfit serving`.
    pub fn with(mut self, flag: &str, value: impl Display) -> Result<Self> {
        let own = || Self::FLAGS.iter().map(|flag| flag.name);
        match names::fold(flag).trim_start_matches('-') {
            name if own().any(|known| known == name) => self.options.set(name, &value.to_string())?,
            name if Self::SCENARIO_FLAGS.contains(&name) => self.scenario.settings.set(name, &value.to_string())?,
            _ => {
                return Err(names::unknown(
                    "setting",
                    flag,
                    own().chain(Self::SCENARIO_FLAGS.iter().copied()),
                ));
            }
        }
        Ok(self)
    }

    /// The arguments for which `dryfit serving` gives the same figures.
    pub fn args(&self) -> Vec<String> {
        [self.scenario.args(), self.options.args()].concat()
    }

    /// Refuses settings that mean nothing, whatever the model.
    pub(crate) fn check(&self) -> Result<()> {
        for flag in self.scenario.settings.given() {
            ensure!(
                Self::SCENARIO_FLAGS.contains(&flag),
                "`{flag}` does not apply to a server",
                help("drop it; a server forms its own batches, of --prompt and --output tokens")
            );
        }
        self.options.check()?;
        ensure!(
            self.scenario
                .settings
                .gpu_layers
                .is_none_or(|layers| layers.exact().is_some()),
            "a server's cache takes the room that its layers leave",
            help("give --gpu-layers a number; `dryfit run --gpu-layers max` finds one for a batch")
        );
        self.scenario.settings.check()
    }
}

impl Simulator {
    /// Simulates a server under its load, as `dryfit serving` does.
    ///
    /// A model that does not fit, an overload and a missed limit are verdicts in the report. A request that is longer
    /// than the whole cache is an error.
    pub fn serve(&self, service: &Service) -> Result<ServingReport> {
        let load = self.load(service)?;
        Deployment::new(self, service, &load)?.report(self, service, None)
    }

    /// The steps of one engine of the server, for a trace.
    pub(crate) fn trace_service(&self, service: &Service) -> Result<Simulation> {
        Deployment::new(self, service, &self.load(service)?)?.trace(self)
    }

    pub(crate) fn load(&self, service: &Service) -> Result<Load> {
        service.check()?;
        let (model, settings) = (self.sources.model_of(&service.scenario)?, &service.scenario.settings);
        let generates = model
            .architecture
            .as_ref()
            .is_some_and(|architecture| architecture.is_decoder());
        let foreign = service
            .options
            .given()
            .into_iter()
            .find(|flag| !Options::FOR_ANY_MODEL.contains(flag));
        if let Some(flag) = foreign.filter(|_| !generates) {
            bail!(
                "--{flag} is for a decoder, and {} generates nothing",
                model.name,
                help("drop it; each request is one sample")
            );
        }
        ensure!(
            settings.seq.is_none_or(|seq| !generates && seq.exact().is_some()),
            "--seq is the fixed length of a model that generates nothing",
            help("give a number; for a decoder, give --prompt and --output")
        );
        ensure!(
            generates
                || settings
                    .step_sequences
                    .is_none_or(|count| (1..=MOST_SAMPLES).contains(&count)),
            "--step-sequences is out of range",
            help("give from 1 to {MOST_SAMPLES}")
        );
        let media_tokens = match &model.architecture {
            Some(architecture) if generates => architecture.media_tokens(settings.media())?,
            _ => 0,
        };
        Load::of(&self.sources, &service.options, settings, generates)?.with_media(media_tokens)
    }

    /// The mean first-token and per-token times alone, for a fit.
    pub(crate) fn mean_latencies(&self, service: &Service) -> Result<[Option<f64>; 2]> {
        let load = self.load(service)?;
        let deployment = Deployment::new(self, service, &load)?;
        deployment.check_lengths()?;
        let measured = deployment.latencies()?;
        Ok([measured.first_token, measured.per_token].map(|latency| Some(latency?.mean_seconds)))
    }
}
