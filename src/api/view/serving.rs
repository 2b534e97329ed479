//! A server under load, and the cheapest ones.

use super::{Align, BAD, GOOD, Page, Table, command_line, launch};
use crate::report::{Evidence, ServingPlans, ServingReport};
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
        .map(|tokens| format!("; the KV cache holds {} tokens", show::grouped(tokens)));
    page.fact(
        "Memory",
        &format!("of each device, at the peak{}", longest.unwrap_or_default()),
    );
    page.bar(
        &parts.map(|(_, name, bytes)| (format!("{name} {}", show::bytes(bytes)), bytes as f64)),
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
    for (label, figures) in report.figures() {
        let figures: Vec<_> = figures.iter().map(|(value, unit)| format!("{value} {unit}")).collect();
        page.fact(label, &figures.join(", "));
    }
    let titles = ["Mean", "p50", "p90", "p99"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[("Latency", Align::Left)], &titles[..]].concat());
    for (kind, latency) in report.settled_latencies() {
        let name = kind
            .acronym()
            .map_or(kind.title().to_owned(), |short| format!("{} ({short})", kind.title()));
        let cells = match latency {
            Some(own) => [own.mean_seconds, own.p50_seconds, own.p90_seconds, own.p99_seconds].map(show::seconds),
            None => ["unbounded"; 4].map(str::to_owned),
        };
        table.row([name].into_iter().chain(cells));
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
        page.fact("Validated", &line);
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
        let (million, unit) = (
            if report.generates() { "$/M out" } else { "$/M req" },
            report.dollars_per_million().1,
        );
        let figures = ["$/hour", million, "TTFT", "TPOT", "Load"].map(|title| (title, Align::Right));
        let names = [("Cluster", Align::Left), ("Layout", Align::Left)];
        let mut table = Table::new(&[&names[..], &figures, &[(Evidence::COLUMN, Align::Left)]].concat());
        let percentile = report.limited_percentile();
        for report in answer.plans.iter().map(|plan| &plan.report) {
            let [first, further] = report
                .limited_latencies()
                .map(|seconds| seconds.map_or_else(String::new, show::seconds));
            let [hour, million] = [report.dollars_per_hour, report.dollars_per_million().0]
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
                report.evidence.cell().to_owned(),
            ]);
        }
        page.table(table);
        page.note(&format!(
            "Latencies are at p{percentile}; Load is the share of capacity; {million} is for {unit}. {} The cheapest in full:",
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
