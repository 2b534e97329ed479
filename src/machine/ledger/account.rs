//! One area of one stage: its peak, what that is made of, and what an allocator takes to hold it.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::balance::{self, Balance};
use super::{Ledger, Position, allocator};
use crate::compile::Tracking;
use crate::machine::{BlockId, Lot, SegmentId, Stage, Work};
use crate::memory::packing::Strategy;
use crate::memory::{Area, Buffer, ByKind, Level, Lifetimes};
use crate::runtime::{Allocator, Runtime};

/// No device comes near this, so how a caching allocator would fare with more in flight is of no interest.
const MOST_REPLAYED_BYTES: u64 = 1 << 50;

/// One trip of a segment.
struct Curve {
    /// At each point.
    live: Vec<u64>,
    /// Of each block.
    levels: Vec<Level>,
}

pub struct Account<'l, 'a> {
    pub(super) ledger: &'l Ledger<'a>,
    pub(super) stage: usize,
    pub(super) area: Area,
    /// Of the segments that the stage runs.
    curves: BTreeMap<SegmentId, Curve>,
    /// The most live bytes.
    pub peak: u64,
}

/// What an allocator takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Usage {
    /// The most that it had handed out at once, with its rounding.
    pub allocated: u64,
    pub reserved: u64,
    /// Where it first needs more than its limit.
    pub exhausted_at: Option<Position>,
}

/// All that is alive at one position.
#[derive(Default)]
pub struct Snapshot<'l, 'a> {
    pub bytes: ByKind,
    pub lots: Vec<Lot>,
    /// Those that wait, and last the one that runs.
    pub trips: Vec<LiveTrips<'l, 'a>>,
}

/// Some trips that have got equally far.
pub struct LiveTrips<'l, 'a> {
    pub lifetimes: &'l Lifetimes<'a>,
    /// Of each trip.
    pub buffers: Vec<&'l Buffer>,
    pub count: u64,
}

impl<'l, 'a> Account<'l, 'a> {
    pub(super) fn new(ledger: &'l Ledger<'a>, stage: usize, area: Area) -> Self {
        let mut account = Self {
            ledger,
            stage,
            area,
            curves: BTreeMap::new(),
            peak: 0,
        };
        let library = &ledger.program.library;
        for (_, task) in account.own().calls(stage).flat_map(|(_, call)| library.tasks_of(call)) {
            if let Work::Run { block, .. } = task.work {
                account.curves.entry(block.segment).or_insert_with(|| {
                    let footprint = ledger.footprint(block.segment);
                    let live = footprint.lifetimes.live_bytes(area);
                    Curve {
                        levels: footprint.levels_of(area, &live),
                        live,
                    }
                });
            }
        }
        account.peak = account.walk(|_| ControlFlow::Continue(())).max(0) as u64;
        account
    }

