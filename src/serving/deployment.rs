//! Pools of replicas under a load: which fleet is simulated for them, and with which requests.

use std::cell::RefCell;

use super::Service;
use super::capacity::Saturations;
use super::fleet::{ClosedLoop, Fleet, History, PromptPool};
use super::layout::{self, Layout};
use super::load::{Arrivals, Load, MOST_REQUESTS};
use super::measurement::{Measurement, Miss, Tally};
use super::options::{Options, Pattern};
use super::pool::{Pool, Role};
use super::request::Stream;
use super::router::Routing;
use super::scheduler::Rules;
use super::steps::{Batch, SequenceGroup};
use super::timer::Timer;
use crate::cluster::{self, Route};
use crate::error::{Result, ensure};
use crate::simulator::Simulator;
use crate::units::show;

/// As the public benchmarks have it.
const REQUESTS_PER_CLIENT: u64 = 10;
pub const LEAST_REQUESTS: u64 = 2000;
/// At a rate, an engine has settled after this many of its batches.
const STEADY_BATCHES: u64 = 10;
/// Beyond this share of the capacity, up to so many times the least requests are simulated.
const CALM_UTILIZATION: f64 = 0.8;
const MOST_SETTLING: f64 = 4.0;
/// The engines of a large fleet average each other's noise out, so each gets fewer.
const FLEET_BATCHES: u64 = 3;
const FLEET_REQUESTS: u64 = 20_000;
/// Of a larger fleet, this many engines are simulated, with their share of the load.
pub const MOST_ENGINES: u64 = 256;
/// Caches are warm once each scheduler has had this many chances to see each text, or has been filled twice.
const WARMING_ROUNDS: u64 = 8;
const MOST_WARMING_REQUESTS: u64 = 200_000;
/// However unevenly they are filled, caches have forgotten a text after this many times their size.
const FLUSHING_FILLS: u64 = 4;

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

/// A fleet with its requests, ready to be simulated.
struct Run {
    part: Part,
    stream: Stream,
    closed: Option<ClosedLoop>,
    think_seconds: f64,
}

/// All that a simulation depends on, beside the load and its options.
#[derive(PartialEq)]
struct Conditions {
    size: Size,
    /// With the engines of each replica.
    pools: Vec<(Layout, u64, Rules, Timer)>,
    route: Option<Route>,
}

/// What a search has simulated of a size that meets the limits, so that its report need not do so again.
pub struct Findings {
    conditions: Conditions,
    saturations: Saturations,
    measured: Measurement,
}

impl<'a> Deployment<'a> {
    /// On one engine.
    pub const MOST_CLIENTS: u64 = MOST_REQUESTS / REQUESTS_PER_CLIENT;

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

    /// The mean requests that one scheduler's cache holds beside their prefixes.
    pub(super) fn cached_requests(&self) -> u64 {
        let (rules, length) = (&self.entrance().rules, self.load.mean_request().length());
        rules.room / rules.cache.bytes(length - self.load.reuse.prefix, length).max(1)
    }

    /// Those that read prompts.
    fn schedulers(&self, part: Part) -> u64 {
        let engines = if self.prompts.is_some() {
            part.prompts
        } else {
            part.main
        };
        engines * self.entrance().layout.attention
    }

    /// `count` requests for a fleet, whose caches have seen this load before.
    pub(super) fn draw(&self, part: Part, count: u64) -> Stream {
        let each = (2 * self.cached_requests()).min(WARMING_ROUNDS * self.load.recurring_texts());
        let earlier = self.schedulers(part).saturating_mul(each);
        self.load
            .draw(earlier.min(MOST_WARMING_REQUESTS) as usize, count as usize)
    }

    /// The requests after which no conversation's history is left in a fleet's caches.
    fn flushing_requests(&self, part: Part) -> u64 {
        (self.cached_requests() + 1).saturating_mul(FLUSHING_FILLS * self.schedulers(part))
    }

