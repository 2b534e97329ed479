//! The `[check]` table of a scenario file.

use serde::Deserialize;

use crate::error::{Result, bail, ensure};
use crate::planning::diff::{Snapshot, Tolerances, figures};
use crate::units::{ByteSize, Duration, Share};

const DEFAULT_TOLERANCE: Share = Share(0.05);

/// Tolerances and limits for `dryfit check`.
#[derive(Debug, Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    tolerance: Option<Share>,
    time_tolerance: Option<Share>,
    memory_tolerance: Option<Share>,
    must_fit: Option<bool>,
    max_step: Option<Duration>,
    max_first_token: Option<Duration>,
    max_per_token: Option<Duration>,
    max_memory: Option<ByteSize>,
    max_peak: Option<ByteSize>,
    max_weights: Option<ByteSize>,
    max_dollars_per_step: Option<f64>,
    min_samples_per_second: Option<f64>,
    min_tokens_per_second: Option<f64>,
}

impl Rules {
    /// The command line's `given` overrides the file.
    pub fn tolerances(&self, given: Option<Share>) -> Tolerances {
        let of = |own: Option<Share>| given.or(own).or(self.tolerance).unwrap_or(DEFAULT_TOLERANCE).0;
        Tolerances {
            time: of(self.time_tolerance),
            memory: of(self.memory_tolerance),
        }
    }

    pub fn must_fit(&self) -> bool {
        self.must_fit.unwrap_or(true)
    }

    /// A sentence for each limit that is missed. A limit on a figure that the run lacks is an error.
    pub fn missed(&self, snapshot: &Snapshot) -> Result<Vec<String>> {
        let seconds = |limit: Option<Duration>| limit.map(|limit| limit.0.seconds());
        let bytes = |limit: Option<ByteSize>| limit.map(|limit| limit.0 as f64);
        let limits = [
            ("max_step", seconds(self.max_step), figures::STEP),
            ("max_first_token", seconds(self.max_first_token), figures::FIRST_TOKEN),
            ("max_per_token", seconds(self.max_per_token), figures::PER_TOKEN),
            ("max_memory", bytes(self.max_memory), figures::MEMORY),
            ("max_peak", bytes(self.max_peak), figures::PEAK),
            ("max_weights", bytes(self.max_weights), figures::WEIGHTS),
            ("max_dollars_per_step", self.max_dollars_per_step, figures::COST),
            ("min_samples_per_second", self.min_samples_per_second, figures::SAMPLES),
            ("min_tokens_per_second", self.min_tokens_per_second, figures::TOKENS),
        ];
        let mut missed = Vec::new();
        for (key, limit, figure) in limits
            .into_iter()
            .filter_map(|(key, limit, figure)| Some((key, limit?, figure)))
        {
            ensure!(limit >= 0.0, "`{key}` cannot be negative");
            let Some(value) = (figure.read)(snapshot) else {
                bail!(
                    "`{key}` is set, but this scenario has no {}",
                    figure.name,
                    help("drop the limit")
                );
            };
            let (is_missed, side) = if figure.more_is_better {
                (value < limit, "under")
            } else {
                (value > limit, "over")
            };
            let [value, limit] = [value, limit].map(figure.unit);
            missed.extend(
                is_missed.then(|| format!("the {} is {value}, {side} the limit of {limit} ({key})", figure.name)),
            );
        }
        Ok(missed)
    }
}
