//! The passes through one chunk, with the traffic beside them: to other replicas, and to and from the host.

use smallvec::SmallVec;

use super::Context;
use super::chunks::{Chunk, Portion};
use super::state::{During, SegmentState};
use crate::cluster::Peers;
use crate::compile::{Block, GroupBytes, Pass, Segment};
use crate::graph::{Arena, CollectiveKind, Id, MemoryKind};
use crate::machine::{
    After, BlockId, HostCopy, Library, Lot, Resource, Routine, RoutineId, SegmentId, StateBuffer, TaskId, Work,
};
use crate::memory::Area;
use crate::program::traffic::TrafficPricer;
use crate::runtime::Sharder;
use crate::scenario::{Method, Offload, Overlap, Zero};
use crate::units::Picos;

pub struct ChunkRoutines {
    pub forward: RoutineId,
    pub backward: GradientRoutines,
    /// Where the schedule splits the backward pass.
    pub weight_gradients: Option<GradientRoutines>,
}

/// A pass that makes gradients.
#[derive(Clone, Copy)]
pub struct GradientRoutines {
    pub usual: RoutineId,
    /// Gradients that are not sharded are reduced only in the step's last pass.
    last: RoutineId,
    /// The finished gradients that it leaves for the end of the step.
    backlog: GroupBytes,
}

impl GradientRoutines {
    pub fn routine(self, is_last: bool) -> RoutineId {
        if is_last { self.last } else { self.usual }
    }
}

impl ChunkRoutines {
    pub(super) fn add(
        context: &Context<'_>,
        chunk: &Chunk,
        states: &Arena<SegmentId, SegmentState>,
        traffic: &mut TrafficPricer<'_>,
        library: &mut Library,
    ) -> Self {
        let on_host = add_offloaded_activations(chunk, library);
        let mut add = |pass, reduces| {
            let mut writer = PassWriter::new(context, traffic);
            if let (Some(lot), Pass::Forward) = (on_host, pass) {
                writer.routine.push(Work::Take(lot));
            }
            writer.pass(library, states, chunk, pass, reduces);
            if let (Some(lot), Pass::Backward) = (on_host, pass) {
                writer.routine.push(Work::Free(lot));
            }
            (library.routines.push(writer.routine), writer.backlog)
        };
        let (forward, _) = add(Pass::Forward, false);
        let offloads = context.offloads(Offload::Gradients);
        let mut add_gradients = |pass| {
            let (last, backlog) = add(pass, offloads || context.mesh.ranks_per_stage() > context.mesh.tensor);
            let usual = if offloads || context.sharding >= Zero::Gradients {
                last
            } else {
                add(pass, false).0
            };
            GradientRoutines { usual, last, backlog }
        };
        Self {
            forward,
            backward: add_gradients(Pass::Backward),
            weight_gradients: context
                .training
                .schedule
                .splits_backward()
                .then(|| add_gradients(Pass::WeightGradients)),
        }
    }

    pub fn backlogs(&self) -> impl Iterator<Item = GroupBytes> + use<> {
        std::iter::once(self.backward)
            .chain(self.weight_gradients)
            .map(|own| own.backlog)
    }
}

/// What one micro-batch leaves on the host on its way through a chunk.
fn add_offloaded_activations(chunk: &Chunk, library: &mut Library) -> Option<Lot> {
    let bytes_of = |portion: &Portion| {
        let blocks = library.segments[portion.segment].blocks_in(Pass::Forward);
        blocks
            .map(|(_, block)| block.offloaded_bytes)
            .sum::<u64>()
            .saturating_mul(portion.trips)
    };
    let bytes = Some(chunk.iter().map(bytes_of).fold(0, u64::saturating_add)).filter(|&bytes| bytes > 0)?;
    let buffer = StateBuffer {
        area: Area::HOST,
        ..StateBuffer::of_stage("offloaded activations", MemoryKind::Activations, bytes)
    };
    Some(Lot {
        set: library.buffer_sets.push(vec![buffer]),
        copies: 1,
    })
}

pub struct PassWriter<'w, 'a> {
    pub(super) context: &'w Context<'w>,
    pub traffic: &'w mut TrafficPricer<'a>,
    pub routine: Routine,
    /// Finished gradients that wait for their bucket to fill.
    pub backlog: GroupBytes,
    /// The device's latest task.
    pub latest: Option<TaskId>,
    /// What a block needs is fetched one block ahead, from here on.
    prefetch: Option<After>,
    /// The copies to the host after the block before last, and after the last. There is room for only one on its way.
    departures: [Option<TaskId>; 2],
}

impl<'w, 'a> PassWriter<'w, 'a> {
    pub(super) fn new(context: &'w Context<'w>, traffic: &'w mut TrafficPricer<'a>) -> Self {
        Self {
            context,
            traffic,
            routine: Routine::default(),
            backlog: GroupBytes::default(),
            latest: None,
            prefetch: None,
            departures: [None; 2],
        }
    }

    pub fn compute(&mut self, work: Work, after: impl IntoIterator<Item = After>) -> TaskId {
        *self.latest.insert(self.routine.push_on(Resource::Compute, work, after))
    }

