//! A sweep as a table, with its frontier marked.

use super::{Align, BAD, Page, Table, command_line, distinct};
use crate::report::{Report, SweepReport};
use crate::units::show;

const LISTED_ERRORS: usize = 8;
const LISTED_GUESSES: usize = 12;
/// The last few percent of cost take a much larger batch, and are within the error of any estimate.
const NEARLY_AS_CHEAP: f64 = 0.05;

type Column = (String, fn(&Report) -> Option<String>);

pub fn sweep(swept: &SweepReport) -> String {
    let reports: Vec<&Report> = swept.results.iter().filter_map(|result| result.report.as_ref()).collect();
    let (done, all) = (swept.results.len() as u64, swept.combinations);
    let part = if done < all { format!("{} of ", show::grouped(done)) } else { String::new() };
    let fitting = reports.iter().filter(|report| report.fits).count();
    let mut page = Page::default();
    page.title(&format!(
        "Sweep of {part}{} combinations, of which {} fit",
        show::grouped(all),
        show::grouped(fitting as u64)
    ));
    page.fact("Assuming", &shared_settings(&reports));
    page.table(table(swept, &reports));
    if fitting > 0 {
        let scope = if done < all { " in this shard" } else { "" };
        page.note(&format!("* On the frontier: nothing else{scope} does the same work both faster and cheaper."));
        extremes(&mut page, swept);
    } else if !reports.is_empty() {
        page.headline(BAD, "Nothing fits. `dryfit run` with one combination suggests changes that do.");
    }
    let errors = distinct(swept.results.iter().filter_map(|result| result.error.as_ref()));
    if !errors.is_empty() {
        page.heading("Impossible combinations");
    }
    errors.iter().take(LISTED_ERRORS).for_each(|error| page.bullet(error));
    let guesses =
        distinct(reports.iter().flat_map(|report| &report.guesses).map(|guess| (&guess.subject, &guess.message)));
    let listed = guesses.iter().take(LISTED_GUESSES);
    page.guesses(
        &listed
            .map(|&(subject, message)| crate::report::Guess { subject: subject.clone(), message: message.clone() })
            .collect::<Vec<_>>(),
    );
    if errors.len() > LISTED_ERRORS || guesses.len() > LISTED_GUESSES {
        page.note("--json has every error and guess.");
    }
    page.finish()
}

/// The settings that move a verdict and are the same in every report.
fn shared_settings(reports: &[&Report]) -> String {
    let described = |report: &Report| {
        let named =
            ["model", "cluster"].into_iter().filter_map(|flag| Some(format!("{flag}={}", report.setting(flag)?)));
        named.chain(report.settings_line().split(' ').map(str::to_owned)).collect::<Vec<_>>()
    };
    let common = |mut kept: Vec<String>, other: Vec<String>| {
        kept.retain(|setting| other.contains(setting));
        kept
    };
    reports.iter().map(|report| described(report)).reduce(common).unwrap_or_default().join(" ")
}

fn columns(reports: &[&Report]) -> Vec<Column> {
    let unit = match distinct(reports.iter().map(|report| report.rate().1))[..] {
        [unit] => unit,
        _ => "units",
    };
    let mut columns: Vec<Column> = vec![
        ("Needs".to_owned(), |report| Some(show::bytes(report.fullest_device()?.need_and_room().0))),
        ("Step".to_owned(), |report| Some(show::seconds(report.step_seconds))),
        ("Per token".to_owned(), |report| report.per_token_seconds.map(show::seconds)),
        (format!("{}{}/s", unit[..1].to_uppercase(), &unit[1..]), |report| {
            (report.step_seconds > 0.0).then(|| show::count(report.rate().0))
        }),
        (format!("$/M {unit}"), |report| {
            report.dollars_per_million().filter(|_| report.step_seconds > 0.0).map(show::dollars)
        }),
    ];
    columns.retain(|(_, cell)| reports.iter().any(|report| cell(report).is_some()));
    columns
}

fn table(swept: &SweepReport, reports: &[&Report]) -> Table {
    let columns = columns(reports);
    let varied = swept.varied.iter().map(|flag| (flag.as_str(), Align::Name));
    let figures = columns.iter().map(|(title, _)| (title.as_str(), Align::Right));
    let mut table = Table::new(&varied.chain(figures).chain([("Fits", Align::Left)]).collect::<Vec<_>>());
    for result in &swept.results {
        let verdict = match &result.report {
            None => "error",
            Some(report) if !report.fits => "NO",
            Some(_) if result.frontier => "yes *",
            Some(_) => "yes",
        };
        let cells =
            columns.iter().map(|(_, cell)| result.report.as_ref().and_then(cell).unwrap_or_else(|| "-".to_owned()));
        table.row(result.values.iter().cloned().chain(cells).chain([verdict.to_owned()]));
    }
    table
}

/// The two ends of the frontier, where all results do the same work.
fn extremes(page: &mut Page, swept: &SweepReport) {
    if swept.results.iter().any(|result| result.group > 0) {
        return;
    }
    let frontier = || {
        swept
            .results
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
            .map(|(result, _)| &result.args)
    };
    let least = frontier().filter_map(|(_, report)| report.dollars_per_million()).reduce(f64::min);
    let (fastest, cheap) =
        (fastest_for(None), least.and_then(|least| fastest_for(Some(least * (1.0 + NEARLY_AS_CHEAP)))));
    let near = format!("within {:.0}% of the lowest cost", NEARLY_AS_CHEAP * 100.0);
    let ends = match fastest == cheap {
        true => vec![(format!("Fastest, and {near}"), fastest)],
        false => vec![("Fastest".to_owned(), fastest), (format!("Fastest {near}"), cheap)],
    };
    for (title, args) in ends.into_iter().filter_map(|(title, args)| Some((title, args?))) {
        page.heading(&title);
        page.command(&command_line("run", args));
    }
}
