//! The page of a sweep: a plot of its trade-off, and every combination.

use std::collections::BTreeMap;

use maud::{Markup, html};
use serde_json::{Value, json};

use super::Page;
use super::blocks::{chips, command, guesses, note, part, section, verdict, warnings};
use super::widgets::{Column, Series, Table, command_of, tables, widget};
use crate::report::{Evidence, Report, ServingReport, SweepReport, SweepResult, Swept};
use crate::units::show;

/// A column of the table, with how to read its cell.
type Figure<'a, R> = (Column<'a>, fn(&R) -> Option<f64>);

pub fn sweep(swept: &SweepReport) -> Page {
    let (rate, cost) = (
        format!("Rate, {}/s", swept.unit()),
        format!("A million {}", swept.unit()),
    );
    let figures: [Figure<'_, Report>; 7] = [
        (("Needs", "bytes"), |report| {
            Some(report.fullest_device()?.need_and_room().0 as f64)
        }),
        (("Of memory", "share"), |report| {
            let (needs, room) = report.fullest_device()?.need_and_room();
            Some(needs as f64 / room? as f64)
        }),
        ((&rate, "number"), |report| Some(report.if_it_takes_time()?.rate().0)),
        ((&cost, "dollars"), |report| {
            report.if_it_takes_time()?.dollars_per_million()
        }),
        (("Step", "seconds"), |report| Some(report.if_it_may_run()?.step_seconds)),
        (("TTFT", "seconds"), |report| {
            report.if_it_takes_time()?.first_token_seconds
        }),
        (("TPOT", "seconds"), |report| {
            report.if_it_takes_time()?.per_token_seconds
        }),
    ];
    let content = html! {
        (chips(&swept.shared_settings()))
        @if let Some(complaint) = swept.complaint() { (verdict(false, complaint)) }
        (warnings(&swept.warnings()))
        div.columns {
            @for (title, result) in swept.extremes() {
                @let best = html! {
                    (verdict(true, &named(&swept.varied, &result.values)))
                    (note(&result.report.as_ref().map(figures_of).unwrap_or_default()))
                    (command(Report::COMMAND, &result.args))
                };
                (section(&title, "", best))
            }
        }
        @if let Some((title, plot)) = cost_plot(swept) {
            @let lead = format!("{} A line joins those. A hollow dot does not fit, or would not start.", swept.frontier_line());
            (section(title, &lead, widget("plot", &plot)))
        }
        (results(swept, ["Combinations", "Fits"], "", &figures))
        (guesses(swept.guesses()))
    };
    Page {
        command: "sweep",
        title: swept.title(),
        content,
    }
}

pub fn serving_sweep(swept: &SweepReport<ServingReport>) -> Page {
    let figures: [Figure<'_, ServingReport>; 6] = [
        (("Requests/s", "number"), |report| {
            Some(report.if_it_fits()?.requests_per_second)
        }),
        (("At the most", "number"), |report| {
            Some(report.if_it_fits()?.capacity_requests_per_second)
        }),
        (("TTFT", "seconds"), |report| {
            report.if_it_keeps_up()?.limited_latencies()[0]
        }),
        (("TPOT", "seconds"), |report| report.limited_latencies()[1]),
        (("An hour", "dollars"), |report| report.if_it_fits()?.dollars_per_hour),
        (("A million output tokens", "dollars"), |report| {
            report.dollars_per_million_output_tokens
        }),
    ];
    let content = html! {
        @if let Some(complaint) = swept.complaint() { (verdict(false, complaint)) }
        (warnings(&swept.warnings()))
        @if let Some(plot) = throughput_plot(swept) {
            @let lead = format!("{} Those dots are named. A hollow one does not serve the load.", swept.frontier_line());
            (section("Throughput against latency", &lead, widget("plot", &plot)))
        }
        (results(swept, ["Servers", "Serves"], &swept.latency_line(), &figures))
        (guesses(swept.guesses()))
    };
    Page {
        command: "sweep",
        title: swept.title(),
        content,
    }
}

