//! The end of a step: the last gradients' traffic, the meeting of all stages, and the update.

use super::TrainingPlan;
use super::passes::PassWriter;
use super::state::StageBuffers;
use crate::cluster::{Constant, Host, Peers};
use crate::compile::{Compiler, GroupBytes, Matrices, Pass, UpdateKey};
use crate::error::Result;
use crate::graph::{CollectiveKind, DType};
use crate::machine::{
    After, BlockId, Call, Channel, Resource, RoutineId, Section, SegmentId, Stage, Transfer, Way, Work,
};
use crate::scenario::{Offload, Zero};
use crate::transform::Destination;
use crate::units::Picos;

/// The drain, five signals, and the update with its buffers.
const USUAL_CLOSING_CALLS: usize = 9;

/// The routines that end a step on one kind of stage.
#[derive(Clone, Copy)]
pub struct Closing {
    drain: RoutineId,
    update: RoutineId,
    pub update_segment: SegmentId,
}

/// A stage's calls on either side of the meeting.
pub struct ClosingCalls {
    before: Call,
    after: [Call; 3],
}

impl Closing {
    pub fn around(&self, buffers: &StageBuffers) -> ClosingCalls {
        ClosingCalls {
            before: Call::of(self.drain),
            after: [buffers.before_update, self.update, buffers.after_update].map(Call::of),
        }
    }
}

impl PassWriter<'_, '_> {
    /// The host updates this rank's `elements`. It is bound by its memory, which all its devices share.
    fn on_host(&mut self, host: &Host, elements: u64, narrow: DType) {
        let context = self.context;
        if !context.offloads(Offload::Gradients) {
            self.copy_and_wait(
                "gradients",
                Resource::ToHost,
                context.gradient_type.unwrap_or(narrow).bytes(elements),
            );
        }
        let wide = if context.compiled.is_mixed { DType::Fp32 } else { narrow };
        // The gradient is widened, measured and read. The weight and each moment are read and written.
        let sweeps = 3 + 2 * (1 + context.training.optimizer.moments());
        let bytes = wide
            .bytes(elements)
            .saturating_mul(sweeps)
            .saturating_add(narrow.bytes(2 * elements));
        let rate = host.cpu.bandwidth * host.cpu.constants.get(Constant::MemoryFraction) / host.devices as f64;
        self.compute(Work::HostUpdate(Picos::from_seconds(bytes as f64 / rate)), None);
    }

    /// Under DualPipe, the stage at the same distance from the other end has the same weights.
    fn sum_with_mirror(&mut self, stage: usize, elements: u64, narrow: DType) {
        let bytes = self.context.gradient_type.unwrap_or(narrow).bytes(elements);
        let mirror = self.context.wiring.pipeline.stages - 1 - stage;
        let kind = CollectiveKind::AllReduce;
        let transfer = Transfer {
            kind,
            peers: Peers::Mirror,
            ..self
                .traffic
                .between("gradients of the other copy", kind, bytes, stage, mirror)
        };
        self.routine
            .push_on(Resource::Network, Work::Transfer(transfer), self.latest.map(After::End));
        self.compute(Work::Join, Some(After::Drained(Resource::Network)));
    }
}

