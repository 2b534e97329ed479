//! The most that a deployment can serve: whatever the latency, and within the limits.

use std::collections::BTreeMap;

use super::deployment::{Deployment, Part, Size};
use super::engine::Engines;
use super::fleet::{ClosedLoop, Fleet};
use super::load::{Arrivals, MOST_REQUESTS};
use super::measurement::Measurement;
use super::options::Pattern;
use super::pool::Pool;
use super::request::Stream;
use super::runs::LEAST_REQUESTS;
use super::steps::Batch;
use crate::error::Result;

/// Nearer to the capacity, a queue takes longer to settle than the simulation runs.
pub const MOST_UTILIZATION: f64 = 0.95;
/// Full batches that fill an engine, and those that are then timed.
const FILLING_WAVES: u64 = 2;
const TIMED_WAVES: u64 = 4;
const LEAST_WAVE: u64 = 16;
/// In a larger fleet, an engine's share of the shared text is taken to be that in one of this size.
const MOST_SHARING_ENGINES: u64 = 64;
/// The highest rate is found to within this share, and not looked for below this share of the capacity.
const RATE_PRECISION: f64 = 0.01;
const LEAST_UTILIZATION: f64 = 0.002;
const LOWER_SHARES: [f64; 3] = [0.75, 0.5, 0.25];

/// What one engine does when requests never run out.
#[derive(Debug, Clone, Copy)]
pub struct Saturation {
    /// Requests a second, behind a long queue.
    queued: f64,
    /// The most at any load. Fewer requests at once leave room for shared text, and may so be served faster.
    best: f64,
    pub sequences: u64,
}

/// By whether they are of the pool for prompts, and by the engines that share the load's text.
pub type Saturations = BTreeMap<(bool, u64), Saturation>;

/// The requests that one engine can hold, if it holds each prefix only once.
pub(super) fn places(pool: &Pool, prompt: u64, length: u64) -> u64 {
    let held = pool.rules.room / pool.rules.cache.bytes(prompt + 1, length).max(1);
    (held.min(pool.rules.places()).max(1) * pool.layout.attention).min(MOST_REQUESTS / 16)
}

/// Times whole waves of requests, once the engine has filled and before it drains. Also returns how many it holds.
fn time_waves(fleet: Fleet<'_>, stream: Stream, wave: u64, clients: Option<u64>) -> Result<(f64, u64)> {
    let closed = clients.map(|clients| ClosedLoop {
        clients: clients as usize,
        pace: 0.0,
    });
    let history = fleet.serve(stream, closed)?;
    let sequences = ((history.usage.most_running * fleet.main.schedulers) as u64).clamp(1, wave);
    let mut firsts: Vec<f64> = history.served.iter().map(|served| served.first_token).collect();
    firsts.sort_by(f64::total_cmp);
    let (first, timed) = (FILLING_WAVES * wave, TIMED_WAVES * wave / sequences * sequences);
    let last = (firsts.len() - 1).min((first + timed) as usize);
    let first = last.saturating_sub(timed as usize);
    Ok((
        (last - first) as f64 / (firsts[last] - firsts[first]).max(1e-12),
        sequences,
    ))
}

