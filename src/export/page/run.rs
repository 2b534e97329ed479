//! The page of one run: the verdict, time and cost first, then why.

use serde_json::{Value, json};

use super::html::{Html, Segment, Tile, table};
use super::{kernels, timeline};
use crate::export::step::Chart;
use crate::files::command_line;
use crate::report::{DeviceReport, LiveTensor, Report};
use crate::simulator::Simulation;
use crate::units::show;

pub fn run(simulation: &Simulation) -> String {
    let report = &simulation.report;
    let mut html = Html::new("run", &report.title());
    html.chips(&report.settings_line());
    html.verdict(report.fits, &report.verdict_line());
    html.warnings(&report.warnings);
    summary(&mut html, report);
    if let Some(failure) = &report.failure {
        html.section("Failure", &failure.line(), |html| {
            if report.fits {
                html.widget(
                    "table",
                    &json!([tensor_table("Alive at the failure", &failure.live_tensors)]),
                );
            }
        });
    }
    if !report.fixes.is_empty() {
        html.section("These changes fit", "", |html| {
            for fix in &report.fixes {
                html.fact(&fix.change, &fix.effect(report));
                html.command(&command_line("run", &fix.args));
            }
        });
    }
    // A step that is too long to unroll still has a page.
    let step = Chart::of(simulation);
    let drawn = step.as_ref().map(|step| timeline::Drawn::of(step, report));
    html.section(
        "Memory over time",
        "Tensors alive on one device, by kind. The zoom follows the timeline's.",
        |html| {
            let curve = |place| drawn.as_ref().map_or(Value::Null, |drawn| drawn.memory(place));
            let devices: Vec<Value> = (report.devices.iter().enumerate())
                .map(|(place, device)| memory_of(device, curve(place)))
                .collect();
            let fullest = report.devices.iter().position(|device| {
                report
                    .fullest_device()
                    .is_some_and(|fullest| std::ptr::eq(fullest, device))
            });
            html.widget(
                "memory",
                &json!({ "devices": devices, "first": fullest, "seconds": report.step_seconds }),
            );
        },
    );
    match drawn {
        Ok(drawn) => html.section("Timeline", &drawn.lead(), |html| {
            html.widget("timeline", &drawn.timeline())
        }),
        Err(error) => {
            let lead = format!(
                "Not drawn: {}; {}.",
                error.cause(),
                error.help().unwrap_or("see the error of --trace")
            );
            html.section("Timeline", &lead, |_| {});
        }
    }
    kernels::sections(&mut html, simulation, step.as_ref().ok());
    html.guesses(&report.guesses);
    html.finish()
}

/// The headline figures, and the bars that say what they are made of.
pub fn summary(html: &mut Html, report: &Report) {
    let [step, low, high] = [report.step_seconds, report.step_low_seconds, report.step_high_seconds].map(show::seconds);
    let step: Tile = (
        "Step",
        vec![(step, ""), (format!("{low} to {high}"), "is a 90% interval")],
    );
    html.tiles([step].into_iter().chain(report.figures()));
    html.columns(|html| {
        if let Some(device) = report.fullest_device() {
            html.section(
                "Memory",
                &format!("{}: {}", device.long_name(), device.peak_line()),
                |html| {
                    let segments = device
                        .needs()
                        .into_iter()
                        .map(|(key, name, bytes)| Segment::bytes(key, &name, bytes));
                    html.bar(segments, device.capacity_bytes.map(|bytes| bytes as f64));
                    device.areas.iter().for_each(|area| html.note(&area.line()));
                },
            );
        }
        html.section(
            "Time",
            &format!("Bound by {}. Only exposed time counts.", report.bound),
            |html| {
                let segments = report.time.parts().map(|(name, seconds)| Segment {
                    colour: name,
                    name: name.to_owned(),
                    text: show::seconds(seconds),
                    amount: seconds,
                });
                html.bar(segments, None);
                html.note(
                    &report
                        .iterations_line()
                        .map(|line| format!("Iterations: {line}"))
                        .unwrap_or_default(),
                );
            },
        );
    });
}

fn tensor_table(title: &str, tensors: &[LiveTensor]) -> Value {
    let columns = [
        (title, "name"),
        ("Total size", "bytes"),
        ("Copies", "count"),
        ("Kind", "text"),
        ("Last read by", "name"),
    ];
    let row = |tensor: &LiveTensor| {
        json!([
            tensor.name,
            tensor.bytes,
            tensor.copies,
            tensor.kind,
            tensor.last_reader
        ])
    };
    table(title, &columns, tensors.iter().map(row))
}

fn memory_of(device: &DeviceReport, curve: Value) -> Value {
    let areas = device
        .areas
        .iter()
        .map(|area| tensor_table(&format!("Largest in {}", area.name), &area.tensors));
    let tables: Vec<Value> = [tensor_table("Largest at the peak", &device.peak_tensors)]
        .into_iter()
        .chain(areas)
        .collect();
    json!({
        "name": device.short_name(),
        "fits": device.fits,
        "capacity": device.capacity_bytes,
        "required": device.required_bytes,
        "curve": curve,
        "tables": tables,
    })
}