impl TrainingPlan<'_> {
    pub(super) fn add_closing(&mut self, compiler: &Compiler, stage: usize) -> Result<Closing> {
        let context = &self.context;
        let mut elements = 0u64;
        let mut paged_bytes = 0u64;
        let mut trained = GroupBytes::default();
        let mut matrices = Vec::new();
        for portion in self.portions(stage) {
            let state = &self.states[portion.segment];
            elements = elements.saturating_add(state.updated_elements.saturating_mul(portion.trips));
            paged_bytes = paged_bytes.saturating_add(state.offloaded_optimizer_bytes.saturating_mul(portion.trips));
            trained += state.trained_bytes.times(portion.trips);
            for &(own, shards) in &state.matrices {
                matrices.push(Matrices {
                    count: (own.count * portion.trips).div_ceil(shards),
                    ..own
                });
            }
        }
        let dtype = context.compiled.dtype.unwrap_or(DType::Fp32);
        let host = context.host.as_ref().filter(|_| context.training.updates_on_host());
        let segment = self.library.segments.push(compiler.update(&UpdateKey {
            site: context.compiled.site.clone(),
            optimizer: context.training.optimizer,
            elements: if host.is_some() { 0 } else { elements },
            matrices,
            gradient_type: context.gradient_type,
            dtype,
            is_mixed: context.compiled.is_mixed,
            accumulates: context.destination != Destination::Kept,
        })?);

        let mut traffic = context.traffic();
        let mut drain = PassWriter::new(context, &mut traffic);
        for backlog in context
            .wiring
            .positions(stage)
            .flat_map(|position| self.routines_at(position).backlogs())
        {
            drain.backlog += backlog;
        }
        drain.drain();
        if context.wiring.schedule.copies() > 1 {
            drain.sum_with_mirror(stage, elements, dtype);
        }
        let drain = self.library.routines.push(drain.routine);

        let mut update = PassWriter::new(context, &mut traffic);
        update.routine.waits_for_device = true;
        update.compute(Work::Host(context.runtime.step_time.0), None);
        let lasting = if context.compiled.is_mixed && context.runtime.casts_weights {
            DType::Fp32
        } else {
            dtype
        };
        match host {
            Some(host) => update.on_host(host, elements, dtype),
            None => {
                let read = [
                    (Offload::Weights, "weights", lasting),
                    (Offload::Gradients, "gradients", context.gradient_type.unwrap_or(dtype)),
                ];
                for (_, name, dtype) in read.into_iter().filter(|&(what, ..)| context.offloads(what)) {
                    update.copy_and_wait(name, Resource::FromHost, dtype.bytes(elements));
                }
                // The pages that leave use the link's other direction.
                update.copy_and_wait("optimizer", Resource::FromHost, paged_bytes);
            }
        }
        update.compute(
            Work::Run {
                block: BlockId { segment, index: 0 },
                trips: 0..1,
            },
            None,
        );
        if context.offloads(Offload::Weights) != host.is_some() {
            let way = if host.is_some() {
                Resource::FromHost
            } else {
                Resource::ToHost
            };
            update.copy_and_wait("weights", way, lasting.bytes(elements));
        }
        if matches!(context.sharding, Zero::Optimizer | Zero::Gradients) && !context.gathers_in(Pass::Forward) {
            // Each rank has updated a part of the weights.
            update.gather_weights(trained);
            update.compute(Work::Join, Some(After::Drained(Resource::Network)));
        }
        Ok(Closing {
            drain,
            update: self.library.routines.push(update.routine),
            update_segment: segment,
        })
    }

    /// Appends the last section to each stage.
    pub(super) fn close(&mut self, stages: &mut [Stage], closings: Vec<ClosingCalls>) {
        let starting_with = |closing: &ClosingCalls| {
            let mut calls = Vec::with_capacity(USUAL_CLOSING_CALLS);
            calls.push(closing.before);
            calls
        };
        let mut calls: Vec<Vec<Call>> = closings.iter().map(starting_with).collect();
        if self.context.wiring.schedule.is_staggered() {
            self.sum_tied_gradients(&mut calls);
        } else {
            self.meet(&mut calls);
        }
        for ((stage, mut calls), closing) in stages.iter_mut().zip(calls).zip(closings) {
            calls.extend(closing.after);
            stage.sections.push(Section::once(calls));
        }
    }

    fn meet(&mut self, calls: &mut [Vec<Call>]) {
        // The last pass ends on the first stage. Until then, another stage that has nothing left is in the bubble.
        let first = self.context.wiring.stages_by_position()[0];
        let mut announcements = Vec::new();
        for stage in (0..calls.len()).filter(|&stage| stage != first) {
            let channel = self.library.channels.push(Channel::signal(stage));
            announcements.push(Call::sending(channel));
            calls[stage].push(Call::receiving(channel));
        }
        calls[first].splice(..0, announcements);
        self.sum_tied_gradients(calls);
        // Clipping needs the norm of all gradients, so all stages update together.
        let count = calls.len();
        (1..count).rev().for_each(|stage| self.signal(calls, stage, stage - 1));
        (1..count).for_each(|stage| self.signal(calls, stage - 1, stage));
    }

    fn signal(&mut self, calls: &mut [Vec<Call>], from: usize, to: usize) {
        let channel = self.library.channels.push(Channel {
            is_collective: true,
            ..Channel::signal(to)
        });
        calls[from].push(Call::sending(channel));
        calls[to].push(Call::receiving(channel));
    }

    /// The stages with the embedding and the head meet, and each sends its gradient to the other.
    fn sum_tied_gradients(&mut self, calls: &mut [Vec<Call>]) {
        let bytes = self
            .states
            .iter()
            .fold(0u64, |total, state| total.saturating_add(state.tied_gradient_bytes));
        let stages = self.context.wiring.stages_by_position();
        let first = stages[0];
        let last = stages[stages.len() - 1];
        if bytes == 0 || first == last {
            return;
        }
        self.signal(calls, first, last);
        self.signal(calls, last, first);
        let transfer =
            Some(
                self.context
                    .traffic()
                    .between("tied gradients", CollectiveKind::AllReduce, bytes, first, last),
            );
        let onward = self.library.channels.push(Channel {
            to: last,
            transfer,
            way: Way::Onward,
            blocks: true,
            is_collective: true,
        });
        let back = self.library.channels.push(Channel {
            to: first,
            transfer,
            way: Way::Back,
            blocks: true,
            is_collective: true,
        });
        calls[first].extend([Call::sending(onward), Call::receiving(back)]);
        calls[last].extend([Call::sending(back), Call::receiving(onward)]);
    }
}
