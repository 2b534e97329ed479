//! The best plan that is like measured runs, for when the winner is not.

use super::Search;
use crate::evidence::{Feature, Record};
use crate::planning::Watch;
use crate::report::{Evidence, Objective, RankedPlan, Reach, Report, SearchReport};
use crate::simulator::Simulator;

fn is_measured(plan: &RankedPlan) -> bool {
    plan.report.evidence == Evidence::Measured
}

/// The same search without the kinds of parallelism that no run of the winner's stack had. `None` where that is no
/// narrower, or cannot make a plan measured.
fn narrowed(search: &Search, winner: &Report) -> Option<Search> {
    let mut narrow = search.clone();
    let settings = &mut narrow.base.settings;
    let sizes = [
        (Feature::TensorParallelism, &mut settings.tp),
        (Feature::Pipeline, &mut settings.pp),
        (Feature::ContextParallelism, &mut settings.cp),
    ];
    let mut widest = winner.basis.clone();
    widest.setup.features.extend(sizes.iter().map(|&(feature, _)| feature));
    let novelty = widest.novelty(Record::built_in());
    let mut dropped = 0;
    for (feature, size) in sizes {
        dropped += usize::from(novelty.features.contains(&feature) && *size.get_or_insert(1) == 1);
    }
    (dropped > 0 && dropped == novelty.features.len() && !novelty.has_new_stack).then_some(narrow)
}

impl Simulator {
    /// Where the winner is not measured, and leads it by less than the winner's interval.
    pub(super) fn best_measured_plan(&self, search: &Search, found: &SearchReport) -> Option<RankedPlan> {
        let figure = |report: &Report| match search.objective {
            Objective::Time => Some(report.rate().0.recip()),
            Objective::Cost => report.dollars_per_million(),
        };
        let winner = &found.plans.first().filter(|_| !found.interrupted)?.report;
        let reach = Reach::of(winner.evidence, figure(winner)?, winner.step_high_ratio())?;
        let first_measured = |found: &SearchReport| found.listed().into_iter().find(|plan| is_measured(plan)).cloned();
        let mut plan = first_measured(found).or_else(|| {
            let narrow = narrowed(search, winner)?.exhaustive(false);
            // An error only says that the narrower flags leave no plan.
            first_measured(&self.searcher(&narrow).ok()?.run(&Watch::none()).ok()?)
        })?;
        plan.behind = figure(&plan.report)? / figure(winner)? - 1.0;
        plan.near_tie = plan.behind <= super::searcher::NEAR_TIE;
        reach
            .admits(plan.report.evidence, figure(&plan.report)?)
            .then_some(plan)
    }
}
