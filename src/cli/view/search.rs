//! The best plans of a search.

use super::{Align, BAD, GOOD, Page, Table, command_line};
use crate::report::{Objective, RankedPlan, SearchReport};
use crate::units::show;

const LEGEND: &str = "dp, tp, pp, cp, ep: data, tensor, pipeline, context and expert parallelism. v: virtual stages. b: micro-batch. \
    z: ZeRO. sp: sequence parallelism. full, selective: recomputation.";

pub fn search(found: &SearchReport) -> String {
    let mut page = Page::default();
    let margin = show::percent(found.memory_margin);
    if let Some(best) = found.plans.first() {
        describe_best(&mut page, best, found.objective);
    } else {
        page.headline(BAD, &format!("No plan fits with {margin} of memory to spare"));
    }
    if let Some(nearest) = &found.nearest {
        let room = nearest.capacity_bytes.map(|bytes| format!(" of {}", show::bytes(bytes))).unwrap_or_default();
        page.fact(
            "Nearest",
            &format!(
                "needs at least {}{room}; use more or larger devices, or a shorter --seq",
                show::bytes(nearest.required_bytes)
            ),
        );
        page.command(&command_line("run", &nearest.args));
    }
    let [candidates, evaluated] = [found.candidates, found.evaluated].map(show::grouped);
    let rest = if found.interrupted {
        "; stopped early, so a better one may exist"
    } else if found.evaluated < found.candidates {
        "; bounds rule out the others"
    } else {
        ""
    };
    page.fact("Searched", &format!("{candidates} plans, of which {evaluated} were simulated{rest}"));
    let Some(best) = found.plans.first() else { return page.finish() };
    page.fact("Margin", &format!("each plan leaves {margin} of memory free"));
    if found.per_sample {
        page.fact("Ranked", &format!("by {} for each sample, as no --global-batch is given", found.objective));
    }
    page.table(table(&found.plans));
    let ties = if found.plans.iter().any(|plan| plan.near_tie) {
        "~: a near tie, within 3% of the best; measure to choose. "
    } else {
        ""
    };
    page.note(&format!("{ties}{LEGEND}"));
    page.guesses(&best.report.guesses);
    page.finish()
}

fn describe_best(page: &mut Page, best: &RankedPlan, objective: Objective) {
    let report = &best.report;
    let [step, low, high] = [report.step_seconds, report.step_low_seconds, report.step_high_seconds].map(show::seconds);
    page.title(&report.title());
    let word = if objective == Objective::Time { "Fastest" } else { "Cheapest" };
    let rent = report.dollars_per_step.map(|dollars| format!(" and {}", show::dollars(dollars))).unwrap_or_default();
    page.headline(GOOD, &format!("{word}: {step}{rent} a step (90% within {low} to {high})"));
    page.command(&command_line("run", &best.args));
    if let Some(budget) = &report.budget {
        let rent = budget.dollars.map(|dollars| format!(", {}", show::dollars(dollars))).unwrap_or_default();
        page.fact("Whole run", &format!("{} days{rent}", show::rounded(budget.days)));
    }
}

fn table(plans: &[RankedPlan]) -> Table {
    let cluster = |plan: &RankedPlan| plan.report.setting("cluster").unwrap_or_default();
    let has_several = plans.iter().any(|plan| cluster(plan) != cluster(&plans[0]));
    let figures = ["Step", "Cost", "MFU", "Memory", "Behind"].map(|title| (title, Align::Right));
    let columns: Vec<_> = has_several
        .then_some(("Cluster", Align::Name))
        .into_iter()
        .chain([("Plan", Align::Left)])
        .chain(figures)
        .collect();
    let mut table = Table::new(&columns);
    for (place, plan) in plans.iter().enumerate() {
        let report = &plan.report;
        let cells = [
            Some(plan.layout()),
            Some(show::seconds(report.step_seconds)),
            report.dollars_per_step.map(show::dollars),
            report.utilization.map(show::percent),
            report.fullest_device().map(|device| show::bytes(device.required_bytes)),
            (place > 0).then(|| format!("{}{}", if plan.near_tie { "~" } else { "" }, show::percent(plan.behind))),
        ];
        table.row(has_several.then(|| cluster(plan)).into_iter().chain(cells.map(Option::unwrap_or_default)));
    }
    table
}