    /// Queues a collective for each group that has any of `bytes`. Returns their length.
    fn communicate(
        &mut self,
        name: &'static str,
        (kind, peers): (CollectiveKind, Peers),
        bytes: GroupBytes,
        after: Option<After>,
    ) -> Picos {
        let mut total = Picos::ZERO;
        for (group, bytes) in bytes.by_group() {
            if let Some(transfer) = self.traffic.collective(name, kind, (group, peers), bytes) {
                self.routine.push_on(Resource::Network, Work::Transfer(transfer), after);
                total += transfer.time;
            }
        }
        total
    }

    fn copy(
        &mut self,
        name: &'static str,
        way: Resource,
        bytes: u64,
        after: impl IntoIterator<Item = After>,
    ) -> Option<TaskId> {
        let time = self.context.host.as_ref().filter(|_| bytes > 0)?.copy_time(bytes);
        Some(
            self.routine
                .push_on(way, Work::Copy(HostCopy { name, bytes, time }), after),
        )
    }

    /// Once the device's latest task has ended.
    pub fn copy_and_wait(&mut self, name: &'static str, way: Resource, bytes: u64) {
        let copy = self.copy(name, way, bytes, self.latest.map(After::End));
        self.compute(Work::Join, copy.map(After::End));
    }

    /// Likewise.
    pub fn gather_weights(&mut self, bytes: GroupBytes) {
        self.communicate(
            "weights",
            (CollectiveKind::AllGather, Peers::Shards(self.context.shard_group())),
            bytes,
            self.latest.map(After::End),
        );
    }

    /// This rank's part of some bytes, if ZeRO has reached the stage `from`.
    fn own_part(&self, bytes: GroupBytes, from: Zero) -> u64 {
        bytes
            .by_group()
            .map(|(group, bytes)| bytes.div_ceil(self.context.shards_in(group, from)))
            .sum()
    }

    fn reduce_backlog(&mut self) -> Picos {
        let context = self.context;
        let gradients = std::mem::take(&mut self.backlog);
        let after = self.latest.map(After::End);
        // PyTorch's sharded optimizer alone leaves the reduction to plain data parallelism.
        let is_pytorch = matches!(context.runtime.sharder, Sharder::Fsdp1 | Sharder::Fsdp2);
        let time = if context.sharding == Zero::Off || (context.sharding == Zero::Optimizer && is_pytorch) {
            self.communicate("gradients", (CollectiveKind::AllReduce, Peers::All), gradients, after)
        } else {
            let is_widened = context.gradient_type != context.training.gradient_type;
            let sent = if is_widened && context.runtime.narrow_reduction {
                gradients.halved()
            } else {
                gradients
            };
            self.communicate(
                "gradients",
                (CollectiveKind::ReduceScatter, Peers::Shards(self.context.shard_group())),
                sent,
                after,
            ) + self.communicate(
                "gradients",
                (CollectiveKind::AllReduce, Peers::Replicas(self.context.shard_group())),
                sent,
                after,
            )
        };
        if context.offloads(Offload::Gradients) {
            let reduced = after.into_iter().chain([After::Drained(Resource::Network)]);
            let copy = self.copy(
                "gradients",
                Resource::ToHost,
                self.own_part(gradients, Zero::Gradients),
                reduced,
            );
            self.departures[1] = copy.or(self.departures[1]);
        }
        time
    }

    /// Reduces what is left, and waits for all traffic.
    pub fn drain(&mut self) {
        self.reduce_backlog();
        self.compute(Work::Join, [Resource::Network, Resource::ToHost].map(After::Drained));
    }

    fn pass(
        &mut self,
        library: &Library,
        states: &Arena<SegmentId, SegmentState>,
        chunk: &Chunk,
        pass: Pass,
        reduces: bool,
    ) {
        let context = self.context;
        let is_forward = pass == Pass::Forward;
        // Without a pipeline, no receive holds the host back from launching the backward pass early.
        self.routine.waits_for_device = is_forward || context.mesh.pipeline > 1;
        if is_forward && chunk.first().is_some_and(|portion| portion.segment.index() == 0) {
            self.prefetch = Some(After::End(self.compute(Work::Host(context.runtime.pass_time.0), None)));
        }
        if is_forward && context.training.method == Method::Dpo {
            // The frozen copies of the segments follow the trained ones.
            for &Portion { segment, trips } in chunk {
                let segment = SegmentId::new(context.compiled.segments.len() + segment.index());
                self.portion(library, Portion { segment, trips }, pass, false, &[]);
            }
        }
        for index in 0..chunk.len() {
            let portion = chunk[if is_forward { index } else { chunk.len() - 1 - index }];
            let state = &states[portion.segment];
            // No gradients are on their way during a pass's first block.
            let follows_another =
                index > 0 || portion.trips > 1 || library.segments[portion.segment].blocks_in(pass).count() > 1;
            let held = [
                state.fetched,
                state.departing.filter(|_| !is_forward && follows_another),
            ]
            .into_iter()
            .flatten();
            let [in_flight, finished] = [During::InFlight, During::Finished].map(|during| state.lot(during));
            let changes = if is_forward {
                [in_flight.map(Work::Take), None]
            } else {
                [in_flight.map(Work::Free), finished.map(Work::Take)]
            };
            held.clone().for_each(|lot| _ = self.routine.push(Work::Take(lot)));
            self.portion(library, portion, pass, reduces, &changes);
            self.contend(&library.segments[portion.segment], pass, portion.trips);
            held.for_each(|lot| _ = self.routine.push(Work::Free(lot)));
        }
        if context.sharding >= Zero::Gradients || context.offloads(Offload::Gradients) {
            self.drain();
        } else if context.training.overlap.has(Overlap::Data) {
            self.reduce_backlog();
        }
    }

