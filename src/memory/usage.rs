//! From live ranges to figures: the peak, what it is made of, and what an allocator takes to hold it.

use std::ops::{Add, Index, IndexMut};

use super::packing::{self, Interval, Strategy};
use super::{Area, Buffer, CachingAllocator, Lifetimes, Tape};
use crate::cluster::{Device, DeviceKind};
use crate::graph::MemoryKind;
use crate::runtime::{Allocator, Runtime};
use crate::schedule::Lane;

/// Bytes for each kind of memory. A change may be negative.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ByKind([i64; 6]);

impl ByKind {
    pub const KINDS: [MemoryKind; 6] = {
        use MemoryKind::*;
        [Weights, Gradients, Optimizer, Activations, KvCache, Other]
    };

    pub fn of(kind: MemoryKind, bytes: u64) -> Self {
        let mut all = Self::default();
        all[kind] = i64::try_from(bytes).unwrap_or(i64::MAX);
        all
    }

    pub fn total(&self) -> i64 {
        self.0.iter().fold(0, |total, &bytes| total.saturating_add(bytes))
    }

    pub fn bytes(&self, kind: MemoryKind) -> u64 {
        self[kind].max(0) as u64
    }

    pub fn times(self, factor: i64) -> Self {
        Self(self.0.map(|bytes| bytes.saturating_mul(factor)))
    }
}

impl Add for ByKind {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| {
            self.0[index].saturating_add(other.0[index])
        }))
    }
}

impl std::iter::Sum for ByKind {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

impl Index<MemoryKind> for ByKind {
    type Output = i64;
    fn index(&self, kind: MemoryKind) -> &i64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<MemoryKind> for ByKind {
    fn index_mut(&mut self, kind: MemoryKind) -> &mut i64 {
        &mut self.0[kind as usize]
    }
}

/// What the driver and the runtime's libraries take on a device, beside the allocator.
pub fn overhead(device: &Device, runtime: &Runtime) -> u64 {
    let has_libraries = matches!(device.kind, DeviceKind::Gpu | DeviceKind::Accelerator);
    if runtime.parity {
        0
    } else {
        device
            .driver_memory()
            .saturating_add(if has_libraries { runtime.reserve.0 } else { 0 })
    }
}

/// The use of one area over a pass.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Usage {
    pub peak: ByKind,
    /// The first step that reaches the peak.
    pub peak_step: u32,
    /// The most that the allocator had handed out at once, with its rounding.
    pub allocated: u64,
    pub reserved: u64,
    /// The first step at which the allocator needs more than its limit.
    pub exhausted_at: Option<u32>,
}

impl Lifetimes<'_> {
    pub fn in_area(&self, area: Area) -> impl Iterator<Item = &Buffer> + Clone {
        self.buffers.iter().filter(move |buffer| buffer.area == area)
    }

    /// The bytes of some buffers that are alive at each step.
    pub(super) fn sum_by_step<'b>(&self, buffers: impl Iterator<Item = &'b Buffer>) -> impl Iterator<Item = u64> {
        // The weights of very many layers may add up to more than 64 bits hold.
        let mut changes = vec![0i128; self.steps.len() + 1];
        for buffer in buffers {
            changes[buffer.first as usize] += i128::from(buffer.bytes());
            changes[buffer.last as usize + 1] -= i128::from(buffer.bytes());
        }
        changes.pop();
        changes.into_iter().scan(0, |live, change| {
            *live += change;
            Some(u64::try_from(*live).unwrap_or(u64::MAX))
        })
    }

    /// The bytes that are alive at each step.
    pub fn live_bytes(&self, area: Area) -> Vec<u64> {
        self.sum_by_step(self.in_area(area)).collect()
    }

    /// The same, by kind.
    pub fn curve(&self, area: Area) -> Vec<ByKind> {
        let mut curve = vec![ByKind::default(); self.steps.len()];
        for kind in ByKind::KINDS {
            let sums = self.sum_by_step(self.in_area(area).filter(|buffer| buffer.kind == kind));
            curve
                .iter_mut()
                .zip(sums)
                .for_each(|(live, bytes)| live[kind] = i64::try_from(bytes).unwrap_or(i64::MAX));
        }
        curve
    }

    /// The buffers that a static allocator plans, in the order that breaks its ties, each with its offset.
    pub fn plan(&self, area: Area, strategy: Strategy) -> Vec<(&Buffer, u64)> {
        let mut planned: Vec<&Buffer> = self.in_area(area).filter(|buffer| !buffer.is_stored).collect();
        planned.sort_by_key(|buffer| {
            buffer
                .value
                .and_then(|value| self.steps[buffer.origin as usize].graph[value].file_index)
                .unwrap_or(u32::MAX)
        });
        let interval = |buffer: &&Buffer| Interval {
            lower: buffer.first.into(),
            upper: u64::from(buffer.last) + 1,
            size: buffer.size,
        };
        let offsets = packing::place(&planned.iter().map(interval).collect::<Vec<_>>(), strategy);
        planned.into_iter().zip(offsets).collect()
    }

    /// The allocations and frees of an area's passing buffers.
    pub fn tape(&self, area: Area) -> Tape {
        Tape::of(self.in_area(area).filter(|buffer| !buffer.is_stored).map(|buffer| {
            let stream = if let Lane::Compute(stream) = self.steps[buffer.origin as usize].lane {
                stream
            } else {
                0
            };
            (buffer.first, buffer.last, buffer.size, stream)
        }))
    }

    /// `limit` is what the allocator may take: the capacity, less the overhead.
    pub fn usage(&self, area: Area, runtime: &Runtime, limit: Option<u64>) -> Usage {
        let live = self.live_bytes(area);
        let most = live.iter().copied().max().unwrap_or(0);
        let peak_step = live.iter().position(|&bytes| bytes == most).unwrap_or(0) as u32;
        let alive = self.in_area(area).filter(|buffer| buffer.is_alive_at(peak_step));
        let peak = alive.map(|buffer| ByKind::of(buffer.kind, buffer.bytes())).sum();
        let stored = self.in_area(area).filter(|buffer| buffer.is_stored);
        let arena = |strategy| {
            let top = self
                .plan(area, strategy)
                .iter()
                .map(|(buffer, offset)| offset + buffer.size)
                .max()
                .unwrap_or(0);
            stored.clone().map(Buffer::bytes).fold(top, u64::saturating_add)
        };
        let over_limit = live
            .iter()
            .position(|&bytes| limit.is_some_and(|limit| bytes > limit))
            .map(|step| step as u32);
        let usage = Usage {
            peak,
            peak_step,
            allocated: most,
            reserved: most,
            exhausted_at: over_limit,
        };
        match runtime.allocator {
            _ if area.holds_weights => usage,
            Allocator::Ideal => usage,
            Allocator::Greedy => Usage {
                reserved: arena(Strategy::Greedy),
                ..usage
            },
            Allocator::Best => Usage {
                reserved: arena(Strategy::Best),
                ..usage
            },
            Allocator::Caching => {
                let mut allocator = CachingAllocator::new(limit, runtime.max_split_size.map(|size| size.0));
                stored
                    .clone()
                    .for_each(|buffer| allocator.pin(buffer.size, buffer.copies));
                let exhausted_at = allocator.settle(&self.tape(area));
                Usage {
                    allocated: allocator.most_allocated,
                    reserved: allocator.most_reserved,
                    exhausted_at,
                    ..usage
                }
            }
        }
    }
}
