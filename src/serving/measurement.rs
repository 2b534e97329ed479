//! The latencies and rates of a simulated fleet.

use std::ops::Range;

use super::fleet::History;
use super::load::Arrivals;
use super::options::Options;
use super::request::{Request, Served};
use crate::report::{Latency, LatencyKind, Limit};

/// At a rate, this part of the requests at each end meets an engine that is still filling, or already draining.
const UNSTEADY_PART: usize = 10;
/// A queue is growing if its late requests wait longer than its early ones by this share of the time between them.
const GROWING_WAIT: f64 = 0.02;

/// The figures of a simulation, without its requests.
#[derive(Clone)]
pub struct Measurement {
    pub(super) arrivals: Arrivals,
    pub first_token: Option<Latency>,
    pub per_token: Option<Latency>,
    pub whole_request: Option<Latency>,
    pub limits: Vec<Limit>,
    pub is_overloaded: bool,
    pub(super) falls_behind: bool,
    /// The mean time until a request is admitted.
    pub(super) queued_seconds: f64,
    /// The share of the prompts' tokens that was found in a cache.
    pub(super) hit_rate: f64,
    /// Requests a second, from the start until the last one ended.
    pub(super) throughput: f64,
    pub(super) mean_batch: f64,
    pub(super) preemptions_per_request: f64,
    pub(super) simulated_requests: u64,
    /// The fullest cache of the main pool, and of the one for prompts.
    pub most_bytes: u64,
    pub(super) most_prompt_bytes: u64,
}

/// A simulation that was stopped, because too many of its requests had missed a limit.
#[derive(Debug, Clone, Copy)]
pub struct Miss {
    pub latency: LatencyKind,
    /// The fullest cache of the main pool until then.
    pub most_bytes: u64,
}

/// The requests that count, among so many.
fn counted(all: usize, is_steady: bool) -> Range<usize> {
    let unsteady = if is_steady { all / UNSTEADY_PART } else { 0 };
    unsteady..all - unsteady
}

impl Request {
    fn has(&self, kind: LatencyKind) -> bool {
        kind != LatencyKind::PerToken || self.output > 1
    }
}

impl Served {
    fn seconds(&self, kind: LatencyKind) -> Option<f64> {
        self.request.has(kind).then(|| match kind {
            LatencyKind::FirstToken => self.first_token - self.request.sent,
            LatencyKind::PerToken => (self.ended - self.first_token) / (self.request.output - 1) as f64,
            LatencyKind::WholeRequest => self.ended - self.request.sent,
        })
    }
}

/// Counts the requests that miss a limit as they end, to tell early that their percentile will.
pub(super) struct Tally {
    /// Each limit in seconds, with the weight of the requests that may still miss it.
    limits: Vec<(LatencyKind, f64, f64)>,
    is_steady: bool,
    pub missed: Option<LatencyKind>,
}

impl Tally {
    /// For the requests of each fleet, with how many there are like it. Only those in the middle count if `is_steady`.
    /// A request misses once this `share` of its time is over the limit.
    pub fn new(options: &Options, fleets: &[(f64, &[Request])], is_steady: bool, share: f64) -> Self {
        let allowance = |kind| {
            let weight = |&(copies, requests): &(f64, &[Request])| {
                let requests = requests[counted(requests.len(), is_steady)].iter();
                copies * requests.filter(|request| request.has(kind)).count() as f64
            };
            // A tie is left to the whole simulation.
            fleets.iter().map(weight).sum::<f64>() * (1.0 - options.percentile() / 100.0 + 1e-9)
        };
        let limits = options
            .limits()
            .map(|(kind, seconds)| (kind, seconds / share, allowance(kind)));
        Self {
            limits: limits.collect(),
            is_steady,
            missed: None,
        }
    }

    /// Takes the request at `place` among `all`, and returns whether a limit is now missed.
    pub fn add(&mut self, served: &Served, place: usize, all: usize, copies: f64) -> bool {
        if counted(all, self.is_steady).contains(&place) {
            for (kind, limit, allowance) in &mut self.limits {
                if served.seconds(*kind).is_some_and(|seconds| seconds > *limit) {
                    *allowance -= copies;
                    if *allowance < 0.0 {
                        self.missed = Some(*kind);
                    }
                }
            }
        }
        self.missed.is_some()
    }
}

/// A turn is sent only after the one before, so a conversation's delay is spread over all its turns.
fn falls_behind(served: &[Served], turns: u64) -> bool {
    let (early, late) = served.split_at(served.len() / 2);
    let rise = |of: fn(&Served) -> f64| {
        let [early, late] = [early, late].map(|half| half.iter().map(of).sum::<f64>() / half.len() as f64);
        late - early
    };
    turns as f64 * rise(|served| served.first_token - served.request.sent)
        > GROWING_WAIT * rise(|served| served.request.sent)
}

impl Measurement {
    /// Each history comes with how many fleets there are like it.
    pub(super) fn of(histories: &[(f64, History)], arrivals: Arrivals, options: &Options) -> Self {
        let all = || histories.iter().map(|(_, history)| history);
        let steady = || {
            let range = |history: &History| counted(history.served.len(), arrivals.is_steady());
            histories
                .iter()
                .map(move |(copies, history)| (*copies, &history.served[range(history)]))
        };
        let total = |of: fn(&History) -> f64| histories.iter().map(|(copies, own)| copies * of(own)).sum::<f64>();
        let sum = |of: fn(&Served) -> f64| {
            steady()
                .map(|(copies, served)| copies * served.iter().map(of).sum::<f64>())
                .sum::<f64>()
        };
        let (percentile, mut limits) = (options.percentile(), Vec::new());
        let [first_token, per_token, whole_request] = LatencyKind::ALL.map(|kind| {
            let mut samples = Vec::new();
            for (copies, served) in steady() {
                samples.extend(served.iter().filter_map(|served| Some((served.seconds(kind)?, copies))));
            }
            let (latency, seconds) = Latency::of(samples, percentile)?;
            let own = options.limits().filter(|&(limited, _)| limited == kind);
            limits.extend(own.map(|(_, limit)| Limit::new(kind, percentile, limit, seconds)));
            Some(latency)
        });
        Self {
            arrivals,
            first_token,
            per_token,
            whole_request,
            limits,
            is_overloaded: false,
            falls_behind: steady().any(|(_, served)| falls_behind(served, options.turns.unwrap_or(1))),
            queued_seconds: sum(|served| served.admitted - served.request.sent) / sum(|_| 1.0),
            hit_rate: sum(|served| served.cached as f64) / sum(|served| served.request.prompt as f64),
            throughput: total(|history| {
                let ends = history.served.iter().map(|served| served.ended);
                history.served.len() as f64 / ends.fold(f64::MIN_POSITIVE, f64::max)
            }),
            mean_batch: total(|history| history.usage.sequence_seconds)
                / total(|history| history.usage.busy_seconds).max(f64::MIN_POSITIVE),
            preemptions_per_request: total(|history| history.preemptions as f64)
                / total(|history| history.served.len() as f64),
            simulated_requests: all().map(|history| history.served.len() as u64).sum(),
            most_bytes: all().map(|history| history.usage.most_bytes).max().unwrap_or(0),
            most_prompt_bytes: all().map(|history| history.prompt_usage.most_bytes).max().unwrap_or(0),
        }
    }

    pub fn meets_limits(&self) -> bool {
        !self.is_overloaded && self.limits.iter().all(|limit| limit.is_met)
    }
}
