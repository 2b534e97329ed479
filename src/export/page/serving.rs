//! The pages of a server under load, and of the cheapest ones.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::Page;
use super::blocks::{
    Segment, Tile, bar, chips, command, doubted_verdict, evidence, fact, guesses, section, tiles, verdict, warnings,
};
use super::launch::launch;
use super::sweep::{TABLE_LEAD, coloured_flag, is_shared, named};
use super::widgets::{Column, Series, Table, command_of, tables, widget};
use crate::cluster::split_count;
use crate::names::distinct;
use crate::report::{
    Latency, ServingPlan, ServingPlans, ServingReport, ServingSweep, ServingSweepResult, known_figures,
};
use crate::units::show;

pub fn serving(report: &ServingReport) -> Page {
    let content = html! {
        (chips(&report.settings_line()))
        (doubted_verdict(report.meets_limits, report.close_call, &report.verdict_line()))
        (warnings(&report.warnings))
        @if report.fits { (headline(report)) }
        (details(report))
        (guesses(report.guesses.iter().filter(|guess| guess.is_apart_from_evidence())))
    };
    Page {
        command: "serving",
        title: report.title(),
        content,
    }
}

/// In an overload, waiting times only tell how long the simulation ran.
fn settled(report: &ServingReport) -> impl Iterator<Item = (&'static str, &Latency)> {
    let latencies = report
        .latencies()
        .into_iter()
        .filter_map(|(name, latency)| Some((name, latency?)));
    latencies.filter(|&(name, _)| !report.overloaded || name == "Per token")
}

fn headline(report: &ServingReport) -> Markup {
    let latency = |(name, latency): (&'static str, &Latency)| -> Tile {
        let figures = [
            (latency.p90_seconds, "at p90"),
            (latency.p50_seconds, "at p50"),
            (latency.p99_seconds, "at p99"),
        ];
        (
            name,
            figures.map(|(seconds, unit)| (show::seconds(seconds), unit)).into(),
        )
    };
    let rate = vec![
        (show::rounded(report.requests_per_second), "requests/s"),
        (show::rounded(report.capacity_requests_per_second), "at the most"),
        (show::count(report.output_tokens_per_second), "output tokens/s"),
    ];
    let cost = known_figures([
        (report.dollars_per_hour.map(show::dollars), "an hour"),
        (
            report.dollars_per_million_output_tokens.map(show::dollars),
            "a million output tokens",
        ),
        (
            report.dollars_per_million_tokens.map(show::dollars),
            "counting prompts too",
        ),
    ]);
    tiles(
        settled(report)
            .take(2)
            .map(latency)
            .chain([("Rate", rate), ("Cost", cost)]),
    )
}

fn details(report: &ServingReport) -> Markup {
    let parts = report
        .memory
        .parts()
        .into_iter()
        .zip(["weights", "activations", "kv_cache", "mist"]);
    let segments = parts.map(|((name, bytes), colour)| Segment::bytes(colour, name, bytes));
    let memory = bar(segments, report.memory.allowed_bytes.map(|bytes| bytes as f64), None);
    let service = html! {
        (fact("Load", &report.load))
        (fact("Layout", &report.layout_line()))
        @for (name, text) in report.fleet_facts() { (fact(name, &text)) }
    };
    let distributions = html! {
        div.columns.thirds {
            @for (name, latency) in settled(report) { (widget("plot", &distribution(report, name, latency))) }
        }
    };
    html! {
        (evidence(report.evidence, &report.basis.evidence_line()))
        div.columns {
            (section("Memory", "Of each device at the peak, within the engine's share.", memory))
            (section("Service", "", service))
        }
        (launch(report.launch.as_ref()))
        @if settled(report).next().is_some() {
            (section("Latency distributions", &report.latency_note(), distributions))
        }
    }
}

/// The share of requests that are at least as fast as each time.
fn distribution(report: &ServingReport, name: &str, latency: &Latency) -> Value {
    let limit = report
        .limits
        .iter()
        .find(|limit| limit.latency.replace('_', " ").eq_ignore_ascii_case(name));
    let curve: Vec<[f64; 2]> = (0..)
        .zip(&latency.percentiles_seconds)
        .map(|(at, &seconds)| [seconds, f64::from(at) / 100.0])
        .collect();
    let mark = |at: usize| {
        let [x, y] = *curve.get(at)?;
        let title = format!("p{at}");
        let label = format!("{title} {}", show::seconds(x));
        Some(json!({ "x": x, "y": y, "size": 4, "colour": "blue", "label": label, "title": title }))
    };
    json!({
        "x": { "title": name, "format": "seconds" },
        "y": { "title": "Requests", "format": "percent", "most": 1 },
        "points": ([50, 90, 99].into_iter().filter_map(mark).collect::<Vec<_>>()),
        "lines": [{ "colour": "blue", "points": curve }],
        "limit": limit.map(|limit| json!({ "x": limit.limit_seconds, "name": format!("p{} limit", limit.percentile) })),
        "key": [],
        "height": 280,
    })
}

