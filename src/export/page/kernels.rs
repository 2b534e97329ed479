//! Where the kernels' time goes: the roofline plot and the op tables.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::blocks::section;
use super::folded::Folded;
use super::timeline::colour_of;
use super::widgets::{Column, Table, tables, widget};
use crate::cluster::Device;
use crate::export::step::{Activity, Label, Part};
use crate::report::{Bound, OpTime};
use crate::simulator::Simulation;
use crate::units::{Picos, show};

/// The costliest nodes are plotted; more would only hide them.
const MOST_POINTS: usize = 2000;

/// All runs of one node in one part of the step.
struct Total<'a> {
    /// Of its longest run.
    label: &'a Label,
    longest: Picos,
    on_main_device: bool,
    runs: u64,
    seconds: f64,
    flops: f64,
    bytes: f64,
}

impl Total<'_> {
    fn bound(&self) -> Bound {
        match self.label.activity {
            Activity::Kernel { bound, .. } => bound,
            _ => Bound::Communication,
        }
    }
}

/// Costliest first.
fn totals(step: &Folded) -> Vec<Total<'_>> {
    let (mut totals, mut known) = (Vec::new(), FxHashMap::default());
    for (label, runs) in step.labels.iter().zip(&step.runs).filter(|(_, runs)| runs.count > 0) {
        let index = *known.entry((&label.name, &label.op, label.part)).or_insert_with(|| {
            totals.push(Total {
                label,
                longest: Picos::ZERO,
                on_main_device: runs.on_main_device,
                runs: 0,
                seconds: 0.0,
                flops: 0.0,
                bytes: 0.0,
            });
            totals.len() - 1
        });
        let total = &mut totals[index];
        if runs.longest > total.longest {
            (total.label, total.longest) = (label, runs.longest);
        }
        total.runs += runs.count;
        total.seconds += runs.time.seconds();
        total.flops += label.flops * runs.count as f64;
        total.bytes += label.bytes as f64 * runs.count as f64;
    }
    totals.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    totals
}

pub fn sections(simulation: &Simulation, step: Option<&Folded>) -> Markup {
    let report = &simulation.report;
    let stages = report.devices.iter().filter(|device| device.stage.is_some()).count();
    let totals = step.map(totals);
    let ops = totals.as_ref().map(|totals| with_traffic(&report.ops, totals));
    let mut listed = vec![op_table("By op type", ops.as_ref().unwrap_or(&report.ops), stages)];
    listed.extend(totals.as_ref().map(|totals| node_table(totals, stages)));
    // The terminal's list counts a node of numbered blocks once, with a star for the number.
    if totals.is_none() || report.costliest.iter().any(|node| node.name.contains('*')) {
        listed.push(op_table("Costliest, over all blocks", &report.costliest, stages));
    }
    let scope = match stages {
        0 | 1 => "Summed over the step, on one device.".to_owned(),
        _ => format!("Summed over one device of each of the {stages} stages, so a time can exceed the step."),
    };
    let traffic = match totals {
        Some(_) => "Communication counts in full, also where kernels hide it.",
        None => "Data-parallel and pipeline traffic is left out.",
    };
    html! {
        @if let Some(totals) = &totals { (roofline(totals, &simulation.device).unwrap_or_default()) }
        (section("Ops", &format!("{scope} {traffic} Click a title to sort."), tables(&listed)))
    }
}

