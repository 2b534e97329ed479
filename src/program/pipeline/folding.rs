//! Finds the part of a stage's order that repeats, so that a long schedule is a short program.

use std::sync::{Arc, LazyLock, OnceLock};

use super::{Action, Pipeline, PipelineSchedule, order_of};
use crate::cache::Cache;
use crate::compile::Pass;
use crate::error::Result;
use crate::machine::{Call, Calls, Section};
use crate::scenario::Schedule;

/// With fewer rounds to repeat, finding them costs more than it saves.
const LEAST_REPEATS: u64 = 4;

/// So many forward passes weigh as much in the cache as one more entry.
const PASSES_PER_ENTRY: usize = 20_000;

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

/// One stage's order: the opening, one steady round, and the closing.
struct StageOrder {
    /// Each that occurs, once.
    turns: Vec<Turn>,
    /// Into those. The limit on chunks keeps them far fewer than 16 bits count.
    parts: [Arc<[u16]>; 3],
}

/// The orders of all stages, each worked out when it is first asked for.
pub struct FoldedOrder {
    schedule: &'static dyn PipelineSchedule,
    /// With the micro-batches of the opening and the closing.
    settled: Pipeline,
    /// Of the steady round, if there is one.
    repeats: Option<u64>,
    stages: Arc<Vec<OnceLock<StageOrder>>>,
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

impl StageOrder {
    /// The steady round is what one more round of micro-batches adds to the order.
    fn of(schedule: &dyn PipelineSchedule, settled: Pipeline, has_steady_round: bool, stage: usize) -> Self {
        let shorter = turns(schedule, settled, stage);
        if !has_steady_round {
            return Self::in_parts([&[], &[], &shorter], settled.chunks);
        }
        let micro_batches = settled.micro_batches + settled.stages as u64;
        let longer = turns(
            schedule,
            Pipeline {
                micro_batches,
                ..settled
            },
            stage,
        );
        let start = shorter.iter().zip(&longer).take_while(|(a, b)| a == b).count();
        let end = start + longer.len() - shorter.len();
        debug_assert_eq!(shorter[start..], longer[end..], "the schedule has not settled");
        Self::in_parts([&longer[..start], &longer[start..end], &longer[end..]], settled.chunks)
    }

    fn in_parts(parts: [&[Turn]; 3], chunks: usize) -> Self {
        let mut places = vec![[None; Turn::KINDS_IN_CHUNK]; chunks];
        let mut turns = Vec::new();
        let mut place_of = |&turn: &Turn| {
            *places[usize::from(turn.action.chunk)][turn.kind_in_chunk()].get_or_insert_with(|| {
                turns.push(turn);
                turns.len() as u16 - 1
            })
        };
        let parts = parts.map(|part| part.iter().map(&mut place_of).collect());
        Self { turns, parts }
    }
}

impl FoldedOrder {
    /// The plans of a search share a few orders, however many rounds each has.
    pub fn of(name: Schedule, pipeline: Pipeline) -> Result<Self> {
        type Orders = Cache<(Schedule, Pipeline, bool), Vec<OnceLock<StageOrder>>>;
        static KNOWN: LazyLock<Orders> = LazyLock::new(Cache::default);

        let schedule = order_of(name);
        let round = pipeline.stages as u64;
        let repeats = (pipeline.micro_batches / round).saturating_sub(schedule.settling_rounds());
        let repeats = (repeats >= LEAST_REPEATS).then_some(repeats);
        let settled = Pipeline {
            micro_batches: pipeline.micro_batches - repeats.unwrap_or(0) * round,
            ..pipeline
        };
        let stages = KNOWN.get(&(name, settled, repeats.is_some()), |_| {
            let passes = (settled.stages * settled.chunks).saturating_mul(settled.micro_batches as usize);
            KNOWN.add_weight(passes / PASSES_PER_ENTRY);
            Ok((0..settled.stages).map(|_| OnceLock::new()).collect())
        })?;
        Ok(Self {
            schedule,
            settled,
            repeats,
            stages,
        })
    }

    /// `call_of` is asked once for each kind of turn.
    pub fn sections(&self, stage: usize, call_of: impl FnMut(Turn) -> Call) -> [Section; 3] {
        let own = self.stages[stage]
            .get_or_init(|| StageOrder::of(self.schedule, self.settled, self.repeats.is_some(), stage));
        let kinds: Arc<[Call]> = own.turns.iter().copied().map(call_of).collect();
        let repeats = [1, self.repeats.unwrap_or(1), 1];
        std::array::from_fn(|part| Section {
            calls: Calls::Ordered {
                kinds: kinds.clone(),
                order: own.parts[part].clone(),
            },
            repeats: repeats[part],
        })
    }
}
