//! Kernels that run side by side: each one's buffers stay alive over every point that starts before it has ended.

use super::{Homes, Task, Tracker};
use crate::memory::Lifetimes;
use crate::schedule::Lane;
use crate::units::Picos;

/// For each task of a level, and for the level's end: the points and the buffers that came before it.
pub struct Overlap(Vec<(u32, u32)>);

impl Task<'_> {
    fn takes_time(&self) -> bool {
        self.point.start < self.point.end
    }
}

fn any_overtakes<'a>(tasks: impl Iterator<Item = &'a Task<'a>>) -> bool {
    let mut reached = Picos::ZERO;
    tasks
        .filter(|task| task.takes_time())
        .any(|task| task.point.start < std::mem::replace(&mut reached, task.point.end))
}

impl Overlap {
    /// `None` if each task ends before the next one starts. Otherwise puts the tasks in the order in which they
    /// allocate: as they start, or as they are launched where only collectives overlap the one stream.
    pub(super) fn find(tasks: &mut [Task<'_>]) -> Option<Self> {
        if !any_overtakes(tasks.iter()) {
            return None;
        }
        if any_overtakes(tasks.iter().filter(|task| task.point.lane != Lane::Collective)) {
            tasks.sort_by_key(|task| task.point.start);
        }
        Some(Self(Vec::with_capacity(tasks.len() + 1)))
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
            .map(|task| {
                if task.takes_time() {
                    task.point.start
                } else {
                    Picos::MAX
                }
            })
            .collect();
        (1..starts.len())
            .rev()
            .for_each(|index| starts[index - 1] = starts[index - 1].min(starts[index]));
        for (index, Task { point, .. }) in tasks.iter().enumerate().filter(|(_, task)| task.takes_time()) {
            let reach = starts.partition_point(|&start| start < point.end);
            let ((first_step, first_buffer), (_, next_buffer), (end_step, end_buffer)) =
                (marks[index], marks[index + 1], marks[reach]);
            if point.node.repeat().is_some() {
                // A loop's own buffers come and go, so what runs beside it is alive during all of it instead.
                let beside = &mut self.found.buffers[next_buffer as usize..end_buffer as usize];
                beside
                    .iter_mut()
                    .for_each(|buffer| buffer.first = buffer.first.min(first_step));
            } else {
                let values = point.node.inputs.iter().chain(&point.node.outputs);
                values.for_each(|&value| self.keep(point.graph, homes, value, end_step - 1));
                (first_buffer..next_buffer).for_each(|buffer| self.keep_buffer(buffer, end_step - 1));
            }
        }
    }
}
