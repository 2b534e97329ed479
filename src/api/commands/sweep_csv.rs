//! A sweep as CSV. New columns go at the end, since scripts may read the others by position.

use crate::files::{command_line, csv_line};
use crate::report::{Report, ServingReport, SweepReport, Swept};

type Column<R, Cell> = (&'static str, fn(&R) -> Cell);

pub trait Tabular: Swept + Sized + 'static {
    const VERDICTS: &'static [Column<Self, bool>];
    const FIGURES: &'static [Column<Self, Option<f64>>];
}

impl Tabular for Report {
    const VERDICTS: &'static [Column<Self, bool>] = &[("fits", |report| report.fits)];
    const FIGURES: &'static [Column<Self, Option<f64>>] = &[
        ("step_seconds", |report| Some(report.step_seconds)),
        ("step_low_seconds", |report| Some(report.step_low_seconds)),
        ("step_high_seconds", |report| Some(report.step_high_seconds)),
        ("first_token_seconds", |report| report.first_token_seconds),
        ("per_token_seconds", |report| report.per_token_seconds),
        ("samples_per_second", |report| report.samples_per_second),
        ("tokens_per_second", |report| report.tokens_per_second),
        ("dollars_per_hour", |report| report.dollars_per_hour),
        ("dollars_per_step", |report| report.dollars_per_step),
        ("peak_bytes", |report| Some(report.fullest_device()?.peak_bytes as f64)),
        ("required_bytes", |report| {
            Some(report.fullest_device()?.required_bytes as f64)
        }),
        ("capacity_bytes", |report| {
            Some(report.fullest_device()?.capacity_bytes? as f64)
        }),
    ];
}

impl Tabular for ServingReport {
    const VERDICTS: &'static [Column<Self, bool>] = &[
        ("meets_limits", |report| report.meets_limits),
        ("fits", |report| report.fits),
        ("overloaded", |report| report.overloaded),
    ];
    const FIGURES: &'static [Column<Self, Option<f64>>] = &[
        ("requests_per_second", |report| {
            Some(report.if_it_fits()?.requests_per_second)
        }),
        ("capacity_requests_per_second", |report| {
            Some(report.if_it_fits()?.capacity_requests_per_second)
        }),
        ("output_tokens_per_second", |report| {
            Some(report.if_it_fits()?.output_tokens_per_second)
        }),
        ("first_token_p50_seconds", |report| {
            Some(report.if_it_keeps_up()?.first_token.as_ref()?.p50_seconds)
        }),
        ("first_token_p90_seconds", |report| {
            Some(report.if_it_keeps_up()?.first_token.as_ref()?.p90_seconds)
        }),
        ("per_token_p50_seconds", |report| {
            Some(report.per_token.as_ref()?.p50_seconds)
        }),
        ("per_token_p90_seconds", |report| {
            Some(report.per_token.as_ref()?.p90_seconds)
        }),
        ("dollars_per_hour", |report| report.dollars_per_hour),
        ("dollars_per_million_output_tokens", |report| {
            report.dollars_per_million_output_tokens
        }),
    ];
}

pub fn csv<R: Tabular>(swept: &SweepReport<R>) -> String {
    let titles = ["index"]
        .into_iter()
        .chain(swept.varied.iter().map(String::as_str))
        .chain(R::VERDICTS.iter().map(|&(title, _)| title))
        .chain(["frontier"])
        .chain(R::FIGURES.iter().map(|&(title, _)| title))
        .chain(["guesses", "error", "command", "launchable"]);
    let mut text = csv_line(titles);
    let subjects = |report: &R| {
        let subjects: Vec<&str> = report.guesses().iter().map(|guess| guess.subject.as_str()).collect();
        subjects.join("; ")
    };
    for result in &swept.results {
        let report = result.report.as_ref();
        let mut cells = vec![Some(result.index.to_string())];
        cells.extend(result.values.iter().cloned().map(Some));
        cells.extend(
            R::VERDICTS
                .iter()
                .map(|(_, verdict)| Some(verdict(report?).to_string())),
        );
        cells.push(Some(result.frontier.to_string()));
        cells.extend(R::FIGURES.iter().map(|(_, figure)| Some(figure(report?)?.to_string())));
        cells.extend([
            report.map(subjects),
            result.error.clone(),
            Some(command_line(R::COMMAND, &result.args)),
            report.map(|report| report.is_launchable().to_string()),
        ]);
        text += &csv_line(cells.into_iter().map(Option::unwrap_or_default));
    }
    text
}
