//! Folding: a section is simulated until the machine's state repeats, later by some time, and the rest is skipped.

use super::scheduler::{Machine, Progress, StageState, State, Watcher};
use crate::error::Result;
use crate::units::Picos;

/// A section that has not repeated after this many calls goes on at each clock's own mean pace. So it is when a fast
/// stage of a forward pipeline runs ever further ahead.
const MOST_CALLS: u64 = 100_000;

impl<'a, W: Watcher<'a>> Machine<'a, W> {
    /// Runs the whole program. The first iteration of each section is always simulated.
    pub fn run_folded(&mut self) -> Result<()> {
        for (index, section) in self.program.stages[0].sections.iter().enumerate() {
            self.fold(index, section.repeats);
        }
        self.finish()
    }

    /// Compares each iteration with the last one whose number is a power of two, which finds any period (Brent).
    fn fold(&mut self, section: usize, repeats: u64) {
        let first_call = self.calls_made;
        let mut mark: Option<(u64, State)> = None;
        // Two iterations must be left, or there is nothing to skip.
        for iteration in 1..repeats.saturating_sub(1) {
            self.run_until(Progress { section, iteration });
            self.state.forget_the_past();
            if let Some((marked, earlier)) = &mark {
                let period = iteration - marked;
                let is_late = iteration.is_power_of_two() && self.calls_made - first_call > MOST_CALLS;
                if self.state.is_in_step(earlier, section, period) && (is_late || self.state.repeats(earlier)) {
                    return self.state.skip(earlier, period, (repeats - 1 - iteration) / period);
                }
            }
            if iteration.is_power_of_two() {
                mark = Some((iteration, self.state.clone()));
            }
        }
    }
}

impl StageState {
    fn clocks(&mut self) -> impl Iterator<Item = &mut Picos> {
        std::iter::once(&mut self.lanes.host)
            .chain(&mut self.lanes.free_at)
            .chain(&mut self.links_free_at)
    }
}

impl State {
    /// Nothing starts before its device's clock, so it makes no difference how long before that a resource was free.
    fn forget_the_past(&mut self) {
        for stage in &mut self.stages {
            let device = stage.lanes.device();
            stage
                .lanes
                .free_at
                .iter_mut()
                .chain(&mut stage.links_free_at)
                .for_each(|time| *time = device.max(*time));
        }
    }

    /// Every stage is at the same call of `section` as it was `period` iterations before, with as many messages.
    fn is_in_step(&self, earlier: &Self, section: usize, period: u64) -> bool {
        let stage_is = |(now, then): (&StageState, &StageState)| {
            let expected = Progress {
                section,
                iteration: then.progress.iteration + period,
            };
            then.progress.section == section && now.progress == expected && now.next_call == then.next_call
        };
        self.stages.iter().zip(&earlier.stages).all(stage_is) && self.mail.channels().eq(earlier.mail.channels())
    }

    /// Every time is later than it was, by the same amount.
    fn repeats(&self, earlier: &Self) -> bool {
        let shift = self.stages[0].lanes.device() - earlier.stages[0].lanes.device();
        let stage_does = |(&(mut now), &(mut then)): (&StageState, &StageState)| {
            now.clocks().zip(then.clocks()).all(|(now, then)| *now == *then + shift)
        };
        let mut arrivals = self.mail.arrivals().zip(earlier.mail.arrivals());
        self.stages.iter().zip(&earlier.stages).all(stage_does) && arrivals.all(|(now, then)| now == then + shift)
    }

    /// Adds what has changed since `earlier`, which was `period` iterations ago, `times` over.
    fn skip(&mut self, earlier: &Self, period: u64, times: u64) {
        let carry_on = |now: &mut Picos, then: Picos| *now += (*now - then) * times;
        for (now, &(mut then)) in self.stages.iter_mut().zip(&earlier.stages) {
            now.progress.iteration += period * times;
            now.lanes.split = now.lanes.split + (now.lanes.split - then.lanes.split) * times;
            now.clocks()
                .zip(then.clocks())
                .for_each(|(now, then)| carry_on(now, *then));
        }
        self.mail.update(&earlier.mail, carry_on);
    }
}
