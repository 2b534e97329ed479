//! The task scheduler. A stage's order is fixed, so it needs no ready queue: each stage goes on until it lacks a
//! message, and the stages take turns.

use super::lanes::{Lanes, Split, TaskRun};
use super::mail::Mail;
use super::{Call, CallPosition, Calls, Channel, Library, Program, Routine, RoutineId, Section};
use crate::error::{Result, ensure};
use crate::graph::Arena;
use crate::units::Picos;

/// Sees the tasks of a run. A call is told of when it starts, and only if `watches` says so are its parts.
pub trait Watcher<'a> {
    fn watches(&mut self, position: CallPosition, call: &Call) -> bool;
    fn task(&mut self, _position: CallPosition, _run: &TaskRun<'a>) {}
    fn send(&mut self, _position: CallPosition, _channel: &Channel, _start: Picos, _end: Picos) {}
}

impl Watcher<'_> for () {
    fn watches(&mut self, _: CallPosition, _: &Call) -> bool {
        false
    }
}

/// How far a stage has got, or may get.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Progress {
    pub section: usize,
    pub iteration: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct StageState {
    pub progress: Progress,
    /// Into the section.
    pub next_call: usize,
    pub lanes: Lanes,
    /// By way.
    pub links_free_at: [Picos; 2],
    /// How long it waited for its first message, where nothing had kept it busy.
    pub lead: Option<Picos>,
}

/// All that the rest of a run depends on.
#[derive(Debug, Clone)]
pub struct State {
    pub stages: Vec<StageState>,
    pub mail: Mail,
}

/// What a routine does whenever it starts level with a quiet stage, and leaves it quiet.
#[derive(Debug, Clone, Copy)]
struct Shortcut {
    host: Picos,
    device: Picos,
    split: Split,
}

pub struct Machine<'a, W> {
    pub program: &'a Program,
    pub state: State,
    /// When the last stage left each section.
    pub section_ends: Vec<Picos>,
    /// That were simulated, not skipped.
    pub calls_made: u64,
    watcher: W,
    shortcuts: Arena<RoutineId, Option<Shortcut>>,
    runs: Vec<TaskRun<'a>>,
}

