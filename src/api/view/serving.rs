//! A server under load, and the cheapest ones.

use super::{Align, BAD, GOOD, Page, Table, command_line};
use crate::report::{Latency, ServingPlans, ServingReport};
use crate::units::show;

pub fn report(report: &ServingReport) -> String {
    let mut page = Page::default();
    page.title(&report.title());
    page.headline(if report.meets_limits { GOOD } else { BAD }, &report.verdict_line());
    page.fact("Load", &report.load);
    page.fact("Assuming", &report.settings_line());
    page.fact("Layout", &report.layout_line());
    let (memory, parts) = (&report.memory, report.memory.parts());
    let longest = memory
        .longest_request_tokens
        .filter(|_| report.fits)
        .map(|tokens| format!("; the cache holds {} tokens", show::grouped(tokens)));
    page.fact(
        "Memory",
        &format!("of each device, at the peak{}", longest.unwrap_or_default()),
    );
    page.bar(
        &parts.map(|(name, bytes)| (format!("{name} {}", show::bytes(bytes)), bytes as f64)),
        memory.allowed_bytes.map(|bytes| bytes as f64),
    );
    if report.fits {
        service(&mut page, report);
    }
    if !report.meets_limits {
        page.note("Add --cheapest, with no count in --cluster, to find a layout and a size that will do.");
    }
    page.guesses(&report.guesses);
    page.finish()
}

fn service(page: &mut Page, report: &ServingReport) {
    if report.preemptions_per_request > 0.0 {
        page.fact(
            "Preempted",
            &format!(
                "{} times for each request, as the cache ran out",
                show::rounded(report.preemptions_per_request)
            ),
        );
    }
    let (rate, capacity) = (report.requests_per_second, report.capacity_requests_per_second);
    page.fact(
        "Rate",
        &format!(
            "{} requests/s ({:.0}% of capacity), {} output tokens/s",
            show::rounded(rate),
            100.0 * rate / capacity,
            show::count(report.output_tokens_per_second.round())
        ),
    );
    if let (Some(hour), Some(output), Some(all)) = (
        report.dollars_per_hour,
        report.dollars_per_million_output_tokens,
        report.dollars_per_million_tokens,
    ) {
        let [hour, output, all] = [hour, output, all].map(show::dollars);
        page.fact(
            "Cost",
            &format!("{hour} an hour; {output} for a million output tokens, or {all} counting prompt tokens too"),
        );
    }
    let titles = ["Mean", "p50", "p90", "p99"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[("Latency", Align::Left)], &titles[..]].concat());
    for (name, latency) in report.latencies() {
        let Some(Latency {
            mean_seconds,
            p50_seconds,
            p90_seconds,
            p99_seconds,
            ..
        }) = latency.cloned()
        else {
            continue;
        };
        // In an overload, waiting times only tell how long the simulation ran.
        let cell = |seconds| {
            if report.overloaded && name != "Per token" {
                "unbounded".to_owned()
            } else {
                show::seconds(seconds)
            }
        };
        table.row(
            [name.to_owned()]
                .into_iter()
                .chain([mean_seconds, p50_seconds, p90_seconds, p99_seconds].map(cell)),
        );
    }
    page.table(table);
    page.note(&report.latency_note());
}

pub fn plans(answer: &ServingPlans) -> String {
    let mut page = Page::default();
    page.title(&format!("Cheapest ways to serve {}", answer.model));
    let best = answer.plans.first();
    page.headline(if best.is_some() { GOOD } else { BAD }, &answer.verdict_line());
    page.fact("Load", &answer.load);
    if let Some(plan) = best {
        let report = &plan.report;
        page.fact(
            "Limits",
            &report
                .limits
                .iter()
                .map(|limit| limit.describe())
                .collect::<Vec<_>>()
                .join("; "),
        );
        page.fact("Assuming", &report.settings_line());
        let figures = ["$/hour", "$/M out", "First", "Per token", "Load"].map(|title| (title, Align::Right));
        let mut table = Table::new(&[&[("Cluster", Align::Name), ("Layout", Align::Left)], &figures[..]].concat());
        let percentile = report.limited_percentile();
        for report in answer.plans.iter().map(|plan| &plan.report) {
            let [first, further] = report
                .limited_latencies()
                .map(|seconds| seconds.map_or_else(String::new, show::seconds));
            let [hour, million] = [report.dollars_per_hour, report.dollars_per_million_output_tokens]
                .map(|dollars| dollars.map_or_else(String::new, show::dollars));
            let load = format!(
                "{:.0}%",
                100.0 * report.requests_per_second / report.capacity_requests_per_second
            );
            table.row([
                report.setting("cluster"),
                report.layout(),
                hour,
                million,
                first,
                further,
                load,
            ]);
        }
        page.table(table);
        page.note(&format!(
            "Latencies are at p{percentile}; Load is the share of capacity; $/M out is for a million output tokens. {} \
             The cheapest in full:",
            report.uncertainty()
        ));
        page.command(&command_line("serving", &plan.args));
    }
    if !answer.rejected.is_empty() {
        page.heading("Ruled out");
        answer
            .rejected
            .iter()
            .for_each(|device| page.bullet(&format!("{}: {}", device.cluster, device.reason)));
    }
    page.guesses(best.map_or(&[], |plan| &plan.report.guesses));
    page.finish()
}
