//! What one trip of a segment does to memory, block by block.

use std::ops::Range;

use super::{Area, Buffer, Lifetimes, Tape, TapeEntry};
use crate::graph::{MemoryKind, Role};
use crate::schedule::Lane;

/// The point of a tape at which the step ends.
pub const END_OF_STEP: u32 = u32::MAX - 1;

/// The bytes that one trip has alive around one of its blocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Level {
    pub before: i64,
    pub peak: i64,
    pub after: i64,
}

pub struct Footprint<'a> {
    pub lifetimes: Lifetimes<'a>,
    /// The points of each block.
    pub blocks: Vec<Range<u32>>,
    keeps_gradients: bool,
}

impl<'a> Footprint<'a> {
    /// Of a segment that is one block.
    pub fn whole(lifetimes: Lifetimes<'a>) -> Self {
        let blocks = std::iter::once(0..lifetimes.points.len() as u32).collect();
        Self {
            lifetimes,
            blocks,
            keeps_gradients: false,
        }
    }

    /// Without the stored tensors. With `keeps_gradients`, these and the inputs outlive the last block.
    pub fn transient(mut lifetimes: Lifetimes<'a>, blocks: Vec<Range<u32>>, keeps_gradients: bool) -> Self {
        lifetimes.buffers.retain(|buffer| !buffer.is_stored);
        Self {
            lifetimes,
            blocks,
            keeps_gradients,
        }
    }

    /// The last point at which a buffer is alive, which may be the end of the step.
    fn last(&self, buffer: &Buffer) -> u32 {
        let points = &self.lifetimes.points;
        let is_input = || points[buffer.origin as usize].node().role() == Some(Role::Input);
        let is_kept = self.keeps_gradients
            && buffer.last as usize + 1 == points.len()
            && (buffer.kind == MemoryKind::Gradients || is_input());
        if is_kept { END_OF_STEP } else { buffer.last }
    }

    pub fn alive_at(&self, area: Area, point: u32) -> impl Iterator<Item = &Buffer> + Clone {
        self.lifetimes
            .in_area(area)
            .filter(move |buffer| buffer.is_alive_at(point))
    }

    /// What a trip holds from the end of a block until it goes on.
    pub fn held_after(&self, area: Area, block: usize) -> impl Iterator<Item = &Buffer> + Clone {
        let end = self.blocks[block].end;
        self.lifetimes
            .in_area(area)
            .filter(move |buffer| buffer.first < end && end <= self.last(buffer))
    }

    pub fn levels(&self, area: Area) -> Vec<Level> {
        self.levels_of(area, &self.lifetimes.live_bytes(area))
    }

    /// `live` has the bytes that are alive in `area` at each point.
    pub fn levels_of(&self, area: Area, live: &[u64]) -> Vec<Level> {
        let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
        let mut before = 0;
        let level = |(index, points): (usize, &Range<u32>)| {
            let peak = live[points.start as usize..points.end as usize]
                .iter()
                .max()
                .map_or(before, |&most| signed(most));
            let is_over = index + 1 == self.blocks.len() && !self.keeps_gradients;
            let held = self.held_after(area, index).map(Buffer::bytes);
            let after = if is_over {
                0
            } else {
                signed(held.fold(0, u64::saturating_add))
            };
            Level {
                before: std::mem::replace(&mut before, after),
                peak,
                after,
            }
        };
        self.blocks.iter().enumerate().map(level).collect()
    }

    /// The allocations and frees of the buffers that are not stored.
    pub fn tape(&self, area: Area) -> Tape {
        let passing = self.lifetimes.in_area(area).filter(|buffer| !buffer.is_stored);
        Tape::of(passing.map(|buffer| TapeEntry {
            first: buffer.first,
            last: self.last(buffer),
            size: buffer.size,
            stream: match self.lifetimes.points[buffer.origin as usize].lane {
                Lane::Compute(stream) => stream,
                _ => 0,
            },
        }))
    }
}
