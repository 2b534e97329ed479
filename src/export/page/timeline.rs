//! The data of the timeline.
//!
//! Times are whole nanoseconds, each given as the step from the one before, which is far shorter in JSON.

use maud::Markup;
use serde::Serialize;

use super::blocks::section;
use super::folded::{Folded, Pattern, Row};
use super::widgets::widget;
use crate::cost::KernelClass;
use crate::export::step::{Activity, Label, Track};
use crate::report::Report;
use crate::units::Picos;

/// The variable of the style sheet that colours some work.
pub fn colour_of(activity: &Activity) -> &'static str {
    match activity {
        Activity::Kernel { class, .. } => match class {
            KernelClass::Product => "product",
            KernelClass::Conv => "convolution",
            KernelClass::Attention => "attention",
            _ => "other-kernel",
        },
        Activity::Collective(..) | Activity::Transfer => "communication",
        Activity::Other => "host",
    }
}

pub fn steps(numbers: impl Iterator<Item = i64>) -> Vec<i64> {
    numbers
        .scan(0, |last, number| Some(number - std::mem::replace(last, number)))
        .collect()
}

fn time_steps(times: impl Iterator<Item = Picos>) -> Vec<i64> {
    steps(times.map(|time| time.whole_nanos() as i64))
}

#[derive(Serialize)]
struct Timeline<'a> {
    seconds: f64,
    /// The name, the op, the part of the step and the colour.
    labels: Vec<[&'a str; 4]>,
    patterns: Vec<PatternData>,
    places: Vec<Place>,
}

#[derive(Serialize)]
struct PatternData {
    labels: Vec<u32>,
    /// The start and the end of each mark.
    edges: Vec<i64>,
    /// Empty where no mark has one.
    numbers: Vec<Option<i64>>,
    /// For one mark that stands for many: their count, and their busy time.
    merged: Option<(usize, u64)>,
}

#[derive(Serialize)]
struct Place {
    name: String,
    short: String,
    rows: Vec<RowData>,
}

#[derive(Serialize)]
struct RowData {
    title: String,
    kind: &'static str,
    patterns: Vec<usize>,
    starts: Vec<i64>,
    numbers: Vec<i64>,
}

impl PatternData {
    fn of(pattern: &Pattern) -> Self {
        match *pattern {
            Pattern::Marks(ref marks) => Self {
                labels: marks.iter().map(|mark| mark.label).collect(),
                edges: time_steps(marks.iter().flat_map(|mark| [mark.start, mark.end])),
                numbers: match marks.iter().any(|mark| mark.number.is_some()) {
                    true => marks.iter().map(|mark| mark.number).collect(),
                    false => Vec::new(),
                },
                merged: None,
            },
            Pattern::Merged {
                longest,
                count,
                busy,
                length,
            } => Self {
                labels: vec![longest],
                edges: time_steps([Picos::ZERO, length].into_iter()),
                numbers: Vec::new(),
                merged: Some((count, busy.whole_nanos())),
            },
        }
    }
}

impl RowData {
    fn of(row: &Row, track: Track, title: String) -> Self {
        let stretches = || row.stretches.iter();
        Self {
            title,
            kind: match track {
                Track::Passes => "passes",
                track if track.is_device() => "device",
                _ => "host",
            },
            patterns: stretches().map(|stretch| stretch.pattern).collect(),
            starts: time_steps(stretches().map(|stretch| stretch.start)),
            numbers: steps(stretches().map(|stretch| stretch.number)),
        }
    }
}

fn label_data(label: &Label) -> [&str; 4] {
    [&label.name, &label.op, label.part.name(), colour_of(&label.activity)]
}

pub fn timeline(report: &Report, step: &Folded) -> Markup {
    let places = report.devices.iter().map(|device| Place {
        name: device.long_name(),
        short: device.short_name(),
        rows: Vec::new(),
    });
    let mut places: Vec<Place> = places.collect();
    for (&(place, track), rows) in &step.rows {
        let rows = rows.iter().enumerate();
        let rows = rows.map(|(index, row)| RowData::of(row, track, track.title(index, report)));
        places[place].rows.extend(rows);
    }
    let data = Timeline {
        seconds: report.step_seconds,
        labels: step.labels.iter().map(label_data).collect(),
        patterns: step.patterns.listed().into_iter().map(PatternData::of).collect(),
        places,
    };
    let merged = match step.patterns.has_merged() {
        true => " Too little of this step repeats to keep it all, so later kernels are merged; --trace has each.",
        false => "",
    };
    let lead = format!("Gaps are idle time. Drag to pan; double-click, pinch or Ctrl and scroll to zoom.{merged}");
    section("Timeline", &lead, widget("timeline", &data))
}
