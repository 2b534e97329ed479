//! The answers about a server, as plain data.

use super::{Evidence, FormatVersion, Guess, records};
use crate::units::show;

records! {
    /// What a server makes of a load.
    #[derive(Default)]
    pub struct ServingReport {
        /// The version of this layout.
        pub format: FormatVersion,
        /// The model and every setting as resolved, under its flag's name.
        pub scenario: serde_json::Map<String, serde_json::Value>,
        /// The load, in words.
        pub load: String,
        /// The model leaves room for a cache. If not, nothing is served, and there are no latencies.
        pub fits: bool,
        /// Whether one request finds room could go either way.
        pub close_call: bool,
        /// Whether servers like this one were measured.
        pub evidence: Evidence,
        #[serde(skip)]
        pub(crate) basis: crate::evidence::Basis,
        /// The engine would start with these settings. If not, a warning names the rule.
        pub launchable: bool,
        /// Requests come faster than they can be served. The latencies then only tell how far the queue had grown.
        pub overloaded: bool,
        /// It fits, is not overloaded, and meets every limit that was given.
        pub meets_limits: bool,
        /// Each limit that was given.
        pub limits: Vec<Limit>,
        /// From sending a request to its first token, queueing included (TTFT).
        pub first_token: Option<Latency>,
        /// Each request's mean gap between tokens after its first (TPOT). It includes time spent on others' prompts.
        pub per_token: Option<Latency>,
        /// From sending a request to its last token.
        pub whole_request: Option<Latency>,
        /// Nine in ten real engines' steps take from this many times the simulated ones…
        pub step_low_ratio: f64,
        /// …to this many. Near the capacity, queueing magnifies the difference.
        pub step_high_ratio: f64,
        /// Likewise, their mean first tokens take from this many times as long…
        pub first_token_low_ratio: f64,
        /// …to this many.
        pub first_token_high_ratio: f64,
        /// Served, by all replicas.
        pub requests_per_second: f64,
        /// The most that they could serve, whatever the latency.
        pub capacity_requests_per_second: f64,
        /// Generated, by all replicas.
        pub output_tokens_per_second: f64,
        /// The rent of the whole cluster, where its price is known.
        pub dollars_per_hour: Option<f64>,
        /// The rent over the prompt and output tokens together, at this load.
        pub dollars_per_million_tokens: Option<f64>,
        /// The rent over the output tokens alone.
        pub dollars_per_million_output_tokens: Option<f64>,
        /// The rent over the requests.
        pub dollars_per_million_requests: Option<f64>,
        /// Nine in ten real costs of that work lie from this many times these…
        pub cost_low_ratio: f64,
        /// …to this many. At a given rate only a guessed price moves them, and else the speed too.
        pub cost_high_ratio: f64,
        /// In all pools.
        pub devices: u64,
        /// Copies of the model, in the decode pool.
        pub replicas: u64,
        /// The prefill pool, if there is one.
        pub prefill: Option<PromptPool>,
        /// Where requests share text: the share of the prompts' tokens that was found in a cache.
        pub cache_hit_rate: Option<f64>,
        /// The sequences in a step, on average over the busy time.
        pub mean_batch: f64,
        /// How often a request had to give up its cache and compute it again.
        pub preemptions_per_request: f64,
        /// The requests that were simulated. Replicas with the same load are simulated once.
        pub simulated_requests: u64,
        /// Of the device where the cache is tightest.
        pub memory: ServingMemory,
        /// With `--launch`: what starts each server.
        pub launch: Option<super::Launch>,
        /// Everything that was assumed.
        pub guesses: Vec<Guess>,
        /// Settings that were honoured but look like mistakes.
        pub warnings: Vec<String>,
    }

    /// Replicas that only read prompts, and send each one's cache to those that decode.
    pub struct PromptPool {
        /// Copies of the model.
        pub replicas: u64,
        /// The most prompts that they can read and send.
        pub capacity_requests_per_second: f64,
        /// The most requests that the other pool can decode. The lower of the two limits the service.
        pub decoding_capacity_requests_per_second: f64,
        /// To send the cache of a mean prompt.
        pub transfer_seconds: f64,
        /// Of their device where the cache is tightest.
        pub memory: ServingMemory,
    }

    /// The distribution of one latency over the requests.
    pub struct Latency {
        /// The mean.
        pub mean_seconds: f64,
        /// The median.
        pub p50_seconds: f64,
        /// Nine in ten requests are this fast.
        pub p90_seconds: f64,
        /// 99 in 100 are.
        pub p99_seconds: f64,
        /// All 101 percentiles, from the fastest request to the slowest.
        pub percentiles_seconds: Vec<f64>,
    }

    /// A latency held against its limit.
    pub struct Limit {
        /// `first_token` or `per_token`.
        pub latency: String,
        #[serde(skip)]
        pub(crate) kind: LatencyKind,
        /// The percentage of requests that must meet it.
        pub percentile: f64,
        /// As given.
        pub limit_seconds: f64,
        /// The latency at that percentile.
        pub seconds: f64,
        /// It is within the limit.
        pub is_met: bool,
    }

    /// How an engine divides one device's memory.
    #[derive(Default, Copy)]
    pub struct ServingMemory {
        /// What the engine's rule lets the device hold, cache included. Unknown capacity limits nothing.
        pub allowed_bytes: Option<u64>,
        /// Everything but the cache: weights, the largest step's activations, the driver's and the runtime's own.
        pub required_bytes: u64,
        /// The weights among that.
        pub weights_bytes: u64,
        /// The driver's and the runtime's own among it.
        #[serde(skip)]
        pub(crate) overhead_bytes: u64,
        /// What is left for keys and values.
        pub cache_bytes: Option<u64>,
        /// The most of it that the load used.
        pub peak_cache_bytes: u64,
        /// The prompt and output of the longest request that the cache holds.
        pub longest_request_tokens: Option<u64>,
    }

    /// The answer of a search for the cheapest way to serve a load.
    #[derive(Default)]
    pub struct ServingPlans {
        /// The version of this layout.
        pub format: FormatVersion,
        /// As the user named it.
        pub model: String,
        /// The load, in words.
        pub load: String,
        /// The deployments that were simulated.
        pub evaluated: u64,
        /// The search was stopped, so a cheaper plan may exist.
        pub interrupted: bool,
        /// Cheapest first. Each is a layout with the fewest replicas that meet the limits.
        pub plans: Vec<ServingPlan>,
        /// The cheapest plan like measured runs, where the first is not, and leads it by less than its interval.
        pub best_measured: Option<ServingPlan>,
        /// The devices on which no layout does.
        pub rejected: Vec<RejectedDevice>,
    }

    /// One way to serve a load.
    pub struct ServingPlan {
        /// The arguments for which `dryfit serving` gives this report.
        pub args: Vec<String>,
        /// What it does and costs.
        pub report: ServingReport,
    }

    /// A device or cluster on which a search found no plan.
    pub struct RejectedDevice {
        /// As it was given to the search.
        pub cluster: String,
        /// Why its best layout fails.
        pub reason: String,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LatencyKind {
    FirstToken,
    PerToken,
    WholeRequest,
}

impl LatencyKind {
    pub const ALL: [Self; 3] = [Self::FirstToken, Self::PerToken, Self::WholeRequest];

    /// In JSON.
    fn key(self) -> &'static str {
        match self {
            Self::FirstToken => "first_token",
            Self::PerToken => "per_token",
            Self::WholeRequest => "whole_request",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::FirstToken => "First token",
            Self::PerToken => "Per token",
            Self::WholeRequest => "Whole request",
        }
    }

    pub fn acronym(self) -> Option<&'static str> {
        match self {
            Self::FirstToken => Some("TTFT"),
            Self::PerToken => Some("TPOT"),
            Self::WholeRequest => None,
        }
    }
}

