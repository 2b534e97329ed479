//! The page of a sweep: cost against time, and every combination.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::html::{Column, Html, Series, table};
use crate::files::command_line;
use crate::names::distinct;
use crate::report::{Report, SweepReport, SweepResult};
use crate::units::show;

pub fn sweep(swept: &SweepReport) -> String {
    let mut html = Html::new("sweep", &swept.title());
    html.chips(&swept.shared_settings());
    if !swept.reports().any(|report| report.fits) {
        html.verdict(false, "Nothing fits");
    }
    html.warnings(distinct(swept.reports().flat_map(|report| &report.warnings)));
    html.columns(|html| {
        for (title, result, report) in swept
            .extremes()
            .into_iter()
            .filter_map(|(title, result)| Some((title, result, result.report.as_ref()?)))
        {
            html.section(&title, "", |html| {
                html.verdict(true, &values_of(swept, result));
                html.note(&figures_of(report));
                html.command(&command_line("run", &result.args));
            });
        }
    });
    if let Some((title, plot)) = plot(swept) {
        let lead = format!(
            "{} A line joins those, and a hollow dot does not fit.",
            swept.frontier_line()
        );
        html.section(title, &lead, |html| html.widget("plot", &plot));
    }
    html.section("Combinations", "Click a title to sort.", |html| {
        html.widget("table", &json!([results(swept)]))
    });
    html.guesses(swept.reports().flat_map(|report| &report.guesses));
    html.finish()
}

fn values_of(swept: &SweepReport, result: &SweepResult) -> String {
    swept
        .varied
        .iter()
        .zip(&result.values)
        .map(|(flag, value)| format!("{flag}={value}"))
        .collect::<Vec<_>>()
        .join(" ")
}

fn figures_of(report: &Report) -> String {
    let (rate, unit) = report.rate();
    let cost = report
        .dollars_per_million()
        .map(|dollars| format!(", {} a million {unit}", show::dollars(dollars)));
    format!(
        "{} a step, {} {unit}/s{}",
        show::seconds(report.step_seconds),
        show::count(rate),
        cost.unwrap_or_default()
    )
}

/// Where no result has a price, memory stands in for cost.
fn plot(swept: &SweepReport) -> Option<(&'static str, Value)> {
    let (unit, is_priced) = (
        swept.unit(),
        swept.reports().any(|report| report.dollars_per_hour.is_some()),
    );
    let place = |result: &SweepResult| {
        let report = result.report.as_ref().filter(|report| report.step_seconds > 0.0)?;
        let needs = report.fullest_device()?.need_and_room().0 as f64;
        Some([
            report.waiting_seconds(),
            if is_priced {
                report.dollars_per_million()?
            } else {
                needs
            },
        ])
    };
    let coloured = swept.varied.iter().position(|flag| flag == "cluster").unwrap_or(0);
    let series = Series::of(swept.results.iter().filter_map(|result| result.values.get(coloured)));
    let (mut points, mut frontiers) = (Vec::new(), BTreeMap::<u64, Vec<[f64; 2]>>::new());
    for (result, [x, y], report) in swept
        .results
        .iter()
        .filter_map(|result| Some((result, place(result)?, result.report.as_ref()?)))
    {
        if result.frontier {
            frontiers.entry(result.group).or_default().push([x, y]);
        }
        points.push(json!({
            "x": x,
            "y": y,
            "size": if result.frontier { 7 } else { 5 },
            "hollow": !report.fits,
            "colour": series.colour(result.values.get(coloured)?),
            "label": result.frontier.then(|| result.values.join(", ")),
            "title": values_of(swept, result),
            "text": report.verdict_line(),
        }));
    }
    let line = |mut points: Vec<[f64; 2]>| {
        points.sort_by(|a, b| a[0].total_cmp(&b[0]));
        json!({ "colour": "mist", "points": points })
    };
    let is_training = swept
        .reports()
        .any(|report| report.waiting_seconds() != report.step_seconds);
    let across = if is_training {
        format!("Time for each of the {unit}")
    } else {
        "Step".to_owned()
    };
    let (title, up, format) = match is_priced {
        true => ("Cost against time", format!("Cost of a million {unit}"), "dollars"),
        false => ("Memory against time", "Memory needed".to_owned(), "bytes"),
    };
    let plot = json!({
        "x": { "title": across, "format": "seconds", "log": true },
        "y": { "title": up, "format": format, "log": true },
        "key": series.key(),
        "lines": frontiers.into_values().map(line).collect::<Vec<_>>(),
        "points": points,
    });
    (!points.is_empty()).then_some((title, plot))
}

fn results(swept: &SweepReport) -> Value {
    let (rate, cost) = (
        format!("Rate, {}/s", swept.unit()),
        format!("A million {}", swept.unit()),
    );
    let figures: [Column<'_>; 7] = [
        ("Needs", "bytes"),
        ("Step", "seconds"),
        ("First token", "seconds"),
        ("Per token", "seconds"),
        (&rate, "number"),
        (&cost, "dollars"),
        ("Fits", "long"),
    ];
    let columns: Vec<Column<'_>> = swept
        .varied
        .iter()
        .map(|flag| (flag.as_str(), "text"))
        .chain(figures)
        .collect();
    let row = |result: &SweepResult| {
        let report = result.report.as_ref();
        let timed = report.filter(|report| report.step_seconds > 0.0);
        let verdict = match report {
            None => result.error.as_deref(),
            Some(report) if !report.fits => Some("no"),
            Some(_) => Some(if result.frontier { "yes, on the frontier" } else { "yes" }),
        };
        let cells = [
            json!(
                report
                    .and_then(Report::fullest_device)
                    .map(|device| device.need_and_room().0)
            ),
            json!(report.map(|report| report.step_seconds)),
            json!(report.and_then(|report| report.first_token_seconds)),
            json!(report.and_then(|report| report.per_token_seconds)),
            json!(timed.map(|report| report.rate().0)),
            json!(timed.and_then(Report::dollars_per_million)),
            json!(verdict),
        ];
        result.values.iter().map(|value| json!(value)).chain(cells).collect()
    };
    table("Combinations", &columns, swept.results.iter().map(row))
}
