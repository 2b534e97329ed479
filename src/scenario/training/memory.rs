//! The memory of each stage: its state, and the micro-batches that are in flight on it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::Step;
use super::footprint::{RELEASE, Snapshot};
use super::state::{During, Holding, holdings};
use crate::graph::{MemoryKind, Phase};
use crate::memory::{ByKind, CachingAllocator, Usage, overhead};
use crate::report::{DeviceReport, LISTED_TENSORS, LiveTensor, memory_report};
use crate::runtime::Allocator;
use crate::schedule::pipeline::Pipeline;

/// Past this many times the capacity, how the allocator would fare is of no interest.
const HOPELESS_FACTOR: u64 = 4;

/// A moment at which memory may peak.
#[derive(Clone, Copy)]
struct Crest<'a> {
    /// The segment that is running, and whether backward. `None` is the update.
    running: Option<(usize, bool)>,
    /// For each segment: the other trips whose tensors are saved, and those whose gradients are kept.
    waiting: &'a [[i64; 2]],
    bytes: i64,
}

impl Step {
    /// Under ZeRO, the whole weights of two blocks are there at a time, and the whole gradients of one.
    fn unsharded_buffers(&self, stage: usize) -> impl Iterator<Item = (Holding, u64)> + use<> {
        let blocks = || {
            self.parts(stage)
                .flat_map(|(segment, _)| self.segment(segment).blocks.iter().flatten())
        };
        let largest = |from_stage: u64, bytes: fn(&super::segment::Block) -> u64| {
            if self.zero() >= from_stage {
                blocks().map(bytes).max().unwrap_or(0)
            } else {
                0
            }
        };
        let buffer = |suffix, kind, bytes| Holding {
            suffix,
            kind,
            bytes,
            during: During::Passes,
        };
        let buffers = [
            (
                buffer(
                    "gathered weights",
                    MemoryKind::Weights,
                    largest(3, |block| block.weights.total()),
                ),
                2,
            ),
            (
                buffer(
                    "gradients to scatter",
                    MemoryKind::Gradients,
                    largest(2, |block| block.gradients.total()),
                ),
                1,
            ),
        ];
        buffers.into_iter().filter(|(holding, _)| holding.bytes > 0)
    }

    /// The state of a stage during the passes, and during the update.
    pub(super) fn state_bytes(&self, stage: usize) -> [ByKind; 2] {
        let buffers = self
            .unsharded_buffers(stage)
            .map(|(holding, copies)| ByKind::of(holding.kind, holding.bytes).times(copies as i64))
            .sum();
        self.parts(stage)
            .fold([buffers, ByKind::default()], |[passes, update], (segment, trips)| {
                let state = &self.states[segment];
                [
                    passes + state.in_passes.times(trips as i64),
                    update + state.in_update.times(trips as i64),
                ]
            })
    }

    /// Enough of the pipeline for a stage to spend `rounds` in its steady state.
    fn until_steady(&self, stage: usize, rounds: u64) -> Pipeline {
        let Pipeline {
            stages,
            chunks,
            micro_batches,
        } = self.pipeline;
        let needed = if chunks == 1 {
            self.pipeline.warm_up(stage) as u64 + rounds
        } else {
            stages as u64 * (rounds + 1)
        };
        Pipeline {
            micro_batches: micro_batches.min(needed),
            ..self.pipeline
        }
    }

