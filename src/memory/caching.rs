//! PyTorch's CUDA caching allocator, with its default settings. Segments come from the driver; blocks are their pieces.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::units::MIB;

const GRANULE: u64 = 512;
const LARGEST_SMALL: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
/// Large requests under `LEAST_OWN_SEGMENT` share segments of this size.
const SHARED_SEGMENT: u64 = 20 * MIB;
const LEAST_OWN_SEGMENT: u64 = 10 * MIB;
/// Passes after which a cache that is still growing is taken as it stands.
const MOST_PASSES: usize = 4;
/// Enough copies of the smallest block to fill a segment.
const SAMPLED_COPIES: u64 = SMALL_SEGMENT / GRANULE;

/// A stream, and whether the blocks are small. Blocks never change pool.
type Pool = (u16, bool);

#[derive(Debug, Clone, Copy)]
struct Block {
    address: u64,
    size: u64,
    pool: Pool,
    is_free: bool,
    /// Its neighbours within its segment.
    before: Option<u32>,
    after: Option<u32>,
}

/// A block that was handed out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Handle(u32);

#[derive(Debug, Clone, Default)]
pub struct CachingAllocator {
    limit: Option<u64>,
    max_split_size: Option<u64>,
    blocks: Vec<Block>,
    spare_ids: Vec<u32>,
    /// Free blocks by pool, size and address.
    cached: BTreeSet<(Pool, u64, u64, u32)>,
    next_address: u64,
    allocated: u64,
    reserved: u64,
    pub most_allocated: u64,
    pub most_reserved: u64,
    pub retries: u64,
}

#[derive(Debug, Clone, Copy)]
struct Event {
    point: u32,
    is_free: bool,
    buffer: u32,
}

/// Allocations and frees in order, which can be played again and again.
#[derive(Debug, Clone, Default)]
pub struct Tape {
    events: Vec<Event>,
    /// Each buffer's size and stream.
    requests: Vec<(u64, u16)>,
}

/// One buffer of a tape.
#[derive(Debug, Clone, Copy)]
pub struct TapeEntry {
    /// The points at which it is allocated and freed.
    pub first: u32,
    pub last: u32,
    pub size: u64,
    pub stream: u16,
}

impl Tape {
    pub fn of(entries: impl Iterator<Item = TapeEntry>) -> Self {
        let mut tape = Self::default();
        for (
            buffer,
            TapeEntry {
                first,
                last,
                size,
                stream,
            },
        ) in (0..).zip(entries)
        {
            tape.events.push(Event {
                point: first,
                is_free: false,
                buffer,
            });
            tape.events.push(Event {
                point: last,
                is_free: true,
                buffer,
            });
            tape.requests.push((size, stream));
        }
        tape.events.sort_by_key(|event| (event.point, event.is_free));
        tape
    }

    /// Room for the handles of one playing.
    pub fn handles(&self) -> Vec<Handle> {
        vec![Handle::default(); self.requests.len()]
    }
}

impl CachingAllocator {
    pub fn new(limit: Option<u64>, max_split_size: Option<u64>) -> Self {
        Self {
            limit,
            max_split_size,
            ..Self::default()
        }
    }

    pub fn is_over_limit(&self) -> bool {
        self.limit.is_some_and(|limit| self.most_reserved > limit)
    }

    /// Allocates `copies` blocks that are never freed.
    pub fn pin(&mut self, size: u64, copies: u64) {
        if size >= LEAST_OWN_SEGMENT
            && size.is_multiple_of(SMALL_SEGMENT)
            && self.cached_for(size, (0, false)).is_none()
        {
            // Each fills a segment exactly, so there is nothing to keep track of.
            let bytes = size.saturating_mul(copies);
            return self.account(bytes, bytes);
        }
        let mut take = |count: u64| {
            (0..count).for_each(|_| _ = self.allocate(size, 0));
            (self.allocated, self.reserved)
        };
        let Some(untracked) = copies.checked_sub(2 * SAMPLED_COPIES) else {
            take(copies);
            return;
        };
        // The first sample fills the gaps that there are; the second shows what each further copy takes.
        let (before, after) = (take(SAMPLED_COPIES), take(SAMPLED_COPIES));
        let scaled = |bytes: u64| bytes.div_ceil(SAMPLED_COPIES).saturating_mul(untracked);
        let allocated = scaled(after.0 - before.0);
        self.account(allocated, scaled(after.1.saturating_sub(before.1)).max(allocated));
    }

