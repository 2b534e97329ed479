//! The page of a sweep: cost against time, and every combination.

use std::collections::BTreeMap;

use maud::html;
use serde_json::{Value, json};

use super::Page;
use super::blocks::{chips, command, guesses, note, section, verdict, warnings};
use super::widgets::{Column, Series, Table, command_of, tables, widget};
use crate::names::distinct;
use crate::report::{Guess, Report, ServingReport, ServingSweep, ServingSweepResult, SweepReport, SweepResult};
use crate::units::show;

pub const TABLE_LEAD: &str =
    "The frontier comes first, then the cheapest. Choose a row for its command, or a title to sort.";

pub fn sweep(swept: &SweepReport) -> Page {
    let content = html! {
        (chips(&swept.shared_settings()))
        @if !swept.reports().any(|report| report.fits) { (verdict(false, "Nothing fits")) }
        (warnings(distinct(swept.reports().flat_map(|report| &report.warnings))))
        div.columns {
            @for (title, result) in swept.extremes() {
                @let best = html! {
                    (verdict(true, &named(&swept.varied, &result.values)))
                    (note(&result.report.as_ref().map(figures_of).unwrap_or_default()))
                    (command("run", &result.args))
                };
                (section(&title, "", best))
            }
        }
        @if let Some((title, plot)) = plot(swept) {
            @let lead = format!("{} A line joins those, and a hollow dot does not fit.", swept.frontier_line());
            (section(title, &lead, widget("plot", &plot)))
        }
        (section("Combinations", TABLE_LEAD, tables(&[results(swept)])))
        (guesses(swept.reports().flat_map(|report| &report.guesses).filter(is_shared)))
    };
    Page {
        command: "sweep",
        title: swept.title(),
        content,
    }
}

/// Each result's evidence is in its row.
pub fn is_shared(guess: &&Guess) -> bool {
    guess.subject != Guess::ABOUT_EVIDENCE
}

/// As in `cluster=t4 batch=8`.
pub fn named(flags: &[String], values: &[String]) -> String {
    let pairs = flags.iter().zip(values).map(|(flag, value)| format!("{flag}={value}"));
    pairs.collect::<Vec<_>>().join(" ")
}

/// The varied flag that a plot's colours stand for, and what its legend puts before each value.
pub fn coloured_flag(flags: &[String]) -> (usize, String) {
    match flags.iter().position(|flag| flag == "cluster") {
        Some(position) => (position, String::new()),
        None => (0, flags.first().map(|flag| format!("{flag}=")).unwrap_or_default()),
    }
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
    let (coloured, prefix) = coloured_flag(&swept.varied);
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
            "title": named(&swept.varied, &result.values),
            "command": command_of("run", &result.args),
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
        format!("Time for one {}", unit.trim_end_matches('s'))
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
        "key": series.key(&prefix),
        "lines": frontiers.into_values().map(line).collect::<Vec<_>>(),
        "points": points,
    });
    (!points.is_empty()).then_some((title, plot))
}

fn results(swept: &SweepReport) -> Table {
    let (rate, cost) = (
        format!("Rate, {}/s", swept.unit()),
        format!("A million {}", swept.unit()),
    );
    let figures: [Column<'_>; 9] = [
        ("Fits", "outcome"),
        ("Needs", "bytes"),
        ("Of memory", "share"),
        (&rate, "number"),
        (&cost, "dollars"),
        ("Step", "seconds"),
        ("First token", "seconds"),
        ("Per token", "seconds"),
        ("Evidence", "text"),
    ];
    let columns: Vec<Column<'_>> = swept
        .varied
        .iter()
        .map(|flag| (flag.as_str(), "text"))
        .chain(figures)
        .collect();
    let mut ranked: Vec<(_, f64, f64, &SweepResult)> = (swept.results.iter())
        .map(|result| {
            let report = result.report.as_ref();
            let standing = (
                !result.frontier,
                report.is_none(),
                report.is_some_and(|report| !report.fits),
            );
            let dollars = report.and_then(Report::dollars_per_million).unwrap_or(f64::INFINITY);
            (standing, dollars, report.map_or(0.0, Report::waiting_seconds), result)
        })
        .collect();
    ranked.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.total_cmp(&b.2)));
    let mut table = Table::new("Combinations", &columns);
    for (.., result) in ranked {
        let report = result.report.as_ref();
        let memory = report
            .and_then(Report::fullest_device)
            .map(|device| device.need_and_room());
        let timed = report.filter(|report| report.step_seconds > 0.0);
        let verdict = match report {
            None => result.error.as_deref(),
            Some(report) if report.close_call && !report.fits => Some("no, but close"),
            Some(report) if report.close_call && result.frontier => Some("barely, on the frontier"),
            Some(report) if report.close_call => Some("barely"),
            Some(report) if !report.fits => Some("no"),
            Some(_) => Some(if result.frontier { "yes, on the frontier" } else { "yes" }),
        };
        let cells = [
            json!(verdict),
            json!(memory.map(|(needs, _)| needs)),
            json!(memory.and_then(|(needs, room)| Some(needs as f64 / room? as f64))),
            json!(timed.map(|report| report.rate().0)),
            json!(timed.and_then(Report::dollars_per_million)),
            json!(report.map(|report| report.step_seconds)),
            json!(report.and_then(|report| report.first_token_seconds)),
            json!(report.and_then(|report| report.per_token_seconds)),
            json!(report.map(|report| report.evidence)),
        ];
        let cells = result.values.iter().map(|value| json!(value)).chain(cells).collect();
        table.add_choice(
            cells,
            command_of("run", &result.args),
            report.is_some_and(|report| report.fits),
        );
    }
    table
}

