//! The answers about a server in words, for the terminal and the page alike.

use super::phrases::{Figures, known_figures};
use super::summary::setting_text;
use super::{Latency, LatencyKind, Limit, ServingMemory, ServingPlans, ServingReport};
use crate::units::show;

const TELLING: [&str; 10] = [
    "runtime",
    "precision",
    "weight-precision",
    "kv-precision",
    "step-tokens",
    "step-sequences",
    "memory-fraction",
    "speculate",
    "accepted",
    "draft",
];

impl ServingReport {
    pub(crate) fn setting(&self, flag: &str) -> String {
        setting_text(self.scenario.get(flag)).unwrap_or_default()
    }

    /// The flags whose values are neither unset nor `usual`.
    fn settings(&self, flags: &[&str], usual: &str) -> String {
        let given = flags
            .iter()
            .map(|flag| (flag, self.setting(flag)))
            .filter(|(_, value)| !value.is_empty() && value != usual);
        given
            .map(|(flag, value)| format!("{flag}={value}"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub(crate) fn title(&self) -> String {
        format!("Serving {} on {}", self.setting("model"), self.setting("cluster"))
    }

    pub(crate) fn settings_line(&self) -> String {
        self.settings(&TELLING, "")
    }

    /// Each pool, with its number of replicas as `counted` words it.
    fn pools(&self, counted: fn(u64) -> String) -> String {
        let sizes = |flags: &[&str]| {
            let given = self
                .settings(flags, "1")
                .replace("prefill-", "")
                .replace("attention-", "");
            if given.is_empty() { "tp=1".to_owned() } else { given }
        };
        let main = format!(
            "{} {}",
            counted(self.replicas),
            sizes(&["tp", "attention-dp", "pp", "ep"])
        );
        let Some(pool) = &self.prefill else {
            return main;
        };
        let own = sizes(&["prefill-tp", "prefill-attention-dp", "pp", "prefill-ep"]);
        format!("{} {own} prefill + {main} decode", counted(pool.replicas))
    }

    /// As in `6 x tp=2 prefill + 1 x tp=4 decode`.
    pub(crate) fn layout(&self) -> String {
        self.pools(|count| format!("{} x", show::grouped(count)))
    }

    /// The cost of a million output tokens, or of as many requests to a model that generates none.
    pub(crate) fn dollars_per_million(&self) -> (Option<f64>, &'static str) {
        match self.generates() {
            true => (self.dollars_per_million_output_tokens, "a million output tokens"),
            false => (self.dollars_per_million_requests, "a million requests"),
        }
    }

    /// The headline figures besides the latencies, by subject.
    pub(crate) fn figures(&self) -> [(&'static str, Figures); 3] {
        let (rate, capacity) = (self.requests_per_second, self.capacity_requests_per_second);
        let tokens = self.generates().then(|| show::count(self.output_tokens_per_second));
        let rates = known_figures([
            (Some(show::rounded(rate)), "requests/s"),
            (Some(format!("{:.0}%", 100.0 * rate / capacity)), "of capacity"),
            (tokens, "output tokens/s"),
        ]);
        let (million, unit) = self.dollars_per_million();
        let cost = known_figures([
            (self.dollars_per_hour.map(show::dollars), "an hour"),
            (million.map(show::dollars), unit),
            (
                self.dollars_per_million_tokens.map(show::dollars),
                "counting prompt tokens too",
            ),
        ]);
        let interval = million.filter(|_| self.cost_high_ratio > 1.0).map(|dollars| {
            let ends = [self.cost_low_ratio, self.cost_high_ratio].map(|ratio| show::dollars(dollars * ratio));
            ends.join(" to ")
        });
        [
            ("Rate", rates),
            ("Cost", cost),
            ("90% within", known_figures([(interval, unit)])),
        ]
    }

    /// Further facts about the fleet, each under its name.
    pub(crate) fn fleet_facts(&self) -> Vec<(&'static str, String)> {
        let hits = self.cache_hit_rate.map(|rate| {
            (
                "Reuse",
                format!(
                    "{} of the prompts' tokens are cached, with router={}",
                    show::percent(rate),
                    self.setting("router")
                ),
            )
        });
        let pools = self.prefill.as_ref().map(|pool| {
            let [prompts, decoding] = [
                pool.capacity_requests_per_second,
                pool.decoding_capacity_requests_per_second,
            ]
            .map(show::rounded);
            let transfer = show::seconds(pool.transfer_seconds);
            (
                "Pools",
                format!("prefill can take {prompts} requests/s, and decode {decoding}; a KV cache moves in {transfer}"),
            )
        });
        let preempted = (self.preemptions_per_request > 0.0).then(|| {
            (
                "Preempted",
                format!(
                    "{} times for each request, as the KV cache ran out",
                    show::rounded(self.preemptions_per_request)
                ),
            )
        });
        [hits, pools, preempted].into_iter().flatten().collect()
    }

    /// The model generates tokens, and does not only answer with one pass.
    pub(crate) fn generates(&self) -> bool {
        !self.setting("output").is_empty()
    }

    pub(crate) fn layout_line(&self) -> String {
        let batch = self
            .fits
            .then(|| format!(", with {} sequences in a mean step", show::rounded(self.mean_batch)));
        let counted = |count| {
            format!(
                "{} replica{} of",
                show::grouped(count),
                if count == 1 { "" } else { "s" }
            )
        };
        self.pools(counted) + &batch.unwrap_or_default()
    }

    fn latency(&self, kind: LatencyKind) -> Option<&Latency> {
        match kind {
            LatencyKind::FirstToken => self.first_token.as_ref(),
            LatencyKind::PerToken => self.per_token.as_ref(),
            LatencyKind::WholeRequest => self.whole_request.as_ref(),
        }
    }

    /// The latencies that this model has. In an overload those that include queueing are `None`: they only tell how long
    /// the simulation ran.
    pub(crate) fn settled_latencies(&self) -> impl Iterator<Item = (LatencyKind, Option<&Latency>)> {
        let kinds = LatencyKind::ALL.into_iter();
        kinds
            .filter(|&kind| self.generates() || kind == LatencyKind::WholeRequest)
            .filter_map(|kind| {
                let is_settled = !self.overloaded || kind == LatencyKind::PerToken;
                Some((kind, is_settled.then_some(self.latency(kind)?)))
            })
    }

    /// Where a request is one pass, the limit on its first token is one on all of it.
    pub(crate) fn limit_on(&self, kind: LatencyKind) -> Option<&Limit> {
        let is_whole = kind == LatencyKind::WholeRequest && !self.generates();
        self.limits.iter().find(|limit| limit.kind == kind || is_whole)
    }

    /// The percentile that the limits apply to.
    pub(crate) fn limited_percentile(&self) -> f64 {
        self.limits.first().map_or(90.0, |limit| limit.percentile)
    }

    /// The first token and each further one, at that percentile.
    pub(crate) fn limited_latencies(&self) -> [Option<f64>; 2] {
        [LatencyKind::FirstToken, LatencyKind::PerToken].map(|kind| {
            self.limit_on(kind).map(|limit| limit.seconds).or(self
                .latency(kind)
                .map(|latency| latency.percentiles_seconds[self.limited_percentile().ceil() as usize]))
        })
    }

    pub(crate) fn uncertainty(&self) -> String {
        let (low, high) = (self.step_low_ratio, self.step_high_ratio);
        let (least, most) = (self.first_token_low_ratio, self.first_token_high_ratio);
        let first = self
            .generates()
            .then(|| format!(", and {least:.2} to {most:.2} times the predicted TTFT"));
        format!(
            "Nine in ten real engines take {low:.2} to {high:.2} times the predicted time for a step{}.",
            first.unwrap_or_default()
        )
    }

    pub(crate) fn latency_note(&self) -> String {
        if !self.generates() {
            return format!("A request's time includes queueing. {}", self.uncertainty());
        }
        format!(
            "First token (TTFT) includes queueing. Per token (TPOT) is each request's mean gap after that, other \
             requests' prompts included. {}",
            self.uncertainty()
        )
    }
}

impl ServingMemory {
    /// Each with a key and its name.
    pub(crate) fn parts(&self) -> [(&'static str, &'static str, u64); 5] {
        let step = self
            .required_bytes
            .saturating_sub(self.weights_bytes + self.overhead_bytes);
        let spare = self.cache_bytes.unwrap_or(0).saturating_sub(self.peak_cache_bytes);
        [
            ("weights", "weights", self.weights_bytes),
            ("activations", "largest step", step),
            ("allocator", "driver and runtime", self.overhead_bytes),
            ("kv_cache", "KV cache in use", self.peak_cache_bytes),
            ("mist", "spare KV cache", spare),
        ]
    }
}

impl ServingPlans {
    pub(crate) fn measured_line(&self) -> Option<String> {
        let report = &self.best_measured.as_ref()?.report;
        Some(format!(
            "the cheapest validated plan is {} as {}, for {} an hour, which is within the winner's interval",
            report.setting("cluster"),
            report.layout(),
            show::dollars(report.dollars_per_hour?)
        ))
    }

    pub(crate) fn verdict_line(&self) -> String {
        let Some(report) = self.plans.first().map(|plan| &plan.report) else {
            return match self.interrupted {
                true => "Stopped before any plan was found".to_owned(),
                false => "No plan serves this load within the limits".to_owned(),
            };
        };
        let rent = show::dollars(report.dollars_per_hour.unwrap_or(0.0));
        let end = if self.interrupted {
            "; stopped early, so a cheaper one may exist"
        } else {
            ""
        };
        format!(
            "{} as {}, for {rent} an hour{end}",
            report.setting("cluster"),
            report.layout()
        )
    }
}
