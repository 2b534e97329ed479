//! The one ledger of memory, for every workload and every area of a device.
//!
//! A stage holds its resident buffers, those that its tasks have taken, and the tensors of the trips that are in flight.
//! Its order is fixed, so memory follows from the calls, and never steers them.

mod account;
mod allocator;
mod balance;

use std::cell::OnceCell;

use account::Usage;
pub use account::{Account, Snapshot};
pub use balance::least_peak;

use super::{BlockId, CallPosition, Lot, Program, SegmentId, TaskId};
use crate::compile::Site;
use crate::graph::{Arena, Id, Node};
use crate::memory::{Area, ByKind, Footprint};

/// A moment of a stage: one point of one trip of a block, in the first iteration of its section.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    pub call: CallPosition,
    pub task: TaskId,
    pub block: BlockId,
    /// The task's trips that have ended.
    pub trip: u64,
    /// Into the segment's footprint.
    pub point: u32,
}

pub struct Ledger<'a> {
    pub program: &'a Program,
    footprints: Arena<SegmentId, OnceCell<Footprint<'a>>>,
    explains: bool,
}

impl<'a> Ledger<'a> {
    /// With `explains`, footprints record why each in-place merge was made or refused.
    pub fn new(program: &'a Program, explains: bool) -> Self {
        let footprints = program.library.segments.iter().map(|_| OnceCell::new()).collect();
        Self {
            program,
            footprints,
            explains,
        }
    }

    /// The devices of each stage. All segments of a program have the same.
    pub fn site(&self) -> &'a Site {
        &self.program.library.segments[SegmentId::new(0)].site
    }

    pub fn footprint(&self, segment: SegmentId) -> &Footprint<'a> {
        self.footprints[segment].get_or_init(|| self.program.library.segments[segment].footprint(self.explains))
    }

    pub fn account(&self, stage: usize, area: Area) -> Account<'_, 'a> {
        Account::new(self, stage, area)
    }

    pub fn lot_bytes(&self, lot: Lot, area: Area) -> ByKind {
        let buffers = self.program.library.buffers_in(lot, area);
        buffers
            .map(|buffer| ByKind::of(buffer.kind, buffer.bytes.saturating_mul(lot.copies)))
            .sum()
    }

    /// The node that runs at a position. A block whose tensors are not tracked goes by its longest kernel.
    pub fn node_at(&self, position: &Position) -> Option<&'a Node> {
        let library = &self.program.library;
        let points = &self.footprint(position.block.segment).lifetimes.points;
        points
            .get(position.point as usize)
            .map(|point| point.node())
            .or_else(|| {
                let slots = library.block(position.block).timeline.slots.iter();
                let longest = slots.max_by_key(|slot| slot.cost.total)?;
                Some(&library.segments[position.block.segment].graph[longest.node])
            })
    }
}
