//! The flags of a server that `run` does not have.

use super::load::MOST_REQUESTS;
use super::router::Routing;
use crate::error::{Result, ensure};
use crate::names::choice;
use crate::report::LatencyKind;
use crate::scenario::{FlagValue, Spelled, settings};
use crate::units::{Duration, Share, show};

const DEFAULT_PERCENTILE: f64 = 90.0;
/// Each turn looks up all those before it, so the time to simulate grows with their square.
const MOST_TURNS: u64 = 200;
const MOST_DRAFTS: u64 = 32;
const MOST_ATTENTION_REPLICAS: u64 = 4096;

choice! {
    pub enum Pattern as "kind of arrivals" {
        Poisson = "poisson",
        Even = "even",
        Burst = "burst",
    }
}

impl Spelled for Pattern {}
impl Spelled for Routing {}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rate {
    PerSecond(f64),
    /// That meets the limits.
    Highest,
}

impl FlagValue for Rate {
    fn parse(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("max") {
            Ok(Self::Highest)
        } else {
            f64::parse(text).map(Self::PerSecond)
        }
    }

    fn text(&self) -> String {
        if let Self::PerSecond(rate) = self {
            rate.text()
        } else {
            "max".to_owned()
        }
    }

    fn json(&self) -> serde_json::Value {
        if let Self::PerSecond(rate) = self {
            rate.json()
        } else {
            self.text().into()
        }
    }
}

settings! {
    pub struct Options {
        "Load" {
            /// Clients that each send a request as soon as their last one ends
            concurrency = "concurrency" "N": Option<u64>,
            /// Requests a second; `max` finds the most that meet the limits
            rate = "rate" "PER_SECOND": Option<Rate>,
            /// poisson, even, or a burst of --count requests at once [default: poisson]
            arrivals = "arrivals" "KIND": Option<Pattern>,
            /// A table of `arrival_seconds,prompt,output`, or an Azure, BurstGPT or Mooncake trace
            requests = "requests" "FILE": Option<String> [work],
            /// Draw each length evenly from this far below to this far above the given one [default: 0%]
            length_spread = "length-spread" "SHARE": Option<Share> [work],
            /// Requests to simulate on each replica [default: 10 for each client; 2,000 or more at a rate]
            count = "count" "N": Option<u64>,
            /// The random seed for the arrivals and the lengths [default: 0]
            seed = "seed" "N": Option<u64>,
        }
        "Shared text" {
            /// Each prompt starts with this many tokens that others have too
            shared_prefix = "shared-prefix" "N": Option<u64> [work],
            /// How many different prefixes there are [default: 1]
            prefix_groups = "prefix-groups" "N": Option<u64> [work],
            /// Only this many whole prompts occur, again and again
            distinct_prompts = "distinct-prompts" "N": Option<u64> [work],
            /// Requests in a conversation. Each repeats all that was said, and adds a prompt less its prefix
            turns = "turns" "N": Option<u64> [work],
            /// The mean pause before each further turn, as in 5s [default: 0s]
            think_time = "think-time" "TIME": Option<Duration> [work],
            /// Whether the engine reuses the cache of shared text [default: the runtime's]
            prefix_caching = "prefix-caching" "true|false": Option<bool>,
        }
        "Limits" {
            /// The longest wait for a first token (TTFT), queueing included, as in 1s
            first_token_limit = "first-token-limit" "TIME": Option<Duration>,
            /// The longest mean gap between a request's further tokens (TPOT), as in 50ms
            per_token_limit = "per-token-limit" "TIME": Option<Duration>,
            /// The percentage of requests that must meet each limit [default: 90]
            percentile = "percentile" "P": Option<f64> [work],
        }
        "Fleet" {
            /// How requests are spread over replicas: round-robin, random, load or prefix [default: round-robin]
            router = "router" "NAME": Option<Routing>,
            /// Data-parallel attention: groups of --tp devices that step together as one replica [default: --ep over --tp, or 1]
            attention_dp = "attention-dp" "N": Option<u64>,
            /// Disaggregated serving: replicas that only run prefill. The other devices decode
            prefill_replicas = "prefill-replicas" "N": Option<u64>,
            /// Tensor-parallel size of the prefill replicas [default: --tp]
            prefill_tp = "prefill-tp" "N": Option<u64>,
            /// Data-parallel attention of the prefill replicas [default: --prefill-ep over --prefill-tp, or 1]
            prefill_attention_dp = "prefill-attention-dp" "N": Option<u64>,
            /// Expert-parallel size of the prefill replicas [default: 1]
            prefill_ep = "prefill-ep" "N": Option<u64>,
            /// Separate devices for the prefill replicas, besides --cluster
            prefill_cluster = "prefill-cluster" "SPEC": Option<String>,
        }
        "Speculation" {
            /// Speculative decoding: draft tokens in each step, from the model's MTP layers or from --draft
            speculate = "speculate" "K": Option<u64>,
            /// The mean acceptance length: tokens that a step yields, the bonus token included [default: a guess]
            accepted = "accepted" "N": Option<f64>,
            /// A small draft model for speculative decoding
            draft = "draft" "MODEL": Option<String>,
        }
    }
}

