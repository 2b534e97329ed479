//! The task scheduler. A stage's order is fixed, so it needs no ready queue: each stage goes on until it lacks a
//! message, and the stages take turns.

use std::collections::VecDeque;

use super::lanes::{Lanes, Split, TaskRun};
use super::{Call, CallPosition, Channel, ChannelId, Program, RoutineId};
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
    /// The arrivals of the messages that were sent and not yet received.
    pub messages: Arena<ChannelId, VecDeque<Picos>>,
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
                messages: Arena::filled(library.channels.len(), VecDeque::new()),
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
        let sections = &self.program.stages[stage].sections;
        loop {
            let state = &mut self.state.stages[stage];
            if state.progress >= limit {
                return;
            }
            let section = state.progress.section;
            let Some(call) = sections[section].calls.get(state.next_call) else {
                state.next_call = 0;
                state.progress.iteration += 1;
                if state.progress.iteration >= sections[section].repeats {
                    self.section_ends[section] = self.section_ends[section].max(state.lanes.device());
                    state.progress = Progress {
                        section: section + 1,
                        iteration: 0,
                    };
                }
                continue;
            };
            if let Some(channel) = call.receives {
                let Some(arrival) = self.state.messages[channel].pop_front() else {
                    return;
                };
                let waited = state.lanes.wait_until(arrival);
                state.lead.get_or_insert(if state.lanes.split.compute == Picos::ZERO {
                    waited
                } else {
                    Picos::ZERO
                });
                let split = &mut state.lanes.split;
                let is_collective = self.program.library.channels[channel].is_collective;
                *if is_collective {
                    &mut split.communication
                } else {
                    &mut split.bubble
                } += waited;
            }
            let position = CallPosition {
                stage,
                section,
                index: state.next_call,
            };
            state.next_call += 1;
            self.calls_made += 1;
            let is_watched = self.watcher.watches(position, call);
            if let Some(routine) = call.routine {
                self.execute(position, routine, is_watched);
            }
            if let Some(channel) = call.sends {
                self.send(position, channel, is_watched);
            }
        }
    }

    fn execute(&mut self, position: CallPosition, id: RoutineId, is_watched: bool) {
        let lanes = &mut self.state.stages[position.stage].lanes;
        let start = lanes.device();
        let is_quiet = lanes.is_quiet();
        if let Some(shortcut) = self.shortcuts[id].as_ref().filter(|_| is_quiet && !is_watched) {
            lanes.host = start + shortcut.host;
            lanes.set_device(start + shortcut.device);
            lanes.split = lanes.split + shortcut.split;
            return;
        }
        let library = &self.program.library;
        let routine = &library.routines[id];
        let split_before = lanes.split;
        lanes.execute(routine, library, &mut self.runs);
        if routine.waits_for_device && is_quiet && lanes.is_quiet() && lanes.device() < Picos::MAX {
            self.shortcuts[id] = Some(Shortcut {
                host: lanes.host - start,
                device: lanes.device() - start,
                split: lanes.split - split_before,
            });
        }
        if is_watched {
            self.runs.iter().for_each(|run| self.watcher.task(position, run));
        }
    }

    fn send(&mut self, position: CallPosition, id: ChannelId, is_watched: bool) {
        let channel = &self.program.library.channels[id];
        let state = &mut self.state.stages[position.stage];
        let mut start = state.lanes.device();
        let mut arrival = start;
        if let Some(transfer) = &channel.transfer {
            let link = &mut state.links_free_at[channel.way as usize];
            start = start.max(*link);
            arrival = start + transfer.time;
            *link = arrival;
        }
        if channel.blocks {
            let waited = state.lanes.wait_until(arrival);
            state.lanes.split.communication += waited;
        }
        self.state.messages[id].push_back(arrival);
        if is_watched {
            self.watcher.send(position, channel, start, arrival);
        }
    }
}
