//! A program that has run. The step, its split, the peaks and every export are read from this.

use rustc_hash::FxHashMap;

use super::lanes::{Split, TaskRun};
use super::ledger::Position;
use super::scheduler::{Machine, StageState, Watcher};
use super::{BlockId, Call, CallPosition, Program, Work};
use crate::error::Result;
use crate::schedule::Clocks;
use crate::units::Picos;

pub struct Trace {
    pub program: Program,
    pub duration: Picos,
    /// Of each stage. Its parts add up to the duration.
    pub splits: Vec<Split>,
    /// When the last stage left each section.
    pub section_ends: Vec<Picos>,
}

impl Trace {
    pub fn of(program: Program) -> Result<Self> {
        let mut machine = Machine::new(&program, ());
        machine.run_folded()?;
        let Machine {
            state, section_ends, ..
        } = machine;
        let lead = |stage: &StageState| stage.lead.filter(|_| program.is_staggered).unwrap_or_default();
        let spans = state.stages.iter().map(|stage| stage.lanes.device() - lead(stage));
        let duration = spans.max().unwrap_or_default();
        let splits = state.stages.iter().map(|stage| Split {
            bubble: stage.lanes.split.bubble + (duration + lead(stage) - stage.lanes.device()) - lead(stage),
            ..stage.lanes.split
        });
        Ok(Self {
            duration,
            splits: splits.collect(),
            section_ends,
            program,
        })
    }

    /// The step as the stage sees it that waits least for the others.
    pub fn split(&self) -> Split {
        self.splits.iter().copied().max_by_key(Split::busy).unwrap_or_default()
    }

    /// Each block with the clocks at its first run, in the order of those runs.
    pub fn first_runs(&self) -> Result<Vec<(BlockId, Clocks)>> {
        let mut seen_routines = rustc_hash::FxHashSet::default();
        let mut first = FxHashMap::default();
        self.watch(
            |_, call| seen_routines.insert(call.routine),
            |run| {
                if let Work::Run { block, .. } = run.task.work {
                    let order = first.len();
                    first.entry(block).or_insert((order, run.entry));
                }
            },
        )?;
        let mut runs: Vec<_> = first.into_iter().collect();
        runs.sort_by_key(|&(_, (order, _))| order);
        Ok(runs.into_iter().map(|(block, (_, entry))| (block, entry)).collect())
    }

    /// The clocks with which the block at a position is entered.
    pub fn entry_at(&self, position: &Position) -> Result<Clocks> {
        let mut entry = None;
        let mut is_ahead = true;
        self.watch(
            |call, _| call == position.call && std::mem::take(&mut is_ahead),
            |run| entry = entry.or((run.id == position.task).then_some(run.entry)),
        )?;
        let summary = self.program.library.block(position.block).timeline.summary;
        Ok(summary.advance(entry.unwrap_or_default(), position.trip))
    }

    /// Runs the program again, folded, and gives the tasks of the calls that are `wanted`.
    fn watch(&self, wanted: impl FnMut(CallPosition, &Call) -> bool, visit: impl FnMut(&TaskRun<'_>)) -> Result<()> {
        Machine::new(&self.program, Closures { wanted, visit }).run_folded()
    }
}

struct Closures<F, G> {
    wanted: F,
    visit: G,
}

impl<'a, F: FnMut(CallPosition, &Call) -> bool, G: FnMut(&TaskRun<'_>)> Watcher<'a> for Closures<F, G> {
    fn watches(&mut self, position: CallPosition, call: &Call) -> bool {
        (self.wanted)(position, call)
    }

    fn task(&mut self, _: CallPosition, run: &TaskRun<'a>) {
        (self.visit)(run);
    }
}