pub fn serving_sweep(swept: &ServingSweep) -> Page {
    let reports = || swept.results.iter().filter_map(|result| result.report.as_ref());
    let serving = reports().filter(|report| report.meets_limits).count();
    let percentile = reports().next().map_or(90.0, ServingReport::limited_percentile);
    let content = html! {
        @if serving == 0 { (verdict(false, "Nothing serves this load")) }
        (warnings(distinct(reports().flat_map(|report| &report.warnings))))
        @if let Some(plot) = throughput_plot(swept) {
            @let lead = "A named dot is on the frontier: nothing else is both faster for each token and cheaper. A \
                         hollow one is overloaded, or misses a limit.";
            (section("Throughput against latency", lead, widget("plot", &plot)))
        }
        (section("Servers", &format!("Latencies are at p{percentile}. {TABLE_LEAD}"), tables(&[server_table(swept)])))
        (guesses(reports().flat_map(|report| &report.guesses).filter(is_shared)))
    };
    let [all, serving] = [swept.results.len(), serving].map(|count| show::grouped(count as u64));
    Page {
        command: "sweep",
        title: format!("Sweep of {all} servers, with {serving} that can serve the load"),
        content,
    }
}

fn throughput_plot(swept: &ServingSweep) -> Option<Value> {
    let served = || {
        swept
            .results
            .iter()
            .filter_map(|result| Some((result, result.report.as_ref().filter(|report| report.fits)?)))
    };
    let has_gaps = served().all(|(_, report)| report.per_token.is_some());
    let (coloured, prefix) = coloured_flag(&swept.varied);
    let series = Series::of(served().filter_map(|(result, _)| result.values.get(coloured)));
    let points = served().filter_map(|(result, report)| {
        Some(json!({
            "x": report.limited_latencies()[usize::from(has_gaps)]?,
            "y": report.requests_per_second / report.devices as f64,
            "size": if result.frontier { 7 } else { 5 },
            "hollow": !report.meets_limits,
            "colour": series.colour(result.values.get(coloured)?),
            "label": result.frontier.then(|| result.values.join(", ")),
            "title": named(&swept.varied, &result.values),
            "text": report.verdict_line(),
            "command": command_of("serving", &result.args),
        }))
    });
    let points: Vec<Value> = points.collect();
    let across = if has_gaps {
        "Per token (TPOT)"
    } else {
        "First token (TTFT)"
    };
    (!points.is_empty()).then(|| {
        json!({
            "x": { "title": across, "format": "seconds", "log": true },
            "y": { "title": "Requests a second, for each device", "format": "number" },
            "points": points,
            "key": series.key(&prefix),
        })
    })
}

fn server_table(swept: &ServingSweep) -> Table {
    let figures = [
        ("Serves", "outcome"),
        ("Requests/s", "number"),
        ("At the most", "number"),
        ("First token", "seconds"),
        ("Per token", "seconds"),
        ("An hour", "dollars"),
        ("A million output tokens", "dollars"),
        ("Evidence", "text"),
    ];
    let varied = swept.varied.iter().map(|flag| (flag.as_str(), "text"));
    let mut table = Table::new("Servers", &varied.chain(figures).collect::<Vec<Column<'_>>>());
    let works = |result: &ServingSweepResult| result.report.as_ref().is_some_and(|report| report.meets_limits);
    let standing = |result: &ServingSweepResult| (!result.frontier, !works(result));
    let dollars = |result: &ServingSweepResult| {
        let dollars = result
            .report
            .as_ref()
            .and_then(|report| report.dollars_per_million_requests);
        dollars.unwrap_or(f64::INFINITY)
    };
    let mut ranked: Vec<&ServingSweepResult> = swept.results.iter().collect();
    ranked.sort_by(|a, b| standing(a).cmp(&standing(b)).then(dollars(a).total_cmp(&dollars(b))));
    for result in ranked {
        let figures = result.report.as_ref().filter(|report| report.fits).map(|report| {
            let [first, further] = report.limited_latencies();
            [
                Some(report.requests_per_second),
                Some(report.capacity_requests_per_second),
                first.filter(|_| !report.overloaded),
                further,
                report.dollars_per_hour,
                report.dollars_per_million_output_tokens,
            ]
        });
        let outcome = match &result.report {
            None => result.error.as_deref(),
            Some(report) if !report.fits => Some("no room"),
            Some(report) if report.overloaded => Some("overloaded"),
            Some(report) if !report.meets_limits => Some("too slow"),
            Some(_) => Some(if result.frontier { "yes, on the frontier" } else { "yes" }),
        };
        let cells = (result.values.iter().map(|value| json!(value)))
            .chain([json!(outcome)])
            .chain(figures.unwrap_or_default().map(|figure| json!(figure)))
            .chain([json!(result.report.as_ref().map(|report| report.evidence))]);
        table.add_choice(cells.collect(), command_of("serving", &result.args), works(result));
    }
    table
}
