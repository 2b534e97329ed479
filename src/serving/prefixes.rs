//! The identified blocks in one scheduler's cache. Running requests hold theirs, each block once however many read it.
//! The others lie idle in the memory that is left, and the one unused for longest is evicted first, from its end.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::request::{Block, BlockId};
use crate::simulator::CacheShape;

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    /// From the block's start.
    tokens: u64,
    users: u32,
    /// Tells its latest place in the queue from earlier ones.
    stamp: u64,
}

#[derive(Debug, Clone, Copy)]
enum Idle {
    Block {
        id: BlockId,
        stamp: u64,
    },
    /// Bytes of text that nobody will send again. An engine cannot know that, so they age like the others.
    Dead(u64),
}

/// What a prompt would find.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Hit {
    pub tokens: u64,
    /// What holding its blocks adds to the bytes that are held.
    pub new_bytes: u64,
}

#[derive(Debug, Clone)]
pub struct PrefixCache {
    shape: CacheShape,
    entries: FxHashMap<BlockId, Entry>,
    /// Oldest first. A block is always behind its children, so that none outlives its parent.
    queue: VecDeque<Idle>,
    stamps: u64,
    held_bytes: u64,
    idle_bytes: u64,
}

impl PrefixCache {
    pub fn new(shape: CacheShape) -> Self {
        Self {
            shape,
            entries: FxHashMap::default(),
            queue: VecDeque::new(),
            stamps: 0,
            held_bytes: 0,
            idle_bytes: 0,
        }
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// To resume from a block takes its window and the recurrent state at its end too.
    fn idle_size(&self, tokens: u64) -> u64 {
        let CacheShape {
            token_bytes,
            window_bytes,
            window,
            state_bytes,
            ..
        } = self.shape;
        match tokens {
            0 => 0,
            _ => tokens * token_bytes + tokens.min(window) * window_bytes + state_bytes,
        }
    }

    pub fn cached_tokens(&self, path: &[Block]) -> u64 {
        let mut tokens = 0;
        for block in path {
            tokens += self.entries.get(&block.id).map_or(0, |entry| entry.tokens);
            if tokens < block.end {
                break;
            }
        }
        tokens
    }

    pub fn look_up(&self, path: &[Block]) -> Hit {
        let is_unheld = |block: &&Block| self.entries.get(&block.id).is_none_or(|entry| entry.users == 0);
        Hit {
            tokens: self.cached_tokens(path),
            new_bytes: path.iter().filter(is_unheld).map(Block::tokens).sum::<u64>() * self.shape.token_bytes,
        }
    }

    /// Prompts are computed in the order of their admission, so a later one may count on these blocks at once.
    pub fn hold(&mut self, path: &[Block]) {
        for block in path {
            let entry = self.entries.entry(block.id).or_default();
            let before = *entry;
            (entry.tokens, entry.users) = (block.tokens(), before.users + 1);
            if before.users == 0 {
                self.idle_bytes -= self.idle_size(before.tokens);
                self.held_bytes += block.tokens() * self.shape.token_bytes;
            }
        }
    }

    /// A request that has computed the first `computed` tokens lets go. `answer` names those beyond its path.
    pub fn release(&mut self, path: &[Block], answer: Option<Block>, computed: u64) {
        match answer {
            Some(block) => {
                self.hold(&[block]);
                self.release_block(&block, computed);
            }
            None => {
                let bytes = self.idle_size(computed.saturating_sub(path.last().map_or(0, |block| block.end)));
                self.idle_bytes += bytes;
                self.queue.push_back(Idle::Dead(bytes));
            }
        }
        path.iter().rev().for_each(|block| self.release_block(block, computed));
    }

    fn release_block(&mut self, block: &Block, computed: u64) {
        let entry = self
            .entries
            .get_mut(&block.id)
            .expect("a block that is held is never evicted");
        entry.users -= 1;
        if entry.users > 0 {
            return;
        }
        self.stamps += 1;
        let tokens = computed.saturating_sub(block.start).min(block.tokens());
        (entry.tokens, entry.stamp) = (tokens, self.stamps);
        self.held_bytes -= block.tokens() * self.shape.token_bytes;
        self.idle_bytes += self.idle_size(tokens);
        self.queue.push_back(Idle::Block {
            id: block.id,
            stamp: self.stamps,
        });
    }

    /// Evicts until the idle blocks fit in `spare` bytes.
    pub fn trim(&mut self, spare: u64) {
        while self.idle_bytes > spare {
            let excess = self.idle_bytes - spare;
            let oldest = self.queue.pop_front().expect("idle bytes are in the queue");
            match oldest {
                Idle::Dead(bytes) => {
                    self.idle_bytes -= bytes.min(excess);
                    if bytes > excess {
                        self.queue.push_front(Idle::Dead(bytes - excess));
                    }
                }
                Idle::Block { id, stamp } => {
                    let is_idle = |entry: &Entry| entry.users == 0 && entry.stamp == stamp;
                    let Some(entry) = self.entries.get(&id).copied().filter(is_idle) else {
                        continue;
                    };
                    // A window or a state is of no use without the block's end.
                    let is_divisible = self.shape.window_bytes + self.shape.state_bytes == 0;
                    let lost = if is_divisible {
                        excess.div_ceil(self.shape.token_bytes.max(1))
                    } else {
                        entry.tokens
                    };
                    let tokens = entry.tokens.saturating_sub(lost);
                    self.idle_bytes -= self.idle_size(entry.tokens) - self.idle_size(tokens);
                    if tokens == 0 {
                        self.entries.remove(&id);
                    } else {
                        self.entries.insert(id, Entry { tokens, ..entry });
                        self.queue.push_front(oldest);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::serving::request::Blocks;

    const SHAPE: CacheShape = CacheShape {
        token_bytes: 2,
        window_bytes: 0,
        window: 0,
        state_bytes: 0,
        slack: 0,
    };

    #[test]
    fn the_least_recent_block_goes_first_and_from_its_end() {
        let (mut blocks, mut cache) = (Blocks::default(), PrefixCache::new(SHAPE));
        let [old, new] = [blocks.extend(None, 100), blocks.extend(None, 100)].map(|last| blocks.path(last));
        for path in [&old, &new] {
            cache.hold(path);
            cache.release(path, None, 110);
        }
        // Of 220 tokens, the first request's own 10 go, and then 30 of its prefix.
        cache.trim(2 * 180);
        assert_eq!([cache.cached_tokens(&old), cache.cached_tokens(&new)], [70, 100]);
    }

    proptest! {
        #![proptest_config(crate::testing::random::seeded(200))]

        #[test]
        fn no_block_is_lost_or_counted_twice(
            tree in prop::collection::vec((any::<prop::sample::Index>(), 1..40u64), 1..12),
            moves in prop::collection::vec((any::<bool>(), any::<prop::sample::Index>(), 0..600u64), 1..60),
            state_bytes in prop::sample::select(vec![0, 7]),
        ) {
            let (mut blocks, mut ids) = (Blocks::default(), vec![None]);
            for (parent, tokens) in tree {
                let parent = *parent.get(&ids);
                ids.push(blocks.extend(parent, blocks.end_of(parent) + tokens));
            }
            let (mut cache, mut running) = (PrefixCache::new(CacheShape { state_bytes, ..SHAPE }), Vec::new());
            for (starts, which, spare) in moves {
                if starts || running.is_empty() {
                    let (last, before) = (*which.get(&ids), cache.held_bytes);
                    let hit = cache.look_up(&blocks.path(last));
                    cache.hold(&blocks.path(last));
                    prop_assert_eq!(cache.held_bytes, before + hit.new_bytes);
                    running.push(last);
                } else {
                    let last = running.swap_remove(which.index(running.len()));
                    cache.release(&blocks.path(last), None, blocks.end_of(last) + 5);
                }
                cache.trim(spare);

                let held: std::collections::BTreeMap<_, _> =
                    running.iter().flat_map(|&last| blocks.path(last)).map(|block| (block.id, block.tokens())).collect();
                prop_assert_eq!(cache.held_bytes, 2 * held.values().sum::<u64>());
                let idle = cache.entries.values().filter(|entry| entry.users == 0).map(|entry| cache.idle_size(entry.tokens));
                let dead = cache.queue.iter().map(|idle| if let Idle::Dead(bytes) = idle { *bytes } else { 0 });
                prop_assert_eq!(cache.idle_bytes, idle.chain(dead).sum::<u64>());
                prop_assert!(cache.idle_bytes <= spare);
                // Whatever is kept can be reached from the start of its prompt.
                for (&id, entry) in &cache.entries {
                    prop_assert_eq!(cache.cached_tokens(&blocks.path(Some(id))), blocks.get(id).start + entry.tokens);
                }
            }
        }
    }
}
