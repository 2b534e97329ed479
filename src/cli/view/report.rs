//! The report of one run: the verdict, time and cost first, then why.

use super::{Align, BAD, GOOD, Page, Table, command_line};
use crate::report::{DeviceReport, Failure, FailureCause, LiveTensor, Report};
use crate::units::show;

const LISTED_OPS: usize = 6;
const LISTED_TENSORS: usize = 5;
const LISTED_DEVICES: usize = 32;

pub fn report(report: &Report) -> String {
    let mut page = Page::default();
    page.title(&report.title());
    page.headline(if report.fits { GOOD } else { BAD }, &report.verdict_line());
    page.fact("Assuming", &report.settings_line());
    if let Some(device) = report.fullest_device() {
        memory(&mut page, device);
    }
    time(&mut page, report);
    if let Some(failure) = &report.failure {
        page.fact("Failure", &failure_line(failure));
    }
    fixes(&mut page, report);
    if report.devices.len() > 1 {
        page.table(device_table(&report.devices));
    }
    page.table(op_table(report));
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
    page.guesses(&report.guesses);
    page.finish()
}

fn memory(page: &mut Page, device: &DeviceReport) {
    let at = device.peak_node.as_ref().map(|node| format!(", at {node}")).unwrap_or_default();
    page.fact("Memory", &format!("{} of tensors at the peak{at}", show::bytes(device.peak_bytes)));
    let overheads = [
        ("allocator".to_owned(), device.reserved_bytes.saturating_sub(device.peak_bytes)),
        ("driver and runtime".to_owned(), device.required_bytes - device.reserved_bytes),
    ];
    let parts = device.memory.parts().map(|(kind, bytes)| (kind.name().replace("kv_", "KV "), bytes)).chain(overheads);
    let parts: Vec<_> = parts.map(|(name, bytes)| (format!("{name} {}", show::bytes(bytes)), bytes as f64)).collect();
    page.bar(&parts, device.capacity_bytes.map(|bytes| bytes as f64));
    for area in &device.areas {
        let room = area.capacity_bytes.map_or_else(|| "an unknown size".to_owned(), show::bytes);
        page.fact("Area", &format!("{} holds {} of {room}", area.name, show::bytes(area.required_bytes)));
    }
}

fn time(page: &mut Page, report: &Report) {
    let [step, low, high] = [report.step_seconds, report.step_low_seconds, report.step_high_seconds].map(show::seconds);
    page.fact("Step", &format!("{step} (90% within {low} to {high}), bound by {}", report.bound));
    let parts: Vec<_> =
        report.time.parts().map(|(name, seconds)| (format!("{name} {}", show::seconds(seconds)), seconds)).collect();
    if parts.iter().filter(|(_, seconds)| *seconds > 0.0).count() > 1 {
        page.bar(&parts, None);
    }
    let joined = |parts: &[Option<String>]| parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ");
    page.fact(
        "Tokens",
        &joined(&[
            report.first_token_seconds.map(|seconds| format!("{} to the first", show::seconds(seconds))),
            report.per_token_seconds.map(|seconds| format!("{} for each further one", show::seconds(seconds))),
        ]),
    );
    page.fact(
        "Rate",
        &joined(&[
            report.tokens_per_second.map(|rate| format!("{} tokens/s", show::count(rate))),
            report.samples_per_second.map(|rate| format!("{} samples/s", show::count(rate))),
            report.utilization.map(|share| format!("{} of peak FLOPs", show::percent(share))),
        ]),
    );
    let per_million = |rate: Option<f64>| Some(show::dollars(report.dollars_per_hour? / 3600.0 / rate? * 1e6));
    page.fact(
        "Cost",
        &joined(&[
            report.dollars_per_hour.map(|dollars| format!("{} an hour", show::dollars(dollars))),
            report
                .dollars_per_step
                .filter(|&dollars| dollars >= 1e-4)
                .map(|dollars| format!("{} a step", show::dollars(dollars))),
            (per_million(report.tokens_per_second).map(|dollars| format!("{dollars} a million tokens"))).or_else(
                || per_million(report.samples_per_second).map(|dollars| format!("{dollars} a million samples")),
            ),
        ]),
    );
    if let Some(budget) = &report.budget {
        page.fact(
            "Whole run",
            &joined(&[
                Some(format!(
                    "{} tokens in {}",
                    show::count(budget.tokens as f64),
                    show::seconds(budget.days * 86_400.0)
                )),
                Some(format!("{} device-hours", show::count(budget.device_hours))),
                budget.dollars.map(show::dollars),
            ]),
        );
    }
    if let Some(iterations) = &report.iterations {
        let first: Vec<String> = iterations.iter().take(6).map(|iteration| show::seconds(iteration.seconds)).collect();
        let total = show::seconds(iterations.iter().map(|iteration| iteration.seconds).sum());
        page.fact(
            "Iterations",
            &joined(&[
                Some(format!("{} completed in {total}", iterations.len())),
                (!first.is_empty()).then(|| format!("starting with {}", first.join(", "))),
                report.end_of_input.then(|| "then the input ran out".to_owned()),
            ]),
        );
    }
}

