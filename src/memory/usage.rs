//! From live ranges to figures: what is alive at each point, and the arena that holds it.

use std::ops::{Add, Index, IndexMut};

use super::packing::{self, Interval, Strategy};
use super::{Area, Buffer, Lifetimes};
use crate::cluster::{Device, DeviceKind};
use crate::graph::MemoryKind;
use crate::runtime::Runtime;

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

    pub fn of_buffers<'a>(buffers: impl Iterator<Item = &'a Buffer>) -> Self {
        buffers.map(|buffer| Self::of(buffer.kind, buffer.bytes())).sum()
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

/// The smallest memory that holds what is `required`. Grappler also refuses a plan that fits exactly.
pub fn least_capacity(required: u64, runtime: &Runtime) -> u64 {
    required.saturating_add(runtime.parity.into())
}

impl Lifetimes<'_> {
    pub fn in_area(&self, area: Area) -> impl Iterator<Item = &Buffer> + Clone {
        self.buffers.iter().filter(move |buffer| buffer.area == area)
    }

    /// The bytes of some buffers that are alive at each point.
    pub(super) fn sum_by_point<'b>(&self, buffers: impl Iterator<Item = &'b Buffer>) -> impl Iterator<Item = u64> {
        // The weights of very many layers may add up to more than 64 bits hold.
        let mut changes = vec![0i128; self.points.len() + 1];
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

    /// The bytes that are alive at each point.
    pub fn live_bytes(&self, area: Area) -> Vec<u64> {
        self.sum_by_point(self.in_area(area)).collect()
    }

    /// The same, by kind.
    pub fn curve(&self, area: Area) -> Vec<ByKind> {
        let mut curve = vec![ByKind::default(); self.points.len()];
        for kind in ByKind::KINDS {
            let sums = self.sum_by_point(self.in_area(area).filter(|buffer| buffer.kind == kind));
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
                .and_then(|value| self.points[buffer.origin as usize].graph[value].file_index)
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

    /// The stored buffers of an area, and a static plan for the others.
    pub fn arena_bytes(&self, area: Area, strategy: Strategy) -> u64 {
        let top = self
            .plan(area, strategy)
            .iter()
            .map(|(buffer, offset)| offset + buffer.size)
            .max()
            .unwrap_or(0);
        let stored = self.in_area(area).filter(|buffer| buffer.is_stored);
        stored.map(Buffer::bytes).fold(top, u64::saturating_add)
    }
}