    /// The most requests that can be drawn for each pause of a conversation.
    fn most_pause_requests(&self) -> u64 {
        MOST_REQUESTS.checked_div(self.load.reuse.turns - 1).unwrap_or(0)
    }

    /// The pause that is simulated at a rate, if it is so much shorter than the real one that the caches could tell.
    pub(super) fn shortened_pause(&self, size: Size, rate: f64) -> Option<f64> {
        let part = self.simulated_part(size);
        let (rate, most) = (rate / part.copies, self.most_pause_requests());
        let is_cut = most < self.flushing_requests(part) && (most as f64) < rate * self.options.think_seconds();
        (most > 0 && is_cut).then(|| most as f64 / rate)
    }

    /// Requests at a `rate` for the whole deployment.
    fn open_loop(&self, part: Part, rate: f64, pattern: Pattern) -> Result<Run> {
        let count = self.count(part, self.steady_count(part.size, part.main, rate)?)?;
        let (rate, turns, flushing) = (rate / part.copies, self.load.reuse.turns, self.flushing_requests(part));
        // A pause that outlasts both the caches and the simulation is like any longer one.
        let longest = flushing.max(count).min(self.most_pause_requests()) as f64 / rate;
        let pause = self.options.think_seconds().min(longest);
        let opening = (rate * pause * (turns - 1) as f64).ceil() as u64;
        let mut stream = self.draw(part, opening + count);
        let dealt_to = if self.is_symmetric() {
            self.engines(part.size)
        } else {
            1
        };
        self.load.spread(&mut stream.requests, pattern, rate, dealt_to);
        if opening > 0 {
            stream = stream.in_full_flow(
                turns,
                pause,
                count as usize,
                flushing.min(MOST_WARMING_REQUESTS) as usize,
            );
        }
        Ok(Run {
            think_seconds: pause,
            ..self.run(part, stream)
        })
    }

    /// The requests of a fleet in which each replica has `--count`, or else each engine has `usual`.
    fn count(&self, part: Part, usual: u64) -> Result<u64> {
        let Some(count) = self.options.count else {
            return Ok((usual * part.main).min(MOST_REQUESTS));
        };
        let count = count * part.main;
        ensure!(
            count <= MOST_REQUESTS,
            "--count makes {} requests on this fleet",
            show::grouped(count),
            help("give at most {}", show::grouped(MOST_REQUESTS / part.main))
        );
        Ok(count)
    }

    /// For each engine of so many: the requests after which a queue has settled, at a rate. By Little's law, an engine
    /// holds at most that share of a full batch which the rate is of the capacity.
    pub(super) fn steady_count(&self, size: Size, engines: u64, rate: f64) -> Result<u64> {
        let utilization = (rate / self.capacity(size)?).min(1.0);
        let batch = (self.saturation(size)?.sequences as f64 * utilization).ceil() as u64 * self.load.reuse.turns;
        // A queue forgets its past over a time that grows with the inverse square of the spare capacity.
        let settling = ((1.0 - CALM_UTILIZATION) / (1.0 - utilization))
            .powi(2)
            .clamp(1.0, MOST_SETTLING);
        let least = (LEAST_REQUESTS as f64 * if utilization < 1.0 { settling } else { 1.0 }) as u64;
        let alone = least.max(STEADY_BATCHES * batch);
        Ok(alone.min((FLEET_BATCHES * batch).max(FLEET_REQUESTS / engines)))
    }

    /// The seconds for each token at which a scheduler can take in prompts beside decoding. Where prompts go first or
    /// elsewhere, no client gets ahead of another in any case.
    fn pace(&self) -> Result<f64> {
        let rules = &self.main.rules;
        if !rules.mixes_prefill || self.prompts.is_some() || !self.load.generates {
            return Ok(0.0);
        }
        let queries = self.load.mean_request().prompt.min(rules.step_tokens) as f64;
        let starting = SequenceGroup {
            count: (rules.step_tokens as f64 / queries).floor(),
            queries,
            past: 0.0,
        };
        Ok(self.main.timer.seconds(&Batch {
            starting,
            ..Batch::default()
        })? / starting.tokens())
    }

