//! Where the kernels' time goes: the roofline plot and the op table.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::html::{Column, Html, table};
use super::timeline::colour_of;
use crate::cluster::Device;
use crate::export::step::{Activity, Chart, Label};
use crate::report::{Bound, OpTime, Report};
use crate::simulator::Simulation;
use crate::units::show;

/// The costliest nodes are plotted; more would only hide them.
const MOST_POINTS: usize = 2000;

/// All runs of one node in one part of the step.
struct Total<'a> {
    /// Of its longest run.
    label: &'a Label,
    longest: f64,
    on_main_device: bool,
    runs: u64,
    seconds: f64,
    flops: f64,
    bytes: f64,
}

/// Costliest first.
fn totals<'a>(step: &'a Chart, report: &Report) -> Vec<Total<'a>> {
    let (mut totals, mut known) = (Vec::new(), FxHashMap::default());
    for span in step.spans.iter().filter(|span| span.track.is_device()) {
        let (label, seconds) = (step.label(span), (span.end - span.start).seconds());
        let index = *known.entry((&label.name, &label.op, label.part)).or_insert_with(|| {
            let on_main_device = span.place == 0 || report.devices[span.place].stage.is_some();
            totals.push(Total {
                label,
                longest: 0.0,
                on_main_device,
                runs: 0,
                seconds: 0.0,
                flops: 0.0,
                bytes: 0.0,
            });
            totals.len() - 1
        });
        let total = &mut totals[index];
        if seconds > total.longest {
            (total.label, total.longest) = (label, seconds);
        }
        total.runs += 1;
        total.seconds += seconds;
        total.flops += label.flops;
        total.bytes += label.bytes as f64;
    }
    totals.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    totals
}

pub fn sections(html: &mut Html, simulation: &Simulation, step: Option<&Chart>) {
    let report = &simulation.report;
    let totals = step.map(|step| totals(step, report));
    if let Some(plot) = totals.as_ref().and_then(|totals| roofline(totals, &simulation.device)) {
        let lead = format!(
            "Each dot is a node, sized by its time. The lines are the data sheet's limits for {}: a dot under the \
             slope waits for memory, one under the flat part for arithmetic.",
            simulation.device.name
        );
        html.section("Roofline", &lead, |html| html.widget("plot", &plot));
    }
    let nodes = match totals {
        Some(totals) => node_table(&totals),
        None => op_table("Costliest nodes", &report.costliest),
    };
    html.section(
        "Ops",
        "Summed over the step, on one device of each stage. Click a title to sort.",
        |html| {
            html.widget("table", &json!([op_table("By op type", &report.ops), nodes]));
        },
    );
}

/// Six significant digits keep a table of 100,000 nodes small, and seldom round differently from the terminal's.
fn short(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}

fn rate(amount: f64, seconds: f64) -> Option<f64> {
    (amount > 0.0 && seconds > 0.0).then(|| short(amount / seconds))
}

const FIGURES: [Column<'_>; 6] = [
    ("Time", "seconds"),
    ("Share", "share"),
    ("Runs", "count"),
    ("Arithmetic", "flopRate"),
    ("Traffic", "byteRate"),
    ("Bound", "text"),
];

fn op_table(title: &str, ops: &[OpTime]) -> Value {
    let row = |op: &OpTime| {
        let (arithmetic, traffic) = (rate(op.flops, op.seconds), rate(op.bytes, op.seconds));
        json!([
            op.name,
            op.seconds,
            op.share,
            op.runs,
            arithmetic,
            traffic,
            op.bound,
            op.efficiency
        ])
    };
    table(
        title,
        &[&[("Name", "name")], &FIGURES[..], &[("Of limit", "percent")]].concat(),
        ops.iter().map(row),
    )
}

fn node_table(totals: &[Total<'_>]) -> Value {
    let all: f64 = totals.iter().map(|total| total.seconds).sum();
    let row = |&Total {
                   label,
                   runs,
                   seconds,
                   flops,
                   bytes,
                   ..
               }: &Total<'_>| {
        let bound = if let Activity::Kernel { bound, .. } = label.activity {
            bound
        } else {
            Bound::Communication
        };
        let (name, op, part) = (label.name.as_str(), label.op.as_str(), label.part.name());
        json!([
            name,
            op,
            part,
            short(seconds),
            short(seconds / all),
            runs,
            rate(flops, seconds),
            rate(bytes, seconds),
            bound
        ])
    };
    let names = [("Node", "name"), ("Op", "name"), ("Part", "text")];
    table("By node", &[&names, &FIGURES[..]].concat(), totals.iter().map(row))
}

fn roofline(totals: &[Total<'_>], device: &Device) -> Option<Value> {
    let is_plotted = |total: &&Total<'_>| total.on_main_device && total.flops > 0.0 && total.bytes > 0.0;
    let plotted: Vec<&Total<'_>> = totals.iter().filter(is_plotted).take(MOST_POINTS).collect();
    let longest = plotted.first()?.seconds;
    let mut types = BTreeSet::new();
    let mut point = |total: &&Total<'_>| {
        let Label {
            name,
            op,
            part,
            activity,
            ..
        } = total.label;
        if let Activity::Kernel {
            matrix_type: Some(dtype),
            ..
        } = activity
        {
            types.insert(device.nearest_type(*dtype));
        }
        json!({
            "x": short(total.flops / total.bytes),
            "y": short(total.flops / total.seconds),
            "size": short(3.0 + 11.0 * (total.seconds / longest).sqrt()),
            "colour": colour_of(activity),
            "title": name.as_str(),
            "text": format!("{op}, {}: {} in all", part.name(), show::seconds(total.seconds)),
        })
    };
    let points: Vec<Value> = plotted.iter().map(&mut point).collect();
    let mut peaks: Vec<(&str, f64)> = types
        .into_iter()
        .map(|dtype| (dtype.name(), device.flops_per_second(dtype)))
        .collect();
    let vector = device.vector_flops_per_second();
    if peaks.iter().all(|&(_, peak)| peak != vector) {
        peaks.push(("element-wise", vector));
    }
    let roof = |&(name, peak): &(&str, f64)| json!({ "name": format!("{name} {}/s", show::flops(peak)), "peak": peak });
    Some(json!({
        "x": { "title": "FLOPs for each byte moved", "format": "number", "log": true },
        "y": { "title": "Arithmetic", "format": "flopRate", "log": true },
        "points": points,
        "roofs": peaks.iter().map(roof).collect::<Vec<_>>(),
        "bandwidth": device.bandwidth,
    }))
}