impl<'a, W: Watcher<'a>> Machine<'a, W> {
    pub fn new(program: &'a Program, watcher: W) -> Self {
        let library = &program.library;
        Self {
            program,
            state: State {
                stages: vec![StageState::default(); program.stages.len()],
                mail: Mail::new(library.channels.len()),
            },
            section_ends: vec![Picos::ZERO; program.stages[0].sections.len()],
            calls_made: 0,
            watcher,
            shortcuts: Arena::filled(library.routines.len(), None),
            runs: Vec::new(),
        }
    }

    /// Makes every call that is left, one by one.
    pub fn finish(&mut self) -> Result<()> {
        let end = Progress {
            section: self.section_ends.len(),
            iteration: 0,
        };
        self.run_until(end);
        let stuck = self.state.stages.iter().position(|stage| stage.progress < end);
        ensure!(
            stuck.is_none(),
            "stage {} of the schedule waits for ever",
            stuck.unwrap_or_default()
        );
        Ok(())
    }

    /// Runs until each stage has reached `limit` or lacks a message. Where that is does not depend on their turns.
    pub fn run_until(&mut self, limit: Progress) {
        let stages = 0..self.state.stages.len();
        loop {
            let before = self.calls_made;
            stages
                .clone()
                .chain(stages.clone().rev())
                .for_each(|stage| self.advance(stage, limit));
            if self.calls_made == before {
                return;
            }
        }
    }

    fn advance(&mut self, stage: usize, limit: Progress) {
        loop {
            let progress @ Progress { section, .. } = self.state.stages[stage].progress;
            if progress >= limit {
                return;
            }
            let Section { calls, repeats } = &self.program.stages[stage].sections[section];
            if !self.make_calls(stage, section, calls) {
                return;
            }
            let state = &mut self.state.stages[stage];
            state.next_call = 0;
            state.progress.iteration += 1;
            if state.progress.iteration >= *repeats {
                self.section_ends[section] = self.section_ends[section].max(state.lanes.device());
                state.progress = Progress {
                    section: section + 1,
                    iteration: 0,
                };
            }
        }
    }

    /// Goes on with a stage's section. Returns whether it has come to the end, and does not lack a message.
    #[inline]
    fn make_calls(&mut self, stage: usize, section: usize, calls: &Calls) -> bool {
        let library = &self.program.library;
        let (state, mail) = (&mut self.state.stages[stage], &mut self.state.mail);
        while let Some(call) = calls.get(state.next_call) {
            if let Some(channel) = call.receives {
                let Some(arrival) = mail.receive(channel) else {
                    return false;
                };
                state.receive(&library.channels[channel], arrival);
            }
            let position = CallPosition {
                stage,
                section,
                index: state.next_call,
            };
            state.next_call += 1;
            self.calls_made += 1;
            let is_watched = self.watcher.watches(position, call);
            if let Some(id) = call.routine {
                match &self.shortcuts[id] {
                    Some(shortcut) if state.lanes.is_quiet() && !is_watched => shortcut.apply(&mut state.lanes),
                    _ => {
                        let shortcut = state.execute(&library.routines[id], library, &mut self.runs);
                        self.shortcuts[id] = shortcut.or(self.shortcuts[id]);
                        if is_watched {
                            self.runs.iter().for_each(|run| self.watcher.task(position, run));
                        }
                    }
                }
            }
            if let Some(id) = call.sends {
                let (start, arrival) = state.send(&library.channels[id]);
                mail.send(id, arrival);
                if is_watched {
                    self.watcher.send(position, &library.channels[id], start, arrival);
                }
            }
        }
        true
    }
}

impl Shortcut {
    fn apply(&self, lanes: &mut Lanes) {
        let start = lanes.device();
        lanes.host = start + self.host;
        lanes.set_device(start + self.device);
        lanes.split = lanes.split + self.split;
    }
}

impl StageState {
    #[inline]
    fn receive(&mut self, channel: &Channel, arrival: Picos) {
        let waited = self.lanes.wait_until(arrival);
        let split = &mut self.lanes.split;
        if self.lead.is_none() {
            self.lead = Some(if split.compute == Picos::ZERO {
                waited
            } else {
                Picos::ZERO
            });
        }
        match channel.is_collective {
            true => split.communication += waited,
            false => split.bubble += waited,
        }
    }

    /// Runs a routine task by task, and returns its shortcut if this run shows one.
    #[inline(never)]
    fn execute<'a>(
        &mut self,
        routine: &'a Routine,
        library: &Library,
        runs: &mut Vec<TaskRun<'a>>,
    ) -> Option<Shortcut> {
        let before = self.lanes;
        self.lanes.execute(routine, library, runs);
        let after = &self.lanes;
        let is_repeatable = routine.waits_for_device && before.is_quiet() && after.is_quiet();
        (is_repeatable && after.device() < Picos::MAX).then(|| Shortcut {
            host: after.host - before.device(),
            device: after.device() - before.device(),
            split: after.split - before.split,
        })
    }

    /// Returns when the message leaves, and when it arrives.
    #[inline]
    fn send(&mut self, channel: &Channel) -> (Picos, Picos) {
        let mut start = self.lanes.device();
        let mut arrival = start;
        if let Some(transfer) = &channel.transfer {
            let link = &mut self.links_free_at[channel.way as usize];
            start = start.max(*link);
            arrival = start + transfer.time;
            *link = arrival;
        }
        if channel.blocks {
            let waited = self.lanes.wait_until(arrival);
            self.lanes.split.communication += waited;
        }
        (start, arrival)
    }
}
