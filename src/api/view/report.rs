//! The report of one run: the verdict, time and cost first, then why.

use super::{Align, BAD, GOOD, NOTICE, Page, Table, launch};
use crate::report::{DeviceReport, FailureCause, LiveTensor, Report};
use crate::units::show;

const LISTED_OPS: usize = 6;
const LISTED_TENSORS: usize = 5;
const LISTED_DEVICES: usize = 32;

pub fn report(report: &Report) -> String {
    let mut page = Page::default();
    page.title(&report.title());
    let style = match (report.fits, report.close_call) {
        (_, true) => NOTICE,
        (true, _) => GOOD,
        (false, _) => BAD,
    };
    page.headline(style, &report.verdict_line());
    if let Some(largest) = &report.largest {
        page.fact(
            "Largest",
            &format!("--{} {}; {}", largest.flag, largest.size, largest.limit),
        );
    }
    page.fact("Evidence", &report.basis.evidence_line());
    page.fact("Assuming", &report.settings_line());
    if let Some(device) = report.fullest_device() {
        memory(&mut page, device);
    }
    if let Some(host) = report.hosts.iter().max_by_key(|host| host.required_bytes) {
        let room = host
            .capacity_bytes
            .map_or(String::new(), |bytes| format!(" of {}", show::bytes(bytes)));
        page.fact(
            "Host",
            &format!("{}{room} for what is offloaded", show::bytes(host.required_bytes)),
        );
    }
    if let Some(line) = report.layout_line() {
        page.fact("Layout", &line);
    }
    time(&mut page, report);
    if let Some(failure) = &report.failure {
        page.fact("Failure", &failure.line());
    }
    fixes(&mut page, report);
    if report.devices.len() > 1 {
        page.table(device_table(&report.devices));
    }
    page.table(op_table(report));
    let stages = report.devices.iter().filter(|device| device.stage.is_some()).count();
    if stages > 1 {
        page.note(&format!(
            "These times add up all {stages} stages, counting one device of each."
        ));
    }
    match (&report.failure, report.fullest_device()) {
        (Some(failure), _) if failure.cause == FailureCause::Injected => {
            page.table(tensor_table("Alive at the failure", &failure.live_tensors))
        }
        (_, Some(device)) => match device.overfull_area() {
            Some(area) => page.table(tensor_table(&format!("Largest in {}", area.name), &area.tensors)),
            None => page.table(tensor_table("Largest at the peak", &device.peak_tensors)),
        },
        _ => {}
    }
    listings(&mut page, report);
    page.guesses(report.guesses.iter().filter(|guess| guess.is_apart_from_evidence()));
    launch::section(&mut page, report.launch.as_ref().filter(|_| report.fits));
    page.finish()
}

fn memory(page: &mut Page, device: &DeviceReport) {
    page.fact("Memory", &device.peak_line());
    let part = |(_, name, bytes)| (format!("{name} {}", show::bytes(bytes)), bytes as f64);
    page.bar(
        &device.needs().into_iter().map(part).collect::<Vec<_>>(),
        device.capacity_bytes.map(|bytes| bytes as f64),
    );
    device.areas.iter().for_each(|area| page.fact("Area", &area.line()));
}

fn time(page: &mut Page, report: &Report) {
    let step = show::seconds(report.step_seconds);
    page.fact(
        "Step",
        &format!("{step} ({}), bound by {}", report.interval_line(), report.bound_line()),
    );
    let parts: Vec<_> = report
        .time
        .parts()
        .map(|(name, seconds)| (format!("{name} {}", show::seconds(seconds)), seconds))
        .collect();
    if parts.iter().filter(|(_, seconds)| *seconds > 0.0).count() > 1 {
        page.bar(&parts, None);
    }
    for (label, figures) in report.figures() {
        page.fact(
            label,
            &figures
                .iter()
                .map(|(value, unit)| format!("{value} {unit}"))
                .collect::<Vec<_>>()
                .join(", "),
        );
    }
    page.fact("90% within", &report.ranges_line());
    page.fact("Iterations", &report.iterations_line().unwrap_or_default());
}

fn fixes(page: &mut Page, report: &Report) {
    if !report.fixes.is_empty() {
        page.heading("These changes fit");
    } else if !report.fits {
        page.note("No small change that was tried makes it fit.");
    }
    for fix in &report.fixes {
        page.bullet(&format!("{}: {}", fix.change, fix.effect(report)));
        launch::fix(page, fix, report.setting("launch").is_some_and(|is_on| is_on == "true"));
    }
}

