//! The answer of a search for the best plan.

use super::{FormatVersion, RejectedDevice, Report, records};
use crate::names::choice;
use crate::units::show;

choice! {
    /// What a search ranks plans by.
    pub enum Objective as "objective" {
        /// The length of a step.
        Time = "time",
        /// The rent for a step.
        Cost = "cost" | "dollars",
    }
}

records! {
    /// The best plans, and how they were found.
    pub struct SearchReport {
        /// The version of this layout.
        pub format: FormatVersion,
        /// What the plans are ranked by.
        pub objective: Objective,
        /// No global batch was given, so the plans are ranked by time or rent for each sample.
        pub per_sample: bool,
        /// The share of each device's memory that every listed plan leaves free.
        pub memory_margin: f64,
        /// The plans that can be built.
        pub candidates: u64,
        /// Those whose step was simulated. Bounds on time and memory ruled out the others.
        pub evaluated: u64,
        /// The search was stopped, so a better plan may exist.
        pub interrupted: bool,
        /// When no plan has room: the one that comes nearest.
        pub nearest: Option<NearestPlan>,
        /// Best first.
        pub plans: Vec<RankedPlan>,
        /// The best that is like measured runs, where the winner is not, and leads it by less than its own interval.
        pub best_measured: Option<RankedPlan>,
        /// The best plan of each cluster that has none among those.
        pub other_clusters: Vec<RankedPlan>,
        /// Of several clusters, those on which no plan fits.
        pub rejected: Vec<RejectedDevice>,
    }

    /// A plan that fits.
    pub struct RankedPlan {
        /// The complete arguments of `dryfit run`.
        pub args: Vec<String>,
        /// By what share it is worse than the best.
        pub behind: f64,
        /// It is within 3% of the best, which is closer than predictions can tell apart.
        pub near_tie: bool,
        /// Its figures.
        pub report: Report,
    }

    /// The plan that needs the least of its devices' memory.
    pub struct NearestPlan {
        /// The complete arguments of `dryfit run`.
        pub args: Vec<String>,
        /// What its fullest device requires at least.
        pub required_bytes: u64,
        /// What that device has.
        pub capacity_bytes: Option<u64>,
    }
}

impl SearchReport {
    /// The plans to show, best first.
    pub(crate) fn listed(&self) -> Vec<&RankedPlan> {
        self.plans.iter().chain(&self.other_clusters).collect()
    }

    pub(crate) fn verdict_line(&self) -> String {
        let Some(RankedPlan { report, .. }) = self.plans.first() else {
            if self.interrupted {
                return "The search was stopped before it found a plan".to_owned();
            }
            return format!(
                "No plan fits with {} of memory to spare",
                show::percent(self.memory_margin)
            );
        };
        let step = show::seconds(report.step_seconds);
        let word = if self.objective == Objective::Time {
            "Fastest"
        } else {
            "Cheapest"
        };
        let rent = report
            .dollars_per_step
            .map(|dollars| format!(" and {}", show::dollars(dollars)))
            .unwrap_or_default();
        let caution = report
            .close_call_line()
            .map(|line| format!(". {line}"))
            .unwrap_or_default();
        format!("{word}: {step}{rent} a step ({}){caution}", report.interval_line())
    }

    /// With the plan that it is about.
    pub(crate) fn measured_line(&self) -> Option<(String, &RankedPlan)> {
        let plan = self.best_measured.as_ref()?;
        let (layout, behind) = (plan.layout(), show::percent(plan.behind));
        let line = format!(
            "the best validated plan is {layout}; it is {behind} behind, which is within the winner's interval"
        );
        Some((line, plan))
    }

    /// Explains the words that the listed plans' layouts have.
    pub(crate) fn legend(&self) -> String {
        let mut terms: Vec<Term> = self.listed().into_iter().flat_map(RankedPlan::terms).collect();
        terms.sort_by_key(|term| term.place);
        let sentences = terms.iter().map(|term| format!("{}: {}.", term.name, term.meaning));
        crate::names::distinct(sentences).join(" ")
    }

