//! A server under load, and the cheapest ones.

use super::{Align, BAD, GOOD, Page, Table, command_line, launch};
use crate::report::{Evidence, Latency, ServingPlans, ServingReport, ServingSweep};
use crate::units::show;

pub fn report(report: &ServingReport) -> String {
    let mut page = Page::default();
    page.title(&report.title());
    page.headline(if report.meets_limits { GOOD } else { BAD }, &report.verdict_line());
    page.fact("Evidence", &report.basis.evidence_line());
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
    page.guesses(report.guesses.iter().filter(|guess| guess.is_apart_from_evidence()));
    launch::section(&mut page, report.launch.as_ref());
    page.finish()
}

fn service(page: &mut Page, report: &ServingReport) {
    report
        .fleet_facts()
        .iter()
        .for_each(|(name, fact)| page.fact(name, fact));
    let tokens = report.generates().then(|| {
        format!(
            ", {} output tokens/s",
            show::count(report.output_tokens_per_second.round())
        )
    });
    let (rate, capacity) = (report.requests_per_second, report.capacity_requests_per_second);
    page.fact(
        "Rate",
        &format!(
            "{} requests/s ({:.0}% of capacity){}",
            show::rounded(rate),
            100.0 * rate / capacity,
            tokens.unwrap_or_default()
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
    } else if let Some((hour, million)) = report.dollars_per_hour.zip(report.dollars_per_million_requests) {
        page.fact(
            "Cost",
            &format!(
                "{} an hour; {} for a million requests",
                show::dollars(hour),
                show::dollars(million)
            ),
        );
    }
    let million = report
        .dollars_per_million_output_tokens
        .or(report.dollars_per_million_requests);
    if let Some(dollars) = million.filter(|_| report.cost_high_ratio > 1.0) {
        let [low, high] = [report.cost_low_ratio, report.cost_high_ratio].map(|ratio| show::dollars(dollars * ratio));
        let unit = if report.generates() {
            "output tokens"
        } else {
            "requests"
        };
        page.fact("90% within", &format!("{low} to {high} for a million {unit}"));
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
            [name
                .replace("First token", "First token (TTFT)")
                .replace("Per token", "Per token (TPOT)")]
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
    if let Some(plan) = best {
        page.fact("Evidence", &plan.report.basis.evidence_line());
    }
    if let Some((line, plan)) = answer.measured_line().zip(answer.best_measured.as_ref()) {
        page.fact("Measured", &line);
        page.command(&command_line("serving", &plan.args));
    }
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
        let figures = ["$/hour", "$/M out", "TTFT", "TPOT", "Load"].map(|title| (title, Align::Right));
        let names = [("Cluster", Align::Name), ("Layout", Align::Left)];
        let mut table = Table::new(&[&names[..], &figures, &[("Measured", Align::Left)]].concat());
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
                (if report.evidence == Evidence::Measured {
                    "yes"
                } else {
                    "no"
                })
                .to_owned(),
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
    page.guesses(best.into_iter().flat_map(|plan| &plan.report.guesses));
    launch::section(&mut page, best.and_then(|plan| plan.report.launch.as_ref()));
    page.finish()
}

pub fn sweep(swept: &ServingSweep) -> String {
    let mut page = Page::default();
    let [done, all] = [swept.results.len() as u64, swept.combinations].map(show::grouped);
    let end = if swept.interrupted { "; stopped early" } else { "" };
    page.title(&if done == all {
        format!("Sweep of {all} servers")
    } else {
        format!("Sweep of {done} of {all} servers{end}")
    });
    let varied = swept.varied.iter().map(|flag| (flag.as_str(), Align::Name));
    let figures = ["Requests/s", "Tokens/s", "TTFT", "TPOT", "$/M out"].map(|title| (title, Align::Right));
    let mut table = Table::new(
        &varied
            .chain(figures)
            .chain([("Serves", Align::Left)])
            .collect::<Vec<_>>(),
    );
    for result in &swept.results {
        let figures = result.report.as_ref().filter(|report| report.fits).map(|report| {
            let [first, further] = report.limited_latencies();
            [
                Some(show::rounded(report.requests_per_second)),
                report
                    .generates()
                    .then(|| show::count(report.output_tokens_per_second.round())),
                first.filter(|_| !report.overloaded).map(show::seconds),
                further.map(show::seconds),
                report.dollars_per_million_output_tokens.map(show::dollars),
            ]
        });
        let verdict = match &result.report {
            None => "error",
            Some(report) if !report.fits => "NO ROOM",
            Some(report) if report.overloaded => "OVERLOADED",
            Some(report) if !report.meets_limits => "TOO SLOW",
            Some(_) if result.frontier => "yes *",
            Some(_) => "yes",
        };
        let cells = figures
            .unwrap_or_default()
            .map(|cell| cell.unwrap_or_else(|| "-".to_owned()));
        table.row(result.values.iter().cloned().chain(cells).chain([verdict.to_owned()]));
    }
    page.table(table);
    if let Some(report) = swept.results.iter().find_map(|result| result.report.as_ref()) {
        page.note(&format!(
            "* On the frontier: nothing else is both faster for each token and cheaper. Latencies are at p{}. {}",
            report.limited_percentile(),
            report.uncertainty()
        ));
        page.guesses(&report.guesses);
    }
    let errors = super::distinct(swept.results.iter().filter_map(|result| result.error.as_ref()));
    if !errors.is_empty() {
        page.heading("Impossible combinations");
    }
    errors.iter().for_each(|error| page.bullet(error));
    page.finish()
}