pub fn serving_plans(answer: &ServingPlans) -> Page {
    let best = answer.plans.first();
    let rejected = html! { @for device in &answer.rejected { (fact(&device.cluster, &device.reason)) } };
    let content = html! {
        (chips(&best.map(|plan| plan.report.settings_line()).unwrap_or_default()))
        (verdict(best.is_some(), &answer.verdict_line()))
        @if let Some(ServingPlan { args, report, .. }) = best {
            (warnings(&report.warnings))
            (headline(report))
            (section("The cheapest", &report.verdict_line(), command("serving", args)))
            @if let Some((line, plan)) = answer.measured_line().zip(answer.best_measured.as_ref()) {
                (section("Measured", &line, command("serving", &plan.args)))
            }
            @let percentile = report.limited_percentile();
            @let lead = format!("Latencies are at p{percentile}. Choose a dot or a row for its command.");
            @let plans = html! { (widget("plot", &cost_plot(&answer.plans))) (tables(&[plan_table(&answer.plans)])) };
            (section("Cost against time", &lead, plans))
            (details(report))
        }
        @if !answer.rejected.is_empty() { (section("Ruled out", &answer.load, rejected)) }
        (guesses(answer.plans.iter().flat_map(|plan| &plan.report.guesses)))
    };
    Page {
        command: "serving",
        title: format!("Cheapest ways to serve {}", answer.model),
        content,
    }
}

fn cost_plot(plans: &[ServingPlan]) -> Value {
    let device = |cluster: String| {
        split_count(&cluster)
            .map_or(cluster.as_str(), |(_, name)| name)
            .to_owned()
    };
    let devices: Vec<String> = plans
        .iter()
        .map(|plan| device(plan.report.setting("cluster")))
        .collect();
    let series = Series::of(&devices);
    // Requests for one token have no time per token.
    let has_gaps = plans.iter().all(|plan| plan.report.per_token.is_some());
    let point = |(ServingPlan { args, report, .. }, device): (&ServingPlan, &String)| {
        let title = format!("{} {}", report.setting("cluster"), report.layout());
        Some(json!({
            "x": report.limited_latencies()[usize::from(has_gaps)]?,
            "y": report.dollars_per_hour?,
            "size": 6,
            "colour": series.colour(device),
            "label": title,
            "title": title,
            "text": report.layout_line(),
            "command": command_of("serving", args),
        }))
    };
    json!({
        "x": { "title": if has_gaps { "Per token" } else { "First token" }, "format": "seconds" },
        "y": { "title": "Cost of an hour", "format": "dollars" },
        "points": plans.iter().zip(&devices).filter_map(point).collect::<Vec<_>>(),
        "key": series.key(""),
        "height": 320,
    })
}

fn plan_table(plans: &[ServingPlan]) -> Table {
    let columns = [
        ("Cluster", "text"),
        ("Layout", "text"),
        ("Replicas", "count"),
        ("An hour", "dollars"),
        ("A million output tokens", "dollars"),
        ("First token", "seconds"),
        ("Per token", "seconds"),
        ("Of capacity", "percent"),
        ("Evidence", "text"),
    ];
    let mut table = Table::new("Plans", &columns);
    for ServingPlan { args, report, .. } in plans {
        let ([first, further], load) = (
            report.limited_latencies(),
            report.requests_per_second / report.capacity_requests_per_second,
        );
        let (hour, million) = (report.dollars_per_hour, report.dollars_per_million_output_tokens);
        let cells = json!([
            report.setting("cluster"),
            report.layout(),
            report.replicas,
            hour,
            million,
            first,
            further,
            load,
            report.evidence.name()
        ]);
        table.add_choice(cells, command_of("serving", args), true);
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
    let end = if swept.interrupted { "; stopped early" } else { "" };
    Page {
        command: "sweep",
        title: format!("Sweep of {all} servers, with {serving} that can serve the load{end}"),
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
