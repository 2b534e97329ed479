//! Finds the part of a stage's order that repeats, so that a long schedule is a short program.

use super::{Action, Pipeline, PipelineSchedule};
use crate::graph::Phase;
use crate::machine::{Call, Section};

/// With fewer rounds to repeat, finding them costs more than it saves.
const LEAST_REPEATS: u64 = 4;

/// An action in a stage's order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pub action: Action,
    /// It is the step's last backward pass through its chunk, which finishes the gradients.
    pub is_last: bool,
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
    let mut is_finished = vec![false; pipeline.chunks];
    let backward = turns
        .iter_mut()
        .rev()
        .filter(|turn| turn.action.phase == Phase::Backward);
    let last = backward.filter(|turn| !std::mem::replace(&mut is_finished[usize::from(turn.action.chunk)], true));
    last.take(pipeline.chunks).for_each(|turn| turn.is_last = true);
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

    pub fn sections(&self, mut call_of: impl FnMut(Turn) -> Call) -> [Section; 3] {
        let mut calls = |turns: &[Turn]| turns.iter().map(|&turn| call_of(turn)).collect();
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
