//! Kernels that run side by side: each one's buffers stay alive over every point that starts before it has ended.

use std::ops::Range;

use super::{Homes, Task, Tracker};
use crate::memory::Lifetimes;
use crate::schedule::Lane;
use crate::units::Picos;

/// For each task of a level, and for the level's end: the points and the buffers that came before it.
pub struct Overlap(Vec<(u32, u32)>);

impl Task<'_> {
    fn takes_time(&self) -> bool {
        self.start < self.end
    }
}

pub fn any_overtakes(spans: impl Iterator<Item = Range<Picos>>) -> bool {
    let mut reached = Picos::ZERO;
    spans
        .filter(|span| !span.is_empty())
        .any(|span| span.start < std::mem::replace(&mut reached, span.end))
}

impl Overlap {
    /// Puts the tasks in the order in which they allocate: as they start, or as they are launched where only
    /// collectives overlap the one stream.
    pub(super) fn of(tasks: &mut [Task<'_>]) -> Self {
        let kernels = tasks.iter().filter(|task| task.point.lane != Lane::Collective);
        if any_overtakes(kernels.map(|task| task.start..task.end)) {
            tasks.sort_by_key(|task| task.start);
        }
        Self(Vec::with_capacity(tasks.len() + 1))
    }

    pub fn mark(&mut self, found: &Lifetimes<'_>) {
        self.0.push((found.points.len() as u32, found.buffers.len() as u32));
    }
}

impl Tracker<'_, '_> {
    pub(super) fn widen(&mut self, mut overlap: Overlap, tasks: &[Task<'_>], homes: &Homes) {
        overlap.mark(&self.found);
        let marks = overlap.0;
        // The earliest start from each task on.
        let mut starts: Vec<Picos> = tasks
            .iter()
            .map(|task| if task.takes_time() { task.start } else { Picos::MAX })
            .collect();
        (1..starts.len())
            .rev()
            .for_each(|index| starts[index - 1] = starts[index - 1].min(starts[index]));
        for (index, Task { point, end, .. }) in tasks.iter().enumerate().filter(|(_, task)| task.takes_time()) {
            let reach = starts.partition_point(|&start| start < *end);
            let ((first_step, first_buffer), (_, next_buffer), (end_step, end_buffer)) =
                (marks[index], marks[index + 1], marks[reach]);
            if point.node().repeat().is_some() {
                // A loop's own buffers come and go, so what runs beside it is alive during all of it instead.
                let beside = &mut self.found.buffers[next_buffer as usize..end_buffer as usize];
                beside
                    .iter_mut()
                    .for_each(|buffer| buffer.first = buffer.first.min(first_step));
            } else {
                let values = point.node().inputs.iter().chain(&point.node().outputs);
                values.for_each(|&value| self.keep(point.graph, homes, value, end_step - 1));
                (first_buffer..next_buffer).for_each(|buffer| self.keep_buffer(buffer, end_step - 1));
            }
        }
    }
}
