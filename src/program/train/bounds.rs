//! What a plan takes at the least, found without running it.

use super::TrainingPlan;
use super::state::During;
use crate::compile::Pass;
use crate::graph::MemoryKind;
use crate::machine::{Call, ChannelId, Section, Way, idle_durations, ledger};
use crate::memory::{Area, overhead};
use crate::units::Picos;

/// Sums over one rank of every stage, which hold however the layers are dealt.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    /// The kernels of one micro-batch, there and back.
    pub device_time: Picos,
    /// Their launches.
    pub host_time: Picos,
    /// What its forward pass saves.
    pub saved_bytes: u64,
    /// What is there throughout a step, whatever the batch.
    pub lasting_bytes: u64,
    /// Of one device.
    pub overhead_bytes: u64,
    pub splits_backward: bool,
}

impl TrainingPlan<'_> {
    pub fn totals(&self) -> Totals {
        let context = &self.context;
        let mut totals = Totals {
            overhead_bytes: overhead(context.job.device(), context.runtime),
            splits_backward: context.training.schedule.splits_backward(),
            ..Totals::default()
        };
        for (segment, state) in self.library.segments.iter().zip(self.states.iter()) {
            let launches: Picos = segment.blocks.iter().map(|block| block.timeline.summary.host).sum();
            totals.device_time += segment.device_time() * segment.trips;
            totals.host_time += launches * segment.trips;
            let last_forward = segment.blocks_in(Pass::Forward).last();
            let saved = last_forward.map_or(0, |(index, _)| segment.levels()[index].after as u64);
            totals.saved_bytes = totals.saved_bytes.saturating_add(saved.saturating_mul(segment.trips));
            // Without a pipeline, a step of one pass makes its gradients as it goes.
            let lasting = (state.lot(During::Always).into_iter())
                .flat_map(|lot| self.library.buffers_in(lot, Area::working(0)))
                .filter(|buffer| buffer.kind != MemoryKind::Gradients || context.mesh.pipeline > 1);
            totals.lasting_bytes = lasting.fold(totals.lasting_bytes, |total, buffer| {
                total.saturating_add(buffer.bytes.saturating_mul(segment.trips))
            });
        }
        totals
    }

    /// No allocator needs less on the fullest stage. The count stops at the first stage that needs over `enough`.
    pub fn least_required_bytes(&mut self, enough: u64) -> u64 {
        let overhead = overhead(self.context.job.device(), self.context.runtime);
        let mut most = 0;
        for index in 0..self.context.wiring.pipeline.stages {
            // Of two stages with the same chunks, the earlier one has more micro-batches in flight.
            if self.is_like_previous(index) {
                continue;
            }
            let buffers = self.add_stage_buffers(index);
            let mut stage = self.stage_of_passes(index, &buffers);
            stage
                .sections
                .push(Section::once(vec![Call::of(buffers.before_update)]));
            most = most.max(overhead.saturating_add(ledger::least_peak(&self.library, &stage)));
            if most > enough {
                break;
            }
        }
        most
    }

    /// No step is shorter: a stage must wait for the first micro-batch, do all its work, and see the last one out.
    pub fn least_time(&self) -> Picos {
        let wiring = &self.context.wiring;
        let both_passes: Vec<Picos> = (self.routines.iter())
            .map(|own| {
                let [forward, backward] = idle_durations(&self.library, [own.forward, own.backward.usual]);
                let weights = own
                    .weight_gradients
                    .map(|own| idle_durations(&self.library, [own.usual])[0]);
                forward + backward + weights.unwrap_or_default()
            })
            .collect();
        let work_at = |position| both_passes[self.chunks.kind_at(position)];
        let channels = self.channels();
        let blocked_by = |channel: Option<ChannelId>| {
            let blocking = channel.map(|id| &channels[id]).filter(|channel| channel.blocks);
            blocking
                .and_then(|channel| channel.transfer)
                .map_or(Picos::ZERO, |transfer| transfer.time)
        };
        let occupation = |position: usize| {
            let back = position
                .checked_sub(1)
                .and_then(|before| wiring.channel_after(before, Way::Back));
            work_at(position) + blocked_by(wiring.channel_after(position, Way::Onward)) + blocked_by(back)
        };
        let mut around = Picos::ZERO;
        let mut least = Picos::ZERO;
        for stage in 0..wiring.pipeline.stages {
            let round: Picos = wiring.positions(stage).map(occupation).sum();
            least = least.max(around + round * (wiring.pipeline.micro_batches / wiring.schedule.copies() as u64));
            // A split backward pass fills some of those waits.
            if self.context.training.schedule.splits_backward() {
                continue;
            }
            around += wiring.positions(stage).take(1).map(work_at).sum();
        }
        least
    }
}
