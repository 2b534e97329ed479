//! Which chunk lies on which stage, and the channels between neighbouring chunks.

use super::{Action, Pipeline, PipelineSchedule};
use crate::compile::Pass;
use crate::graph::{Arena, Id};
use crate::machine::{Call, Channel, ChannelId, RoutineId, Series, Way};

/// A schedule on a pipeline of some size.
#[derive(Clone, Copy)]
pub struct Wiring {
    pub schedule: &'static dyn PipelineSchedule,
    pub pipeline: Pipeline,
    chunk_count: usize,
}

/// From one chunk to the next in the model, or back.
#[derive(Debug, Clone, Copy)]
pub struct Hop {
    /// The place in the model of the earlier chunk.
    pub position: usize,
    pub from: usize,
    pub to: usize,
    pub way: Way,
}

impl Wiring {
    pub fn new(schedule: &'static dyn PipelineSchedule, pipeline: Pipeline) -> Self {
        Self {
            schedule,
            pipeline,
            chunk_count: pipeline.stages * pipeline.chunks / schedule.copies(),
        }
    }

    /// In one copy of the model.
    pub fn chunk_count(&self) -> usize {
        self.chunk_count
    }

    /// The places in the model of a stage's chunks.
    pub fn positions(&self, stage: usize) -> impl Iterator<Item = usize> + use<> {
        let Self { schedule, pipeline, .. } = *self;
        (0..pipeline.chunks).map(move |chunk| schedule.position(pipeline, stage, chunk))
    }

    pub fn position_of(&self, stage: usize, action: Action) -> usize {
        self.schedule.position(self.pipeline, stage, action.chunk.into())
    }

    /// The stage of each chunk.
    pub fn stages_by_position(&self) -> Vec<usize> {
        let mut stages = vec![0; self.pipeline.stages * self.pipeline.chunks];
        for stage in 0..self.pipeline.stages {
            self.positions(stage).for_each(|position| stages[position] = stage);
        }
        stages
    }

    /// The channels that [`Self::call`] names. They must be a program's first.
    pub fn channels(&self, mut channel_for: impl FnMut(Hop) -> Channel) -> Arena<ChannelId, Channel> {
        let stages = self.stages_by_position();
        let hops = stages.windows(2).enumerate().flat_map(|(position, pair)| {
            [
                Hop {
                    position,
                    from: pair[0],
                    to: pair[1],
                    way: Way::Onward,
                },
                Hop {
                    position,
                    from: pair[1],
                    to: pair[0],
                    way: Way::Back,
                },
            ]
        });
        hops.map(&mut channel_for).collect()
    }

    /// The channel after the chunk at `position`, if another follows.
    pub fn channel_after(&self, position: usize, way: Way) -> Option<ChannelId> {
        (!(position + 1).is_multiple_of(self.chunk_count())).then(|| ChannelId::new(2 * position + way as usize))
    }

    /// The call of an action on the chunk at `position`, between its receive and its send.
    pub fn call(&self, position: usize, action: Action, routine: RoutineId) -> Call {
        let before = |way| self.channel_after(position.checked_sub(1)?, way);
        let call = Call {
            series: Series::MicroBatches {
                chunk: action.chunk,
                pass: action.pass,
            },
            ..Call::of(routine)
        };
        match action.pass {
            Pass::Forward => Call {
                receives: before(Way::Onward),
                sends: self.channel_after(position, Way::Onward),
                ..call
            },
            Pass::Backward => Call {
                receives: self.channel_after(position, Way::Back),
                sends: before(Way::Back),
                ..call
            },
            Pass::WeightGradients | Pass::Update => call,
        }
    }
}
