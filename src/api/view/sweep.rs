//! A sweep as a table, with its frontier marked.

use super::{Align, BAD, Page, Table, command_line};
use crate::report::{Evidence, Outcome, Report, ServingReport, SweepReport, Swept};
use crate::units::show;

const LISTED_ERRORS: usize = 8;

/// One that is empty in every row is left out.
type Column<'a, R> = (&'a str, fn(&R) -> Option<String>);

pub fn sweep(swept: &SweepReport) -> String {
    let unit = swept.unit();
    let (rate, cost) = (
        format!("{}{}/s", unit[..1].to_uppercase(), &unit[1..]),
        format!("$/M {unit}"),
    );
    let columns: [Column<'_, Report>; 6] = [
        ("Needs", |report| {
            Some(show::bytes(report.fullest_device()?.need_and_room().0))
        }),
        ("Step", |report| {
            Some(show::seconds(report.if_it_may_run()?.step_seconds))
        }),
        ("TTFT", |report| {
            report.if_it_takes_time()?.first_token_seconds.map(show::seconds)
        }),
        ("TPOT", |report| {
            report.if_it_takes_time()?.per_token_seconds.map(show::seconds)
        }),
        (&rate, |report| Some(show::count(report.if_it_takes_time()?.rate().0))),
        (&cost, |report| {
            report.if_it_takes_time()?.dollars_per_million().map(show::dollars)
        }),
    ];
    let mut page = Page::default();
    page.title(&swept.title());
    page.fact("Assuming", &swept.shared_settings());
    page.table(table(swept, &columns, "Fits"));
    legend(&mut page, swept, "");
    for (title, result) in swept.extremes() {
        page.heading(&title);
        page.command(&command_line(Report::COMMAND, &result.args));
    }
    if let Some(complaint) = swept.complaint() {
        page.headline(
            BAD,
            &format!("{complaint}. `dryfit run` with one combination says what to change."),
        );
    }
    finish(page, swept)
}

pub fn serving_sweep(swept: &SweepReport<ServingReport>) -> String {
    let columns: [Column<'_, ServingReport>; 6] = [
        ("Requests/s", |report| {
            Some(show::rounded(report.if_it_fits()?.requests_per_second))
        }),
        ("Tokens/s", |report| {
            let tokens = report.if_it_fits()?.output_tokens_per_second;
            report.generates().then(|| show::count(tokens.round()))
        }),
        ("TTFT", |report| {
            report.if_it_keeps_up()?.limited_latencies()[0].map(show::seconds)
        }),
        ("TPOT", |report| report.limited_latencies()[1].map(show::seconds)),
        ("$/M out", |report| {
            report.dollars_per_million_output_tokens.map(show::dollars)
        }),
        ("$/M requests", |report| {
            let dollars = report.dollars_per_million_requests.filter(|_| !report.generates());
            dollars.map(show::dollars)
        }),
    ];
    let mut page = Page::default();
    page.title(&swept.title());
    page.table(table(swept, &columns, "Serves"));
    let doubt = swept
        .reports()
        .max_by(|a, b| a.step_high_ratio.total_cmp(&b.step_high_ratio));
    let doubt = doubt.map(|report| format!("In the least certain row: {}", report.uncertainty()));
    legend(
        &mut page,
        swept,
        &format!("{} {}", swept.latency_line(), doubt.unwrap_or_default()),
    );
    if let Some(complaint) = swept.complaint() {
        page.headline(BAD, complaint);
    }
    finish(page, swept)
}

fn table<R: Swept>(swept: &SweepReport<R>, columns: &[Column<'_, R>], verdict: &str) -> Table {
    let evidence: Column<'_, R> = (Evidence::COLUMN, |report| Some(report.evidence().cell().to_owned()));
    let mut columns = [columns, &[evidence]].concat();
    columns.retain(|(_, cell)| swept.reports().any(|report| cell(report).is_some()));
    let varied = swept.varied.iter().map(|flag| (flag.as_str(), Align::Left));
    let figures = columns.iter().map(|&(title, _)| (title, Align::Right));
    let mut table = Table::new(
        &varied
            .chain(figures)
            .chain([(verdict, Align::Left)])
            .collect::<Vec<_>>(),
    );
    for result in &swept.results {
        let report = result.report.as_ref();
        let word = report.map_or("error", |report| report.outcome().word());
        let star = if result.frontier { " *" } else { "" };
        let cells = columns
            .iter()
            .map(|(_, cell)| report.and_then(cell).unwrap_or_else(|| "-".to_owned()));
        table.row(
            result
                .values
                .iter()
                .cloned()
                .chain(cells)
                .chain([format!("{word}{star}")]),
        );
    }
    table
}

/// Explains the marks that occur.
fn legend<R: Swept>(page: &mut Page, swept: &SweepReport<R>, further: &str) {
    if swept.reports().next().is_none() {
        return;
    }
    let frontier = format!("* {}", swept.frontier_line());
    let is_refused = swept.reports().any(|report| report.outcome() == Outcome::WontStart);
    let refusal = format!(
        "{}: it fits, but its runtime refuses it; a warning says why.",
        Outcome::WontStart.word()
    );
    let sentences = [
        swept.working().next().map(|_| frontier.as_str()),
        is_refused.then_some(refusal.as_str()),
        Some(Evidence::LEGEND),
        Some(further.trim()),
    ];
    page.note(sentences.into_iter().flatten().collect::<Vec<_>>().join(" ").trim_end());
}

fn finish<R: Swept>(mut page: Page, swept: &SweepReport<R>) -> String {
    let errors = swept.errors();
    if !errors.is_empty() {
        page.heading("Impossible combinations");
    }
    errors.iter().take(LISTED_ERRORS).for_each(|error| page.bullet(error));
    if errors.len() > LISTED_ERRORS {
        page.note("--json has every error.");
    }
    page.guesses(swept.guesses());
    page.finish()
}
