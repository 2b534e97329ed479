//! Requests, and the blocks of text that they share.

use smallvec::SmallVec;

pub type BlockId = u32;

/// A run of tokens that follows its parent. Its pages are always read together, so one entry stands for all of them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Block {
    pub id: BlockId,
    parent: Option<BlockId>,
    /// Positions in the sequence.
    pub start: u64,
    pub end: u64,
}

impl Block {
    pub fn tokens(&self) -> u64 {
        self.end - self.start
    }
}

/// The blocks from the start of a prompt on.
pub type BlockPath = SmallVec<[Block; 4]>;

/// The tree of all text that occurs more than once in a load. Ids beyond its own name the blocks of copies of it.
#[derive(Debug, Clone, Default)]
pub struct Blocks(Vec<Block>);

impl Blocks {
    /// New text from the end of `parent` up to the position `end`. If that is no text, the parent stands for it.
    pub fn extend(&mut self, parent: Option<BlockId>, end: u64) -> Option<BlockId> {
        let (id, start) = (self.0.len() as BlockId, self.end_of(parent));
        if end <= start {
            return parent;
        }
        self.0.push(Block { id, parent, start, end });
        Some(id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, id: BlockId) -> Block {
        let own = id % self.0.len() as BlockId;
        let block = self.0[own as usize];
        Block {
            id,
            parent: block.parent.map(|parent| parent + (id - own)),
            ..block
        }
    }

    /// The same block in a copy of the tree, which shares no text with the others. Ids wrap around after 2^32 blocks,
    /// which no cache holds.
    pub fn in_copy(&self, id: BlockId, copy: usize) -> BlockId {
        let size = self.0.len() as BlockId;
        id + (copy % (BlockId::MAX / size) as usize) as BlockId * size
    }

    pub fn end_of(&self, last: Option<BlockId>) -> u64 {
        last.map_or(0, |id| self.get(id).end)
    }

    #[inline]
    pub fn path(&self, last: Option<BlockId>) -> BlockPath {
        last.map_or_else(BlockPath::new, |last| self.path_to(last))
    }

    fn path_to(&self, last: BlockId) -> BlockPath {
        let upward = std::iter::successors(Some(self.get(last)), |block| Some(self.get(block.parent?)));
        let mut path: BlockPath = upward.collect();
        path.reverse();
        path
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Request {
    /// Seconds from the start.
    pub sent: f64,
    pub prompt: u64,
    pub output: u64,
    /// The last block of the prompt that other requests may have too.
    pub shared: Option<BlockId>,
    /// The rest of the prompt with the output, if a later turn starts with them.
    pub answer: Option<BlockId>,
    /// It is sent when the request before it in the list has ended.
    pub is_follow_up: bool,
    /// The share by which the pause before a follow-up is longer than the mean.
    pub pause_excess: f64,
}

impl Request {
    /// Equal pauses would bring a batch that has ended together back together, and so pile the turns up.
    pub const MOST_PAUSE_EXCESS: f64 = 0.5;

    pub fn pause(&self, mean: f64) -> f64 {
        mean * (1.0 + self.pause_excess)
    }

    /// The mean pauses after which every conversation has reached its last turn.
    pub fn pauses_until_last(turns: u64) -> f64 {
        (turns - 1) as f64 * (1.0 + Self::MOST_PAUSE_EXCESS)
    }

    pub fn new(sent: f64, prompt: u64, output: u64) -> Self {
        Self {
            sent,
            prompt,
            output,
            ..Self::default()
        }
    }

    pub fn length(&self) -> u64 {
        self.prompt + self.output
    }
}

/// A request, and when each thing first happened to it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Served {
    pub request: Request,
    pub admitted: f64,
    pub first_token: f64,
    pub ended: f64,
    /// The tokens of its prompt that were found in the cache.
    pub cached: u64,
}

/// All that a fleet is asked for.
#[derive(Debug, Clone, Default)]
pub struct Stream {
    pub blocks: Blocks,
    /// What was served before the clock starts. It only fills the caches.
    pub earlier: Vec<Request>,
    pub requests: Vec<Request>,
}

impl Stream {
    /// As if every conversation's history were evicted before its next turn.
    pub fn without_histories(mut self) -> Self {
        let mut opening = None;
        for request in self.earlier.iter_mut().chain(&mut self.requests) {
            if !request.is_follow_up {
                opening = request.shared;
            }
            (request.shared, request.answer) = (opening, None);
        }
        self
    }

    /// Cuts out `count` requests from the time when the first conversations have reached their last turn, so that the mix
    /// of turns is steady. `pause` is the mean time between turns. Up to `warming` earlier requests fill the caches.
    pub fn in_full_flow(mut self, turns: u64, pause: f64, count: usize, warming: usize) -> Self {
        let mut all = std::mem::take(&mut self.requests);
        for index in 1..all.len() {
            if all[index].is_follow_up {
                all[index].sent = all[index - 1].sent + all[index].pause(pause);
            }
        }
        let mut order: Vec<usize> = (0..all.len()).collect();
        order.sort_by(|&a, &b| all[a].sent.total_cmp(&all[b].sent));
        let opening = order.partition_point(|&index| all[index].sent < Request::pauses_until_last(turns) * pause);
        let first = opening.min(all.len() - count);
        let earlier = &order[first.saturating_sub(warming)..first];
        self.earlier.extend(earlier.iter().map(|&index| Request {
            is_follow_up: false,
            ..all[index]
        }));
        let (start, kept) = (all[order[first]].sent, &order[first..first + count]);
        let mut is_waiting = vec![false; all.len() + 1];
        kept.iter().for_each(|&index| is_waiting[index] = true);
        for &entry in kept {
            // A conversation enters at its first turn that is kept, and its later ones follow that.
            let mut index = entry;
            while is_waiting[index] && (index == entry || all[index].is_follow_up) {
                is_waiting[index] = false;
                self.requests.push(Request {
                    sent: all[index].sent - start,
                    is_follow_up: index != entry,
                    ..all[index]
                });
                index += 1;
            }
        }
        self
    }
}
