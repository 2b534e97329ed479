//! The latencies and rates of a simulated fleet.

use super::fleet::History;
use super::load::Arrivals;
use super::options::Options;
use super::request::Served;
use crate::report::{Latency, Limit};
use crate::units::Duration;

/// At a rate, this part of the requests at each end meets an engine that is still filling, or already draining.
const UNSTEADY_PART: usize = 10;
/// A queue is growing if its late requests wait longer than its early ones by this share of the time between them.
const GROWING_WAIT: f64 = 0.02;

pub struct Measurement {
    /// Each with how many fleets there are like it.
    pub(super) histories: Vec<(f64, History)>,
    pub(super) arrivals: Arrivals,
    pub first_token: Option<Latency>,
    pub per_token: Option<Latency>,
    pub limits: Vec<Limit>,
    pub is_overloaded: bool,
}

impl Measurement {
    pub(super) fn of(histories: Vec<(f64, History)>, arrivals: Arrivals, options: &Options) -> Self {
        let mut measured = Self {
            histories,
            arrivals,
            first_token: None,
            per_token: None,
            limits: Vec::new(),
            is_overloaded: false,
        };
        let percentile = options.percentile();
        measured.first_token = measured.limited("first_token", options.first_token_limit, percentile, |served| {
            Some(served.first_token - served.request.sent)
        });
        measured.per_token = measured.limited("per_token", options.per_token_limit, percentile, |served| {
            let further = served.request.output - 1;
            (further > 0).then(|| (served.ended - served.first_token) / further as f64)
        });
        measured
    }

    fn limited(
        &mut self,
        name: &str,
        limit: Option<Duration>,
        percentile: f64,
        of: fn(&Served) -> Option<f64>,
    ) -> Option<Latency> {
        let (latency, seconds) = Latency::of(self.samples(of), percentile)?;
        self.limits
            .extend(limit.map(|limit| Limit::new(name, percentile, limit.0.seconds(), seconds)));
        Some(latency)
    }

    pub fn meets_limits(&self) -> bool {
        !self.is_overloaded && self.limits.iter().all(|limit| limit.is_met)
    }

    fn counted<'h>(&self, history: &'h History) -> &'h [Served] {
        let all = history.served.len();
        let unsteady = if matches!(self.arrivals, Arrivals::Rate(..)) {
            all / UNSTEADY_PART
        } else {
            0
        };
        &history.served[unsteady..all - unsteady]
    }

    /// One figure of each request that counts, with its weight.
    pub(super) fn samples(&self, of: impl Fn(&Served) -> Option<f64>) -> Vec<(f64, f64)> {
        let mut samples = Vec::new();
        for (copies, history) in &self.histories {
            samples.extend(
                self.counted(history)
                    .iter()
                    .filter_map(|served| Some((of(served)?, *copies))),
            );
        }
        samples
    }

    pub(super) fn total(&self, of: impl Fn(&History) -> f64) -> f64 {
        self.histories
            .iter()
            .map(|(copies, history)| copies * of(history))
            .sum()
    }

    /// The share of the prompts' tokens that was found in a cache.
    pub(super) fn hit_rate(&self) -> f64 {
        let sum =
            |of: fn(&Served) -> u64| self.total(|history| self.counted(history).iter().map(of).sum::<u64>() as f64);
        sum(|served| served.cached) / sum(|served| served.request.prompt)
    }

    /// Requests a second, from the start until the last one ended.
    pub(super) fn throughput(&self) -> f64 {
        let end = |history: &History| {
            history
                .served
                .iter()
                .map(|served| served.ended)
                .fold(f64::MIN_POSITIVE, f64::max)
        };
        self.total(|history| history.served.len() as f64 / end(history))
    }

    pub(super) fn falls_behind(&self) -> bool {
        self.histories.iter().any(|(_, history)| {
            let served = self.counted(history);
            let (early, late) = served.split_at(served.len() / 2);
            let rise = |of: fn(&Served) -> f64| {
                let [early, late] = [early, late].map(|half| half.iter().map(of).sum::<f64>() / half.len() as f64);
                late - early
            };
            rise(|served| served.first_token - served.request.sent) > GROWING_WAIT * rise(|served| served.request.sent)
        })
    }
}