/// A report's op types leave out what happens between blocks, which the table of nodes has.
fn with_traffic(ops: &[OpTime], totals: &[Total<'_>]) -> Vec<OpTime> {
    let mut traffic = BTreeMap::<&str, OpTime>::new();
    for total in totals.iter().filter(|total| total.label.part == Part::Between) {
        let op = traffic.entry(&total.label.op).or_insert_with(|| OpTime {
            name: total.label.op.to_string(),
            op: total.label.op.to_string(),
            runs: 0,
            seconds: 0.0,
            share: 0.0,
            flops: 0.0,
            bytes: 0.0,
            bound: Bound::Communication,
            efficiency: None,
        });
        op.runs += total.runs;
        op.seconds += total.seconds;
        op.bytes += total.bytes;
    }
    let mut ops: Vec<OpTime> = ops.iter().cloned().chain(traffic.into_values()).collect();
    let all: f64 = totals.iter().map(|total| total.seconds).sum();
    ops.iter_mut().for_each(|op| op.share = op.seconds / all);
    ops.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    ops
}

/// Six significant digits keep a table of 100,000 nodes small, and seldom round differently from the terminal's.
fn short(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}

fn rate(amount: f64, seconds: f64) -> Option<f64> {
    (amount > 0.0 && seconds > 0.0).then(|| short(amount / seconds))
}

fn for_each_stage(seconds: f64, stages: usize) -> Option<f64> {
    (stages > 1).then(|| short(seconds / stages as f64))
}

const FIGURES: [Column<'_>; 7] = [
    ("Time", "seconds"),
    ("In a mean stage", "seconds"),
    ("Share", "share"),
    ("Runs", "count"),
    ("Arithmetic", "flopRate"),
    ("Traffic", "byteRate"),
    ("Bound", "text"),
];

fn op_table(title: &str, ops: &[OpTime], stages: usize) -> Table {
    let mut table = Table::new(
        title,
        &[&[("Name", "name")], &FIGURES[..], &[("Of limit", "percent")]].concat(),
    );
    for op in ops {
        table.add(json!([
            op.name,
            op.seconds,
            for_each_stage(op.seconds, stages),
            op.share,
            op.runs,
            rate(op.flops, op.seconds),
            rate(op.bytes, op.seconds),
            op.bound,
            op.efficiency
        ]));
    }
    table
}

fn node_table(totals: &[Total<'_>], stages: usize) -> Table {
    let all: f64 = totals.iter().map(|total| total.seconds).sum();
    let names = [("Node", "name"), ("Op", "name"), ("Part", "text")];
    let mut table = Table::new("By node", &[&names, &FIGURES[..]].concat());
    for total in totals {
        let Total { label, seconds, .. } = *total;
        table.add(json!([
            label.name.as_str(),
            label.op.as_str(),
            label.part.name(),
            short(seconds),
            for_each_stage(seconds, stages),
            short(seconds / all),
            total.runs,
            rate(total.flops, seconds),
            rate(total.bytes, seconds),
            total.bound()
        ]));
    }
    table
}

fn roofline(totals: &[Total<'_>], device: &Device) -> Option<Markup> {
    let is_plotted = |total: &&Total<'_>| total.on_main_device && total.flops > 0.0 && total.bytes > 0.0;
    let plotted: Vec<&Total<'_>> = totals.iter().filter(is_plotted).take(MOST_POINTS).collect();
    let longest = plotted.first()?.seconds;
    let traffic = |total: &Total<'_>| total.bytes / total.seconds;
    let point = |total: &&Total<'_>| {
        let Label {
            name,
            op,
            part,
            activity,
            ..
        } = total.label;
        let cached = if traffic(total) > device.bandwidth {
            ", and helped by the cache"
        } else {
            ""
        };
        let (seconds, bound) = (show::seconds(total.seconds), total.bound());
        json!({
            "x": short(total.flops / total.bytes),
            "y": short(total.flops / total.seconds),
            "size": short(3.0 + 11.0 * (total.seconds / longest).sqrt()),
            "colour": colour_of(activity),
            "title": name.as_str(),
            "text": format!("{op}, {}: {seconds} in all, bound by {bound}{cached}", part.name()),
        })
    };
    let types = plotted.iter().filter_map(|total| match total.label.activity {
        Activity::Kernel { matrix_type, .. } => matrix_type.map(|dtype| device.nearest_type(dtype)),
        _ => None,
    });
    let types: BTreeSet<_> = types.collect();
    let mut peaks: Vec<(&str, f64)> = types
        .into_iter()
        .map(|dtype| (dtype.name(), device.flops_per_second(dtype)))
        .collect();
    let vector = device.vector_flops_per_second();
    if peaks.iter().all(|&(_, peak)| peak != vector) {
        peaks.push(("element-wise", vector));
    }
    let roof = |&(name, peak): &(&str, f64)| json!({ "name": format!("{name} {}/s", show::flops(peak)), "peak": peak });
    let fastest = plotted.iter().map(|total| traffic(total)).reduce(f64::max);
    let cached = fastest.filter(|&rate| rate > device.bandwidth);
    let plot = json!({
        "x": { "title": "FLOPs for each byte moved", "format": "number", "log": true },
        "y": { "title": "Arithmetic", "format": "flopRate", "log": true },
        "points": plotted.iter().map(point).collect::<Value>(),
        "roofs": peaks.iter().map(roof).collect::<Value>(),
        "bandwidth": device.bandwidth,
        "cachedBandwidth": cached,
    });
    let lead = format!(
        "Each dot is a node, sized by its time. The lines are the data sheet's limits for {}: a dot under the slope \
         waits for memory, one under the flat part for arithmetic.{}",
        device.name,
        cached.map_or("", |_| " One above the slope finds its operands in the cache.")
    );
    Some(section("Roofline", &lead, widget("plot", &plot)))
}
