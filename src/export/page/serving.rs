//! The pages of a server under load, and of the cheapest ones.

use serde_json::{Value, json};

use super::html::{Html, Segment, Series, Tile, table};
use crate::cluster::split_count;
use crate::files::command_line;
use crate::report::{Latency, ServingPlan, ServingPlans, ServingReport, ServingSweep, known_figures};
use crate::units::show;

pub fn serving(report: &ServingReport) -> String {
    let mut html = Html::new("serving", &report.title());
    html.chips(&report.settings_line());
    html.verdict(report.meets_limits, &report.verdict_line());
    html.warnings(&report.warnings);
    tiles(&mut html, report);
    details(&mut html, report);
    html.guesses(&report.guesses);
    html.finish()
}

/// In an overload, waiting times only tell how long the simulation ran.
fn settled(report: &ServingReport) -> impl Iterator<Item = (&'static str, &Latency)> {
    let latencies = report
        .latencies()
        .into_iter()
        .filter_map(|(name, latency)| Some((name, latency?)));
    latencies.filter(|&(name, _)| !report.overloaded || name == "Per token")
}

fn tiles(html: &mut Html, report: &ServingReport) {
    if !report.fits {
        return;
    }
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
    html.tiles(
        settled(report)
            .take(2)
            .map(latency)
            .chain([("Rate", rate), ("Cost", cost)]),
    );
}

fn details(html: &mut Html, report: &ServingReport) {
    if settled(report).next().is_some() {
        html.section("Latency distributions", &report.latency_note(), |html| {
            html.thirds(|html| {
                settled(report).for_each(|(name, latency)| html.widget("plot", &distribution(report, name, latency)))
            });
        });
    }
    html.columns(|html| {
        html.section(
            "Memory",
            "Of each device at the peak, within the engine's share.",
            |html| {
                let parts = report
                    .memory
                    .parts()
                    .into_iter()
                    .zip(["weights", "activations", "kv_cache", "mist"]);
                let segments = parts.map(|((name, bytes), colour)| Segment::bytes(colour, name, bytes));
                html.bar(segments, report.memory.allowed_bytes.map(|bytes| bytes as f64));
            },
        );
        html.section("Service", "", |html| {
            html.fact("Load", &report.load);
            html.fact("Layout", &report.layout_line());
            report
                .fleet_facts()
                .iter()
                .for_each(|(name, fact)| html.fact(name, fact));
        });
    });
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

pub fn serving_plans(answer: &ServingPlans) -> String {
    let mut html = Html::new("serving", &format!("Cheapest ways to serve {}", answer.model));
    let best = answer.plans.first();
    html.chips(&best.map(|plan| plan.report.settings_line()).unwrap_or_default());
    html.verdict(best.is_some(), &answer.verdict_line());
    if let Some(ServingPlan { args, report }) = best {
        html.warnings(&report.warnings);
        tiles(&mut html, report);
        html.section("The cheapest", &report.verdict_line(), |html| {
            html.command(&command_line("serving", args))
        });
        html.section(
            "Cost against time",
            &format!("Latencies are at p{}.", report.limited_percentile()),
            |html| {
                html.widget("plot", &cost_plot(&answer.plans));
                html.widget("table", &json!([plan_table(&answer.plans)]));
            },
        );
        details(&mut html, report);
    }
    if !answer.rejected.is_empty() {
        html.section("Ruled out", &answer.load, |html| {
            answer
                .rejected
                .iter()
                .for_each(|device| html.fact(&device.cluster, &device.reason));
        });
    }
    html.guesses(answer.plans.iter().flat_map(|plan| &plan.report.guesses));
    html.finish()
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
    let point = |(ServingPlan { report, .. }, device): (&ServingPlan, &String)| {
        let title = format!("{} {}", report.setting("cluster"), report.layout());
        Some(json!({
            "x": report.limited_latencies()[usize::from(has_gaps)]?,
            "y": report.dollars_per_hour?,
            "size": 6,
            "colour": series.colour(device),
            "label": title,
            "title": title,
            "text": report.layout_line(),
        }))
    };
    json!({
        "x": { "title": if has_gaps { "Per token" } else { "First token" }, "format": "seconds" },
        "y": { "title": "Cost of an hour", "format": "dollars" },
        "points": plans.iter().zip(&devices).filter_map(point).collect::<Vec<_>>(),
        "key": series.key(),
        "height": 320,
    })
}

fn plan_table(plans: &[ServingPlan]) -> Value {
    let columns = [
        ("Cluster", "text"),
        ("Layout", "text"),
        ("Replicas", "count"),
        ("An hour", "dollars"),
        ("A million output tokens", "dollars"),
        ("First token", "seconds"),
        ("Per token", "seconds"),
        ("Of capacity", "percent"),
    ];
    let row = |ServingPlan { report, .. }: &ServingPlan| {
        let ([first, further], load) = (
            report.limited_latencies(),
            report.requests_per_second / report.capacity_requests_per_second,
        );
        let (hour, million) = (report.dollars_per_hour, report.dollars_per_million_output_tokens);
        json!([
            report.setting("cluster"),
            report.layout(),
            report.replicas,
            hour,
            million,
            first,
            further,
            load
        ])
    };
    table("Plans", &columns, plans.iter().map(row))
}

/// Throughput against latency.
pub fn serving_sweep(swept: &ServingSweep) -> String {
    let mut html = Html::new("sweep", "Sweep of servers");
    let served = || {
        swept
            .results
            .iter()
            .filter_map(|result| Some((result, result.report.as_ref().filter(|report| report.fits)?)))
    };
    let name = |values: &[String]| {
        swept
            .varied
            .iter()
            .zip(values)
            .map(|(flag, value)| format!("{flag}={value}"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let has_gaps = served().all(|(_, report)| report.per_token.is_some());
    let points = served().filter_map(|(result, report)| {
        Some(json!({
            "x": report.limited_latencies()[usize::from(has_gaps)]?,
            "y": report.requests_per_second / report.devices as f64,
            "size": 6,
            "colour": if result.frontier { "blue" } else { "mist" },
            "label": name(&result.values),
            "title": name(&result.values),
            "text": report.verdict_line(),
        }))
    });
    let plot = json!({
        "x": { "title": if has_gaps { "Per token (TPOT)" } else { "First token (TTFT)" }, "format": "seconds" },
        "y": { "title": "Requests a second, for each device", "format": "count" },
        "points": points.collect::<Vec<_>>(),
        "key": [],
        "height": 320,
    });
    html.section(
        "Throughput against latency",
        "The coloured results are on the frontier.",
        |html| {
            html.widget("plot", &plot);
            for result in &swept.results {
                let verdict = result
                    .report
                    .as_ref()
                    .map(ServingReport::verdict_line)
                    .or(result.error.clone());
                html.fact(&name(&result.values), &verdict.unwrap_or_default());
            }
        },
    );
    html.guesses(served().flat_map(|(_, report)| &report.guesses));
    html.finish()
}
