//! What a node is for, in a model that is built from a config.

use compact_str::CompactString;

/// The part of a model that a node computes or stores. Nodes that passes derive from it inherit it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Part {
    /// Residual sums, dropout, and every node of a graph file but for its loss.
    #[default]
    Other,
    /// The token table and its look-up.
    Embedding,
    /// Tables of positions and token types, and the embedding of patches.
    Positions,
    Norm,
    /// A joint projection has the part of its first weight; each of its weights has its own.
    Query,
    Key,
    Value,
    /// The projection that ends attention or a recurrent block.
    Output,
    /// Any other projection in those blocks: latents, gates, indexers, the inputs of a recurrence.
    Mixing,
    /// The kernels between those projections: rotary embeddings, scores, convolutions, recurrences.
    Attention,
    Gate(FeedForward),
    Up(FeedForward),
    Down(FeedForward),
    Activation(FeedForward),
    /// Scoring experts, and dealing tokens out to them.
    Router,
    /// What joins a tower to the language model.
    Projector,
    /// The output layer, or a classifier.
    Head,
    Loss,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FeedForward {
    Dense,
    /// Experts that every token visits.
    Shared,
    Routed,
}

/// A stack of layers with inputs of its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tower {
    /// The language model, or the only stack.
    #[default]
    Text,
    /// What an encoder-decoder reads its source with.
    Encoder,
    Vision,
    Audio,
    /// Multi-token prediction layers.
    Prediction,
}

/// Where a weight stands in its checkpoint.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub tower: Tower,
    /// The layers that this one node stands for, in a `Repeat`. Empty outside the layers.
    pub layers: Vec<u32>,
    /// Its name within a layer, in Llama's spelling: `self_attn.q_proj`, `mlp.experts.up_proj`, `lm_head`.
    pub module: CompactString,
    pub is_bias: bool,
}