    /// Plays the events of some points. Returns the point at which the limit was first passed, if it is among them.
    pub fn play(&mut self, tape: &Tape, points: Range<u32>, handles: &mut [Handle]) -> Option<u32> {
        let first = tape.events.partition_point(|event| event.point < points.start);
        let (mut exhausted_at, was_over) = (None, self.is_over_limit());
        for event in tape.events[first..].iter().take_while(|event| event.point < points.end) {
            let (handle, (size, stream)) = (
                &mut handles[event.buffer as usize],
                tape.requests[event.buffer as usize],
            );
            if event.is_free {
                self.free(*handle)
            } else {
                *handle = self.allocate(size, stream)
            }
            exhausted_at = exhausted_at.or((!was_over && self.is_over_limit()).then_some(event.point));
        }
        exhausted_at
    }

    /// Plays a step again and again, until the cache stops growing.
    pub fn repeat_until_settled(&mut self, mut pass: impl FnMut(&mut Self)) {
        for _ in 0..MOST_PASSES {
            let before = self.most_reserved;
            pass(self);
            if self.most_reserved == before || self.is_over_limit() {
                break;
            }
        }
    }

    fn account(&mut self, more_allocated: u64, more_reserved: u64) {
        self.allocated = self.allocated.saturating_add(more_allocated);
        self.reserved = self.reserved.saturating_add(more_reserved);
        self.most_allocated = self.most_allocated.max(self.allocated);
        self.most_reserved = self.most_reserved.max(self.reserved);
    }

    fn key(&self, id: u32) -> (Pool, u64, u64, u32) {
        let block = &self.blocks[id as usize];
        (block.pool, block.size, block.address, id)
    }

    fn add_block(&mut self, block: Block) -> u32 {
        let id = self.spare_ids.pop().unwrap_or(self.blocks.len() as u32);
        if id as usize == self.blocks.len() {
            self.blocks.push(block)
        } else {
            self.blocks[id as usize] = block
        }
        id
    }

    fn cached_for(&self, size: u64, pool: Pool) -> Option<u32> {
        let &(found_pool, found, _, id) = self.cached.range((pool, size, 0, 0)..).next()?;
        let suits = self.max_split_size.is_none_or(|most| {
            if size < most {
                found < most
            } else {
                found < size + SHARED_SEGMENT
            }
        });
        (found_pool == pool && suits).then_some(id)
    }

    /// Never fails: past the limit it goes on, so that the report can say how much would have been needed.
    pub fn allocate(&mut self, request: u64, stream: u16) -> Handle {
        let size = request.max(1).next_multiple_of(GRANULE);
        let is_small = size <= LARGEST_SMALL;
        let id = match self.cached_for(size, (stream, is_small)) {
            Some(id) => {
                self.cached.remove(&self.key(id));
                id
            }
            None => self.new_segment(size, (stream, is_small)),
        };
        let block = self.blocks[id as usize];
        let rest = block.size - size;
        let may_split = self.max_split_size.is_none_or(|most| size < most);
        if if is_small {
            rest >= GRANULE
        } else {
            rest > LARGEST_SMALL && may_split
        } {
            let remainder = self.add_block(Block {
                address: block.address + size,
                size: rest,
                is_free: true,
                before: Some(id),
                ..block
            });
            if let Some(next) = block.after {
                self.blocks[next as usize].before = Some(remainder);
            }
            self.blocks[id as usize] = Block {
                size,
                after: Some(remainder),
                ..block
            };
            self.cached.insert(self.key(remainder));
        }
        self.blocks[id as usize].is_free = false;
        self.account(self.blocks[id as usize].size, 0);
        Handle(id)
    }

