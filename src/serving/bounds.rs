//! What a deployment with one pool cannot do, told from the times of a few steps. A search skips by these.

use super::capacity::places;
use super::deployment::Deployment;
use super::load::Arrivals;
use super::measurement::Miss;
use super::steps::{Batch, SequenceGroup};
use crate::error::Result;
use crate::report::{LatencyKind, Limit};

/// A simulated engine's steps vary, and on average may take as little as this share of the mean batch's time.
const SLACK: f64 = 0.9;
const LEAST_STEADY_OUTPUT: u64 = 8;
/// An engine with this many clients for each of its places is always full.
const CROWD: u64 = 2;

/// Clients with whom an engine is always full. More of them only lengthen its queue.
pub struct Crowd {
    pub each: u64,
    /// Up to this many times the deployment, every engine has at least so many.
    pub units: u64,
}

impl Deployment<'_> {
    /// A step of a scheduler. `mean_prompt` is what its engine's schedulers have of prompts on average.
    fn step_seconds(&self, decoding: f64, prompt: f64, mean_prompt: f64) -> Result<f64> {
        let mean = self.load.mean_request();
        let decoding = SequenceGroup {
            count: decoding,
            queries: self.main.rules.queries as f64,
            past: (mean.prompt + mean.output / 2) as f64,
        };
        let queries = (self.load.least_new_tokens() as f64).min(prompt).max(1.0);
        let batch = Batch {
            decoding,
            starting: SequenceGroup {
                count: prompt / queries,
                queries,
                past: 0.0,
            },
            mean_tokens: (mean_prompt < prompt).then(|| decoding.tokens() + mean_prompt),
            ..Batch::default()
        };
        Ok(SLACK * self.main.timer.seconds(&batch)?)
    }

    /// A limit that even a lone request misses, with a time that it cannot beat. A deeper pipeline misses it too.
    pub fn missed_when_idle(&self) -> Result<Option<Limit>> {
        let (rules, prompt) = (&self.main.rules, self.load.least_prompt());
        let Some(limit) = self
            .options
            .per_token_limit
            .filter(|_| self.load.rows.iter().all(|row| row.output > 2))
        else {
            return Ok(None);
        };
        let lone = Batch {
            decoding: SequenceGroup {
                count: 1.0,
                queries: rules.queries as f64,
                past: prompt as f64,
            },
            ..Batch::default()
        };
        let seconds = self.main.timer.seconds(&lone)? / rules.accepted;
        let limit = Limit::new(
            LatencyKind::PerToken,
            self.options.percentile(),
            limit.0.seconds(),
            seconds,
        );
        Ok((SLACK * seconds > limit.limit_seconds).then_some(limit))
    }

    /// The requests a second for each device, if each scheduler decodes so many sequences in steps of so many seconds.
    fn rate_of(&self, sequences: f64, seconds: f64) -> f64 {
        let steps = self.load.mean_lengths()[1] / self.main.rules.accepted;
        sequences / (steps * seconds) / self.main.layout.tensor as f64
    }

    /// What a scheduler has to read of prompts in each step, to keep so many sequences decoding.
    fn prompt_tokens(&self, sequences: f64) -> f64 {
        self.rate_of(sequences, 1.0) * (self.main.layout.tensor * self.load.least_new_tokens()) as f64
    }

    /// The load decodes for long enough to have a steady state.
    fn is_steady(&self) -> bool {
        self.load.generates && self.load.mean_request().output >= LEAST_STEADY_OUTPUT
    }

    /// The most requests a second for each device, if every step were full, at any depth of pipeline.
    pub fn most_rate_by_arithmetic(&self) -> Result<f64> {
        if !self.load.generates {
            return Ok(f64::INFINITY);
        }
        let full = self.main.rules.step_tokens as f64;
        let tokens = self.load.least_new_tokens() as f64 + self.load.mean_lengths()[1] - 1.0;
        Ok(full / tokens / self.step_seconds(0.0, full, full)? / self.main.layout.tensor as f64)
    }

    /// The mean step among so many sequences, if their prompts come one by one or in full steps, whichever is faster.
    fn queued_step_seconds(&self, sequences: f64) -> Result<f64> {
        let (tokens, full) = (self.prompt_tokens(sequences), self.main.rules.step_tokens as f64);
        let (decoding, mut least) = (self.step_seconds(sequences, 0.0, 0.0)?, f64::INFINITY);
        for lump in [tokens.max(self.load.least_new_tokens() as f64).min(full), full] {
            let mixed = self.step_seconds(sequences, lump, lump)?;
            least = least.min(decoding + (mixed - decoding).max(0.0) * tokens / lump);
        }
        Ok(least)
    }

    /// The same where prompts come at random, at the rate that steps of so many `seconds` would serve. A step reads what
    /// came to any scheduler during the one before, so the kinds of step form a Markov chain.
    fn random_step_seconds(&self, sequences: f64, seconds: f64) -> Result<f64> {
        let (tokens, full) = (self.prompt_tokens(sequences), self.main.rules.step_tokens as f64);
        let arrivals = self.rate_of(sequences, seconds) * self.main.layout.ranks() as f64;
        let lump_of = |mean: f64| mean.max(self.load.least_new_tokens() as f64).min(full);
        let decoding = self.step_seconds(sequences, 0.0, 0.0)?;
        let mixed = self.step_seconds(sequences, lump_of(tokens), lump_of(tokens))?;
        let [begins, ends] = [1.0 - (-arrivals * decoding).exp(), (-arrivals * mixed).exp()];
        let mean = (tokens * (begins + ends) / begins).min(full);
        let mixed = self.step_seconds(sequences, lump_of(mean), mean)?;
        Ok(decoding + (mixed - decoding).max(0.0) * tokens / mean)
    }

    /// The most requests a second for each device that its cache allows.
    pub fn most_rate_by_cache(&self) -> Result<f64> {
        let rules = &self.main.rules;
        let own = self.load.least_new_tokens() + self.load.mean_request().output / 2;
        let held = rules.room / rules.cache.bytes(own, own).max(1) + 1;
        if !self.is_steady() || held >= rules.places() {
            return Ok(f64::INFINITY);
        }
        Ok(self.rate_of(held as f64, self.queued_step_seconds(held as f64)?))
    }

    /// Lowers a `rate` for each device that the limit on each token does not allow, with any cache and pipeline. The
    /// step's time is close to concave in its sequences, so its chord meets the limit no sooner than it does.
    pub fn lowered_rate(&self, rate: f64) -> Result<f64> {
        let rules = &self.main.rules;
        // A limit on fewer than half of the requests says nothing about the mean.
        let binds = self.is_steady() && self.options.percentile() >= 50.0;
        let Some(limit) = self.options.per_token_limit.filter(|_| binds) else {
            return Ok(rate);
        };
        let longest = limit.0.seconds() * rules.accepted;
        let sequences = (rate / self.rate_of(1.0, longest)).min(rules.places() as f64);
        let lone = SLACK * self.step_seconds(1.0, 0.0, 0.0)?;
        if sequences < 1.0 || lone >= longest {
            return Ok(rate);
        }
        let step = match rules.balancing_steps > 0 && self.main.layout.attention > 1 {
            true => self.queued_step_seconds(sequences)?,
            false => self.random_step_seconds(sequences, longest)?,
        };
        Ok(match step > longest {
            true => self.rate_of(sequences * (longest - lone) / (step - lone), longest),
            false => rate,
        })
    }

    /// When requests never run out, it is the cache that limits a batch.
    pub fn is_saturated_by_cache(&self) -> Result<bool> {
        let places = self.main.rules.places() * self.main.layout.attention;
        Ok(self.saturation(self.size())?.sequences < places || self.load.shares_text())
    }

    /// In a closed loop, where simulating it would save time.
    pub fn crowd(&self) -> Option<Crowd> {
        let Arrivals::Clients(clients) = self.load.arrivals else {
            return None;
        };
        let shortest = self.load.least_prompt();
        let each = CROWD * places(&self.main, shortest, shortest);
        let units = clients / (each * self.engines(self.size()));
        // Fewer engines may find more of a shared text in their caches.
        let is_plain = !self.load.shares_text() && self.options.count.is_none();
        let saves = units > 1 && each <= Self::MOST_CLIENTS && self.options.has_limits();
        (is_plain && saves).then_some(Crowd { each, units })
    }

    /// A limit that engines with so many clients each clearly miss, once they have filled.
    pub fn missed_by(&self, crowd: u64) -> Result<Option<Miss>> {
        let arrivals = Arrivals::Clients(crowd * self.engines(self.size()));
        Ok(self.histories_within_limits(self.size(), arrivals, true, SLACK)?.err())
    }

    /// More cache might have changed a simulation in which the fullest held so much.
    pub fn is_cramped(&self, most_bytes: u64) -> bool {
        let (rules, longest) = (&self.main.rules, self.load.longest().length());
        self.load.shares_text() || most_bytes > rules.room.saturating_sub(2 * rules.cache.bytes(longest, longest))
    }
}
