//! The answers about a server in words, for the terminal and the page alike.

use super::summary::setting_text;
use super::{Latency, ServingMemory, ServingPlans, ServingReport};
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

    pub(crate) fn layout(&self) -> String {
        let sizes = |flags: &[&str]| {
            let given = self
                .settings(flags, "1")
                .replace("prefill-", "")
                .replace("attention-", "");
            if given.is_empty() { "tp=1".to_owned() } else { given }
        };
        let prompts = self.prefill.as_ref().map(|pool| {
            let own = sizes(&["prefill-tp", "prefill-attention-dp", "prefill-ep"]);
            format!(" + {} x {own} for prompts", show::grouped(pool.replicas))
        });
        sizes(&["tp", "attention-dp", "pp", "ep"]) + &prompts.unwrap_or_default()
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
                format!("prompts can take {prompts} requests/s, and decoding {decoding}; a cache moves in {transfer}"),
            )
        });
        let preempted = (self.preemptions_per_request > 0.0).then(|| {
            (
                "Preempted",
                format!(
                    "{} times for each request, as the cache ran out",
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
        let plural = if self.replicas == 1 { "" } else { "s" };
        let batch = self
            .fits
            .then(|| format!(", with {} sequences in a mean step", show::rounded(self.mean_batch)));
        format!(
            "{} replica{plural} of {}{}",
            show::grouped(self.replicas),
            self.layout(),
            batch.unwrap_or_default()
        )
    }

    pub(crate) fn latencies(&self) -> [(&'static str, Option<&Latency>); 3] {
        [
            ("First token", self.first_token.as_ref().filter(|_| self.generates())),
            ("Per token", self.per_token.as_ref()),
            ("Whole request", self.whole_request.as_ref()),
        ]
    }

    /// The percentile that the limits apply to.
    pub(crate) fn limited_percentile(&self) -> f64 {
        self.limits.first().map_or(90.0, |limit| limit.percentile)
    }

    /// The first token and each further one, at that percentile.
    pub(crate) fn limited_latencies(&self) -> [Option<f64>; 2] {
        [("first_token", &self.first_token), ("per_token", &self.per_token)].map(|(name, latency)| {
            let limited = self
                .limits
                .iter()
                .find(|limit| limit.latency == name)
                .map(|limit| limit.seconds);
            limited.or(latency
                .as_ref()
                .map(|latency| latency.percentiles_seconds[self.limited_percentile().ceil() as usize]))
        })
    }

    pub(crate) fn uncertainty(&self) -> String {
        let (low, high) = (self.step_low_ratio, self.step_high_ratio);
        let (least, most) = (self.first_token_low_ratio, self.first_token_high_ratio);
        let first = self
            .generates()
            .then(|| format!(", and {least:.2} to {most:.2} for the first token"));
        format!(
            "Nine in ten real engines take {low:.2} to {high:.2} times as long for a step{}.",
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
    pub(crate) fn parts(&self) -> [(&'static str, u64); 4] {
        [
            ("weights", self.weights_bytes),
            ("steps and runtime", self.required_bytes - self.weights_bytes),
            ("cache in use", self.peak_cache_bytes),
            (
                "spare cache",
                self.cache_bytes.unwrap_or(0).saturating_sub(self.peak_cache_bytes),
            ),
        ]
    }
}

impl ServingPlans {
    pub(crate) fn measured_line(&self) -> Option<String> {
        let report = &self.best_measured.as_ref()?.report;
        Some(format!(
            "the cheapest validated plan is {} as {} x {}, for {} an hour, which is within the winner's interval",
            report.setting("cluster"),
            report.replicas,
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
            "{} as {} x {}, for {rent} an hour{end}",
            report.setting("cluster"),
            report.replicas,
            report.layout()
        )
    }
}