impl Latency {
    /// From seconds with their weights. Also returns the latency at `percentile`.
    pub(crate) fn of(mut samples: Vec<(f64, f64)>, percentile: f64) -> Option<(Self, f64)> {
        samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let add = |sum: &mut f64, (_, weight): &(f64, f64)| {
            *sum += weight;
            Some(*sum)
        };
        let reached: Vec<f64> = samples.iter().scan(0.0, add).collect();
        let total = *reached.last()?;
        let at = |percentile: f64| {
            samples[reached
                .partition_point(|&weight| weight * 100.0 < total * percentile)
                .min(samples.len() - 1)]
            .0
        };
        let latency = Self {
            mean_seconds: samples.iter().map(|(seconds, weight)| seconds * weight).sum::<f64>() / total,
            p50_seconds: at(50.0),
            p90_seconds: at(90.0),
            p99_seconds: at(99.0),
            percentiles_seconds: (0..=100).map(|percentile| at(percentile.into())).collect(),
        };
        Some((latency, at(percentile)))
    }
}

impl Limit {
    pub(crate) fn new(kind: LatencyKind, percentile: f64, limit_seconds: f64, seconds: f64) -> Self {
        Self {
            latency: kind.key().to_owned(),
            kind,
            percentile,
            limit_seconds,
            seconds,
            is_met: seconds <= limit_seconds,
        }
    }

    /// As in "p90 first token takes 1.2 s, over the limit of 1 s".
    pub(crate) fn describe(&self) -> String {
        let [seconds, limit] = [self.seconds, self.limit_seconds].map(show::seconds);
        let (latency, side) = (
            self.kind.title().to_lowercase(),
            if self.is_met { "within" } else { "over" },
        );
        format!(
            "p{} {latency} is {seconds}, {side} the limit of {limit}",
            self.percentile
        )
    }
}

impl ServingReport {
    pub(crate) fn verdict_line(&self) -> String {
        let told = |is_met: bool| {
            self.limits
                .iter()
                .filter(|limit| limit.is_met == is_met)
                .map(Limit::describe)
                .collect::<Vec<_>>()
                .join("; ")
        };
        let (capacity, memory) = (show::rounded(self.capacity_requests_per_second), &self.memory);
        if !self.fits {
            let [needed, allowed] = [memory.required_bytes, memory.allowed_bytes.unwrap_or(0)].map(show::bytes);
            format!("Does not fit: each device needs {needed} before any KV cache, and the engine may take {allowed}")
        } else if self.overloaded {
            format!("Overloaded: it serves at most {capacity} requests a second, so the queue grows without end")
        } else if !self.meets_limits {
            format!("Misses the limits: {}", told(false))
        } else if self.setting("rate") == "max" {
            format!(
                "Serves at most {} requests a second{}",
                show::rounded(self.requests_per_second),
                match self.limits.is_empty() {
                    true => ", with a queue that settles".to_owned(),
                    false => format!(" within the limits: {}", told(true)),
                }
            )
        } else if self.limits.is_empty() {
            format!(
                "Keeps up: {} requests a second, of at most {capacity}",
                show::rounded(self.requests_per_second)
            )
        } else {
            format!("Meets the limits: {}", told(true))
        }
    }
}