fn failure_line(failure: &Failure) -> String {
    let what = match failure.cause {
        FailureCause::Injected => "the injected fault hits",
        FailureCause::OutOfMemory => "memory runs out at",
        FailureCause::Fragmentation => "the tensors would fit, but fragmentation exhausts the allocator at",
    };
    let (failed, ended) = (show::seconds(failure.failed_seconds), show::seconds(failure.ended_seconds));
    format!(
        "{what} {} ({} stream, iteration {}) after {failed}; the run has drained by {ended}",
        failure.node, failure.stream, failure.iteration
    )
}

fn fixes(page: &mut Page, report: &Report) {
    if !report.fixes.is_empty() {
        page.heading("These changes fit");
    }
    for fix in &report.fixes {
        let rate = fix
            .samples_per_second
            .zip(report.samples_per_second)
            .map(|(new, old)| format!(", {:+.0}% samples/s", (new / old - 1.0) * 100.0));
        let rent = fix
            .dollars_per_hour
            .filter(|&new| Some(new) != report.dollars_per_hour)
            .map(|new| format!(", {} an hour", show::dollars(new)));
        let (needs, step) = (show::bytes(fix.required_bytes), show::seconds(fix.step_seconds));
        page.bullet(&format!(
            "{}: needs {needs}, step {step}{}{}",
            fix.change,
            rate.unwrap_or_default(),
            rent.unwrap_or_default()
        ));
        page.command(&command_line("run", &fix.args));
    }
}

fn right(titles: &[&'static str]) -> Vec<(&'static str, Align)> {
    titles.iter().map(|&title| (title, Align::Right)).collect()
}

fn device_table(devices: &[DeviceReport]) -> Table {
    let mut table = Table::new(
        &[vec![("Device", Align::Name)], right(&["Count", "Weights", "Activations", "Needs", "Has", "Fits"])].concat(),
    );
    for device in devices {
        table.row([
            device.stage.map_or_else(|| device.name.clone(), |stage| format!("stage {stage}")),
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
        let efficiency = op.efficiency.map_or_else(|| "-".to_owned(), |share| format!("{:.0}%", share * 100.0));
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
        ("Size", Align::Right),
        ("Kind", Align::Left),
        ("Last read by", Align::Name),
    ]);
    for tensor in tensors.iter().take(LISTED_TENSORS) {
        let name = if tensor.copies > 1 { format!("{} x{}", tensor.name, tensor.copies) } else { tensor.name.clone() };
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
    let mut merges = Table::new(&[("In place", Align::Name), ("Over", Align::Name), ("Refused because", Align::Left)]);
    for merge in report.merges.iter().flatten() {
        merges.row([merge.node.clone(), merge.input.clone(), merge.refused.clone().unwrap_or_else(|| "-".to_owned())]);
    }
    page.table(merges);
    let mut chains = Table::new(
        &[vec![("Chain", Align::Name)], right(&["Submitted", "Pool wait", "Run", "Scheduled", "Succeeded"])].concat(),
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
