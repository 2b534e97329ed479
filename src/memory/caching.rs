//! PyTorch's CUDA caching allocator, with its default settings. Segments come from the driver; blocks are their pieces.

use std::ops::Range;

use super::free_list::{FreeBlock, FreeList};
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

/// Orders blocks by pool, size and address. The last two are whole granules, which leaves room for all three.
fn key((stream, is_small): Pool, size: u64, address: u64) -> u128 {
    const BITS: u32 = u64::BITS - GRANULE.ilog2();
    let pool = u128::from(stream) << 1 | u128::from(is_small);
    (pool << BITS | u128::from(size / GRANULE)) << BITS | u128::from(address / GRANULE)
}

impl Block {
    fn key(&self) -> u128 {
        key(self.pool, self.size, self.address)
    }

    /// Whether a request of `size` may have it, given that it is large enough.
    fn suits(&self, size: u64, pool: Pool, max_split_size: Option<u64>) -> bool {
        let is_near = |most| {
            if size < most {
                self.size < most
            } else {
                self.size < size + SHARED_SEGMENT
            }
        };
        self.pool == pool && max_split_size.is_none_or(is_near)
    }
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
    cached: FreeList,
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
    entries: Vec<TapeEntry>,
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
        for (buffer, entry) in (0..).zip(entries) {
            let event = |point, is_free| Event { point, is_free, buffer };
            tape.events.extend([event(entry.first, false), event(entry.last, true)]);
            tape.entries.push(entry);
        }
        tape.events.sort_by_key(|event| (event.point, event.is_free));
        tape
    }

    /// Room for the handles of one playing.
    pub fn handles(&self) -> Vec<Handle> {
        vec![Handle::default(); self.entries.len()]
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
        if size >= LEAST_OWN_SEGMENT && size.is_multiple_of(SMALL_SEGMENT) && !self.has_cached(size, (0, false)) {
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
            let handle = &mut handles[event.buffer as usize];
            let TapeEntry { size, stream, .. } = tape.entries[event.buffer as usize];
            if event.is_free {
                self.free(*handle)
            } else {
                *handle = self.allocate(size, stream)
            }
            exhausted_at = exhausted_at.or((!was_over && self.is_over_limit()).then_some(event.point));
        }
        exhausted_at
    }

    /// Frees what a playing of `tape` holds when it has come to `point`, and plays no more of it.
    pub fn abandon(&mut self, tape: &Tape, point: u32, handles: &[Handle]) {
        for (&handle, entry) in handles.iter().zip(&tape.entries) {
            if entry.first < point && point <= entry.last {
                self.free(handle);
            }
        }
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

    fn cache(&mut self, id: u32) {
        let key = self.blocks[id as usize].key();
        self.cached.insert(FreeBlock { key, id });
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

    fn has_cached(&self, size: u64, pool: Pool) -> bool {
        let smallest = self.cached.first_from(key(pool, size, 0));
        smallest.is_some_and(|free| self.blocks[free.id as usize].suits(size, pool, self.max_split_size))
    }

    /// Never fails: past the limit it goes on, so that the report can say how much would have been needed.
    pub fn allocate(&mut self, request: u64, stream: u16) -> Handle {
        let size = request.max(1).next_multiple_of(GRANULE);
        let is_small = size <= LARGEST_SMALL;
        let pool = (stream, is_small);
        let suits = |id: u32| self.blocks[id as usize].suits(size, pool, self.max_split_size);
        let cached = self.cached.take_first_from(key(pool, size, 0), suits);
        let id = cached.unwrap_or_else(|| self.new_segment(size, pool));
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
            self.cache(remainder);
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
        self.cached.retain(|id| {
            let size = blocks[id as usize].size;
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
            self.cached.take_first_from(other.key(), |_| true);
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
        self.cache(id);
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
