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

/// The tree of all text that occurs more than once in a load.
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
        self.0[id as usize]
    }

    pub fn end_of(&self, last: Option<BlockId>) -> u64 {
        last.map_or(0, |id| self.get(id).end)
    }

    pub fn path(&self, last: Option<BlockId>) -> BlockPath {
        let upward = std::iter::successors(last.map(|id| self.get(id)), |block| Some(self.get(block.parent?)));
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
}

impl Request {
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