impl Deployment<'_> {
    /// Of the main pool.
    pub(super) fn saturation(&self, size: Size) -> Result<Saturation> {
        self.saturation_of(&self.main, size.main)
    }

    fn saturation_of(&self, pool: &Pool, replicas: u64) -> Result<Saturation> {
        let is_entrance = std::ptr::eq(pool, self.entrance());
        let shares = is_entrance && self.load.shares_text() && pool.rules.caches_prefixes;
        let engines = if shares {
            (replicas * pool.engines_per_replica).min(MOST_SHARING_ENGINES)
        } else {
            1
        };
        let key = (pool.rules.hands_over, engines);
        if let Some(&known) = self.saturations.borrow().get(&key) {
            return Ok(known);
        }
        let found = self.saturate(pool, engines, shares)?;
        self.saturations.borrow_mut().insert(key, found);
        Ok(found)
    }

    /// One engine of a pool, with the requests that the router would give it among so many `engines`.
    fn saturate(&self, pool: &Pool, engines: u64, shares: bool) -> Result<Saturation> {
        let (mean, reuse) = (self.load.mean_request(), self.load.reuse);
        let own = mean.prompt - if shares { reuse.prefix } else { 0 };
        let mut places = places(pool, own, mean.length());
        if pool.rules.hands_over {
            places = places.min((pool.rules.step_tokens / own.max(1) + 2) * pool.layout.attention);
        }
        let rows = (self.load.rows.len() as u64).min(LEAST_REQUESTS);
        let wave = places.max(rows / TIMED_WAVES).max(LEAST_WAVE) * if shares { reuse.turns } else { 1 };
        let wave = wave.min(MOST_REQUESTS / engines / (FILLING_WAVES + TIMED_WAVES + 1));
        // The clients of a closed loop drain during its last wave.
        let count = (FILLING_WAVES + TIMED_WAVES + u64::from(shares)) * wave + 1;
        let part = Part {
            main: engines,
            prompts: engines,
            copies: 1.0,
            size: self.size(),
        };
        self.with_fleet(part, false, |whole| {
            let mut stream = if shares {
                whole.first_share(self.draw(part, count * engines))
            } else {
                self.load.draw(0, count as usize)
            };
            if !shares {
                stream
                    .requests
                    .iter_mut()
                    .for_each(|request| request.is_follow_up = false);
            }
            let alone = Fleet { prompts: None, ..whole };
            let instant = |_: &Batch| Ok(0.0);
            let fleet = match whole.prompts {
                None => Fleet {
                    main: Engines { count: 1, ..whole.main },
                    ..alone
                },
                Some(prompts) if pool.rules.hands_over => Fleet {
                    main: Engines {
                        count: 1,
                        ..prompts.engines
                    },
                    ..alone
                },
                // Prompts that take no time keep the pool that decodes busy.
                Some(mut prompts) => {
                    prompts.engines = Engines {
                        count: 1,
                        step_seconds: &instant,
                        ..prompts.engines
                    };
                    prompts.transfer_seconds = &|_| 0.0;
                    Fleet {
                        main: Engines { count: 1, ..whole.main },
                        prompts: Some(prompts),
                        ..alone
                    }
                }
            };
            let (mut queued, sequences) = time_waves(fleet, stream.clone(), wave, shares.then_some(2 * places))?;
            let mut best = queued;
            for quarters in (1..=3).filter(|_| shares) {
                best = best.max(
                    time_waves(
                        fleet,
                        stream.clone(),
                        wave,
                        Some((sequences.min(places) * quarters / 4).max(1)),
                    )?
                    .0,
                );
            }
            let pause = self.options.think_seconds();
            if shares && reuse.turns > 1 && pause > 0.0 {
                // A history outlasts its pause only while the cache holds all the requests that come meanwhile.
                let remembering = self.cached_requests() as f64 * pool.layout.attention as f64 / pause;
                let stream = whole.first_share(self.draw(part, count * engines).without_histories());
                let (forgetting, _) = time_waves(fleet, stream, wave, Some(2 * places))?;
                (queued, best) = (queued.min(forgetting), best.min(remembering).max(forgetting));
            }
            Ok(Saturation {
                queued,
                best,
                sequences,
            })
        })
    }

    /// The requests a second of the main pool, and of the one for prompts with its links.
    fn pool_rates(&self, size: Size, of: fn(Saturation) -> f64) -> Result<[f64; 2]> {
        let main = self.engines(size) as f64 * of(self.saturation(size)?);
        let Some(pool) = &self.prompts else {
            return Ok([main, f64::INFINITY]);
        };
        let links =
            pool.layout.attention as f64 / self.transfer_seconds(self.route(size), self.load.mean_request().prompt);
        let each = of(self.saturation_of(pool, size.prompts)?).min(links);
        Ok([main, (size.prompts * pool.engines_per_replica) as f64 * each])
    }

    pub fn pool_capacities(&self, size: Size) -> Result<[f64; 2]> {
        self.pool_rates(size, |saturation| saturation.best)
    }

    /// The most requests a second that so many replicas can serve.
    pub fn capacity(&self, size: Size) -> Result<f64> {
        self.pool_capacities(size).map(|[main, prompts]| main.min(prompts))
    }

    /// Likewise, as a simulation has found it. A fleet that has fallen behind loses the histories of its conversations.
    pub(super) fn capacity_in(&self, size: Size, measured: &Measurement) -> Result<f64> {
        let [main, prompts] = match measured.is_overloaded && self.options.think_seconds() > 0.0 {
            true => self.pool_rates(size, |saturation| saturation.queued)?,
            false => self.pool_capacities(size)?,
        };
        Ok(main.min(prompts))
    }

    pub(super) fn is_overloaded(&self, size: Size, measured: &Measurement) -> Result<bool> {
        let offered = match measured.arrivals {
            Arrivals::Rate(rate, _) => Some(rate),
            // A trace that ends before the engines have filled is a burst, and no sustained load.
            Arrivals::Replay
                if self.load.rows.len() as u64 > 2 * self.engines(size) * self.saturation(size)?.sequences =>
            {
                self.load.replayed_rate()
            }
            _ => None,
        };
        let Some(rate) = offered else { return Ok(false) };
        let could_fall_behind = self
            .pool_rates(size, |saturation| saturation.queued)?
            .iter()
            .any(|&most| rate > most);
        Ok(rate > self.capacity(size)? || (could_fall_behind && measured.falls_behind))
    }

    fn meets_limits_at(&self, size: Size, rate: f64, pattern: Pattern) -> Result<bool> {
        let measured = self.attempt(size, Arrivals::Rate(rate, pattern))?;
        Ok(measured.is_ok_and(|measured| measured.meets_limits()))
    }

    /// A lower rate at which the limits are missed. Where prompts go first, many small steps of them may stall decoding
    /// for longer than a few large ones do.
    pub fn slower_at(&self, size: Size, arrivals: Arrivals) -> Result<Option<f64>> {
        let may_stall =
            !self.main.rules.mixes_prefill && self.prompts.is_none() && self.options.per_token_limit.is_some();
        let (Arrivals::Rate(rate, pattern), true) = (arrivals, may_stall) else {
            return Ok(None);
        };
        for lower in LOWER_SHARES.map(|share| share * rate) {
            if !self.meets_limits_at(size, lower, pattern)? {
                return Ok(Some(lower));
            }
        }
        Ok(None)
    }

    /// The highest rate that meets the limits, to three digits; or the lowest that was tried, if none does.
    pub(super) fn highest_rate(&self, size: Size, pattern: Pattern) -> Result<f64> {
        let meets = |rate: f64| self.meets_limits_at(size, rate, pattern);
        let rounded = |rate: f64| format!("{rate:.2e}").parse().unwrap_or(rate);
        let capacity = self.capacity(size)?;
        let (mut low, mut high) = (rounded(capacity * MOST_UTILIZATION), None);
        while !meets(low)? {
            if low < capacity * LEAST_UTILIZATION {
                return Ok(low);
            }
            (low, high) = (rounded(low / 2.0), Some(low));
        }
        while let Some(middle) = high.map(|high| rounded(low.midpoint(high))) {
            if middle < low * (1.0 + RATE_PRECISION / 2.0) || Some(middle) == high {
                break;
            }
            if meets(middle)? {
                low = middle
            } else {
                high = Some(middle)
            }
        }
        Ok(low)
    }
}
