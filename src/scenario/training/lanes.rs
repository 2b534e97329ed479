//! One stage at the level of blocks: its host, its kernels, and the data-parallel traffic beside them.

use super::Step;
use super::segment::Load;
use crate::cost::Pricer;
use crate::graph::{CollectiveKind, Group};
use crate::schedule::{Clocks, Summary};
use crate::units::Picos;

/// What a replay gets to see.
pub enum Happening {
    Block {
        segment: usize,
        trip: u64,
        index: usize,
        entry: Clocks,
    },
    Traffic {
        name: &'static str,
        kind: CollectiveKind,
        group: Group,
        bytes: u64,
        start: Picos,
        end: Picos,
    },
}

/// The data-parallel traffic of one stage, which goes on from one pass to the next.
#[derive(Debug, Clone, Copy, Default)]
pub struct Network {
    free_at: Picos,
    /// Finished gradients that wait for their bucket to fill.
    pending: Load,
    /// What the kernels have lost to the traffic beside them.
    lost: Picos,
}

pub struct Lanes<'a> {
    step: &'a Step,
    pricer: Pricer<'a>,
    observer: Option<&'a mut dyn FnMut(Happening)>,
    pub clocks: Clocks,
    pub network: Network,
    /// Time in kernels, and time that kernels waited for the host.
    pub compute: Picos,
    pub host: Picos,
}

impl Step {
    /// ZeRO's stage, where there is anything to shard over.
    pub(super) fn zero(&self) -> u64 {
        if self.setup.mesh.size_and_stride(Group::Data).0 > 1 {
            self.setup.settings.zero.unwrap_or(0)
        } else {
            0
        }
    }
}

impl<'a> Lanes<'a> {
    pub fn new(
        step: &'a Step,
        clocks: Clocks,
        network: Network,
        observer: Option<&'a mut dyn FnMut(Happening)>,
    ) -> Self {
        let pricer = step.setup.pricer(&step.compiled.placement);
        Self {
            step,
            pricer,
            observer,
            clocks,
            network,
            compute: Picos::ZERO,
            host: Picos::ZERO,
        }
    }

    /// Queues collectives that are ready at `ready`. Returns their length.
    pub fn communicate(&mut self, name: &'static str, kind: CollectiveKind, load: Load, ready: Picos) -> Picos {
        let mut total = Picos::ZERO;
        for (group, bytes) in load.by_group() {
            let span = self.pricer.mesh.span(group);
            if span.ranks > 1 {
                let (start, length) = (
                    self.network.free_at.max(ready),
                    self.pricer.collective(kind, bytes, span),
                );
                self.network.free_at = start + length;
                self.observer.iter_mut().for_each(|observer| {
                    observer(Happening::Traffic {
                        name,
                        kind,
                        group,
                        bytes,
                        start,
                        end: start + length,
                    })
                });
                total += length;
            }
        }
        total
    }

    fn reduce_pending(&mut self, ready: Picos) -> Picos {
        let kind = if self.step.zero() == 0 {
            CollectiveKind::AllReduce
        } else {
            CollectiveKind::ReduceScatter
        };
        let pending = std::mem::take(&mut self.network.pending);
        self.communicate("gradients", kind, pending, ready)
    }

    fn advance(&mut self, summary: &Summary, count: u64) {
        let queued = self.clocks.device + summary.queued * count;
        self.clocks = summary.advance(self.clocks, count);
        self.host += self.clocks.device - queued;
        self.compute += summary.compute * count;
    }

    /// Runs one chunk. Gradients that are not sharded are reduced only in the `is_last` pass of a step, and that
    /// traffic may go on after the pass.
    pub fn pass(&mut self, position: usize, is_backward: bool, is_last: bool) {
        let (step, runtime, zero) = (self.step, self.pricer.runtime, self.step.zero());
        let (gathers, reduces) = (zero == 3, is_backward && (zero >= 2 || is_last));
        if position == 0 && !is_backward {
            let delay = runtime.pass_time.0;
            self.advance(
                &Summary {
                    host: delay,
                    cold: delay,
                    ..Summary::default()
                },
                1,
            );
        }
        let chunk = &step.chunks[position];
        // Weights are fetched one block ahead.
        let mut prefetch_at = self.clocks.device;
        for part in 0..chunk.len() {
            let (segment, trips) = chunk[if is_backward { chunk.len() - 1 - part } else { part }];
            let blocks = &step.segment(segment).blocks[usize::from(is_backward)];
            if let [only] = &blocks[..]
                && !gathers
                && !reduces
                && self.observer.is_none()
            {
                self.advance(&only.timeline.summary, trips);
                continue;
            }
            for (trip, (index, block)) in
                (0..trips).flat_map(|trip| blocks.iter().enumerate().map(move |block| (trip, block)))
            {
                let (mut beside, finished_at) = (Picos::ZERO, self.clocks.device);
                if gathers && block.weights.total() > 0 {
                    beside += self.communicate("weights", CollectiveKind::AllGather, block.weights, prefetch_at);
                    self.clocks.device = self.clocks.device.max(self.network.free_at);
                }
                // The gradients of the block before go after this gather, which was asked for earlier.
                if runtime.overlaps_gradients && self.network.pending.total() >= runtime.bucket_size.0 {
                    beside += self.reduce_pending(finished_at);
                }
                let (entry, summary) = (self.clocks, &block.timeline.summary);
                self.network.lost += beside.min(summary.queued).scaled(runtime.overlap_loss.0);
                prefetch_at = entry.device;
                self.observer.iter_mut().for_each(|observer| {
                    observer(Happening::Block {
                        segment,
                        trip,
                        index,
                        entry,
                    })
                });
                self.advance(summary, 1);
                if reduces {
                    self.network.pending += block.gradients;
                }
            }
        }
        if zero >= 2 {
            self.drain();
        } else if runtime.overlaps_gradients {
            self.reduce_pending(self.clocks.device);
        }
    }

    /// Reduces what is left, and waits for all traffic.
    pub fn drain(&mut self) {
        self.reduce_pending(self.clocks.device);
        self.clocks.device = (self.clocks.device + std::mem::take(&mut self.network.lost)).max(self.network.free_at);
    }
}
