//! The forward and the backward pass through one chunk, with the data-parallel traffic beside them.

use super::Context;
use super::chunks::{Chunk, Portion};
use crate::compile::{Block, GroupBytes};
use crate::graph::{CollectiveKind, Id, Phase};
use crate::machine::{After, BlockId, Library, Resource, Routine, RoutineId, TaskId, Work};
use crate::program::traffic::TrafficPricer;
use crate::scenario::Zero;
use crate::units::Picos;

pub struct ChunkRoutines {
    pub forward: RoutineId,
    pub backward: RoutineId,
    /// Gradients that are not sharded are reduced only in this pass.
    pub last_backward: RoutineId,
    /// What that pass leaves for the end of the step.
    pub backlog: Backlog,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Backlog {
    /// Finished gradients that wait for their bucket to fill.
    pub gradients: GroupBytes,
    /// What kernels have lost to the traffic beside them.
    pub contention: Picos,
}

impl ChunkRoutines {
    pub(super) fn add(
        context: &Context<'_>,
        chunk: &Chunk,
        traffic: &mut TrafficPricer<'_>,
        library: &mut Library,
    ) -> Self {
        let mut add = |phase, reduces| {
            let mut writer = PassWriter::new(context, traffic);
            writer.pass(chunk, phase, reduces);
            (library.routines.push(writer.routine), writer.backlog)
        };
        let (forward, _) = add(Phase::Forward, false);
        let (last_backward, backlog) = add(Phase::Backward, context.mesh.ranks_per_stage() > context.mesh.tensor);
        let backward = if context.sharding >= Zero::Gradients {
            last_backward
        } else {
            add(Phase::Backward, false).0
        };
        Self {
            forward,
            backward,
            last_backward,
            backlog,
        }
    }
}

pub struct PassWriter<'w, 'a> {
    context: &'w Context<'w>,
    traffic: &'w mut TrafficPricer<'a>,
    pub routine: Routine,
    pub backlog: Backlog,
    /// The device's latest task.
    latest: Option<TaskId>,
    /// Weights are fetched one block ahead, from here on.
    prefetch: Option<After>,
}

impl<'w, 'a> PassWriter<'w, 'a> {
    pub(super) fn new(context: &'w Context<'w>, traffic: &'w mut TrafficPricer<'a>) -> Self {
        Self {
            context,
            traffic,
            routine: Routine::default(),
            backlog: Backlog::default(),
            latest: None,
            prefetch: None,
        }
    }

    pub fn compute(&mut self, work: Work, after: Option<After>) -> TaskId {
        *self.latest.insert(self.routine.push_on(Resource::Compute, work, after))
    }

    /// Queues a collective for each group that has any of `bytes`. Returns their length.
    fn communicate(
        &mut self,
        name: &'static str,
        kind: CollectiveKind,
        bytes: GroupBytes,
        after: Option<After>,
    ) -> Picos {
        let mut total = Picos::ZERO;
        for (group, bytes) in bytes.by_group() {
            if let Some(transfer) = self.traffic.collective(name, kind, group, bytes) {
                self.routine.push_on(Resource::Network, Work::Transfer(transfer), after);
                total += transfer.time;
            }
        }
        total
    }

    /// Once the device's latest task has ended.
    pub fn gather_weights(&mut self, bytes: GroupBytes) {
        self.communicate("weights", CollectiveKind::AllGather, bytes, self.latest.map(After::End));
    }

    fn reduce_backlog(&mut self) -> Picos {
        let kind = if self.context.sharding == Zero::Off {
            CollectiveKind::AllReduce
        } else {
            CollectiveKind::ReduceScatter
        };
        let gradients = std::mem::take(&mut self.backlog.gradients);
        self.communicate("gradients", kind, gradients, self.latest.map(After::End))
    }

    /// Reduces what is left, and waits for all traffic.
    pub fn drain(&mut self) {
        self.reduce_backlog();
        let contention = std::mem::take(&mut self.backlog.contention);
        self.compute(Work::Contention(contention), None);
        self.compute(Work::Join, Some(After::Drained(Resource::Network)));
    }

    fn pass(&mut self, chunk: &Chunk, phase: Phase, reduces: bool) {
        let context = self.context;
        let is_forward = phase == Phase::Forward;
        // Without a pipeline, no receive holds the host back from launching the backward pass early.
        self.routine.waits_for_device = is_forward || context.mesh.pipeline > 1;
        if is_forward && chunk.first().is_some_and(|portion| portion.segment.index() == 0) {
            self.prefetch = Some(After::End(self.compute(Work::Host(context.runtime.pass_time.0), None)));
        }
        for index in 0..chunk.len() {
            self.portion(
                chunk[if is_forward { index } else { chunk.len() - 1 - index }],
                phase,
                reduces,
            );
        }
        if context.sharding >= Zero::Gradients {
            self.drain();
        } else if context.runtime.overlaps_gradients {
            self.reduce_backlog();
        }
    }

    fn portion(&mut self, Portion { segment, trips }: Portion, phase: Phase, reduces: bool) {
        let context = self.context;
        let blocks = || context.compiled.segments[segment.index()].blocks_in(phase);
        let has_traffic = reduces || context.sharding == Zero::Weights;
        if !has_traffic && (trips == 1 || blocks().count() == 1) {
            blocks().for_each(|(index, _)| {
                _ = self.compute(
                    Work::Run {
                        block: BlockId { segment, index },
                        trips: 0..trips,
                    },
                    None,
                )
            });
            return;
        }
        for trip in 0..trips {
            blocks().for_each(|(index, block)| self.block(BlockId { segment, index }, block, trip, reduces));
        }
    }

    fn block(&mut self, id: BlockId, block: &Block, trip: u64, reduces: bool) {
        let runtime = self.context.runtime;
        let mut beside = Picos::ZERO;
        let mut weights_arrive = None;
        if self.context.sharding == Zero::Weights && block.weights.total() > 0 {
            beside += self.communicate("weights", CollectiveKind::AllGather, block.weights, self.prefetch);
            let gather = self.routine.tasks.ids().next_back().filter(|_| beside > Picos::ZERO);
            weights_arrive = gather.map(After::End);
        }
        // The gradients of the block before go after this gather, which was asked for earlier.
        if runtime.overlaps_gradients && self.backlog.gradients.total() >= runtime.bucket_size.0 {
            beside += self.reduce_backlog();
        }
        self.backlog.contention += beside.min(block.timeline.summary.queued).scaled(runtime.overlap_loss.0);
        let run = self.compute(
            Work::Run {
                block: id,
                trips: trip..trip + 1,
            },
            weights_arrive,
        );
        self.prefetch = Some(After::Start(run));
        if reduces {
            self.backlog.gradients += block.gradients;
            // On one stage a tied weight is one tensor, whose gradient is finished where it is first used.
            if self.context.mesh.pipeline > 1 {
                self.backlog.gradients += block.tied_gradients;
            }
        }
    }
}
