//! The results of a sweep.

use super::{FormatVersion, Guess, Reach, Report, ServingReport, Swept, records};
use crate::names::distinct;
use crate::units::show;

/// The last few percent of cost take a much larger batch, and are within the error of any estimate.
const NEARLY_AS_CHEAP: f64 = 0.05;

records! {
    /// Every combination of a [`Sweep`](crate::Sweep), or of one shard of it.
    pub struct SweepReport<R = Report> {
        /// The version of this layout.
        pub format: FormatVersion,
        /// What differs between the results: each varied flag, and then any size that was given as `max`.
        pub varied: Vec<String>,
        /// In the whole sweep, over all shards.
        pub combinations: u64,
        /// The sweep was stopped, and has only the combinations that were done by then.
        pub interrupted: bool,
        /// With the last varied flag changing fastest.
        pub results: Vec<SweepResult<R>>,
    }

    /// One combination.
    pub struct SweepResult<R = Report> {
        /// Its place in the whole sweep, from 0.
        pub index: u64,
        /// Its value for each of [`SweepReport::varied`], with `max` replaced by the size that was found.
        pub values: Vec<String>,
        /// The complete arguments of `dryfit run`, or for a server of `dryfit serving`.
        pub args: Vec<String>,
        /// Results of one group, counted from 0, do the same work: they have one model, length and kind of step.
        pub group: u64,
        /// It works, and no other result of its group that does is as good in both time and cost and better in one.
        /// To work, it fits, its stack would start it, and a server meets its limits. Time is the step, or in training
        /// the time for each sample, or a server's time per token. Cost is the rent for each sample or request.
        pub frontier: bool,
        /// Absent when the combination is impossible. It has no fixes.
        pub report: Option<R>,
        /// Why the combination is impossible.
        pub error: Option<String>,
    }
}

impl<R: Swept> SweepResult<R> {
    /// Its report, if it can be recommended.
    pub(crate) fn working(&self) -> Option<&R> {
        self.report.as_ref().filter(|report| report.outcome().works())
    }
}

impl<R: Swept> SweepReport<R> {
    pub(crate) fn reports(&self) -> impl Iterator<Item = &R> {
        self.results.iter().filter_map(|result| result.report.as_ref())
    }

    pub(crate) fn working(&self) -> impl Iterator<Item = &R> {
        self.results.iter().filter_map(SweepResult::working)
    }

    /// Some combination was simulated, and none can be recommended.
    fn has_no_winner(&self) -> bool {
        self.working().next().is_none() && self.reports().next().is_some()
    }

    /// Each reason why some combination is impossible.
    pub(crate) fn errors(&self) -> Vec<&String> {
        distinct(self.results.iter().filter_map(|result| result.error.as_ref()))
    }

    /// Of all results, but for those on evidence, which each row has for itself.
    pub(crate) fn guesses(&self) -> impl Iterator<Item = &Guess> {
        let all = self.reports().flat_map(R::guesses);
        all.filter(|guess| guess.subject != Guess::ABOUT_EVIDENCE)
    }

    /// Those of all results. A sweep of nothing but errors exits with 0, and so says that here.
    pub(crate) fn warnings(&self) -> Vec<String> {
        match (self.reports().next(), self.errors().first()) {
            (None, Some(error)) => vec![format!("no combination could be simulated: {error}")],
            _ => distinct(self.reports().flat_map(R::warnings))
                .into_iter()
                .cloned()
                .collect(),
        }
    }

    fn is_shard(&self) -> bool {
        (self.results.len() as u64) < self.combinations
    }

    /// Its results are each a `noun`, and `summary` says what came of them.
    fn title_of(&self, noun: &str, summary: &str) -> String {
        let [done, all] = [self.results.len() as u64, self.combinations].map(show::grouped);
        let part = if self.is_shard() {
            format!("{done} of ")
        } else {
            String::new()
        };
        let plural = if self.combinations == 1 { "" } else { "s" };
        let end = if self.interrupted { "; stopped early" } else { "" };
        format!("Sweep of {part}{all} {noun}{plural}, {summary}{end}")
    }

    pub(crate) fn frontier_line(&self) -> String {
        let scope = match self.is_shard() {
            true if self.interrupted => " so far",
            true => " in this shard",
            false => "",
        };
        format!("On the frontier: nothing else{scope} does the same work both faster and cheaper.")
    }
}

impl SweepReport<ServingReport> {
    pub(crate) fn title(&self) -> String {
        let serving = show::grouped(self.working().count() as u64);
        self.title_of("server", &format!("with {serving} that can serve the load"))
    }

