//! Pools of replicas under a load, and their simulation.

use std::cell::RefCell;

use super::Service;
use super::capacity::Saturations;
use super::fleet::{Fleet, History, PromptPool};
use super::layout;
use super::load::{Arrivals, Load};
use super::measurement::{Measurement, Miss, Tally};
use super::options::Options;
use super::pool::{Pool, Role};
use super::router::Routing;
use super::runs::Run;
use super::steps::Batch;
use crate::cluster::{self, Route};
use crate::error::Result;
use crate::simulator::Simulator;

/// The replicas of each pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub main: u64,
    pub prompts: u64,
}

pub struct Deployment<'a> {
    pub(super) load: &'a Load,
    pub(super) options: Options,
    pub(super) main: Pool,
    pub(super) prompts: Option<Pool>,
    pub(super) saturations: RefCell<Saturations>,
}

/// The engines that are simulated, and the number of such fleets that the deployment is.
#[derive(Debug, Clone, Copy)]
pub(super) struct Part {
    pub main: u64,
    pub prompts: u64,
    pub copies: f64,
    /// Of the whole deployment.
    pub size: Size,
}

impl<'a> Deployment<'a> {
    pub fn new(simulator: &Simulator, service: &Service, load: &'a Load) -> Result<Self> {
        Self::with_role(simulator, service, load, Role::Whole)
    }

    /// As if its devices had endless memory, which is quicker to set up.
    pub fn unbounded(simulator: &Simulator, service: &Service, load: &'a Load) -> Result<Self> {
        Self::with_role(simulator, service, load, Role::Unbounded)
    }

    /// `role` is that of a pool that is not split.
    fn with_role(simulator: &Simulator, service: &Service, load: &'a Load, role: Role) -> Result<Self> {
        let options = &service.options;
        let (main, prompts) = layout::pools(simulator, service)?;
        let role = if prompts.is_some() { Role::Decoding } else { role };
        Ok(Self {
            load,
            options: options.clone(),
            main: Pool::new(simulator, main, role, options, load)?,
            prompts: prompts
                .map(|plan| Pool::new(simulator, plan, Role::Prompts, options, load))
                .transpose()?,
            saturations: RefCell::default(),
        })
    }

    pub fn size(&self) -> Size {
        Size {
            main: self.main.replicas,
            prompts: self.prompts.as_ref().map_or(0, |pool| pool.replicas),
        }
    }

    pub(super) fn pools(&self) -> impl Iterator<Item = &Pool> {
        std::iter::once(&self.main).chain(&self.prompts)
    }

    /// The pool that requests go to first.
    pub(super) fn entrance(&self) -> &Pool {
        self.prompts.as_ref().unwrap_or(&self.main)
    }

    pub fn fits(&self) -> bool {
        self.pools().all(|pool| pool.fits)
    }

    /// On the fullest device of the main pool.
    pub fn weights_bytes(&self) -> u64 {
        self.main.memory.weights_bytes
    }

    /// Refuses a load whose longest request is longer than a whole cache.
    pub fn check_lengths(&self) -> Result<()> {
        self.pools().try_for_each(|pool| pool.check_length(self.load.longest()))
    }

    /// A rule of the engine that the layout breaks.
    pub fn refusal(&self) -> Option<String> {
        self.pools().find_map(|pool| pool.job.refusals().into_iter().next())
    }

    /// The longest context that every pool would start with, if they do not start with the one that is set.
    pub fn launchable_context(&self) -> Option<u64> {
        let refusing = self.pools().filter(|pool| pool.context_refusal().is_some());
        refusing.filter_map(|pool| pool.memory.longest_request_tokens).min()
    }

    /// Of the main pool.
    pub fn engines(&self, size: Size) -> u64 {
        size.main * self.main.engines_per_replica
    }

    /// Engines that are dealt like requests in turn, and share nothing, do the same. Then one stands for all.
    pub fn is_symmetric(&self) -> bool {
        self.prompts.is_none() && self.options.routing() == Routing::RoundRobin && !self.load.shares_text()
    }

    /// All engines, or so many of them in proportion.
    pub(super) fn part(&self, size: Size, most: u64) -> Part {
        let (main, prompts) = (self.engines(size), size.prompts * self.entrance().engines_per_replica);
        let scale = (most as f64 / main.max(prompts) as f64).min(1.0);
        let [own, prompts] = [main, prompts].map(|count| ((count as f64 * scale).round() as u64).max(count.min(1)));
        Part {
            main: own,
            prompts,
            copies: main as f64 / own as f64,
            size,
        }
    }

