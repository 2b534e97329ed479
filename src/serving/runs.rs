//! Which fleet is simulated for a deployment, and with which requests.

use super::deployment::{Deployment, Part, Size};
use super::fleet::ClosedLoop;
use super::load::{Arrivals, MOST_REQUESTS};
use super::options::Pattern;
use super::request::{Request, Stream};
use super::steps::{Batch, SequenceGroup};
use crate::error::{Result, ensure};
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

/// A fleet with its requests, ready to be simulated.
pub(super) struct Run {
    pub part: Part,
    pub stream: Stream,
    pub closed: Option<ClosedLoop>,
    pub think_seconds: f64,
}

impl Deployment<'_> {
    /// On one engine.
    pub const MOST_CLIENTS: u64 = MOST_REQUESTS / REQUESTS_PER_CLIENT;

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
        match self.load.reuse.turns {
            1 => 0,
            turns => (MOST_REQUESTS as f64 / Request::pauses_until_last(turns)) as u64,
        }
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
        let opening = (rate * pause * Request::pauses_until_last(turns)).ceil() as u64;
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
    pub(super) fn runs(&self, size: Size, arrivals: Arrivals) -> Result<Vec<Run>> {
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
}
