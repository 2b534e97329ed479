//! A step as a page keeps it. Events are folded as they come, so that millions of kernels take little memory and each
//! can still be drawn.
//!
//! A row is cut into stretches at the ends of passes and layers. Stretches with the same kernels and gaps share one
//! [`Pattern`].

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::memory::Curve;
use crate::error::Result;
use crate::export::step::reader::{Reader, memory_at};
use crate::export::step::{Label, Part, Span, Track};
use crate::machine::PassLabel;
use crate::simulator::Simulation;
use crate::units::Picos;

/// A shorter stretch goes on into the next layer or pass, since each costs a few numbers.
const LEAST_MARKS: usize = 16;
const MOST_MARKS: usize = 1024;
/// In all patterns together: enough for a pass of 100,000 nodes with their launches.
const MOST_KEPT_MARKS: usize = 300_000;

/// A span within a stretch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mark {
    pub label: u32,
    /// From the start of the stretch.
    pub start: Picos,
    pub end: Picos,
    /// Of its layer, loop trip or pass, less that of the stretch.
    pub number: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Pattern {
    Marks(Vec<Mark>),
    /// For a new stretch once there is no more room.
    Merged {
        /// The label of the longest.
        longest: u32,
        count: usize,
        busy: Picos,
        length: Picos,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Stretch {
    pub pattern: usize,
    pub start: Picos,
    pub number: i64,
}

/// Spans of one track that do not overlap, in order.
#[derive(Default)]
pub struct Row {
    pub stretches: Vec<Stretch>,
    /// The stretch that is being filled, with times and numbers in full.
    open: Vec<Mark>,
    last_pass: Option<(PassLabel, Part)>,
    end: Picos,
}

/// All runs of one label on devices and links.
#[derive(Debug, Clone, Copy, Default)]
pub struct Runs {
    pub count: u64,
    pub time: Picos,
    pub longest: Picos,
    pub on_main_device: bool,
}

#[derive(Default)]
pub struct Patterns {
    ids: FxHashMap<Pattern, usize>,
    kept_marks: usize,
}

#[derive(Default)]
pub struct Folded {
    pub labels: Vec<Label>,
    /// By label, up to the last that ran on a device.
    pub runs: Vec<Runs>,
    pub patterns: Patterns,
    /// By place and track.
    pub rows: BTreeMap<(usize, Track), Vec<Row>>,
    /// By place.
    pub memory: Vec<Curve>,
}

impl Patterns {
    fn id_of(&mut self, marks: Vec<Mark>) -> usize {
        let (count, next) = (marks.len(), self.ids.len());
        let merged = Pattern::merging(&marks);
        let exact = Pattern::Marks(marks);
        match self.ids.get(&exact) {
            Some(&id) => id,
            None if count == 1 || self.kept_marks + count <= MOST_KEPT_MARKS => {
                self.kept_marks += count;
                self.ids.insert(exact, next);
                next
            }
            None => *self.ids.entry(merged).or_insert(next),
        }
    }

    /// By id.
    pub fn listed(&self) -> Vec<&Pattern> {
        let mut patterns: Vec<_> = self.ids.iter().collect();
        patterns.sort_unstable_by_key(|&(_, id)| id);
        patterns.into_iter().map(|(pattern, _)| pattern).collect()
    }

    pub fn has_merged(&self) -> bool {
        self.ids.keys().any(|pattern| matches!(pattern, Pattern::Merged { .. }))
    }
}

impl Pattern {
    fn merging(marks: &[Mark]) -> Self {
        let length = |mark: &Mark| mark.end - mark.start;
        Self::Merged {
            longest: marks
                .iter()
                .max_by_key(|mark| length(mark))
                .map_or(0, |mark| mark.label),
            count: marks.len(),
            busy: marks.iter().fold(Picos::ZERO, |busy, mark| busy + length(mark)),
            length: marks.last().map_or(Picos::ZERO, |mark| mark.end),
        }
    }
}

impl Row {
    fn add(&mut self, mark: Mark, pass: Option<(PassLabel, Part)>, patterns: &mut Patterns) {
        let is_seam = pass != self.last_pass || self.open.last().is_some_and(|last| last.number != mark.number);
        if self.open.len() >= if is_seam { LEAST_MARKS } else { MOST_MARKS } {
            self.close(patterns);
        }
        self.open.push(mark);
        (self.last_pass, self.end) = (pass, mark.end);
    }

    fn close(&mut self, patterns: &mut Patterns) {
        let Some(start) = self.open.first().map(|first| first.start) else {
            return;
        };
        let number = self.open.iter().find_map(|mark| mark.number).unwrap_or(0);
        let relative = self.open.drain(..).map(|mark| Mark {
            label: mark.label,
            start: mark.start - start,
            end: mark.end - start,
            number: mark.number.map(|own| own - number),
        });
        let pattern = patterns.id_of(relative.collect());
        self.stretches.push(Stretch { pattern, start, number });
    }
}

impl Folded {
    pub fn of(simulation: &Simulation) -> Result<Self> {
        let report = &simulation.report;
        let places = report.devices.len();
        let mut folded = Self {
            memory: vec![Curve::new(report.step_seconds, places); places],
            ..Self::default()
        };
        let mut reader = Reader::new(simulation);
        simulation.unroll(&mut |event| {
            for span in reader.spans(&event) {
                if span.track.is_device() {
                    folded.count(&span, span.place == 0 || report.devices[span.place].stage.is_some());
                }
                let mark = Mark {
                    label: span.label,
                    start: span.start,
                    end: span.end,
                    number: span.trip.map(i64::from),
                };
                let part = reader.labels[span.label as usize].part;
                folded.add(span.place, span.track, mark, Some((span.pass, part)));
            }
            if let Some((place, time, live)) = memory_at(&event) {
                folded.memory[place].add(time, live);
            }
        })?;
        for pass in reader.take_passes() {
            let (name, number) = pass.name_and_number();
            let mark = Mark {
                label: reader.plain_label(name, "", pass.part),
                start: pass.start,
                end: pass.end,
                number: number.map(|number| number as i64),
            };
            folded.add(pass.place, Track::Passes, mark, None);
        }
        for row in folded.rows.values_mut().flatten() {
            row.close(&mut folded.patterns);
        }
        folded.labels = reader.labels;
        Ok(folded)
    }

    fn count(&mut self, span: &Span, on_main_device: bool) {
        let (label, length) = (span.label as usize, span.end - span.start);
        self.runs.resize(self.runs.len().max(label + 1), Runs::default());
        let runs = &mut self.runs[label];
        *runs = Runs {
            count: runs.count + 1,
            time: runs.time + length,
            longest: runs.longest.max(length),
            on_main_device: runs.on_main_device || on_main_device,
        };
    }

    fn add(&mut self, place: usize, track: Track, mark: Mark, pass: Option<(PassLabel, Part)>) {
        let rows = self.rows.entry((place, track)).or_default();
        let free = rows.iter().position(|row| row.end <= mark.start).unwrap_or(rows.len());
        rows.resize_with(rows.len().max(free + 1), Row::default);
        rows[free].add(mark, pass, &mut self.patterns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::step::Chart;
    use crate::{Scenario, Simulator};

    fn training(global_batch: u64) -> Simulation {
        let mut scenario = Scenario::new("llama-3.2-1b")
            .with("global-batch", global_batch)
            .unwrap();
        for (flag, value) in [
            ("train", "true"),
            ("cluster", "4xh100-sxm"),
            ("pp", "2"),
            ("zero", "1"),
            ("seq", "512"),
        ] {
            scenario = scenario.with(flag, value).unwrap();
        }
        Simulator::new().run(&scenario).unwrap()
    }

    #[test]
    fn unfolding_gives_every_span_of_the_trace() {
        let simulation = training(8);
        let (folded, chart) = (Folded::of(&simulation).unwrap(), Chart::of(&simulation).unwrap());
        let patterns = folded.patterns.listed();
        let mut unfolded = Vec::new();
        for (&(place, track), rows) in folded.rows.iter().filter(|((_, track), _)| *track != Track::Passes) {
            for stretch in rows.iter().flat_map(|row| &row.stretches) {
                let Pattern::Marks(marks) = patterns[stretch.pattern] else {
                    panic!("a short step is not merged")
                };
                unfolded.extend(marks.iter().map(|mark| {
                    let times = (stretch.start + mark.start, stretch.start + mark.end);
                    let trip = mark.number.map(|own| own + stretch.number);
                    (place, track, times, &folded.labels[mark.label as usize].name, trip)
                }));
            }
        }
        let spans = chart.spans.iter().filter(|span| span.track != Track::Passes);
        let mut whole: Vec<_> = spans
            .map(|span| {
                (
                    span.place,
                    span.track,
                    (span.start, span.end),
                    &chart.label(span).name,
                    span.trip.map(i64::from),
                )
            })
            .collect();
        unfolded.sort();
        whole.sort();
        assert!(whole.len() > 1000 && unfolded == whole);
    }

    #[test]
    fn further_micro_batches_repeat_the_same_patterns() {
        let [few, many] = [32, 256].map(|batch| Folded::of(&training(batch)).unwrap().patterns.kept_marks);
        assert!(many < 2 * few, "{few} and {many}");
    }

    #[test]
    fn a_step_that_never_repeats_is_merged_and_keeps_its_time() {
        let mut folded = Folded::default();
        let count = MOST_KEPT_MARKS as u32 + 5000;
        for label in 0..count {
            let start = Picos(u64::from(label) * 10);
            let mark = Mark {
                label,
                start,
                end: start + Picos(7),
                number: None,
            };
            folded.add(0, Track::Compute(0), mark, None);
        }
        let row = &mut folded.rows.values_mut().next().unwrap()[0];
        row.close(&mut folded.patterns);
        let patterns = folded.patterns.listed();
        let busy = row.stretches.iter().map(|stretch| match patterns[stretch.pattern] {
            Pattern::Marks(marks) => 7 * marks.len() as u64,
            Pattern::Merged { busy, .. } => busy.0,
        });
        assert_eq!(busy.sum::<u64>(), 7 * u64::from(count));
        assert!(folded.patterns.has_merged() && folded.patterns.kept_marks <= MOST_KEPT_MARKS);
    }
}