    pub(super) fn with_fleet<T>(&self, part: Part, logs: bool, act: impl FnOnce(Fleet<'_>) -> T) -> T {
        let (main, entrance) = (&self.main, self.entrance());
        let main_seconds = |batch: &Batch| main.timer.seconds(batch);
        let prompt_seconds = |batch: &Batch| entrance.timer.seconds(batch);
        let route = self.route(part.size);
        let transfer_seconds = |tokens| self.transfer_seconds(route, tokens);
        act(Fleet {
            main: main.engines(part.main, &main_seconds),
            prompts: self.prompts.as_ref().map(|pool| PromptPool {
                engines: pool.engines(part.prompts, &prompt_seconds),
                transfer_seconds: &transfer_seconds,
                handover_seconds: pool.job.target.runtime.handover_time.0.seconds(),
            }),
            routing: self.options.routing(),
            seed: self.load.seed,
            think_seconds: 0.0,
            logs,
        })
    }

    /// Between the pools, if there are two. Larger ones may meet at a slower level of the network.
    pub(super) fn route(&self, size: Size) -> Option<Route> {
        let ends = [(self.prompts.as_ref()?, size.prompts), (&self.main, size.main)];
        let [from, to] = ends.map(|(pool, replicas)| cluster::Pool {
            cluster: &pool.job.target.cluster,
            devices: replicas * pool.layout.devices(),
            ranks: pool.layout.tensor * pool.layout.pipeline,
        });
        Some(from.route(to))
    }

    /// Each device that decodes gets its own part of the cache, which may be a copy.
    pub(super) fn transfer_seconds(&self, route: Option<Route>, tokens: u64) -> f64 {
        let (each, layout) = (self.main.rules.cache.bytes(tokens, tokens), self.main.layout);
        route.map_or(0.0, |route| {
            route
                .time(each.saturating_mul(layout.tensor * layout.pipeline))
                .seconds()
        })
    }

    /// What each fleet did, with how many there are like it. It all stops once the `tally` has a limit missed.
    fn serve(&self, runs: Vec<Run>, logs: bool, mut tally: Option<&mut Tally>) -> Result<Vec<(f64, History)>> {
        let mut histories = Vec::new();
        for Run {
            part,
            stream,
            closed,
            think_seconds,
        } in runs
        {
            let all = stream.requests.len();
            let history = self.with_fleet(part, logs, |fleet| {
                Fleet { think_seconds, ..fleet }.serve_until(stream, closed, &mut |place, served| {
                    tally
                        .as_mut()
                        .is_some_and(|tally| tally.add(served, place, all, part.copies))
                })
            })?;
            histories.push((part.copies, history));
            if tally.as_ref().is_some_and(|tally| tally.missed.is_some()) {
                break;
            }
        }
        Ok(histories)
    }

    pub(super) fn histories(&self, size: Size, arrivals: Arrivals, logs: bool) -> Result<Vec<(f64, History)>> {
        self.serve(self.runs(size, arrivals)?, logs, None)
    }

    /// Likewise, until a limit is missed by the rule of [`Tally::new`].
    pub(super) fn histories_within_limits(
        &self,
        size: Size,
        arrivals: Arrivals,
        is_steady: bool,
        share: f64,
    ) -> Result<Result<Vec<(f64, History)>, Miss>> {
        let runs = self.runs(size, arrivals)?;
        let fleets: Vec<_> = runs
            .iter()
            .map(|run| (run.part.copies, &run.stream.requests[..]))
            .collect();
        let mut tally = Tally::new(&self.options, &fleets, is_steady, share);
        let histories = self.serve(runs, false, Some(&mut tally))?;
        let most_bytes = histories
            .iter()
            .map(|(_, history)| history.usage.most_bytes)
            .max()
            .unwrap_or(0);
        Ok(tally
            .missed
            .map_or(Ok(histories), |latency| Err(Miss { latency, most_bytes })))
    }

    /// Without the verdict on overload, which costs more than a short run does.
    pub fn latencies(&self) -> Result<Measurement> {
        let arrivals = self.load.arrivals;
        Ok(Measurement::of(
            &self.histories(self.size(), arrivals, false)?,
            arrivals,
            &self.options,
        ))
    }

    fn measure(&self, size: Size, arrivals: Arrivals, histories: &[(f64, History)]) -> Result<Measurement> {
        let mut measured = Measurement::of(histories, arrivals, &self.options);
        measured.is_overloaded = self.is_overloaded(size, &measured)?;
        Ok(measured)
    }

    pub fn simulate(&self, size: Size, arrivals: Arrivals) -> Result<Measurement> {
        let arrivals = match arrivals {
            Arrivals::Highest(pattern) => Arrivals::Rate(self.highest_rate(size, pattern)?, pattern),
            given => given,
        };
        self.measure(size, arrivals, &self.histories(size, arrivals, false)?)
    }

    /// Likewise for a fixed load, but it stops as soon as a limit cannot be met any more.
    pub fn attempt(&self, size: Size, arrivals: Arrivals) -> Result<Result<Measurement, Miss>> {
        Ok(
            match self.histories_within_limits(size, arrivals, arrivals.is_steady(), 1.0)? {
                Ok(histories) => Ok(self.measure(size, arrivals, &histories)?),
                Err(miss) => Err(miss),
            },
        )
    }
}