    pub(super) fn own(&self) -> &'a Stage {
        &self.ledger.program.stages[self.stage]
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.curves.keys().copied()
    }

    pub(super) fn tracking(&self, segment: SegmentId) -> Tracking {
        self.ledger.program.library.segments[segment].tracking
    }

    /// Some trip holds tensors from one task to a later one.
    pub(super) fn has_trips_in_flight(&self) -> bool {
        self.segments()
            .any(|segment| matches!(self.tracking(segment), Tracking::Transient { .. }))
    }

    pub(super) fn walk(&self, visit: impl FnMut(&Balance) -> ControlFlow<()>) -> i64 {
        let level_of = |block: BlockId| self.curves[&block.segment].levels[block.index];
        balance::walk(
            &self.ledger.program.library,
            (self.stage, self.own()),
            self.area,
            level_of,
            visit,
        )
    }

    /// The first position at which at least `bytes` are alive.
    pub fn first_reaching(&self, bytes: u64) -> Option<Position> {
        let below = i64::try_from(bytes).unwrap_or(i64::MAX) - 1;
        let mut found = None;
        self.walk(|balance| {
            if balance.peak() <= below {
                return ControlFlow::Continue(());
            }
            let block = balance.position.block;
            let trip = balance.first_trip_above(below);
            let room = i128::from(below) - i128::from(balance.others_in(trip));
            let live = &self.curves[&block.segment].live;
            let mut points = self.ledger.footprint(block.segment).blocks[block.index].clone();
            let point = points
                .find(|&point| i128::from(live[point as usize]) > room)
                .unwrap_or(0);
            found = Some(Position {
                trip,
                point,
                ..balance.position
            });
            ControlFlow::Break(())
        });
        found
    }

    /// The first position that reaches the peak.
    pub fn peak_position(&self) -> Option<Position> {
        self.first_reaching(self.peak)
    }

    pub fn snapshot(&self, position: &Position) -> Snapshot<'l, 'a> {
        let library = &self.ledger.program.library;
        let mut lots = self.own().resident.clone();
        let mut waiting = BTreeMap::<BlockId, u64>::new();
        let mut move_on = |block: BlockId, entered: u64, left: u64| {
            if let Some(index) = block.index.checked_sub(1) {
                *waiting.entry(BlockId { index, ..block }).or_default() -= entered;
            }
            *waiting.entry(block).or_default() += left;
        };
        let calls = self.own().calls(self.stage);
        let tasks = calls.flat_map(|(at, call)| library.tasks_of(call).map(move |(id, task)| (at, id, task)));
        for (_, _, task) in tasks.take_while(|&(at, id, _)| (at, id) != (position.call, position.task)) {
            match &task.work {
                Work::Take(lot) => match lots.iter_mut().find(|own| own.set == lot.set) {
                    Some(own) => own.copies += lot.copies,
                    None => lots.push(*lot),
                },
                Work::Free(lot) => lots
                    .iter_mut()
                    .filter(|own| own.set == lot.set)
                    .for_each(|own| own.copies -= lot.copies),
                Work::Run { block, trips } => move_on(*block, trips.end - trips.start, trips.end - trips.start),
                _ => {}
            }
        }
        move_on(position.block, position.trip + 1, position.trip);
        lots.retain(|lot| lot.copies > 0);

        let mut trips = Vec::new();
        for (block, count) in waiting.into_iter().filter(|&(_, count)| count > 0) {
            let footprint = self.ledger.footprint(block.segment);
            let buffers: Vec<_> = footprint.held_after(self.area, block.index).collect();
            if !buffers.is_empty() {
                trips.push(LiveTrips {
                    lifetimes: &footprint.lifetimes,
                    buffers,
                    count,
                });
            }
        }
        let running = self.ledger.footprint(position.block.segment);
        let buffers = running.alive_at(self.area, position.point).collect();
        trips.push(LiveTrips {
            lifetimes: &running.lifetimes,
            buffers,
            count: 1,
        });
        let in_lots = lots.iter().map(|&lot| self.ledger.lot_bytes(lot, self.area));
        let in_trips = trips
            .iter()
            .map(|own| ByKind::of_buffers(own.buffers.iter().copied()).times(own.count as i64));
        Snapshot {
            bytes: in_lots.chain(in_trips).sum(),
            lots,
            trips,
        }
    }

    /// `limit` is what the allocator may take: the capacity, less the overhead.
    pub fn usage(&self, runtime: &Runtime, limit: Option<u64>) -> Usage {
        let ideal = Usage {
            allocated: self.peak,
            reserved: self.peak,
            exhausted_at: limit
                .filter(|&limit| self.peak > limit)
                .and_then(|limit| self.first_reaching(limit + 1)),
        };
        if let Some(strategy) = Strategy::of(runtime.allocator) {
            return Usage {
                reserved: self.largest_arena(strategy).max(self.peak),
                ..ideal
            };
        }
        let is_hopeless = self.has_trips_in_flight() && self.peak > MOST_REPLAYED_BYTES;
        if runtime.allocator != Allocator::Caching || is_hopeless {
            return ideal;
        }
        let replayed = allocator::replay(self, runtime, limit);
        let needed = replayed.reserved.max(self.peak);
        // Short of memory, the allocator waits for the device, so deferred frees never make a plan fail.
        let relaxed = needed
            .saturating_add(self.own().deferred_bytes)
            .min(limit.unwrap_or(u64::MAX));
        Usage {
            allocated: replayed.allocated.max(self.peak),
            reserved: needed.max(relaxed),
            ..replayed
        }
    }

    /// A static plan is made for each segment that is a whole pass.
    fn largest_arena(&self, strategy: Strategy) -> u64 {
        let whole = self
            .segments()
            .filter(|&segment| self.tracking(segment) == Tracking::All);
        let arenas = whole.map(|segment| {
            self.ledger
                .footprint(segment)
                .lifetimes
                .arena_bytes(self.area, strategy)
        });
        arenas.max().unwrap_or(0)
    }
}