/// As in `cluster=t4 batch=8`.
fn named(flags: &[String], values: &[String]) -> String {
    let pairs = flags.iter().zip(values).map(|(flag, value)| format!("{flag}={value}"));
    pairs.collect::<Vec<_>>().join(" ")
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

/// A plot without its axes: a dot for each result that has a `place`, coloured by the cluster or else by the first
/// varied flag. `None` if none has.
fn dots<R: Swept>(
    swept: &SweepReport<R>,
    place: impl Fn(&R) -> Option<[f64; 2]>,
    text: fn(&R) -> String,
) -> Option<Value> {
    let (coloured, prefix) = match swept.varied.iter().position(|flag| flag == "cluster") {
        Some(position) => (position, String::new()),
        None => (0, format!("{}=", swept.varied.first()?)),
    };
    let placed = swept.results.iter().filter_map(|result| {
        let report = result.report.as_ref()?;
        Some((result, report, place(report)?))
    });
    let placed: Vec<_> = placed.collect();
    let series = Series::of(placed.iter().map(|(result, ..)| &result.values[coloured]));
    let points = placed.iter().map(|&(result, report, [x, y])| {
        json!({
            "x": x,
            "y": y,
            "size": if result.frontier { 7 } else { 5 },
            "hollow": !report.outcome().works(),
            "colour": series.colour(&result.values[coloured]),
            "label": result.frontier.then(|| result.values.join(", ")),
            "title": named(&swept.varied, &result.values),
            "command": command_of(R::COMMAND, &result.args),
            "text": text(report),
        })
    });
    (!placed.is_empty()).then(|| json!({ "key": series.key(&prefix), "points": points.collect::<Vec<_>>() }))
}

/// Where no result has a price, memory stands in for cost.
fn cost_plot(swept: &SweepReport) -> Option<(&'static str, Value)> {
    let (unit, is_priced) = (
        swept.unit(),
        swept.reports().any(|report| report.dollars_per_hour.is_some()),
    );
    let place = |report: &Report| {
        let needs = report.fullest_device()?.need_and_room().0 as f64;
        let height = if is_priced {
            report.dollars_per_million()?
        } else {
            needs
        };
        (report.step_seconds > 0.0).then(|| [report.waiting_seconds(), height])
    };
    let mut frontiers = BTreeMap::<u64, Vec<[f64; 2]>>::new();
    for result in swept.results.iter().filter(|result| result.frontier) {
        if let Some(point) = result.report.as_ref().and_then(place) {
            frontiers.entry(result.group).or_default().push(point);
        }
    }
    let line = |mut points: Vec<[f64; 2]>| {
        points.sort_by(|a, b| a[0].total_cmp(&b[0]));
        json!({ "colour": "mist", "points": points })
    };
    let across = match swept.reports().any(|report| report.is_training) {
        true => format!("Time for one {}", unit.trim_end_matches('s')),
        false => "Step".to_owned(),
    };
    let (title, up, format) = match is_priced {
        true => ("Cost against time", format!("Cost of a million {unit}"), "dollars"),
        false => ("Memory against time", "Memory needed".to_owned(), "bytes"),
    };
    let mut plot = dots(swept, place, Report::verdict_line)?;
    plot["x"] = json!({ "title": across, "format": "seconds", "log": true });
    plot["y"] = json!({ "title": up, "format": format, "log": true });
    plot["lines"] = frontiers.into_values().map(line).collect();
    Some((title, plot))
}

fn throughput_plot(swept: &SweepReport<ServingReport>) -> Option<Value> {
    let has_gaps = swept.reports().all(|report| !report.fits || report.per_token.is_some());
    let place = |report: &ServingReport| {
        let seconds = match has_gaps {
            true => report.limited_latencies()[1],
            false => report.if_it_keeps_up()?.limited_latencies()[0],
        };
        Some([seconds?, report.requests_per_second / report.devices as f64])
    };
    let across = if has_gaps {
        "Per token (TPOT)"
    } else {
        "First token (TTFT)"
    };
    let mut plot = dots(swept, place, ServingReport::verdict_line)?;
    plot["x"] = json!({ "title": across, "format": "seconds", "log": true });
    plot["y"] = json!({ "title": "Requests a second, for each device", "format": "number" });
    Some(plot)
}

/// The section that lists every result. The titles are its own, and that of the column of verdicts.
fn results<R: Swept>(
    swept: &SweepReport<R>,
    [title, verdict]: [&str; 2],
    lead: &str,
    figures: &[Figure<'_, R>],
) -> Markup {
    let columns: Vec<Column<'_>> = (swept.varied.iter().map(|flag| (flag.as_str(), "text")))
        .chain([(verdict, "outcome")])
        .chain(figures.iter().map(|&(column, _)| column))
        .chain([(Evidence::COLUMN, "text")])
        .collect();
    let rank = |result: &SweepResult<R>| {
        let point = result.report.as_ref().and_then(R::point);
        let standing = (!result.frontier, result.working().is_none(), result.report.is_none());
        let dollars = point.and_then(|point| point.dollars).unwrap_or(f64::INFINITY);
        (standing, dollars, point.map_or(0.0, |point| point.seconds))
    };
    let mut ranked: Vec<_> = swept.results.iter().map(|result| (rank(result), result)).collect();
    ranked.sort_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.total_cmp(&b.2)));
    let mut table = Table::new(title, &columns);
    for (_, result) in ranked {
        let report = result.report.as_ref();
        let place = if result.frontier { ", on the frontier" } else { "" };
        let outcome = report.map(|report| report.outcome().word().to_lowercase() + place);
        let cells = (result.values.iter().map(|value| json!(value)))
            .chain([json!(outcome.as_ref().or(result.error.as_ref()))])
            .chain(figures.iter().map(|(_, figure)| json!(report.and_then(figure))))
            .chain([json!(report.map(|report| report.evidence().cell()))]);
        table.add_choice(
            cells.collect(),
            command_of(R::COMMAND, &result.args),
            result.working().is_some(),
        );
    }
    let lead = format!(
        "The frontier comes first, then the cheapest. Choose a row for its command, or a title to sort. {lead}"
    );
    part(
        "results",
        title,
        lead.trim_end(),
        html! { (tables(&[table])) (note(Evidence::LEGEND)) },
    )
}
