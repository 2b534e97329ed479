//! The answers about a server in words, for the terminal and the page alike.

use super::summary::setting_text;
use super::{Latency, ServingMemory, ServingPlans, ServingReport};
use crate::units::show;

const TELLING: [&str; 7] = [
    "runtime",
    "precision",
    "weight-precision",
    "kv-precision",
    "step-tokens",
    "step-sequences",
    "memory-fraction",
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
        Some(self.settings(&["tp", "pp", "ep"], "1"))
            .filter(|sizes| !sizes.is_empty())
            .unwrap_or_else(|| "tp=1".to_owned())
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
            ("First token", self.first_token.as_ref()),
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
        format!("Nine in ten real engines take {low:.2} to {high:.2} times as long for a step.")
    }

    pub(crate) fn latency_note(&self) -> String {
        format!(
            "First token includes queueing. Per token is each request's mean gap after that, other requests' prompts \
             included. {}",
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