    /// What the latencies of its table are.
    pub(crate) fn latency_line(&self) -> String {
        let percentiles = distinct(
            self.reports()
                .filter(|report| report.fits)
                .map(|report| report.limited_percentile().to_string()),
        );
        match &percentiles[..] {
            [] => String::new(),
            [percentile] => format!("Latencies are at p{percentile}."),
            _ => "Latencies are at each row's --percentile.".to_owned(),
        }
    }

    /// `None` if some combination can be recommended, or none was simulated.
    pub(crate) fn complaint(&self) -> Option<&'static str> {
        self.has_no_winner().then_some("Nothing serves this load")
    }
}

impl SweepReport {
    pub(crate) fn title(&self) -> String {
        let fitting = show::grouped(self.reports().filter(|report| report.fits).count() as u64);
        self.title_of("combination", &format!("of which {fitting} fit"))
    }

    /// `None` if some combination can be recommended, or none was simulated.
    pub(crate) fn complaint(&self) -> Option<&'static str> {
        self.has_no_winner()
            .then(|| match self.reports().any(|report| report.fits) {
                true => "Nothing that fits would run",
                false => "Nothing fits",
            })
    }

    /// The settings that move a verdict and are the same in every report, and then those that differ although they
    /// were not varied.
    pub(crate) fn shared_settings(&self) -> String {
        let described = |report: &Report| {
            let named = ["model", "cluster"]
                .into_iter()
                .filter_map(|flag| Some(format!("{flag}={}", report.setting(flag)?)));
            named
                .chain(report.settings_line().split(' ').map(str::to_owned))
                .collect::<Vec<_>>()
        };
        let common = |mut kept: Vec<String>, other: Vec<String>| {
            kept.retain(|setting| other.contains(setting));
            kept
        };
        let drifting = ["runtime", "precision", "master-weights", "global-batch"]
            .into_iter()
            .filter_map(|flag| {
                let values = distinct(self.reports().filter_map(|report| report.setting(flag)));
                let text = if values.len() > 3 {
                    "various".to_owned()
                } else {
                    values.join("|")
                };
                (values.len() > 1 && self.varied.iter().all(|varied| varied != flag)).then(|| format!("{flag}={text}"))
            });
        let shared = self.reports().map(described).reduce(common).unwrap_or_default();
        shared.into_iter().chain(drifting).collect::<Vec<_>>().join(" ")
    }

    /// What the rates count.
    pub(crate) fn unit(&self) -> &'static str {
        match distinct(self.reports().map(|report| report.rate().1))[..] {
            [unit] => unit,
            _ => "units",
        }
    }

    /// The cheapest measured result, where `winner` is not measured and leads it by less than its own interval.
    fn measured_rival(&self, winner: &SweepResult) -> Option<&SweepResult> {
        let winner = winner.report.as_ref()?;
        let reach = Reach::of(winner.evidence, winner.dollars_per_million()?, winner.step_high_ratio())?;
        let priced = self.results.iter().filter_map(|result| {
            let report = result.working()?;
            let dollars = report.dollars_per_million()?;
            reach.admits(report.evidence, dollars).then_some((result, dollars))
        });
        priced.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(result, _)| result)
    }

    /// The two ends of the frontier with their titles, where all results do the same work.
    pub(crate) fn extremes(&self) -> Vec<(String, &SweepResult)> {
        if self.results.iter().any(|result| result.group > 0) {
            return Vec::new();
        }
        let frontier = || {
            self.results
                .iter()
                .filter(|result| result.frontier)
                .filter_map(|result| Some((result, result.report.as_ref()?)))
        };
        let fastest_for = |dollars: Option<f64>| {
            let affordable = frontier().filter(|(_, report)| {
                dollars.is_none_or(|most| report.dollars_per_million().is_some_and(|own| own <= most))
            });
            affordable
                .min_by(|a, b| a.1.waiting_seconds().total_cmp(&b.1.waiting_seconds()))
                .map(|(result, _)| result)
        };
        let least = frontier()
            .filter_map(|(_, report)| report.dollars_per_million())
            .reduce(f64::min);
        let (fastest, cheap) = (
            fastest_for(None),
            least.and_then(|least| fastest_for(Some(least * (1.0 + NEARLY_AS_CHEAP)))),
        );
        let near = format!("within {:.0}% of the lowest cost", NEARLY_AS_CHEAP * 100.0);
        let mut ends = match fastest == cheap {
            true => vec![(format!("Fastest, and {near}"), fastest)],
            false => vec![("Fastest".to_owned(), fastest), (format!("Fastest {near}"), cheap)],
        };
        ends.push((
            "Cheapest validated combination".to_owned(),
            cheap.and_then(|own| self.measured_rival(own)),
        ));
        ends.into_iter()
            .filter_map(|(title, result)| Some((title, result?)))
            .collect()
    }
}