    /// How the plans were found, by subject.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let [candidates, evaluated] = [self.candidates, self.evaluated].map(show::grouped);
        let rest = if self.interrupted {
            "; stopped early, so a better one may exist"
        } else if self.evaluated < self.candidates {
            "; bounds rule out the others"
        } else {
            ""
        };
        let mut facts = vec![(
            "Searched",
            format!("{candidates} plans, of which {evaluated} were simulated{rest}"),
        )];
        facts.extend(
            self.rejected
                .iter()
                .map(|unfit| ("Ruled out", format!("{}: {}", unfit.cluster, unfit.reason))),
        );
        facts.extend(
            self.plans
                .first()
                .map(|best| ("Evidence", best.report.basis.evidence_line())),
        );
        if !self.plans.is_empty() {
            facts.push((
                "Margin",
                format!("each plan leaves {} of memory free", show::percent(self.memory_margin)),
            ));
            let ranked = format!("by {} for each sample, as no --global-batch is given", self.objective);
            facts.extend(self.per_sample.then_some(("Ranked", ranked)));
        }
        facts
    }
}

impl NearestPlan {
    pub(crate) fn line(&self) -> String {
        let room = self
            .capacity_bytes
            .map(|bytes| format!(" of {}", show::bytes(bytes)))
            .unwrap_or_default();
        let needs = show::bytes(self.required_bytes);
        format!("needs at least {needs}{room}; use more or larger devices, or a shorter --seq")
    }
}

/// One word of a plan's layout: a name, and any size after it.
struct Term {
    /// Among all words that a layout may have.
    place: usize,
    name: String,
    size: String,
    meaning: &'static str,
}

impl RankedPlan {
    fn terms(&self) -> Vec<Term> {
        let report = &self.report;
        let unless = |flag, usual: &[&str]| report.setting(flag).filter(|value| !usual.contains(&value.as_str()));
        let sized = |name: &str, size: Option<String>| size.map(|size| (name.to_owned(), size));
        let bare = |name: Option<String>| name.map(|name| (name, String::new()));
        let replicas = Some(report.replicas()).filter(|&count| count > 1);
        let batch = if report.is_training {
            "micro-batch size"
        } else {
            "batch size of each replica"
        };
        let terms = [
            (sized("dp", replicas.map(|count| count.to_string())), "data parallelism"),
            (sized("tp", unless("tp", &["1"])), "tensor parallelism"),
            (sized("pp", unless("pp", &["1"])), "pipeline parallelism"),
            (sized("v", unless("virtual-stages", &["1"])), "virtual stages"),
            (sized("cp", unless("cp", &["1"])), "context parallelism"),
            (sized("ep", unless("ep", &["1"])), "expert parallelism"),
            (sized("b", report.setting("batch")), batch),
            (sized("z", unless("zero", &["0"])), "ZeRO stage"),
            (sized("g", report.setting("shard-group")), "devices in a shard group"),
            (bare(unless("schedule", &["1f1b", "interleaved"])), "pipeline schedule"),
            (
                bare(unless("sequence-parallel", &["false"]).map(|_| "sp".to_owned())),
                "sequence parallelism",
            ),
            (bare(unless("recompute", &["none"])), "activation checkpointing"),
        ];
        let given = terms.into_iter().enumerate().filter_map(|(place, (words, meaning))| {
            words.map(|(name, size)| Term {
                place,
                name,
                size,
                meaning,
            })
        });
        given.collect()
    }

    /// The choices that tell it from other plans, as in `tp8 pp4 b2`.
    pub(crate) fn layout(&self) -> String {
        let words: Vec<String> = self.terms().into_iter().map(|term| term.name + &term.size).collect();
        words.join(" ")
    }
}