    fn closed_loop(&self, part: Part, clients: u64) -> Result<Run> {
        let usual = clients * REQUESTS_PER_CLIENT.next_multiple_of(self.load.reuse.turns);
        ensure!(
            usual <= MOST_REQUESTS || self.options.count.is_some(),
            "{} clients are too many to simulate together",
            show::grouped(clients),
            help("lower --concurrency, or give --count")
        );
        let count = match self.options.count {
            Some(_) => self.count(part, 0)?,
            None => usual.max((self.load.rows.len() as u64).min(LEAST_REQUESTS)),
        };
        let least = (clients * self.load.reuse.turns).div_ceil(part.main);
        ensure!(
            count >= least * part.main,
            "--count {} leaves some of a replica's clients without a request",
            count / part.main,
            help("give at least {least}, and better {}", usual.div_ceil(part.main))
        );
        let closed = ClosedLoop {
            clients: clients as usize,
            pace: self.pace()?,
        };
        Ok(Run {
            closed: Some(closed),
            ..self.run(part, self.draw(part, count))
        })
    }

    fn run(&self, part: Part, stream: Stream) -> Run {
        Run {
            part,
            stream,
            closed: None,
            think_seconds: self.options.think_seconds(),
        }
    }

    fn simulated_part(&self, size: Size) -> Part {
        self.part(size, if self.is_symmetric() { 1 } else { MOST_ENGINES })
    }

    /// One for each kind of fleet.
    fn runs(&self, size: Size, arrivals: Arrivals) -> Result<Vec<Run>> {
        let (engines, part) = (self.engines(size), self.simulated_part(size));
        let run = match arrivals {
            Arrivals::Clients(clients) if self.is_symmetric() => {
                let (each, more) = (clients / engines, clients % engines);
                let kinds = [(engines - more, each), (more, each + 1)].into_iter();
                let kinds = kinds.filter(|&(copies, clients)| copies > 0 && clients > 0);
                return kinds
                    .map(|(copies, clients)| {
                        self.closed_loop(
                            Part {
                                copies: copies as f64,
                                ..part
                            },
                            clients,
                        )
                    })
                    .collect();
            }
            Arrivals::Clients(clients) => {
                let own = (clients as f64 / part.copies).ceil();
                self.closed_loop(
                    Part {
                        copies: clients as f64 / own,
                        ..part
                    },
                    own as u64,
                )?
            }
            Arrivals::Rate(rate, pattern) => self.open_loop(part, rate, pattern)?,
            Arrivals::Highest(pattern) => self.open_loop(part, self.highest_rate(size, pattern)?, pattern)?,
            Arrivals::Burst(_) => self.run(part, self.draw(part, self.count(part, 0)?)),
            Arrivals::Replay => {
                // More engines than requests would stand idle.
                let part = Part {
                    copies: 1.0,
                    ..self.part(size, self.load.rows.len() as u64)
                };
                let stream = Stream {
                    blocks: self.load.blocks.clone(),
                    earlier: Vec::new(),
                    requests: self.load.rows.clone(),
                };
                self.run(part, stream)
            }
        };
        Ok(vec![run])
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

    fn conditions(&self, size: Size) -> Conditions {
        let of_pool = |pool: &Pool| (pool.layout, pool.engines_per_replica, pool.rules, pool.timer.clone());
        Conditions {
            size,
            pools: self.pools().map(of_pool).collect(),
            route: self.route(size),
        }
    }

    /// Of a size that meets the limits, at lower rates too.
    pub fn findings(&self, size: Size, measured: Measurement) -> Findings {
        Findings {
            conditions: self.conditions(size),
            saturations: self.saturations.borrow().clone(),
            measured,
        }
    }

    /// Takes over the findings of another deployment, if its own simulations would give the same.
    pub(super) fn adopt(&self, findings: &Findings) -> Option<Measurement> {
        (findings.conditions == self.conditions(self.size())).then(|| {
            self.saturations.borrow_mut().extend(&findings.saturations);
            findings.measured.clone()
        })
    }
}
