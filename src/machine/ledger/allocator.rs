//! Plays a stage's step through PyTorch's caching allocator.

use std::ops::ControlFlow;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Account, Position, Usage};
use crate::compile::{Pass, Tracking};
use crate::machine::{BlockId, CallPosition, Lot, Numbering, SegmentId, Series, Work};
use crate::memory::{CachingAllocator, END_OF_STEP, Handle, Tape};
use crate::runtime::Runtime;

/// Once the most trips are in flight, the cache has settled when each chunk has had this many backward passes.
const SETTLING_PASSES: u64 = 2;

/// The search for the least room that works goes up by one part in this many.
const ROOM_STEPS: u64 = 50;

/// A trip of a segment that has begun.
struct Trip {
    /// The block that it runs next.
    next: BlockId,
    handles: Vec<Handle>,
}

/// One micro-batch on its way through one chunk.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Journey {
    chunk: u16,
    micro_batch: u64,
}

struct Player<'p, 'l, 'a> {
    account: &'p Account<'l, 'a>,
    tapes: FxHashMap<SegmentId, Tape>,
    /// Later calls ask for nothing that the cache has not seen.
    last_call: usize,
    exhausted_at: Option<Position>,
}

/// Past the limit, `reserved` is the least room above it in which the step does run.
pub fn replay(account: &Account<'_, '_>, runtime: &Runtime, limit: Option<u64>) -> Usage {
    let mut player = Player::new(account);
    let usage = replay_within(&mut player, runtime, limit);
    let Some(limit) = limit.filter(|&limit| usage.reserved > limit) else {
        return usage;
    };
    // With more room the cache is emptied at other moments, and breaks up in other ways, so only a trial can tell.
    let raised = |room: u64| room.saturating_add(room.div_ceil(ROOM_STEPS));
    let mut room = raised(limit.max(usage.allocated)).min(usage.reserved);
    loop {
        let reserved = replay_within(&mut player, runtime, Some(room)).reserved;
        if reserved <= room {
            return Usage { reserved, ..usage };
        }
        room = raised(room);
    }
}

fn replay_within(player: &mut Player<'_, '_, '_>, runtime: &Runtime, limit: Option<u64>) -> Usage {
    let account = player.account;
    let mut allocator = CachingAllocator::new(limit, runtime.max_split_size.map(|size| size.0));
    let ledger = account.ledger;
    for &lot in &account.own().resident {
        let buffers = ledger.program.library.buffers_in(lot, account.area);
        buffers.for_each(|buffer| allocator.pin(buffer.bytes, lot.copies));
    }
    // The whole passes of one stage differ only in their inputs, and share their stored tensors.
    if let Some(segment) = account
        .segments()
        .find(|&segment| account.tracking(segment) == Tracking::All)
    {
        let stored = ledger
            .footprint(segment)
            .lifetimes
            .in_area(account.area)
            .filter(|buffer| buffer.is_stored);
        stored.for_each(|buffer| allocator.pin(buffer.size, buffer.copies));
    }
    if account.has_trips_in_flight() && ledger.program.stages.len() > 1 {
        // A pipeline's passes repeat within one step.
        player.play_step(&mut allocator);
    } else {
        allocator.repeat_until_settled(|allocator| player.play_step(allocator));
    }
    Usage {
        allocated: allocator.most_allocated,
        reserved: allocator.most_reserved,
        exhausted_at: player.exhausted_at.take(),
    }
}

impl<'p, 'l, 'a> Player<'p, 'l, 'a> {
    fn new(account: &'p Account<'l, 'a>) -> Self {
        let sections = &account.own().sections;
        let ordinal = |call: CallPosition| {
            sections[..call.section]
                .iter()
                .map(|section| section.calls.len())
                .sum::<usize>()
                + call.index
        };
        let mut seen = FxHashSet::default();
        let mut most_after = i64::MIN;
        let mut most_during = i64::MIN;
        let mut last_call = 0;
        let mut fullest_call = 0;
        account.walk(|balance| {
            let Position { call, block, .. } = balance.position;
            if account.tracking(block.segment) != Tracking::None {
                if seen.insert(block) || balance.peak() > most_during {
                    last_call = last_call.max(ordinal(call));
                }
                if balance.after() > most_after {
                    fullest_call = ordinal(call);
                }
                most_during = most_during.max(balance.peak());
                most_after = most_after.max(balance.after());
            }
            ControlFlow::Continue(())
        });
        let mut numbering = Numbering::default();
        for (ordinal, (_, call)) in account.own().calls(account.stage).enumerate().skip(fullest_call + 1) {
            let is_backward = matches!(
                call.series,
                Series::MicroBatches {
                    pass: Pass::Backward | Pass::WeightGradients,
                    ..
                }
            );
            if is_backward && numbering.next(call.series) < SETTLING_PASSES {
                last_call = last_call.max(ordinal);
            }
        }
        let tape_of = |segment| (segment, account.ledger.footprint(segment).tape(account.area));
        Self {
            account,
            tapes: account.segments().map(tape_of).collect(),
            last_call,
            exhausted_at: None,
        }
    }