    fn visit_crests(&self, stage: usize, mut visit: impl FnMut(Crest<'_>)) {
        let [in_passes, in_update] = self.state_bytes(stage).map(|bytes| bytes.total());
        let (mut waiting, mut live) = (vec![[0i64; 2]; self.states.len()], 0i64);
        for task in self.until_steady(stage, 2).order(stage) {
            let chunk = &self.chunks[task.position];
            for part in 0..chunk.len() {
                let (segment, trips) = chunk[if task.is_backward { chunk.len() - 1 - part } else { part }];
                let (footprint, trips) = (&self.segment(segment).footprint, trips as i64);
                let own = in_passes.saturating_add(footprint.peaks[usize::from(task.is_backward)].0.total);
                let mut change = |saved: i64, kept: i64, is_crest: bool| {
                    waiting[segment] = [waiting[segment][0] + saved, waiting[segment][1] + kept];
                    live = live
                        .saturating_add(footprint.saved.total.saturating_mul(saved))
                        .saturating_add(footprint.kept.total.saturating_mul(kept));
                    if is_crest {
                        visit(Crest {
                            running: Some((segment, task.is_backward)),
                            waiting: &waiting,
                            bytes: live.saturating_add(own),
                        });
                    }
                };
                // Memory changes evenly from trip to trip, so it peaks in the first or the last.
                if task.is_backward {
                    change(-1, 0, true);
                    change(1 - trips, trips - 1, true);
                    change(0, 1, false);
                } else {
                    change(trips - 1, 0, true);
                    change(1, 0, false);
                }
            }
        }
        visit(Crest {
            running: None,
            waiting: &waiting,
            bytes: live.saturating_add(in_update),
        });
    }

    fn peak_bytes(&self, stage: usize) -> i64 {
        let mut peak = 0;
        self.visit_crests(stage, |crest| peak = crest.bytes.max(peak));
        peak
    }

    /// No allocator needs less on the fullest stage. The count stops at the first stage that needs over `enough`.
    pub fn least_required_bytes(&self, enough: u64) -> u64 {
        // Of two stages with the same segments, the earlier one has more micro-batches in flight.
        let is_dominated = |&stage: &usize| {
            stage > 0
                && self
                    .positions(stage)
                    .all(|position| self.chunks[position] == self.chunks[position - 1])
        };
        let (overhead, mut most) = (overhead(&self.setup.cluster.main().device, &self.setup.runtime), 0);
        for stage in (0..self.pipeline.stages).filter(|stage| !is_dominated(stage)) {
            most = overhead.saturating_add(self.peak_bytes(stage) as u64).max(most);
            if most > enough {
                break;
            }
        }
        most
    }

    /// Each buffer of a stage's state, with the name of its tensor and its number of copies.
    fn state_buffers(&self, stage: usize) -> Vec<(&str, Holding, u64)> {
        let mut trips = std::collections::BTreeMap::<usize, u64>::new();
        self.parts(stage)
            .for_each(|(segment, count)| *trips.entry(segment).or_default() += count);
        let mut buffers: Vec<_> = self
            .unsharded_buffers(stage)
            .map(|(holding, copies)| ("", holding, copies))
            .collect();
        for (segment, copies) in trips {
            let segment = self.segment(segment);
            holdings(segment, &self.compiled, &self.setup, |stored, holding| {
                buffers.push((&segment.graph[stored.source].name, holding, copies))
            });
        }
        buffers
    }

    /// The bytes by kind, the running node and the largest tensors.
    fn explain(&self, stage: usize, crest: Crest<'_>) -> (ByKind, String, Vec<LiveTensor>) {
        let absent = if crest.running.is_some() {
            During::Update
        } else {
            During::Passes
        };
        let state = self
            .state_buffers(stage)
            .into_iter()
            .filter(|(_, holding, _)| holding.during != absent);
        let mut tensors: Vec<LiveTensor> = state
            .map(|(name, holding, copies)| LiveTensor {
                name: format!("{name}{}", holding.suffix),
                bytes: holding.bytes.saturating_mul(copies),
                copies,
                kind: holding.kind,
                producer: if name.is_empty() { holding.suffix } else { name }.to_owned(),
                last_reader: None,
            })
            .collect();
        let mut bytes = self.state_bytes(stage)[usize::from(crest.running.is_none())];
        let mut add = |snapshot: &Snapshot, copies: i64| {
            bytes = bytes + snapshot.bytes.times(copies);
            for tensor in snapshot.tensors.iter().filter(|_| copies > 0) {
                let same = tensors
                    .iter()
                    .position(|other| other.name == tensor.name && other.bytes / other.copies == tensor.bytes);
                let index = same.unwrap_or_else(|| {
                    tensors.push(LiveTensor {
                        copies: 0,
                        ..tensor.clone()
                    });
                    tensors.len() - 1
                });
                tensors[index].copies += copies as u64;
                tensors[index].bytes = tensor.bytes.saturating_mul(tensors[index].copies);
            }
        };
        for (segment, &[saved, kept]) in self.compiled.segments.iter().zip(crest.waiting) {
            add(&segment.footprint.saved, saved);
            add(&segment.footprint.kept, kept);
        }
        let own = crest
            .running
            .map(|(segment, is_backward)| &self.segment(segment).footprint.peaks[usize::from(is_backward)]);
        own.into_iter().for_each(|(snapshot, _)| add(snapshot, 1));
        tensors.sort_by_key(|tensor| Reverse(tensor.bytes));
        tensors.truncate(LISTED_TENSORS);
        (
            bytes,
            own.map_or("optimizer/step", |(_, node)| node).to_owned(),
            tensors,
        )
    }

    /// Plays a stage's steps through PyTorch's allocator.
    fn replay_allocator(&self, stage: usize, limit: Option<u64>) -> CachingAllocator {
        let mut allocator = CachingAllocator::new(limit, self.setup.runtime.max_split_size.map(|size| size.0));
        let buffers = self.state_buffers(stage);
        let during = |during: During| {
            buffers
                .iter()
                .filter(move |(_, holding, _)| holding.during == during)
                .map(|&(_, holding, copies)| (holding.bytes, copies))
        };
        during(During::Always).for_each(|(bytes, copies)| allocator.pin(bytes, copies));
        let allocate = |allocator: &mut CachingAllocator, when: During| -> Vec<_> {
            during(when)
                .flat_map(|(bytes, copies)| (0..copies).map(move |_| bytes))
                .map(|bytes| allocator.allocate(bytes, 0))
                .collect()
        };
        let pipeline = self.until_steady(stage, if self.pipeline.chunks == 1 { 2 } else { 1 });
        // Draining a pipeline only frees memory, which matters only if the update needs some.
        let draining = if during(During::Update).next().is_some() {
            0
        } else {
            pipeline.warm_up(stage).min(pipeline.passes() - 1)
        };
        let tasks = 2 * pipeline.passes() - draining;
        let step = |allocator: &mut CachingAllocator| {
            let (mut in_flight, mut finished) = (FxHashMap::<_, Vec<_>>::default(), Vec::new());
            let passing = allocate(allocator, During::Passes);
            for task in pipeline.order(stage).take(tasks) {
                let trips = in_flight.entry((task.position, task.micro_batch)).or_default();
                for (segment, count) in self.chunks[task.position].iter().copied().filter(|_| !task.is_backward) {
                    let footprint = &self.segment(segment).footprint;
                    for _ in 0..count {
                        let mut handles = footprint.tape.handles();
                        allocator.play(&footprint.tape, footprint.steps[0].clone(), &mut handles);
                        trips.push((footprint, handles));
                    }
                }
                while let Some((footprint, mut handles)) = trips.pop_if(|_| task.is_backward) {
                    allocator.play(&footprint.tape, footprint.steps[1].clone(), &mut handles);
                    finished.extend((footprint.kept.total > 0).then_some((footprint, handles)));
                }
            }
            passing.into_iter().for_each(|handle| allocator.free(handle));
            allocate(allocator, During::Update)
                .into_iter()
                .for_each(|handle| allocator.free(handle));
            finished.into_iter().for_each(|(footprint, mut handles)| {
                _ = allocator.play(&footprint.tape, RELEASE..RELEASE + 1, &mut handles)
            });
        };
        // A pipeline's passes repeat within one step.
        if self.pipeline.stages == 1 {
            allocator.repeat_until_settled(step)
        } else {
            step(&mut allocator)
        }
        allocator
    }

    /// What was gathered since the device was last level with the host. The host runs a forward pass ahead, or one
    /// layer where a pipeline's receives hold it back.
    fn deferred_bytes(&self, stage: usize) -> u64 {
        let segments = self.parts(stage).map(|(segment, trips)| (self.segment(segment), trips));
        if self.pipeline.stages > 1 {
            return segments
                .map(|(segment, _)| segment.gathered_bytes(|_| true))
                .max()
                .unwrap_or(0);
        }
        segments
            .map(|(segment, trips)| {
                segment
                    .gathered_bytes(|phase| phase == Phase::Forward)
                    .saturating_mul(trips)
            })
            .fold(0, u64::saturating_add)
    }

    pub(super) fn memory_report(&self, stage: usize) -> DeviceReport {
        let (device, runtime, most) = (
            &self.setup.cluster.main().device,
            &self.setup.runtime,
            self.peak_bytes(stage),
        );
        let mut explained = None;
        self.visit_crests(stage, |crest| {
            if crest.bytes == most && explained.is_none() {
                explained = Some(self.explain(stage, crest));
            }
        });
        let ((peak, node, peak_tensors), most) = (explained.unwrap_or_default(), most as u64);
        let mut usage = Usage {
            peak,
            allocated: most,
            reserved: most,
            ..Usage::default()
        };
        let limit = device
            .memory
            .map(|bytes| bytes.saturating_sub(overhead(device, runtime)));
        if runtime.allocator == Allocator::Caching && most / HOPELESS_FACTOR <= limit.unwrap_or(1 << 48) {
            let allocator = self.replay_allocator(stage, limit);
            (usage.allocated, usage.reserved) = (allocator.most_allocated.max(most), allocator.most_reserved.max(most));
            if runtime.defers_frees {
                // Short of memory, the allocator waits for the device, so this never makes a plan fail.
                let relaxed = usage.reserved.saturating_add(self.deferred_bytes(stage));
                usage.reserved = relaxed.min(limit.unwrap_or(u64::MAX)).max(usage.reserved);
            }
        }
        DeviceReport {
            count: self.setup.mesh.ranks_per_stage(),
            stage: (self.pipeline.stages > 1).then_some(stage as u64),
            peak_node: Some(node),
            peak_tensors,
            ..memory_report(device, runtime, &usage)
        }
    }
}