    fn new_segment(&mut self, request: u64, pool: Pool) -> u32 {
        let size = match request {
            ..=LARGEST_SMALL => SMALL_SEGMENT,
            _ if request < LEAST_OWN_SEGMENT => SHARED_SEGMENT,
            _ => request.next_multiple_of(SMALL_SEGMENT),
        };
        let lacks_room = |allocator: &Self| {
            allocator
                .limit
                .is_some_and(|limit| allocator.reserved.saturating_add(size) > limit)
        };
        if let Some(most) = self.max_split_size.filter(|_| lacks_room(self)) {
            self.release_segments(most);
        }
        if lacks_room(self) {
            self.retries += 1;
            self.release_segments(0);
        }
        self.account(0, size);
        let address = self.next_address;
        self.next_address = address.wrapping_add(size) % (1 << 62);
        self.add_block(Block {
            address,
            size,
            pool,
            is_free: true,
            before: None,
            after: None,
        })
    }

    /// Returns to the driver every wholly free segment of at least this size.
    fn release_segments(&mut self, least: u64) {
        let (blocks, reserved, spare_ids) = (&self.blocks, &mut self.reserved, &mut self.spare_ids);
        self.cached.retain(|&(_, size, _, id)| {
            let is_released =
                size >= least && blocks[id as usize].before.is_none() && blocks[id as usize].after.is_none();
            if is_released {
                *reserved = reserved.saturating_sub(size);
                spare_ids.push(id);
            }
            !is_released
        });
    }

    pub fn free(&mut self, Handle(id): Handle) {
        let mut block = Block {
            is_free: true,
            ..self.blocks[id as usize]
        };
        self.allocated = self.allocated.saturating_sub(block.size);
        for (neighbour, is_before) in [(block.before, true), (block.after, false)] {
            let Some(other_id) = neighbour.filter(|&other| self.blocks[other as usize].is_free) else {
                continue;
            };
            let other = self.blocks[other_id as usize];
            self.cached.remove(&self.key(other_id));
            self.spare_ids.push(other_id);
            block.size += other.size;
            if is_before {
                (block.address, block.before) = (other.address, other.before)
            } else {
                block.after = other.after
            }
        }
        if let Some(before) = block.before {
            self.blocks[before as usize].after = Some(id);
        }
        if let Some(after) = block.after {
            self.blocks[after as usize].before = Some(id);
        }
        self.blocks[id as usize] = block;
        self.cached.insert(self.key(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(allocator: &CachingAllocator) -> (u64, u64, u64) {
        (allocator.allocated, allocator.reserved / MIB, allocator.retries)
    }

    #[test]
    fn fragmentation_alone_can_exhaust_a_device() {
        let mut allocator = CachingAllocator::new(Some(44 * MIB), None);
        let mut take = |size, allocated, reserved| {
            let handle = allocator.allocate(size, 0);
            assert_eq!(state(&allocator), (allocated, reserved, 0));
            handle
        };
        take(1, 512, 2);
        take(MIB, 1_049_088, 2);
        let c = take(MIB + 1, 2_098_176, 22);
        let d = take(18 * MIB, 22_020_608, 22);
        let e = take(11 * MIB, 34_603_520, 34);
        allocator.free(d);
        allocator.free(e);
        assert_eq!(state(&allocator), (2_098_176, 34, 0));
        allocator.allocate(19 * MIB, 0);
        assert_eq!(
            (state(&allocator), allocator.is_over_limit()),
            ((23_069_696, 42, 1), false)
        );

        let mut failing = allocator.clone();
        failing.allocate(19 * MIB, 0);
        assert!(failing.is_over_limit() && failing.retries == 2);

        allocator.free(c);
        allocator.allocate(19 * MIB, 0);
        assert_eq!(state(&allocator), (42_992_128, 42, 1));
    }

    #[test]
    fn streams_and_oversize_blocks_are_kept_apart() {
        let mut allocator = CachingAllocator::new(None, Some(64 * MIB));
        let large = allocator.allocate(100 * MIB, 0);
        allocator.free(large);
        allocator.allocate(30 * MIB, 0);
        allocator.allocate(90 * MIB, 1);
        assert_eq!(allocator.reserved, 220 * MIB);
        allocator.allocate(90 * MIB, 0);
        assert_eq!((allocator.allocated, allocator.reserved), (220 * MIB, 220 * MIB));
    }
}
