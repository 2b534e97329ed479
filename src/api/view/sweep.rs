//! A sweep as a table, with its frontier marked.

use super::{Align, BAD, Page, Table, command_line, distinct};
use crate::report::{Evidence, Guess, Report, ServingSweep, SweepReport};
use crate::units::show;

const LISTED_ERRORS: usize = 8;

type Column = (String, fn(&Report) -> Option<String>);

pub fn sweep(swept: &SweepReport) -> String {
    let (reports, mut page) = (swept.reports().collect::<Vec<_>>(), Page::default());
    page.title(&swept.title());
    page.fact("Assuming", &swept.shared_settings());
    page.table(table(swept, &reports));
    if reports.iter().any(|report| report.fits) {
        page.note(&format!("* {}", swept.frontier_line()));
        for (title, result) in swept.extremes() {
            page.heading(&title);
            page.command(&command_line("run", &result.args));
        }
    } else if !reports.is_empty() {
        page.headline(
            BAD,
            "Nothing fits. `dryfit run` with one combination suggests changes that do.",
        );
    }
    let errors = distinct(swept.results.iter().filter_map(|result| result.error.as_ref()));
    if !errors.is_empty() {
        page.heading("Impossible combinations");
    }
    errors.iter().take(LISTED_ERRORS).for_each(|error| page.bullet(error));
    if errors.len() > LISTED_ERRORS {
        page.note("--json has every error.");
    }
    let guesses = reports.iter().flat_map(|report| &report.guesses);
    page.guesses(guesses.filter(|guess| guess.subject != Guess::ABOUT_EVIDENCE));
    page.finish()
}

fn columns(swept: &SweepReport, reports: &[&Report]) -> Vec<Column> {
    let unit = swept.unit();
    let mut columns: Vec<Column> = vec![
        ("Needs".to_owned(), |report| {
            Some(show::bytes(report.fullest_device()?.need_and_room().0))
        }),
        ("Step".to_owned(), |report| Some(show::seconds(report.step_seconds))),
        ("Per token".to_owned(), |report| {
            report.per_token_seconds.map(show::seconds)
        }),
        (format!("{}{}/s", unit[..1].to_uppercase(), &unit[1..]), |report| {
            (report.step_seconds > 0.0).then(|| show::count(report.rate().0))
        }),
        (format!("$/M {unit}"), |report| {
            report
                .dollars_per_million()
                .filter(|_| report.step_seconds > 0.0)
                .map(show::dollars)
        }),
        ("Measured".to_owned(), |report| {
            Some(
                (if report.evidence == Evidence::Measured {
                    "yes"
                } else {
                    "no"
                })
                .to_owned(),
            )
        }),
    ];
    columns.retain(|(_, cell)| reports.iter().any(|report| cell(report).is_some()));
    columns
}

fn table(swept: &SweepReport, reports: &[&Report]) -> Table {
    let columns = columns(swept, reports);
    let varied = swept.varied.iter().map(|flag| (flag.as_str(), Align::Name));
    let figures = columns.iter().map(|(title, _)| (title.as_str(), Align::Right));
    let mut table = Table::new(&varied.chain(figures).chain([("Fits", Align::Left)]).collect::<Vec<_>>());
    for result in &swept.results {
        let verdict = match &result.report {
            None => "error",
            Some(report) if report.close_call && !report.fits => "NO, close",
            Some(report) if report.close_call && result.frontier => "close *",
            Some(report) if report.close_call => "close",
            Some(report) if !report.fits => "NO",
            Some(_) if result.frontier => "yes *",
            Some(_) => "yes",
        };
        let cells = columns
            .iter()
            .map(|(_, cell)| result.report.as_ref().and_then(cell).unwrap_or_else(|| "-".to_owned()));
        table.row(result.values.iter().cloned().chain(cells).chain([verdict.to_owned()]));
    }
    table
}

pub fn serving_sweep(swept: &ServingSweep) -> String {
    let mut page = Page::default();
    let [done, all] = [swept.results.len() as u64, swept.combinations].map(show::grouped);
    page.title(&if done == all {
        format!("Sweep of {all} servers")
    } else {
        format!("Sweep of {done} of {all} servers")
    });
    let varied = swept.varied.iter().map(|flag| (flag.as_str(), Align::Name));
    let figures = ["Requests/s", "Tokens/s", "TTFT", "TPOT", "$/M out"].map(|title| (title, Align::Right));
    let mut table = Table::new(
        &varied
            .chain(figures)
            .chain([("Serves", Align::Left)])
            .collect::<Vec<_>>(),
    );
    for result in &swept.results {
        let figures = result.report.as_ref().filter(|report| report.fits).map(|report| {
            let [first, further] = report.limited_latencies();
            [
                Some(show::rounded(report.requests_per_second)),
                report
                    .generates()
                    .then(|| show::count(report.output_tokens_per_second.round())),
                first.filter(|_| !report.overloaded).map(show::seconds),
                further.map(show::seconds),
                report.dollars_per_million_output_tokens.map(show::dollars),
            ]
        });
        let verdict = match &result.report {
            None => "error",
            Some(report) if !report.fits => "NO ROOM",
            Some(report) if report.overloaded => "OVERLOADED",
            Some(report) if !report.meets_limits => "TOO SLOW",
            Some(_) if result.frontier => "yes *",
            Some(_) => "yes",
        };
        let cells = figures
            .unwrap_or_default()
            .map(|cell| cell.unwrap_or_else(|| "-".to_owned()));
        table.row(result.values.iter().cloned().chain(cells).chain([verdict.to_owned()]));
    }
    page.table(table);
    if let Some(report) = swept.results.iter().find_map(|result| result.report.as_ref()) {
        page.note(&format!(
            "* On the frontier: nothing else is both faster for each token and cheaper. Latencies are at p{}. {}",
            report.limited_percentile(),
            report.uncertainty()
        ));
        page.guesses(&report.guesses);
    }
    let errors = super::distinct(swept.results.iter().filter_map(|result| result.error.as_ref()));
    if !errors.is_empty() {
        page.heading("Impossible combinations");
    }
    errors.iter().for_each(|error| page.bullet(error));
    page.finish()
}
