//! Continuous batching under load: a seeded simulation of an inference server.

mod cache;

mod deployment;
mod engine;
mod load;
mod log;
mod steps;
#[cfg(test)]
mod tests;

use std::fmt::Display;

pub use self::deployment::{Deployment, Measurement};
pub use self::load::{Arrivals, Load};
pub use self::steps::StepTable;
use crate::error::{Result, ensure};
use crate::names;
use crate::report::ServingReport;
use crate::scenario::{Flag, Scenario, settings};
use crate::simulator::{Simulation, Simulator};
use crate::units::{Duration, Share};

const DEFAULT_PERCENTILE: f64 = 90.0;

settings! {
    pub struct Options {
        "Load" {
            /// Clients that each send a request as soon as their last one ends
            concurrency = "concurrency" "N": Option<u64>,
            /// Requests a second, arriving at random (Poisson)
            rate = "rate" "PER_SECOND": Option<f64>,
            /// A table of `prompt,output`, and of `arrival_seconds` to replay it as it came
            requests = "requests" "CSV": Option<String>,
            /// Draw each length evenly from this far below to this far above the given one [default: 0%]
            length_spread = "length-spread" "SHARE": Option<Share>,
            /// Requests to simulate on each replica [default: 10 for each client; 2,000 or more at a rate]
            count = "count" "N": Option<u64>,
            /// For the arrivals and the lengths [default: 0]
            seed = "seed" "N": Option<u64>,
        }
        "Limits" {
            /// The longest wait for a first token, queueing included, as in 1s
            first_token_limit = "first-token-limit" "TIME": Option<Duration>,
            /// The longest mean gap between a request's further tokens, as in 50ms
            per_token_limit = "per-token-limit" "TIME": Option<Duration>,
            /// The percentage of requests that must meet each limit [default: 90]
            percentile = "percentile" "P": Option<f64>,
        }
        "Engine" {
            /// The most tokens in one step [default: the runtime's]
            step_tokens = "step-tokens" "N": Option<u64>,
            /// The most sequences in one step [default: the runtime's]
            step_sequences = "step-sequences" "N": Option<u64>,
            /// The part of each device's memory that the engine takes, as in 90% [default: the runtime's]
            memory_fraction = "memory-fraction" "SHARE": Option<Share>,
        }
    }
}

impl Options {
    fn percentile(&self) -> f64 {
        self.percentile.unwrap_or(DEFAULT_PERCENTILE)
    }
}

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
        "cluster",
        "per-node",
        "network",
        "capacity",
        "price",
        "runtime",
        "estimator",
        "allocator",
        "launch-time",
        "precision",
        "weight-precision",
        "kv-precision",
        "prompt",
        "output",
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
        let percentile = self.options.percentile();
        ensure!(
            (1.0..=100.0).contains(&percentile),
            "--percentile is {percentile}",
            help("give a number from 1 to 100, as in 90 or 99.9")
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
        Deployment::new(self, service, &load)?.report(self, service)
    }

    /// The steps of one scheduler of the server, for a trace.
    pub(crate) fn trace_service(&self, service: &Service) -> Result<Simulation> {
        Deployment::new(self, service, &self.load(service)?)?.trace(self, service)
    }

    pub(crate) fn load(&self, service: &Service) -> Result<Load> {
        service.check()?;
        Load::of(&self.sources, service)
    }

    /// The mean first-token and per-token times alone, for a fit.
    pub(crate) fn mean_latencies(&self, service: &Service) -> Result<[Option<f64>; 2]> {
        let load = self.load(service)?;
        let deployment = Deployment::new(self, service, &load)?;
        deployment.check_lengths()?;
        let measured = deployment.simulate(deployment.replicas())?;
        Ok([measured.first_token, measured.per_token].map(|latency| Some(latency?.mean_seconds)))
    }
}
