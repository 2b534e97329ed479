//! The data of the timeline and the memory chart, kept to a size that a browser draws at once.
//!
//! Times are whole nanoseconds, each given as the step from the one before, which is far shorter in JSON.

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::cost::KernelClass;
use crate::export::step::{Activity, Chart, Row, Span, Track};
use crate::memory::ByKind;
use crate::report::Report;
use crate::units::{Picos, show};

/// Spans that are drawn one by one: enough for a pass of 100,000 nodes with their launches.
const DETAILED_SPANS: usize = 250_000;
/// Fewer will do where passes repeat.
const DETAILED_REPEATING_SPANS: usize = 60_000;
/// Later spans are merged into pieces of about this share of the step.
const PIECES: u64 = 1500;

/// The variable of the style sheet that colours some work.
pub fn colour_of(activity: &Activity) -> &'static str {
    match activity {
        Activity::Kernel {
            class: KernelClass::Product,
            ..
        } => "product",
        Activity::Kernel {
            class: KernelClass::Conv,
            ..
        } => "convolution",
        Activity::Kernel {
            class: KernelClass::Attention,
            ..
        } => "attention",
        Activity::Kernel { .. } => "other-kernel",
        Activity::Collective(..) | Activity::Transfer => "communication",
        Activity::Other => "host",
    }
}

/// One span, or several in a row.
struct Piece<'a> {
    /// The longest, which gives the piece its colour.
    longest: &'a Span,
    start: Picos,
    end: Picos,
    busy: Picos,
    count: u64,
}

pub struct Drawn<'a> {
    step: &'a Chart,
    report: &'a Report,
    /// From here on, work is merged into pieces of `grain`.
    merged_from: Picos,
    grain: Picos,
}

fn steps(numbers: impl Iterator<Item = i64>) -> Vec<i64> {
    numbers
        .scan(0, |last, number| Some(number - std::mem::replace(last, number)))
        .collect()
}

impl<'a> Drawn<'a> {
    pub fn of(step: &'a Chart, report: &'a Report) -> Self {
        let repeats = step.spans.len() > 16 * step.labels.len();
        let first_merged = step.spans.get(if repeats {
            DETAILED_REPEATING_SPANS
        } else {
            DETAILED_SPANS
        });
        let grain = Picos::from_seconds(report.step_seconds / PIECES as f64).max(Picos::from_nanos(1));
        Self {
            step,
            report,
            merged_from: first_merged.map_or(Picos::MAX, |span| span.start),
            grain,
        }
    }

    pub fn lead(&self) -> String {
        let merged = (self.merged_from < Picos::MAX).then(|| {
            format!(
                " After {}, short kernels are merged; --trace has them all.",
                show::seconds(self.merged_from.seconds())
            )
        });
        format!(
            "Gaps are idle time. Drag to pan; double-click, pinch or Ctrl and scroll to zoom.{}",
            merged.unwrap_or_default()
        )
    }

    fn pieces(&self, row: &Row) -> Vec<Piece<'a>> {
        let mut pieces: Vec<Piece<'_>> = Vec::new();
        for span in row.spans.iter().map(|&index| &self.step.spans[index]) {
            let length = span.end - span.start;
            match pieces.last_mut() {
                Some(last) if last.start >= self.merged_from && span.end - last.start <= self.grain => {
                    if length > last.longest.end - last.longest.start {
                        last.longest = span;
                    }
                    (last.end, last.busy, last.count) = (span.end, last.busy + length, last.count + 1);
                }
                _ => pieces.push(Piece {
                    longest: span,
                    start: span.start,
                    end: span.end,
                    busy: length,
                    count: 1,
                }),
            }
        }
        pieces
    }

    pub fn timeline(&self) -> Value {
        let (mut labels, mut label_ids) = (Vec::new(), FxHashMap::default());
        let mut places: Vec<Vec<Value>> = vec![Vec::new(); self.report.devices.len()];
        for row in self.step.rows(self.report) {
            let pieces = self.pieces(&row);
            let mut label_id = |piece: &Piece<'a>| {
                let label = self.step.label(piece.longest);
                let colour = if row.track == Track::Passes {
                    label.part.name()
                } else {
                    colour_of(&label.activity)
                };
                *label_ids
                    .entry((&label.name, &label.op, label.part))
                    .or_insert_with(|| {
                        labels.push(json!([
                            label.name.as_str(),
                            label.op.as_str(),
                            label.part.name(),
                            colour
                        ]));
                        labels.len() - 1
                    })
            };
            let edges = pieces.iter().flat_map(|piece| [piece.start, piece.end]);
            let merged = pieces
                .iter()
                .enumerate()
                .filter(|(_, piece)| piece.count > 1)
                .map(|(index, piece)| {
                    json!([
                        index,
                        piece.count,
                        100 * u128::from(piece.busy.0) / u128::from((piece.end - piece.start).0)
                    ])
                });
            let trips = pieces.iter().map(|piece| piece.longest.trip.map_or(-1, i64::from));
            let has_trips = pieces.iter().any(|piece| piece.longest.trip.is_some());
            places[row.place].push(json!({
                "title": row.title,
                "kind": match row.track {
                    Track::Passes => "passes",
                    track if track.is_device() => "device",
                    _ => "host",
                },
                "edges": steps(edges.map(|time| time.whole_nanos() as i64)),
                "labels": pieces.iter().map(&mut label_id).collect::<Vec<_>>(),
                "trips": has_trips.then(|| trips.collect::<Vec<_>>()),
                "merged": merged.collect::<Vec<_>>(),
            }));
        }
        let places =
            self.report.devices.iter().zip(places).map(
                |(device, rows)| json!({ "name": device.long_name(), "short": device.short_name(), "rows": rows }),
            );
        json!({ "seconds": self.report.step_seconds, "labels": labels, "places": places.collect::<Vec<_>>() })
    }

    /// Where work is merged, each grain keeps its emptiest and its fullest moment, so the peak stays.
    pub fn memory(&self, place: usize) -> Value {
        let curve = &self.step.memory[place];
        let (detailed, later) = curve.split_at(curve.partition_point(|(time, _)| *time < self.merged_from));
        let mut kept = detailed.to_vec();
        for grain in later.chunk_by(|(a, _), (b, _)| a.0 / self.grain.0 == b.0 / self.grain.0) {
            let total = |&index: &usize| grain[index].1.total();
            let ends = [
                (0..grain.len()).min_by_key(total),
                (0..grain.len()).max_by_key(total),
                Some(grain.len() - 1),
            ];
            kept.extend(
                (0..grain.len())
                    .filter(|&index| ends.contains(&Some(index)))
                    .map(|index| grain[index]),
            );
        }
        let used = ByKind::KINDS
            .into_iter()
            .filter(|&kind| kept.iter().any(|(_, live)| live[kind] > 0));
        let kinds = used.map(|kind| {
            let mut bytes = steps(kept.iter().map(|(_, live)| live[kind].max(0)));
            bytes.truncate(bytes.iter().rposition(|&change| change != 0).map_or(0, |last| last + 1));
            json!({ "colour": kind, "bytes": bytes })
        });
        let times = steps(kept.iter().map(|(time, _)| time.whole_nanos() as i64));
        json!({ "times": times, "kinds": kinds.collect::<Vec<_>>() })
    }
}
