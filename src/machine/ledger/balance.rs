//! The running total of one area of one stage.

use std::ops::ControlFlow;

use super::Position;
use crate::machine::{BlockId, Library, Lot, Stage, Work};
use crate::memory::{Area, Level};

/// The bytes that are alive during the trips of one task.
#[derive(Debug, Clone, Copy)]
pub struct Balance {
    /// At the start of its first trip.
    pub position: Position,
    /// All but that trip's own.
    pub others: i64,
    pub level: Level,
    pub trips: u64,
}

impl Balance {
    /// What each trip leaves behind.
    fn growth(&self) -> i64 {
        self.level.after - self.level.before
    }

    pub fn others_in(&self, trip: u64) -> i64 {
        self.others.saturating_add(self.growth().saturating_mul(trip as i64))
    }

    pub fn after(&self) -> i64 {
        self.others_in(self.trips).saturating_add(self.level.before)
    }

    /// Memory changes evenly from trip to trip, so it peaks in the first or the last.
    pub fn peak(&self) -> i64 {
        self.others
            .max(self.others_in(self.trips - 1))
            .saturating_add(self.level.peak)
    }

    /// The first trip in which more than `bytes` are alive, given that there is one.
    pub fn first_trip_above(&self, bytes: i64) -> u64 {
        match bytes.saturating_sub(self.others.saturating_add(self.level.peak)) {
            ..0 => 0,
            room => ((room / self.growth().max(1)) as u64 + 1).min(self.trips - 1),
        }
    }
}

/// Visits each run of a block in the order of the stage, which has this `number`. Returns the most that was alive.
pub fn walk(
    library: &Library,
    (number, stage): (usize, &Stage),
    area: Area,
    level_of: impl Fn(BlockId) -> Level,
    mut visit: impl FnMut(&Balance) -> ControlFlow<()>,
) -> i64 {
    let bytes_of = |lot: Lot| {
        let one = library
            .buffers_in(lot, area)
            .fold(0u64, |total, buffer| total.saturating_add(buffer.bytes));
        i64::try_from(one.saturating_mul(lot.copies)).unwrap_or(i64::MAX)
    };
    let mut live = stage
        .resident
        .iter()
        .fold(0i64, |total, &lot| total.saturating_add(bytes_of(lot)));
    let mut peak = live;
    for (call_position, call) in stage.calls(number) {
        for (id, task) in library.tasks_of(call) {
            match task.work {
                Work::Take(lot) => live = live.saturating_add(bytes_of(lot)),
                Work::Free(lot) => live = live.saturating_sub(bytes_of(lot)),
                Work::Run { block, ref trips } => {
                    let level = level_of(block);
                    let balance = Balance {
                        position: Position {
                            call: call_position,
                            task: id,
                            block,
                            trip: 0,
                            point: 0,
                        },
                        others: live.saturating_sub(level.before),
                        level,
                        trips: trips.end - trips.start,
                    };
                    peak = peak.max(balance.peak());
                    live = balance.after();
                    if visit(&balance).is_break() {
                        return peak;
                    }
                }
                _ => {}
            }
            peak = peak.max(live);
        }
    }
    peak
}

/// The most live bytes on a stage's main device, which no allocator gets below. It is quick, for a search's bounds.
pub fn least_peak(library: &Library, stage: &Stage) -> u64 {
    let level_of = |block: BlockId| library.segments[block.segment].levels()[block.index];
    walk(library, (0, stage), Area::working(0), level_of, |_| {
        ControlFlow::Continue(())
    })
    .max(0) as u64
}
