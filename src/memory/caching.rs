//! PyTorch's CUDA caching allocator, with its default settings. Segments come from the driver; blocks are their pieces.

use std::ops::Range;

use super::free_list::FreeList;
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

/// Each stream has one for small blocks and one for large. Blocks never change pool.
fn pool_of(stream: u16, size: u64) -> u32 {
    u32::from(stream) << 1 | u32::from(size <= LARGEST_SMALL)
}

#[derive(Debug, Clone, Copy)]
struct Block {
    address: u64,
    size: u64,
    pool: u32,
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
        if size >= LEAST_OWN_SEGMENT
            && size.is_multiple_of(SMALL_SEGMENT)
            && self.cached_for(size, pool_of(0, size)).is_none()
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
            let handle = &mut handles[event.buffer as usize];
            if event.is_free {
                self.free(*handle);
                continue;
            }
            let TapeEntry { size, stream, .. } = tape.entries[event.buffer as usize];
            *handle = self.allocate(size, stream);
            if self.is_over_limit() && !was_over {
                exhausted_at.get_or_insert(event.point);
            }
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

    #[inline]
    fn cache(&mut self, id: u32) {
        let block = &self.blocks[id as usize];
        self.cached.insert(id, block.pool as usize, block.size, block.address);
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

    /// The best fit, unless it is too large to be split and too large to be given whole.
    #[inline]
    fn cached_for(&self, size: u64, pool: u32) -> Option<u32> {
        let id = self.cached.best_fit(pool as usize, size)?;
        let is_near = |most| self.blocks[id as usize].size < if size < most { most } else { size + SHARED_SEGMENT };
        self.max_split_size.is_none_or(is_near).then_some(id)
    }

    /// Never fails: past the limit it goes on, so that the report can say how much would have been needed.
    pub fn allocate(&mut self, request: u64, stream: u16) -> Handle {
        let size = request.max(1).next_multiple_of(GRANULE);
        let pool = pool_of(stream, size);
        let cached = self.cached_for(size, pool).inspect(|&id| self.cached.remove(id));
        let id = cached.unwrap_or_else(|| self.new_segment(size, pool));
        let block = &mut self.blocks[id as usize];
        block.is_free = false;
        let rest = block.size - size;
        let splits = match size {
            ..=LARGEST_SMALL => rest >= GRANULE,
            _ => rest > LARGEST_SMALL && self.max_split_size.is_none_or(|most| size < most),
        };
        if splits {
            self.split(id, size);
        }
        self.allocated = self.allocated.saturating_add(if splits { size } else { size + rest });
        self.most_allocated = self.most_allocated.max(self.allocated);
        Handle(id)
    }

    /// Cuts a block down to `size`, and caches the rest.
    fn split(&mut self, id: u32, size: u64) {
        let block = self.blocks[id as usize];
        let rest = self.add_block(Block {
            address: block.address + size,
            size: block.size - size,
            is_free: true,
            before: Some(id),
            ..block
        });
        if let Some(next) = block.after {
            self.blocks[next as usize].before = Some(rest);
        }
        let block = &mut self.blocks[id as usize];
        (block.size, block.after) = (size, Some(rest));
        self.cache(rest);
    }

    #[cold]
    fn new_segment(&mut self, request: u64, pool: u32) -> u32 {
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
        for id in self.cached.ids() {
            let block = self.blocks[id as usize];
            if block.size >= least && block.before.is_none() && block.after.is_none() {
                self.reserved = self.reserved.saturating_sub(block.size);
                self.cached.remove(id);
                self.spare_ids.push(id);
            }
        }
    }

    pub fn free(&mut self, Handle(id): Handle) {
        let block = &mut self.blocks[id as usize];
        block.is_free = true;
        self.allocated = self.allocated.saturating_sub(block.size);
        let (before, after) = (block.before, block.after);
        if let Some(after) = after.filter(|&other| self.blocks[other as usize].is_free) {
            self.cached.remove(after);
            self.merge(id, after);
        }
        let before = before.filter(|&other| self.blocks[other as usize].is_free);
        if let Some(before) = before {
            self.cached.remove(before);
            self.merge(before, id);
        }
        self.cache(before.unwrap_or(id));
    }

    /// Adds a block to the one just before it.
    #[inline]
    fn merge(&mut self, first: u32, second: u32) {
        let Block { size, after, .. } = self.blocks[second as usize];
        let block = &mut self.blocks[first as usize];
        (block.size, block.after) = (block.size + size, after);
        if let Some(after) = after {
            self.blocks[after as usize].before = Some(first);
        }
        self.spare_ids.push(second);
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
