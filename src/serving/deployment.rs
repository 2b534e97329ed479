//! Pools of replicas under a load: which fleet is simulated for them, and with which requests.

use super::Service;
use super::capacity::Saturations;
use super::fleet::{ClosedLoop, Fleet, History, PromptPool};
use super::layout;
use super::load::{Arrivals, Load, MOST_REQUESTS};
use super::measurement::Measurement;
use super::options::Options;
use super::pool::{Pool, Role};
use super::request::Stream;
use super::router::Routing;
use super::steps::{Batch, SequenceGroup};
use crate::cluster;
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
    pub(super) saturations: Saturations,
}

/// The engines that are simulated, and the number of such fleets that the deployment is.
#[derive(Debug, Clone, Copy)]
pub(super) struct Part {
    pub main: u64,
    pub prompts: u64,
    pub copies: f64,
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
            saturations: Saturations::default(),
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
        }
    }

    pub(super) fn with_fleet<T>(&self, part: Part, logs: bool, act: impl FnOnce(Fleet<'_>) -> T) -> T {
        let (main, entrance) = (&self.main, self.entrance());
        let main_seconds = |batch: &Batch| main.timer.seconds(batch);
        let prompt_seconds = |batch: &Batch| entrance.timer.seconds(batch);
        let transfer_seconds = |tokens| self.transfer_seconds(tokens);
        act(Fleet {
            main: main.engines(part.main, &main_seconds),
            prompts: self.prompts.as_ref().map(|pool| PromptPool {
                engines: pool.engines(part.prompts, &prompt_seconds),
                transfer_seconds: &transfer_seconds,
                handover_seconds: pool.job.target.runtime.handover_time.0.seconds(),
            }),
            routing: self.options.routing(),
            seed: self.load.seed,
            think_seconds: self.options.think_time.map_or(0.0, |time| time.0.seconds()),
            logs,
        })
    }

    /// Each device that decodes gets its own part of the cache, which may be a copy.
    pub(super) fn transfer_seconds(&self, tokens: u64) -> f64 {
        let [from, to] = [self.entrance(), &self.main].map(|pool| cluster::Pool {
            cluster: &pool.job.target.cluster,
            devices: pool.job.target.cluster.main().count,
            ranks: pool.layout.tensor * pool.layout.pipeline,
        });
        from.transfer_time(to, self.main.rules.cache.bytes(tokens, tokens).saturating_mul(to.ranks))
            .seconds()
    }

    /// `count` requests for a fleet, whose caches have seen this load before.
    pub(super) fn draw(&self, part: Part, count: u64) -> Stream {
        let (pool, mean) = (self.entrance(), self.load.mean_request());
        let schedulers = if self.prompts.is_some() {
            part.prompts
        } else {
            part.main
        } * pool.layout.attention;
        let new_bytes = pool
            .rules
            .cache
            .bytes(mean.length() - self.load.reuse.prefix, mean.length());
        let to_fill = pool.rules.room / new_bytes.max(1) * 2;
        let earlier = schedulers.saturating_mul(to_fill.min(WARMING_ROUNDS * self.load.recurring_texts()));
        self.load
            .draw(earlier.min(MOST_WARMING_REQUESTS) as usize, count as usize)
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

    fn closed_loop(&self, part: Part, clients: u64, logs: bool) -> Result<History> {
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
        self.with_fleet(part, logs, |fleet| fleet.serve(self.draw(part, count), Some(closed)))
    }

    /// What each kind of fleet did, with how many there are like it.
    pub(super) fn histories(&self, size: Size, arrivals: Arrivals, logs: bool) -> Result<Vec<(f64, History)>> {
        let (engines, is_symmetric) = (self.engines(size), self.is_symmetric());
        let part = self.part(size, if is_symmetric { 1 } else { MOST_ENGINES });
        let serve = |part: Part, stream| {
            Ok(vec![(
                part.copies,
                self.with_fleet(part, logs, |fleet| fleet.serve(stream, None))?,
            )])
        };
        match arrivals {
            Arrivals::Clients(clients) if is_symmetric => {
                let (each, more) = (clients / engines, clients % engines);
                let kinds = [(engines - more, each), (more, each + 1)].into_iter();
                let kinds = kinds.filter(|&(copies, clients)| copies > 0 && clients > 0);
                kinds
                    .map(|(copies, clients)| Ok((copies as f64, self.closed_loop(part, clients, logs)?)))
                    .collect()
            }
            Arrivals::Clients(clients) => {
                let own = (clients as f64 / part.copies).ceil();
                Ok(vec![(clients as f64 / own, self.closed_loop(part, own as u64, logs)?)])
            }
            Arrivals::Rate(rate, pattern) => {
                let mut stream = self.draw(part, self.count(part, self.steady_count(size, part.main, rate)?)?);
                let dealt_to = if is_symmetric { engines } else { 1 };
                self.load
                    .spread(&mut stream.requests, pattern, rate / part.copies, dealt_to);
                serve(part, stream)
            }
            Arrivals::Highest(pattern) => {
                self.histories(size, Arrivals::Rate(self.highest_rate(size, pattern)?, pattern), logs)
            }
            Arrivals::Burst(_) => serve(part, self.draw(part, self.count(part, 0)?)),
            Arrivals::Replay => {
                // More engines than requests would stand idle.
                let part = Part {
                    copies: 1.0,
                    ..self.part(size, self.load.rows.len() as u64)
                };
                serve(
                    part,
                    Stream {
                        blocks: self.load.blocks.clone(),
                        earlier: Vec::new(),
                        requests: self.load.rows.clone(),
                    },
                )
            }
        }
    }

    /// Without the verdict on overload, which costs more than a short run does.
    pub fn latencies(&self) -> Result<Measurement> {
        let arrivals = self.load.arrivals;
        Ok(Measurement::of(
            self.histories(self.size(), arrivals, false)?,
            arrivals,
            &self.options,
        ))
    }

    pub fn simulate(&self, size: Size, arrivals: Arrivals) -> Result<Measurement> {
        let arrivals = match arrivals {
            Arrivals::Highest(pattern) => Arrivals::Rate(self.highest_rate(size, pattern)?, pattern),
            given => given,
        };
        let mut measured = Measurement::of(self.histories(size, arrivals, false)?, arrivals, &self.options);
        measured.is_overloaded = self.is_overloaded(size, &measured)?;
        Ok(measured)
    }
}