fn right(titles: &[&'static str]) -> Vec<(&'static str, Align)> {
    titles.iter().map(|&title| (title, Align::Right)).collect()
}

fn device_table(devices: &[DeviceReport]) -> Table {
    let mut table = Table::new(
        &[
            vec![("Device", Align::Left)],
            right(&["Count", "Weights", "Activations", "Needs", "Has", "Fits"]),
        ]
        .concat(),
    );
    for device in devices {
        table.row([
            device.short_name(),
            show::grouped(device.count),
            show::bytes(device.memory.weights_bytes),
            show::bytes(device.memory.activations_bytes),
            show::bytes(device.required_bytes),
            device.capacity_bytes.map_or_else(|| "?".to_owned(), show::bytes),
            (if device.fits { "yes" } else { "NO" }).to_owned(),
        ]);
    }
    table.at_most(LISTED_DEVICES)
}

fn op_table(report: &Report) -> Table {
    let columns = [
        vec![("Costliest ops", Align::Name), ("Op", Align::Name)],
        right(&["Time", "Share"]),
        vec![("Bound", Align::Left)],
        right(&["Of limit"]),
    ];
    let mut table = Table::new(&columns.concat());
    for op in report.costliest.iter().take(LISTED_OPS) {
        let efficiency = op
            .efficiency
            .map_or_else(|| "-".to_owned(), |share| format!("{:.0}%", share * 100.0));
        table.row([
            op.name.clone(),
            op.op.clone(),
            show::seconds(op.seconds),
            show::percent(op.share),
            op.bound.to_string(),
            efficiency,
        ]);
    }
    table
}

fn tensor_table(title: &str, tensors: &[LiveTensor]) -> Table {
    let mut table = Table::new(&[
        (title, Align::Name),
        ("Total size", Align::Right),
        ("Kind", Align::Left),
        ("Last read by", Align::Name),
    ]);
    for tensor in tensors.iter().take(LISTED_TENSORS) {
        let name = if tensor.copies > 1 {
            format!("{} x{}", tensor.name, tensor.copies)
        } else {
            tensor.name.clone()
        };
        table.row([
            name,
            show::bytes(tensor.bytes),
            tensor.kind.to_string(),
            tensor.last_reader.clone().unwrap_or_else(|| "-".to_owned()),
        ]);
    }
    table
}

/// What `--nodes` adds.
fn listings(page: &mut Page, report: &Report) {
    let mut nodes = Table::new(
        &[
            vec![("Node", Align::Name), ("Op", Align::Name)],
            right(&["Start", "Time", "Runs"]),
            vec![("Output", Align::Left)],
        ]
        .concat(),
    );
    for node in report.nodes.iter().flatten() {
        let output = node
            .outputs
            .first()
            .map(|output| format!("{} {}", output.dtype, show::shape(&output.shape)))
            .unwrap_or_default();
        nodes.row([
            node.name.clone(),
            node.op.clone(),
            show::seconds(node.start_seconds),
            show::seconds(node.seconds),
            node.runs.to_string(),
            output,
        ]);
    }
    page.table(nodes.with_whole_names());
    let mut merges = Table::new(&[
        ("In place", Align::Name),
        ("Over", Align::Name),
        ("Refused because", Align::Left),
    ]);
    for merge in report.merges.iter().flatten() {
        merges.row([
            merge.node.clone(),
            merge.input.clone(),
            merge.refused.clone().unwrap_or_else(|| "-".to_owned()),
        ]);
    }
    page.table(merges);
    let mut chains = Table::new(
        &[
            vec![("Chain", Align::Name)],
            right(&["Submitted", "Pool wait", "Run", "Scheduled", "Succeeded"]),
        ]
        .concat(),
    );
    for chain in report.chains.iter().flatten() {
        let times = [
            Some(chain.submitted_seconds),
            Some(chain.pool_wait_seconds),
            Some(chain.run_seconds),
            chain.to_scheduled_seconds,
            Some(chain.to_succeeded_seconds),
        ];
        chains.row(
            [chain.nodes.join(", ")]
                .into_iter()
                .chain(times.map(|time| time.map_or_else(|| "-".to_owned(), show::seconds))),
        );
    }
    page.table(chains);
}
