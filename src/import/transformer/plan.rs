//! A model as its family spells it out for one config: every size is known, but for the batch and its lengths.

use compact_str::CompactString;
use smallvec::SmallVec;

use crate::graph::{Axis, Func, Guesses, Labels, NormKind, Part, StateRule, Tower};

/// The size of an axis, and how ranks may split it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Width {
    pub size: u64,
    pub axis: Axis,
}

impl Width {
    pub fn new(size: u64, axis: Axis) -> Self {
        Self { size, axis }
    }

    pub fn whole(size: u64) -> Self {
        Self::new(size, Axis::Whole)
    }

    pub fn by_head(heads: u16, size: u64) -> Self {
        Self::new(u64::from(heads) * size, Axis::Heads(heads))
    }
}

pub type Dims = SmallVec<[Width; 4]>;

/// A tensor's place in its body: the arguments come first, then the results of each step in turn.
pub type Slot = usize;

#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub body: Body,
    pub labels: Labels,
    /// Of the language model, if there is one.
    pub layers: u64,
    pub window: Option<u64>,
    pub generates: bool,
    pub reads_tokens: bool,
    pub position_limit: Option<u64>,
    /// What each image, and all the audio, adds to a prompt. `None` where the model takes none.
    pub image_tokens: Option<u64>,
    pub audio_tokens: Option<u64>,
    pub prediction_layers: u64,
    pub guesses: Guesses,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Body {
    pub steps: Vec<PlannedOp>,
    pub results: Vec<Slot>,
}

/// It runs only if its first input is there. That is how a tower rests while there is no image.
#[derive(Debug, Clone, PartialEq)]
pub struct PlannedOp {
    pub module: CompactString,
    pub name: CompactString,
    pub part: Part,
    pub inputs: SmallVec<[Option<Slot>; 4]>,
    pub results: usize,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Tokens(Stream),
    /// Patches of pixels or frames of audio, for each sequence that starts.
    Signal {
        copies: u64,
        length: u64,
        width: u64,
    },
    Weight(Weight),
    /// Reads the ids, then the table.
    Lookup,
    /// Reads the rows, a matrix for each target, then any biases.
    Project {
        targets: Vec<(CompactString, Width)>,
        is_joined: bool,
    },
    Norm {
        kind: NormKind,
        columns: u64,
    },
    /// Inputs that are not there are left out.
    Map {
        func: Func,
        width: Width,
    },
    /// An activation of the first input, times the second.
    Gate {
        func: Func,
        product: CompactString,
    },
    Rotary,
    Dropout,
    View(Width),
    /// Copies the rows of each sequence into another number of rows.
    Regroup {
        length: u64,
        width: Width,
    },
    /// One row of each sequence. With `to_generate`, only in a step of generation.
    Pick {
        to_generate: bool,
    },
    /// Writes the rows of the second input among those of the first.
    Splice,
    /// The last input, if all the others are there.
    Provided,
    Cache(Cache),
    State {
        width: Width,
        in_fp32: bool,
    },
    Attention(Scores),
    /// Scores the keys, and gives the places of the best.
    Select {
        scores: Scores,
        top: u64,
    },
    Recurrence(Update),
    /// Reads the rows and their scores. Gives the routed rows, their weights and their choices.
    Dispatch {
        top: u64,
    },
    /// Reads a tensor with the rows to give, then the experts' answers, the weights and the choices.
    Combine,
    Layers(Layers),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Whole,
    /// The prompt of an encoder-decoder.
    Source,
    /// What its decoder writes.
    Target,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Weight {
    pub dims: Dims,
    pub tower: Tower,
    pub stored_as: CompactString,
    pub is_bias: bool,
}

/// Which of the earlier tokens are held, or read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reach {
    /// One entry stands for this many tokens.
    pub every: u64,
    /// At most this many entries.
    pub most: Option<u64>,
}

impl Reach {
    pub fn entries(self, tokens: u64) -> u64 {
        (tokens / self.every).min(self.most.unwrap_or(u64::MAX))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cache {
    pub width: Width,
    pub held: Reach,
    pub read: Reach,
    /// The same for every sequence, as an encoder's output is.
    pub length: Option<u64>,
    /// Another layer owns it.
    pub is_shared: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scores {
    pub heads: u16,
    pub kv_heads: u16,
    pub key_size: u64,
    pub value_size: u64,
    pub causal: bool,
    pub dropout: bool,
    pub reach: Reach,
    /// The latest tokens, which a query sees one by one besides what it reaches.
    pub recent: u64,
    pub keys: Keys,
    /// The sizes of keys and values when decoding attends to a latent cache itself.
    pub absorbed: Option<[u64; 2]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    Own,
    /// Those of another tower, as long as its sequences are.
    Other,
    Fixed(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Update {
    pub rule: StateRule,
    pub heads: u64,
    pub key_size: u64,
    pub value_size: u64,
    pub chunk: u64,
}

/// Its inputs are the arguments of each body. A body's results replace the first of them.
#[derive(Debug, Clone, PartialEq)]
pub struct Layers {
    pub tower: Tower,
    pub first: u64,
    pub bodies: Vec<Body>,
    /// For each layer, which body it has.
    pub order: Vec<usize>,
}
