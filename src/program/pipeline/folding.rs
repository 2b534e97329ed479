//! Finds the part of a stage's order that repeats, so that a long schedule is a short program.

use super::{Action, Pipeline, PipelineSchedule};
use crate::compile::Pass;
use crate::machine::{Call, Section};

/// With fewer rounds to repeat, finding them costs more than it saves.
const LEAST_REPEATS: u64 = 4;

/// An action in a stage's order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pub action: Action,
    /// It is the step's last of its kind through its chunk, and finishes gradients.
    pub is_last: bool,
}

impl Turn {
    const KINDS_IN_CHUNK: usize = 2 * (Pass::Update as usize + 1);

    fn kind_in_chunk(self) -> usize {
        2 * self.action.pass as usize + usize::from(self.is_last)
    }
}

/// A stage's order: the opening, a steady round again and again, and the closing.
pub struct FoldedOrder {
    /// With one steady round.
    turns: Vec<Turn>,
    steady: std::ops::Range<usize>,
    repeats: u64,
}

fn turns(schedule: &dyn PipelineSchedule, pipeline: Pipeline, stage: usize) -> Vec<Turn> {
    let order = schedule.order(pipeline, stage);
    let mut turns: Vec<Turn> = order
        .into_iter()
        .map(|action| Turn { action, is_last: false })
        .collect();
    let mut is_finished = vec![[false; Turn::KINDS_IN_CHUNK]; pipeline.chunks];
    let backward = turns.iter_mut().rev().filter(|turn| turn.action.pass != Pass::Forward);
    // Every chunk has its last passes within the last two rounds.
    for turn in backward.take(4 * pipeline.stages * pipeline.chunks) {
        let is_finished = &mut is_finished[usize::from(turn.action.chunk)][turn.kind_in_chunk()];
        turn.is_last = !std::mem::replace(is_finished, true);
    }
    turns
}

impl FoldedOrder {
    /// The steady round is what one more round of micro-batches adds to the order.
    pub fn of(schedule: &dyn PipelineSchedule, pipeline: Pipeline, stage: usize) -> Self {
        let round = pipeline.stages as u64;
        let repeats = (pipeline.micro_batches / round).saturating_sub(schedule.settling_rounds());
        if repeats < LEAST_REPEATS {
            return Self {
                turns: turns(schedule, pipeline, stage),
                steady: 0..0,
                repeats: 1,
            };
        }
        let with = |micro_batches| {
            turns(
                schedule,
                Pipeline {
                    micro_batches,
                    ..pipeline
                },
                stage,
            )
        };
        let settled = pipeline.micro_batches - repeats * round;
        let shorter = with(settled);
        let longer = with(settled + round);
        let start = shorter.iter().zip(&longer).take_while(|(a, b)| a == b).count();
        let steady = start..start + longer.len() - shorter.len();
        debug_assert_eq!(shorter[start..], longer[steady.end..], "the schedule has not settled");
        Self {
            turns: longer,
            steady,
            repeats,
        }
    }

    /// `call_of` is asked once for each kind of turn, since a deep pipeline has thousands of each.
    pub fn sections(&self, mut call_of: impl FnMut(Turn) -> Call) -> [Section; 3] {
        let mut known: Vec<[Option<Call>; Turn::KINDS_IN_CHUNK]> = Vec::new();
        let mut call = |&turn: &Turn| {
            let chunk = usize::from(turn.action.chunk);
            if chunk >= known.len() {
                known.resize(chunk + 1, Default::default());
            }
            *known[chunk][turn.kind_in_chunk()].get_or_insert_with(|| call_of(turn))
        };
        let mut calls = |turns: &[Turn]| turns.iter().map(&mut call).collect();
        [
            Section::once(calls(&self.turns[..self.steady.start])),
            Section {
                calls: calls(&self.turns[self.steady.clone()]),
                repeats: self.repeats,
            },
            Section::once(calls(&self.turns[self.steady.end..])),
        ]
    }
}