    /// What kernels lose to the collectives that they hide within their blocks.
    fn contend(&mut self, segment: &Segment, pass: Pass, trips: u64) {
        let hidden: Picos = segment.blocks_in(pass).map(|(_, block)| block.hidden_traffic).sum();
        self.lose_time_beside(hidden * trips);
    }

    /// Kernels are slower while so much traffic runs beside them.
    fn lose_time_beside(&mut self, traffic: Picos) {
        let loss = traffic.scaled(self.context.runtime.overlap_loss.0);
        if loss > Picos::ZERO {
            self.compute(Work::Contention(loss), None);
        }
    }

    /// `changes` to the buffers go before each trip of a forward pass, and after each trip of another.
    fn portion(
        &mut self,
        library: &Library,
        Portion { segment, trips }: Portion,
        pass: Pass,
        reduces: bool,
        changes: &[Option<Work>],
    ) {
        let context = self.context;
        let blocks = || library.segments[segment].blocks_in(pass);
        let has_traffic = reduces || context.gathers_in(pass) || context.host.is_some();
        if !has_traffic && (trips == 1 || blocks().count() == 1) {
            for (index, _) in blocks() {
                self.compute(
                    Work::Run {
                        block: BlockId { segment, index },
                        trips: 0..trips,
                    },
                    None,
                );
            }
            return;
        }
        // A block has its run, and mostly a collective and what that costs the kernels.
        self.routine.tasks.reserve(3 * blocks().count() * trips as usize + 4);
        for trip in 0..trips {
            let (before, after) = changes.split_at(if pass == Pass::Forward { changes.len() } else { 0 });
            before
                .iter()
                .flatten()
                .for_each(|work| _ = self.routine.push(work.clone()));
            blocks().for_each(|(index, block)| self.block(BlockId { segment, index }, block, trip, reduces));
            after
                .iter()
                .flatten()
                .for_each(|work| _ = self.routine.push(work.clone()));
        }
    }

    /// Asks for what a block reads from elsewhere. Returns what it must wait for, and the time on the network.
    fn fetch(&mut self, block: &Block) -> (SmallVec<[After; 2]>, Picos) {
        let context = self.context;
        let mut weights = None;
        if context.offloads(Offload::Weights) {
            let bytes = self.own_part(block.weights, Zero::Weights);
            weights = self
                .copy("weights", Resource::FromHost, bytes, self.prefetch)
                .map(After::End);
        }
        let mut on_network = Picos::ZERO;
        if context.gathers_in(block.pass) {
            on_network = self.communicate(
                "weights",
                (CollectiveKind::AllGather, Peers::Shards(self.context.shard_group())),
                block.weights,
                weights.or(self.prefetch),
            );
            let gather = self
                .routine
                .tasks
                .ids()
                .next_back()
                .filter(|_| on_network > Picos::ZERO);
            weights = gather.map(After::End).or(weights);
        }
        let needed = if block.pass == Pass::Forward {
            0
        } else {
            block.offloaded_bytes
        };
        let activations = self
            .copy("activations", Resource::FromHost, needed, self.prefetch)
            .map(After::End);
        (weights.into_iter().chain(activations).collect(), on_network)
    }

    fn block(&mut self, id: BlockId, block: &Block, trip: u64, reduces: bool) {
        let context = self.context;
        let (mut awaited, mut beside) = self.fetch(block);
        // The gradients of the block before go after this gather, which was asked for earlier.
        let goes_early = context.training.overlap.has(Overlap::Data)
            || context.offloads(Offload::Gradients)
            || context.frees_gradients;
        if goes_early && self.backlog.total() >= context.runtime.bucket_size.0 {
            beside += self.reduce_backlog();
        }
        awaited.extend(self.departures[0].map(After::End));
        let run = self.compute(
            Work::Run {
                block: id,
                trips: trip..trip + 1,
            },
            awaited,
        );
        self.prefetch = Some(After::Start(run));
        self.lose_time_beside(beside.min(block.timeline.summary.queued));
        let saved = if block.pass == Pass::Forward {
            block.offloaded_bytes
        } else {
            0
        };
        self.departures = [
            self.departures[1],
            self.copy("activations", Resource::ToHost, saved, [After::End(run)]),
        ];
        if reduces {
            self.backlog += block.gradients;
            // On one stage a tied weight is one tensor, whose gradient is finished where it is first used.
            if context.mesh.pipeline > 1 {
                self.backlog += block.tied_gradients;
            }
        }
    }
}
