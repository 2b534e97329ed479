//! What a deployment with one pool cannot do, told from the times of a few steps. A search skips by these.

use super::deployment::Deployment;
use super::measurement::Measurement;
use super::steps::{Batch, SequenceGroup};
use crate::error::Result;
use crate::report::Limit;

/// A simulated engine's steps vary, and on average may take as little as this share of the mean batch's time.
const SLACK: f64 = 0.9;
const LEAST_STEADY_OUTPUT: u64 = 8;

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
        let limit = Limit::new("per_token", self.options.percentile(), limit.0.seconds(), seconds);
        Ok((SLACK * seconds > limit.limit_seconds).then_some(limit))
    }

    /// The requests a second for each device, if each scheduler decodes so many sequences in steps of so many seconds.
    fn rate_of(&self, sequences: f64, seconds: f64) -> f64 {
        let steps = self.load.mean_request().output as f64 / self.main.rules.accepted;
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
        let tokens = (self.load.least_new_tokens() + self.load.mean_request().output - 1) as f64;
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

    /// More cache might have changed this simulation.
    pub fn is_cramped(&self, measured: &Measurement) -> bool {
        let longest = self.load.longest().length();
        let roomy = self
            .main
            .rules
            .room
            .saturating_sub(2 * self.main.rules.cache.bytes(longest, longest));
        self.load.shares_text()
            || measured
                .histories
                .iter()
                .any(|(_, history)| history.usage.most_bytes > roomy)
    }
}
