//! The results of a sweep.

use super::{FormatVersion, Report, records};

records! {
    /// Every combination of a [`Sweep`](crate::Sweep), or of one shard of it.
    pub struct SweepReport {
        /// The version of this layout.
        pub format: FormatVersion,
        /// What differs between the results: each varied flag, and then any size that was given as `max`.
        pub varied: Vec<String>,
        /// In the whole sweep, over all shards.
        pub combinations: u64,
        /// With the last varied flag changing fastest.
        pub results: Vec<SweepResult>,
    }

    /// One combination.
    pub struct SweepResult {
        /// Its place in the whole sweep, from 0.
        pub index: u64,
        /// Its value for each of [`SweepReport::varied`], with `max` replaced by the size that was found.
        pub values: Vec<String>,
        /// The complete arguments of `dryfit run`.
        pub args: Vec<String>,
        /// Results of one group, counted from 0, do the same work: they have one model, length and kind of step.
        pub group: u64,
        /// It fits, and no other result of its group that fits is as good in both time and cost and better in one.
        /// Time is the step, or in training the time for each sample. Cost is the rent for each sample.
        pub frontier: bool,
        /// Absent when the combination is impossible. It has no fixes.
        pub report: Option<Report>,
        /// Why the combination is impossible.
        pub error: Option<String>,
    }
}

impl Report {
    /// The work done in a second with its unit: tokens where they are counted, else samples, else steps.
    pub(crate) fn rate(&self) -> (f64, &'static str) {
        match (self.tokens_per_second, self.samples_per_second) {
            (Some(rate), _) => (rate, "tokens"),
            (_, Some(rate)) => (rate, "samples"),
            _ => (1.0 / self.step_seconds.max(f64::MIN_POSITIVE), "steps"),
        }
    }

    /// The rent for a million of the units of [`Self::rate`].
    pub(crate) fn dollars_per_million(&self) -> Option<f64> {
        self.dollars_per_hour.map(|dollars| dollars / 3600.0 / self.rate().0 * 1e6)
    }

    /// What a user waits for: a whole step, or in training, where the batch may differ, one unit of work.
    pub(crate) fn waiting_seconds(&self) -> f64 {
        if self.scenario.get("train") == Some(&true.into()) { 1.0 / self.rate().0 } else { self.step_seconds }
    }
}