    fn play_step(&mut self, allocator: &mut CachingAllocator) {
        let account = self.account;
        let library = &account.ledger.program.library;
        let mut numbering = Numbering::default();
        let mut in_flight = FxHashMap::<Journey, Vec<Trip>>::default();
        let mut taken = FxHashMap::<Lot, Vec<Vec<Handle>>>::default();
        let mut finished = Vec::new();
        for (ordinal, (call_position, call)) in account.own().calls(account.stage).enumerate() {
            let chunk = if let Series::MicroBatches { chunk, .. } = call.series {
                chunk
            } else {
                0
            };
            let journey = Journey {
                chunk,
                micro_batch: numbering.next(call.series),
            };
            let is_late = ordinal > self.last_call;
            if is_late && let Some(trips) = in_flight.remove(&journey) {
                trips.iter().for_each(|trip| self.abandon(allocator, trip));
            }
            for (id, task) in library.tasks_of(call) {
                match task.work {
                    Work::Take(lot) => {
                        let buffers = library.buffers_in(lot, account.area);
                        let sizes = buffers.flat_map(|buffer| (0..lot.copies).map(|_| buffer.bytes));
                        taken
                            .entry(lot)
                            .or_default()
                            .push(sizes.map(|bytes| allocator.allocate(bytes, 0)).collect());
                    }
                    Work::Free(lot) => taken
                        .get_mut(&lot)
                        .and_then(Vec::pop)
                        .into_iter()
                        .flatten()
                        .for_each(|handle| allocator.free(handle)),
                    Work::Run { block, ref trips } if !is_late || account.tracking(block.segment) == Tracking::None => {
                        let begins = block.index == 0;
                        let under_way = in_flight.entry(journey).or_default();
                        for trip in 0..trips.end - trips.start {
                            let position = Position {
                                call: call_position,
                                task: id,
                                block,
                                trip,
                                point: 0,
                            };
                            finished.extend(self.play_block(allocator, position, begins, under_way));
                        }
                    }
                    _ => {}
                }
            }
        }
        for mut trip in finished {
            allocator.play(
                &self.tapes[&trip.next.segment],
                END_OF_STEP..END_OF_STEP + 1,
                &mut trip.handles,
            );
        }
    }

    /// A trip that would end in a late call only has to give back what it holds.
    fn abandon(&self, allocator: &mut CachingAllocator, trip: &Trip) {
        let BlockId { segment, index } = trip.next;
        let point = self.account.ledger.footprint(segment).blocks[index].start;
        allocator.abandon(&self.tapes[&segment], point, &trip.handles);
    }

    /// Plays the block at `position` for a trip that `begins`, or else for the latest that waits for it, if any does.
    /// Returns the trip if that was its last block.
    fn play_block(
        &mut self,
        allocator: &mut CachingAllocator,
        position: Position,
        begins: bool,
        under_way: &mut Vec<Trip>,
    ) -> Option<Trip> {
        let block = position.block;
        let tape = &self.tapes[&block.segment];
        let mut trip = match begins {
            true => Trip {
                next: block,
                handles: tape.handles(),
            },
            false => under_way.remove(under_way.iter().rposition(|trip| trip.next == block)?),
        };
        let blocks = &self.account.ledger.footprint(block.segment).blocks;
        let points = blocks[block.index].clone();
        let was_over = allocator.is_over_limit().then_some(points.start);
        let exhausted = was_over.or(allocator.play(tape, points, &mut trip.handles));
        self.exhausted_at = self
            .exhausted_at
            .or(exhausted.map(|point| Position { point, ..position }));
        trip.next.index += 1;
        if trip.next.index == blocks.len() {
            return Some(trip);
        }
        under_way.push(trip);
        None
    }
}