impl Options {
    /// Those that mean something for a model that generates nothing.
    pub const FOR_ANY_MODEL: &[&str] = &[
        "concurrency",
        "rate",
        "arrivals",
        "requests",
        "count",
        "seed",
        "first-token-limit",
        "percentile",
        "router",
    ];

    pub fn percentile(&self) -> f64 {
        self.percentile.unwrap_or(DEFAULT_PERCENTILE)
    }

    /// Those that are given, in seconds.
    pub fn limits(&self) -> impl Iterator<Item = (LatencyKind, f64)> {
        let limits = [
            (LatencyKind::FirstToken, self.first_token_limit),
            (LatencyKind::PerToken, self.per_token_limit),
        ];
        limits
            .into_iter()
            .filter_map(|(kind, limit)| Some((kind, limit?.0.seconds())))
    }

    pub fn think_seconds(&self) -> f64 {
        self.think_time.map_or(0.0, |time| time.0.seconds())
    }

    pub fn routing(&self) -> Routing {
        self.router.unwrap_or(Routing::RoundRobin)
    }

    pub fn has_limits(&self) -> bool {
        self.first_token_limit.or(self.per_token_limit).is_some()
    }

    /// Its arrivals or its lengths are drawn. Other loads may be random in less plain ways.
    pub fn is_surely_random(&self) -> bool {
        let is_poisson = self.rate.is_some() && self.arrivals.is_none_or(|pattern| pattern == Pattern::Poisson);
        is_poisson || self.length_spread.is_some_and(|share| share.0 > 0.0)
    }

    pub fn splits_pools(&self) -> bool {
        self.prefill_replicas.is_some() || self.prefill_cluster.is_some()
    }

    /// Refuses values that mean nothing, whatever the model.
    pub fn check(&self) -> Result<()> {
        let percentile = self.percentile();
        ensure!(
            (1.0..=100.0).contains(&percentile),
            "--percentile is {percentile}",
            help("give a number from 1 to 100, as in 90 or 99.9")
        );
        for (flag, count, most) in [
            ("count", self.count, MOST_REQUESTS),
            ("prefix-groups", self.prefix_groups, 1 << 30),
            ("distinct-prompts", self.distinct_prompts, 1 << 30),
            ("turns", self.turns, MOST_TURNS),
            ("attention-dp", self.attention_dp, MOST_ATTENTION_REPLICAS),
            ("prefill-replicas", self.prefill_replicas, 1 << 24),
            ("prefill-tp", self.prefill_tp, 1 << 24),
            (
                "prefill-attention-dp",
                self.prefill_attention_dp,
                MOST_ATTENTION_REPLICAS,
            ),
            ("prefill-ep", self.prefill_ep, 1 << 24),
            ("speculate", self.speculate, MOST_DRAFTS),
        ] {
            ensure!(
                count.is_none_or(|count| (1..=most).contains(&count)),
                "--{flag} is out of range",
                help("give from 1 to {}", show::grouped(most))
            );
        }
        let prefill_layout = self.prefill_tp.or(self.prefill_attention_dp).or(self.prefill_ep);
        ensure!(
            prefill_layout.is_none() || self.splits_pools(),
            "there is no prefill pool to lay out",
            help("add --prefill-replicas N or --prefill-cluster SPEC")
        );
        let Some(drafts) = self.speculate else {
            ensure!(
                self.accepted.is_none() && self.draft.is_none(),
                "--accepted and --draft are for speculation",
                help("add --speculate K")
            );
            return Ok(());
        };
        ensure!(
            self.accepted
                .is_none_or(|tokens| (1.0..=drafts as f64 + 1.0).contains(&tokens)),
            "a step with {drafts} drafts yields from 1 to {} tokens",
            drafts + 1,
            help("give --accepted as tokens for each step, not as a share")
        );
        Ok(())
    }

    /// About the flags that have no effect. `decodes` says that some request has a second token.
    pub fn warnings(&self, decodes: bool) -> impl Iterator<Item = String> {
        let idle = [
            (
                "prefix-groups",
                self.prefix_groups.is_some() && self.shared_prefix.unwrap_or(0) == 0,
                "without --shared-prefix",
            ),
            (
                "think-time",
                self.think_time.is_some() && self.turns <= Some(1),
                "without --turns",
            ),
            (
                "rate",
                self.rate.is_some() && self.arrivals == Some(Pattern::Burst),
                "on a burst",
            ),
            (
                "per-token-limit",
                self.per_token_limit.is_some() && !decodes,
                "on outputs of one token; use --first-token-limit",
            ),
        ];
        idle.into_iter()
            .filter(|&(_, is_idle, _)| is_idle)
            .map(|(flag, _, why)| format!("--{flag} has no effect {why}"))
    }
}
