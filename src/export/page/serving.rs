//! The pages of a server under load, and of the cheapest ones.

use maud::{Markup, html};
use serde_json::{Value, json};

use super::Page;
use super::blocks::{
    Segment, Tile, bar, chips, command, doubted_verdict, evidence, fact, guesses, part, section, tiles, verdict,
    warnings,
};
use super::launch::launch;
use super::widgets::{Series, Table, command_of, tables, widget};
use crate::cluster::split_count;
use crate::report::{Evidence, Latency, LatencyKind, ServingPlan, ServingPlans, ServingReport};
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

fn settled(report: &ServingReport) -> impl Iterator<Item = (LatencyKind, &Latency)> {
    report
        .settled_latencies()
        .filter_map(|(kind, latency)| Some((kind, latency?)))
}

fn headline(report: &ServingReport) -> Markup {
    let latency = |(kind, latency): (LatencyKind, &Latency)| -> Tile {
        let figures = [
            (latency.p90_seconds, "at p90"),
            (latency.p50_seconds, "at p50"),
            (latency.p99_seconds, "at p99"),
        ];
        (
            kind.title(),
            figures.map(|(seconds, unit)| (show::seconds(seconds), unit)).into(),
        )
    };
    tiles(settled(report).take(2).map(latency).chain(report.figures()))
}

fn details(report: &ServingReport) -> Markup {
    let parts = report.memory.parts().into_iter();
    let segments = parts.map(|(key, name, bytes)| Segment::bytes(key, name, bytes));
    let memory = bar(segments, report.memory.allowed_bytes.map(|bytes| bytes as f64), None);
    let service = html! {
        (fact("Load", &report.load))
        (fact("Layout", &report.layout_line()))
        @if report.fits {
            (fact("Capacity", &format!("{} requests/s at most", show::rounded(report.capacity_requests_per_second))))
        }
        @for (name, text) in report.fleet_facts() { (fact(name, &text)) }
    };
    let distributions = html! {
        div.columns.thirds {
            @for (kind, latency) in settled(report) { (widget("plot", &distribution(report, kind, latency))) }
        }
    };
    html! {
        (evidence(&report.basis))
        div.columns {
            (part("memory", "Memory", "Of each device at the peak, within the engine's share.", memory))
            (section("Service", "", service))
        }
        (launch(report.launch.as_ref()))
        @if settled(report).next().is_some() {
            (section("Latency distributions", &report.latency_note(), distributions))
        }
    }
}

/// The share of requests that are at least as fast as each time.
fn distribution(report: &ServingReport, kind: LatencyKind, latency: &Latency) -> Value {
    let limit = report.limit_on(kind);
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
        "x": { "title": kind.title(), "format": "seconds" },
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
                (section("Validated", &line, command("serving", &plan.args)))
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
    let generates = plans.iter().all(|plan| plan.report.generates());
    let columns = [
        ("Cluster", "text"),
        ("Layout", "text"),
        ("An hour", "dollars"),
        (
            if generates {
                "A million output tokens"
            } else {
                "A million requests"
            },
            "dollars",
        ),
        ("First token", "seconds"),
        ("Per token", "seconds"),
        ("Of capacity", "percent"),
        (Evidence::COLUMN, "text"),
    ];
    let mut table = Table::new("Plans", &columns);
    for ServingPlan { args, report, .. } in plans {
        let ([first, further], load) = (
            report.limited_latencies(),
            report.requests_per_second / report.capacity_requests_per_second,
        );
        let (hour, million) = (report.dollars_per_hour, report.dollars_per_million().0);
        let cells = json!([
            report.setting("cluster"),
            report.layout(),
            hour,
            million,
            first,
            further,
            load,
            report.evidence.cell()
        ]);
        table.add_choice(cells, command_of("serving", args), true);
    }
    table
}
