//! The running total of one area of one stage.

use std::ops::ControlFlow;

use super::Position;
use crate::graph::Arena;
use crate::machine::{BlockId, Call, CallPosition, Library, Lot, RoutineId, Stage, Work};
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

/// The running total itself.
struct Counter<'a, L> {
    library: &'a Library,
    area: Area,
    level_of: L,
    live: i64,
    peak: i64,
}

impl<'a, L: Fn(BlockId) -> Level> Counter<'a, L> {
    fn new(library: &'a Library, resident: &[Lot], area: Area, level_of: L) -> Self {
        let mut counter = Self {
            library,
            area,
            level_of,
            live: 0,
            peak: 0,
        };
        resident.iter().for_each(|&lot| counter.add(counter.bytes_of(lot)));
        counter
    }

    fn bytes_of(&self, lot: Lot) -> i64 {
        let buffers = self.library.buffers_in(lot, self.area);
        let one = buffers.fold(0u64, |total, buffer| total.saturating_add(buffer.bytes));
        i64::try_from(one.saturating_mul(lot.copies)).unwrap_or(i64::MAX)
    }

    fn add(&mut self, bytes: i64) {
        self.live = self.live.saturating_add(bytes);
        self.peak = self.peak.max(self.live);
    }

    fn count(
        &mut self,
        (at, call): (CallPosition, &Call),
        mut visit: impl FnMut(&Balance) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        for (id, task) in self.library.tasks_of(call) {
            match task.work {
                Work::Take(lot) => self.add(self.bytes_of(lot)),
                Work::Free(lot) => self.add(-self.bytes_of(lot)),
                Work::Run { block, ref trips } => {
                    let level = (self.level_of)(block);
                    let balance = Balance {
                        position: Position {
                            call: at,
                            task: id,
                            block,
                            trip: 0,
                            point: 0,
                        },
                        others: self.live.saturating_sub(level.before),
                        level,
                        trips: trips.end - trips.start,
                    };
                    self.live = balance.after();
                    self.peak = self.peak.max(balance.peak()).max(self.live);
                    visit(&balance)?;
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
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
    let mut counter = Counter::new(library, &stage.resident, area, level_of);
    _ = stage.calls(number).try_for_each(|call| counter.count(call, &mut visit));
    counter.peak
}

/// The most live bytes on a stage's main device, which no allocator gets below. It is quick, for a search's bounds: a
/// routine always changes the total in the same way, so each is counted once.
pub fn least_peak(library: &Library, stage: &Stage) -> u64 {
    let level_of = |block: BlockId| library.segments[block.segment].levels()[block.index];
    let counter_of = |resident| Counter::new(library, resident, Area::working(0), level_of);
    let mut changes = Arena::<RoutineId, Option<(i64, i64)>>::filled(library.routines.len(), None);
    let mut total = counter_of(&stage.resident);
    for section in &stage.sections {
        for routine in section.calls.iter().filter_map(|call| call.routine) {
            let (rise, left) = *changes[routine].get_or_insert_with(|| {
                let mut own = counter_of(&[]);
                _ = own.count((CallPosition::default(), &Call::of(routine)), |_| {
                    ControlFlow::Continue(())
                });
                (own.peak, own.live)
            });
            total.peak = total.peak.max(total.live.saturating_add(rise));
            total.add(left);
        }
    }
    total.peak.max(0) as u64
}
