//! The best plans of a search.

use super::{Align, BAD, GOOD, Page, Table, command_line, launch};
use crate::report::{Evidence, RankedPlan, SearchReport};
use crate::units::show;

pub fn search(found: &SearchReport) -> String {
    let mut page = Page::default();
    match found.plans.first() {
        Some(best) => describe_best(&mut page, best, &found.verdict_line()),
        None => page.headline(BAD, &found.verdict_line()),
    }
    if let Some((line, plan)) = found.measured_line() {
        page.fact("Validated", &line);
        page.command(&command_line("run", &plan.args));
    }
    if let Some(nearest) = &found.nearest {
        page.fact("Nearest", &nearest.line());
        page.command(&command_line("run", &nearest.args));
    }
    found.facts().iter().for_each(|(label, text)| page.fact(label, text));
    let Some(best) = found.plans.first() else {
        return page.finish();
    };
    page.table(table(&found.listed()));
    let ties = if found.listed().iter().any(|plan| plan.near_tie) {
        "~: a near tie, within 3% of the best; measure to choose. "
    } else {
        ""
    };
    let has_close_call = found.listed().iter().any(|plan| plan.report.close_call);
    let close = if has_close_call {
        "!: a close call, which may not fit; --margin keeps more free. "
    } else {
        ""
    };
    page.note(&format!("{ties}{close}{}", found.legend()));
    page.guesses(&best.report.guesses);
    launch::section(&mut page, best.report.launch.as_ref());
    page.finish()
}

fn describe_best(page: &mut Page, best: &RankedPlan, verdict: &str) {
    let report = &best.report;
    page.title(&report.title());
    page.headline(GOOD, verdict);
    page.command(&command_line("run", &best.args));
    if let Some(line) = report.layout_line() {
        page.fact("Layout", &line);
    }
    if let Some(budget) = &report.budget {
        let rent = budget
            .dollars
            .map(|dollars| format!(", {}", show::dollars(dollars)))
            .unwrap_or_default();
        page.fact("Whole run", &format!("{} days{rent}", show::rounded(budget.days)));
    }
}

fn table(plans: &[&RankedPlan]) -> Table {
    let cluster = |plan: &RankedPlan| plan.report.setting("cluster").unwrap_or_default();
    let has_several = plans.iter().any(|plan| cluster(plan) != cluster(plans[0]));
    let rate = match plans[0].report.rate().1 {
        "tokens" => "Tokens/s",
        "samples" => "Samples/s",
        _ => "Steps/s",
    };
    let figures = ["Step", rate, "Cost", "MFU", "Memory", "Behind"].map(|title| (title, Align::Right));
    let columns: Vec<_> = has_several
        .then_some(("Cluster", Align::Left))
        .into_iter()
        .chain([("Plan", Align::Left)])
        .chain(figures)
        .chain([(Evidence::COLUMN, Align::Left)])
        .collect();
    let mut table = Table::new(&columns);
    for (place, plan) in plans.iter().enumerate() {
        let report = &plan.report;
        let cells = [
            Some(plan.layout()),
            Some(show::seconds(report.step_seconds)),
            Some(show::count(report.rate().0)),
            report.dollars_per_step.map(show::dollars),
            report.utilization.map(show::percent),
            report.fullest_device().map(|device| {
                format!(
                    "{}{}",
                    if report.close_call { "!" } else { "" },
                    show::bytes(device.required_bytes)
                )
            }),
            (place > 0).then(|| format!("{}{}", if plan.near_tie { "~" } else { "" }, show::percent(plan.behind))),
            Some(report.evidence.cell().to_owned()),
        ];
        table.row(
            has_several
                .then(|| cluster(plan))
                .into_iter()
                .chain(cells.map(Option::unwrap_or_default)),
        );
    }
    table
}
