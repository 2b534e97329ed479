//! The page of a search for the best plan.

use maud::html;
use serde_json::{Value, json};

use super::Page;
use super::blocks::{chips, command, fact, guesses, note, section, verdict, warnings};
use super::launch::launch;
use super::run::summary;
use super::widgets::{Series, Table, command_of, tables, widget};
use crate::report::{Evidence, RankedPlan, Report, SearchReport};

pub fn plan(found: &SearchReport) -> Page {
    let best = found.plans.first();
    let listing = html! {
        @for (subject, text) in found.facts() { (fact(subject, &text)) }
        @if best.is_some() {
            (tables(&[plans(&found.listed())]))
            (note(&format!("{} {}", found.legend(), Evidence::LEGEND)))
        }
    };
    let content = html! {
        (chips(&best.map(|best| best.report.settings_line()).unwrap_or_default()))
        (verdict(best.is_some(), &found.verdict_line()))
        @if let Some(RankedPlan { args, report, .. }) = best {
            (warnings(&report.warnings))
            (command("run", args))
            (summary(report))
            (launch(report.launch.as_ref()))
        }
        @if let Some((line, plan)) = found.measured_line() {
            (section("Validated", &line, command("run", &plan.args)))
        }
        @if let Some(nearest) = &found.nearest {
            (section("The nearest", &nearest.line(), command("run", &nearest.args)))
        }
        (section("Plans", best.map_or("", |_| "Choose a row for its command."), listing))
        @if let Some(plot) = plot(found) {
            @let lead = "The listed plans, by rank; --top lists more. Choose a dot for its command.";
            (section("Cost against time", lead, widget("plot", &plot)))
        }
        @if best.is_some() { (guesses(found.listed().into_iter().flat_map(|plan| &plan.report.guesses))) }
    };
    Page {
        command: "plan",
        title: best.map_or_else(|| "No plan was found".to_owned(), |best| best.report.title()),
        content,
    }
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
            "label": format!("{}. {}", place + 1, plan.layout()),
            "title": format!("{}. {} on {cluster}", place + 1, plan.layout()),
            "text": report.verdict_line(),
            "command": command_of("run", &plan.args),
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
            "key": series.key(""),
            "points": points,
        })
    })
}

fn plans(plans: &[&RankedPlan]) -> Table {
    let columns = [
        ("Rank", "rank"),
        ("Plan", "text"),
        ("Cluster", "text"),
        ("Step", "seconds"),
        ("Cost", "dollars"),
        ("MFU", "percent"),
        ("Needs", "bytes"),
        ("Behind", "percent"),
        (Evidence::COLUMN, "text"),
        ("Near tie", "text"),
    ];
    let mut table = Table::new("Plans", &columns);
    for (place, plan) in plans.iter().enumerate() {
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
        let cells = json!([
            place + 1,
            plan.layout(),
            cluster(plan),
            step_seconds,
            dollars_per_step,
            utilization,
            needs,
            behind,
            plan.report.evidence.cell(),
            tie
        ]);
        table.add_choice(cells, command_of("run", &plan.args), true);
    }
    table
}
