//! A server under load, and the cheapest ones.

use serde_json::Value;

use super::{Align, BAD, GOOD, Page, Table, command_line};
use crate::report::{Latency, ServingPlans, ServingReport};
use crate::units::show;

const TELLING: [&str; 7] =
    ["runtime", "precision", "weight-precision", "kv-precision", "step-tokens", "step-sequences", "memory-fraction"];

fn setting(report: &ServingReport, flag: &str) -> String {
    match report.scenario.get(flag) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}

/// The flags whose values are neither unset nor `usual`.
fn settings(report: &ServingReport, flags: &[&str], usual: &str) -> String {
    let given =
        flags.iter().map(|flag| (flag, setting(report, flag))).filter(|(_, value)| !value.is_empty() && value != usual);
    given.map(|(flag, value)| format!("{flag}={value}")).collect::<Vec<_>>().join(" ")
}

fn layout(report: &ServingReport) -> String {
    Some(settings(report, &["tp", "pp", "ep"], "1"))
        .filter(|sizes| !sizes.is_empty())
        .unwrap_or_else(|| "tp=1".to_owned())
}

fn uncertainty(report: &ServingReport) -> String {
    format!(
        "Nine in ten real engines take {:.2} to {:.2} times as long for a step.",
        report.step_low_ratio, report.step_high_ratio
    )
}

pub fn report(report: &ServingReport) -> String {
    let mut page = Page::default();
    page.title(&format!("Serving {} on {}", setting(report, "model"), setting(report, "cluster")));
    page.headline(if report.meets_limits { GOOD } else { BAD }, &report.verdict_line());
    page.fact("Load", &report.load);
    page.fact("Assuming", &settings(report, &TELLING, ""));
    let (memory, plural) = (&report.memory, if report.replicas == 1 { "" } else { "s" });
    let replicas = format!("{} replica{plural} of {}", show::grouped(report.replicas), layout(report));
    page.fact(
        "Layout",
        &if report.fits {
            format!("{replicas}, with {} sequences in a mean step", show::rounded(report.mean_batch))
        } else {
            replicas
        },
    );
    let spare = memory.cache_bytes.unwrap_or(0).saturating_sub(memory.peak_cache_bytes);
    let parts = [
        ("weights", memory.weights_bytes),
        ("steps and runtime", memory.required_bytes - memory.weights_bytes),
        ("cache in use", memory.peak_cache_bytes),
        ("spare cache", spare),
    ];
    let longest = memory
        .longest_request_tokens
        .filter(|_| report.fits)
        .map(|tokens| format!("; the cache holds {} tokens", show::grouped(tokens)));
    page.fact("Memory", &format!("of each device, at the peak{}", longest.unwrap_or_default()));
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
            &format!("{} times for each request, as the cache ran out", show::rounded(report.preemptions_per_request)),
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
    if let (Some(hour), Some(output), Some(all)) =
        (report.dollars_per_hour, report.dollars_per_million_output_tokens, report.dollars_per_million_tokens)
    {
        let [hour, output, all] = [hour, output, all].map(show::dollars);
        page.fact(
            "Cost",
            &format!("{hour} an hour; {output} for a million output tokens, or {all} counting prompt tokens too"),
        );
    }
    let titles = ["Mean", "p50", "p90", "p99"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[("Latency", Align::Left)], &titles[..]].concat());
    let latencies = [
        ("First token", &report.first_token),
        ("Per token", &report.per_token),
        ("Whole request", &report.whole_request),
    ];
    for (name, latency) in latencies {
        let Some(Latency { mean_seconds, p50_seconds, p90_seconds, p99_seconds, .. }) = *latency else { continue };
        // In an overload, waiting times only tell how long the simulation ran.
        let cell = |seconds| {
            if report.overloaded && name != "Per token" { "unbounded".to_owned() } else { show::seconds(seconds) }
        };
        table.row([name.to_owned()].into_iter().chain([mean_seconds, p50_seconds, p90_seconds, p99_seconds].map(cell)));
    }
    page.table(table);
    page.note(&format!(
        "First token includes queueing. Per token is each request's mean gap after that, other requests' prompts included. {}",
        uncertainty(report)
    ));
}

pub fn plans(answer: &ServingPlans) -> String {
    let mut page = Page::default();
    page.title(&format!("Cheapest ways to serve {}", answer.model));
    let best = answer.plans.first();
    match best.map(|plan| &plan.report) {
        Some(report) => {
            let rent = show::dollars(report.dollars_per_hour.unwrap_or(0.0));
            page.headline(
                GOOD,
                &format!(
                    "{} as {} x {}, for {rent} an hour",
                    setting(report, "cluster"),
                    report.replicas,
                    layout(report)
                ),
            );
        }
        None => page.headline(BAD, "No plan serves this load within the limits"),
    }
    page.fact("Load", &answer.load);
    if let Some(plan) = best {
        let report = &plan.report;
        page.fact("Limits", &report.limits.iter().map(|limit| limit.describe()).collect::<Vec<_>>().join("; "));
        page.fact("Assuming", &settings(report, &TELLING, ""));
        let figures = ["$/hour", "$/M out", "First", "Per token", "Load"].map(|title| (title, Align::Right));
        let mut table = Table::new(&[&[("Cluster", Align::Name), ("Layout", Align::Left)], &figures[..]].concat());
        let percentile = report.limits.first().map_or(90.0, |limit| limit.percentile);
        for report in answer.plans.iter().map(|plan| &plan.report) {
            let at = |name: &str, latency: &Option<Latency>| {
                let limited = report.limits.iter().find(|limit| limit.latency == name).map(|limit| limit.seconds);
                limited
                    .or(latency.as_ref().map(|latency| latency.percentiles_seconds[percentile.ceil() as usize]))
                    .map_or_else(String::new, show::seconds)
            };
            let [hour, million] = [report.dollars_per_hour, report.dollars_per_million_output_tokens]
                .map(|dollars| dollars.map_or_else(String::new, show::dollars));
            let load = format!("{:.0}%", 100.0 * report.requests_per_second / report.capacity_requests_per_second);
            table.row([
                setting(report, "cluster"),
                layout(report),
                hour,
                million,
                at("first_token", &report.first_token),
                at("per_token", &report.per_token),
                load,
            ]);
        }
        page.table(table);
        page.note(&format!(
            "Latencies are at p{percentile}; Load is the share of capacity; $/M out is for a million output tokens. {} The cheapest in full:",
            uncertainty(report)
        ));
        page.command(&command_line("serving", &plan.args));
    }
    if !answer.rejected.is_empty() {
        page.heading("Ruled out");
        answer.rejected.iter().for_each(|device| page.bullet(&format!("{}: {}", device.cluster, device.reason)));
    }
    page.guesses(best.map_or(&[], |plan| &plan.report.guesses));
    page.finish()
}
