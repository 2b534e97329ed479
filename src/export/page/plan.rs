//! The page of a search for the best plan.

use serde_json::{Value, json};

use super::html::{Html, Series, table};
use super::run::summary;
use crate::files::command_line;
use crate::report::{RankedPlan, Report, SearchReport};

pub fn plan(found: &SearchReport) -> String {
    let best = found.plans.first();
    let mut html = Html::new(
        "plan",
        &best.map_or_else(|| "No plan fits".to_owned(), |best| best.report.title()),
    );
    html.chips(&best.map(|best| best.report.settings_line()).unwrap_or_default());
    html.verdict(best.is_some(), &found.verdict_line());
    if let Some(RankedPlan { args, report, .. }) = best {
        html.warnings(&report.warnings);
        html.command(&command_line("run", args));
        summary(&mut html, report);
    }
    if let Some(nearest) = &found.nearest {
        html.section("The nearest", &nearest.line(), |html| {
            html.command(&command_line("run", &nearest.args))
        });
    }
    if let Some(plot) = plot(found) {
        html.section("Cost against time", "The listed plans; --top lists more.", |html| {
            html.widget("plot", &plot)
        });
    }
    html.section("Plans", "", |html| {
        found
            .facts()
            .iter()
            .for_each(|(subject, text)| html.fact(subject, text));
        if best.is_some() {
            html.widget("table", &json!([plans(&found.listed())]));
            html.note(RankedPlan::LEGEND);
        }
    });
    if best.is_some() {
        html.guesses(found.listed().into_iter().flat_map(|plan| &plan.report.guesses));
    }
    html.finish()
}

fn cluster(plan: &RankedPlan) -> String {
    plan.report.setting("cluster").unwrap_or_default()
}

fn plot(found: &SearchReport) -> Option<Value> {
    let clusters: Vec<String> = found.listed().into_iter().map(cluster).collect();
    let series = Series::of(&clusters);
    // Steps of different sizes are compared by the sample.
    let samples = |report: &Report| {
        report
            .samples_per_second
            .filter(|_| found.per_sample)
            .map_or(1.0, |rate| rate * report.step_seconds)
    };
    let point = |(place, (plan, cluster)): (usize, (&RankedPlan, &String))| {
        let report = &plan.report;
        Some(json!({
            "x": report.step_seconds / samples(report),
            "y": report.dollars_per_step? / samples(report),
            "size": if place == 0 { 8 } else { 5 },
            "colour": series.colour(cluster),
            "label": plan.layout(),
            "title": format!("{}. {} on {cluster}", place + 1, plan.layout()),
            "text": report.verdict_line(),
        }))
    };
    let points: Vec<Value> = found
        .listed()
        .into_iter()
        .zip(&clusters)
        .enumerate()
        .filter_map(point)
        .collect();
    let unit = if found.per_sample { "sample" } else { "step" };
    (!points.is_empty()).then(|| {
        json!({
            "x": { "title": format!("Time of a {unit}"), "format": "seconds", "log": true },
            "y": { "title": format!("Cost of a {unit}"), "format": "dollars", "log": true },
            "key": series.key(),
            "points": points,
        })
    })
}

fn plans(plans: &[&RankedPlan]) -> Value {
    let columns = [
        ("Plan", "text"),
        ("Cluster", "text"),
        ("Step", "seconds"),
        ("Cost", "dollars"),
        ("Of peak FLOPs", "percent"),
        ("Needs", "bytes"),
        ("Behind", "percent"),
        ("Near tie", "text"),
    ];
    let row = |(place, plan): (usize, &RankedPlan)| {
        let Report {
            step_seconds,
            dollars_per_step,
            utilization,
            ..
        } = plan.report;
        let (needs, tie) = (
            plan.report.fullest_device().map(|device| device.required_bytes),
            place > 0 && plan.near_tie,
        );
        let (behind, tie) = ((place > 0).then_some(plan.behind), tie.then_some("measure to choose"));
        json!([
            plan.layout(),
            cluster(plan),
            step_seconds,
            dollars_per_step,
            utilization,
            needs,
            behind,
            tie
        ])
    };
    table("Plans", &columns, plans.iter().copied().enumerate().map(row))
}
