//! The page of one run: the verdict, time and cost first, then why.

use maud::{Markup, html};

use super::blocks::{
    Segment, Tile, bar, chips, command, doubted_verdict, evidence, fact, guesses, note, part, section, tiles, warnings,
};
use super::folded::Folded;
use super::widgets::tables;
use super::{Page, kernels, launch, memory, timeline};
use crate::report::{DeviceReport, Report};
use crate::simulator::Simulation;
use crate::units::show;

pub fn run(simulation: &Simulation) -> Page {
    let report = &simulation.report;
    // A step that is too long to unroll still has a page.
    let step = Folded::of(simulation);
    let charts = html! {
        div.stack.charts {
            (memory::over_time(report, step.as_ref().ok()))
            @match &step {
                Ok(step) => (timeline::timeline(report, step)),
                Err(error) => {
                    @let help = error.help().unwrap_or("see the error of --trace");
                    (section("Timeline", &format!("Not drawn: {}; {help}.", error.cause()), html! {}))
                }
            }
            (kernels::sections(simulation, step.as_ref().ok()))
        }
    };
    around(report, charts)
}

/// Without the charts, for which the step would have to be unrolled.
#[cfg(any(test, target_family = "wasm"))]
pub fn run_in_brief(report: &Report) -> Page {
    around(report, html! {})
}

fn around(report: &Report, charts: Markup) -> Page {
    let content = html! {
        (chips(&report.settings_line()))
        (doubted_verdict(report.fits, report.close_call, &report.verdict_line()))
        (warnings(&report.warnings))
        (fixes(report))
        (summary(report))
        (launch::launch(report.launch.as_ref().filter(|_| report.fits)))
        (memory::by_device(report))
        @if let Some(failure) = &report.failure {
            @let alive = html! {
                @if report.fits { (tables(&[memory::tensor_table("Alive at the failure", &failure.live_tensors)])) }
            };
            (section("Failure", &failure.line(), alive))
        }
        (charts)
        (guesses(report.guesses.iter().filter(|guess| guess.is_apart_from_evidence())))
    };
    Page {
        command: "run",
        title: report.title(),
        content,
    }
}

fn fixes(report: &Report) -> Markup {
    let listed = html! {
        @for fix in &report.fixes {
            div.fix {
                (fact(&fix.change, &fix.effect(report)))
                (command("run", &fix.args))
                @if let Some(own) = fix.launch.as_ref().filter(|own| !own.edits.is_empty()) {
                    (launch::files(own))
                    @for difference in &own.differences { (note(&format!("but {difference}"))) }
                }
            }
        }
    };
    html! {
        @if !report.fixes.is_empty() {
            (part("fixes", "These changes fit", "", listed))
        } @else if !report.fits {
            p.note.no-fixes { "No small change that was tried makes it fit." }
        }
    }
}

/// The headline figures, and the bars that say what they are made of.
pub fn summary(report: &Report) -> Markup {
    html! {
        @if let Some(largest) = &report.largest {
            p.largest { (format!("The largest --{} is {}; {}", largest.flag, largest.size, largest.limit)) }
        }
        (tiles(headline(report)))
        div {
            @let ranges = report.ranges_line();
            @if !ranges.is_empty() { (note(&format!("90% intervals: {ranges}."))) }
            (evidence(&report.basis))
        }
        div.columns {
            @if let Some(device) = report.fullest_device() { (memory_bar(device)) }
            (time_bar(report))
        }
    }
}

/// What people came for goes first: the whole run, or how fast a reply is written.
fn headline(report: &Report) -> Vec<Tile> {
    let [step, low, high] = [report.step_seconds, report.step_low_seconds, report.step_high_seconds].map(show::seconds);
    let step = vec![(step, ""), (format!("{low} to {high}"), "is a 90% interval")];
    let [_, rate, cost, whole_run] = report.figures();
    let Some(first_token) = report.first_token_seconds else {
        return vec![whole_run, ("Step", step), rate, cost];
    };
    let speed = report.per_token_seconds.map_or_else(Vec::new, |seconds| {
        vec![
            (show::count(1.0 / seconds), "tokens/s"),
            (show::seconds(seconds), "a token (TPOT)"),
        ]
    });
    let is_batched = report.setting("batch").is_some_and(|batch| batch != "1");
    let mut tiles = vec![
        ("Speed of a reply", speed),
        ("First token (TTFT)", vec![(show::seconds(first_token), "")]),
        ("Whole reply", step),
    ];
    tiles.extend(is_batched.then_some(("Whole batch", rate.1)));
    tiles.push(cost);
    tiles
}

fn memory_bar(device: &DeviceReport) -> Markup {
    let segments = device
        .needs()
        .into_iter()
        .map(|(key, name, bytes)| Segment::bytes(key, &name, bytes));
    let (low, high) = (device.required_low_bytes, device.required_high_bytes);
    let content = html! {
        (bar(segments, device.capacity_bytes.map(|bytes| bytes as f64), Some((low as f64, high as f64))))
        @if low < high {
            (note(&format!("The bracket is a 90% interval: {} to {}.", show::bytes(low), show::bytes(high))))
        }
        @for area in &device.areas { (note(&area.line())) }
    };
    part(
        "memory",
        "Memory",
        &format!("{}: {}", device.long_name(), device.peak_line()),
        content,
    )
}

fn time_bar(report: &Report) -> Markup {
    let segments = report.time.parts().map(|(name, seconds)| Segment {
        colour: name,
        name: name.to_owned(),
        text: show::seconds(seconds),
        amount: seconds,
    });
    let content = html! {
        (bar(segments, None, None))
        @if let Some(line) = report.layout_line() { (note(&format!("Layout: {line}"))) }
        @if let Some(line) = report.iterations_line() { (note(&format!("Iterations: {line}"))) }
    };
    section(
        "Time",
        &format!("Bound by {}. Only exposed time counts.", report.bound_line()),
        content,
    )
}
