//! The closed op set. One op is about one kernel, and carries the sizes that decide its work.

use smallvec::SmallVec;

use super::{Func, Graph, Recurrence};
use crate::names::choice;

#[derive(Debug, Clone, PartialEq)]
pub enum Op {
    Source(Role),
    /// Every output shares the storage of input 0.
    View,
    /// Output `i` is input `i`.
    Forward,
    Copy(Movement),
    Map(Func),
    Reduce(Reduction),
    /// A running sum or product.
    Scan,
    /// A matrix product or einsum. Inputs 0 and 1 are the operands; any others are biases and scales.
    Contract(Box<Product>),
    /// Inputs are the data and the filter, then any bias.
    Conv(Box<Conv>),
    Pool(Pool),
    /// Softmax or log-softmax over rows of this length.
    Softmax {
        columns: u64,
    },
    /// Inputs are the data, then scales, offsets and statistics.
    Norm(Norm),
    /// Inputs are queries, keys and values, then any mask.
    Attention(Box<Attention>),
    /// A whole LSTM, GRU or plain recurrent layer.
    Recurrent(Box<Recurrent>),
    /// Linear attention or a state-space layer. Input 0 has the values.
    Recurrence(Box<Recurrence>),
    /// Reads only as much of input 0 as it writes.
    Gather,
    /// Writes the other inputs into input 0, or into a copy of it when the node is not in place.
    Scatter,
    /// Sorting, top-k, and searches whose result has a size that depends on data.
    Sort,
    /// Deals tokens out to experts, or merges the experts' answers.
    Route,
    Collective(Collective),
    Transfer(Transfer),
    Repeat(Box<Repeat>),
    /// Bookkeeping that runs no kernel: shapes, assertions, ordering.
    Control,
    /// An op that nobody knows, priced by its bytes.
    Opaque,
}

impl Op {
    pub fn contract(product: Product) -> Self {
        Self::Contract(Box::new(product))
    }

    pub fn recurrent(layer: Recurrent) -> Self {
        Self::Recurrent(Box::new(layer))
    }

    /// The sizes of a matrix product.
    pub fn product(&self) -> Option<Product> {
        match self {
            Self::Contract(product) => Some(**product),
            _ => None,
        }
    }

    /// Its arithmetic can run on matrix units.
    pub fn is_matrix(&self) -> bool {
        match self {
            Self::Contract(_) | Self::Conv(_) | Self::Attention(_) | Self::Recurrent(_) => true,
            Self::Recurrence(layer) => layer.matrix_flops() > 0.0,
            _ => false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Given by the caller for each pass.
    Input,
    /// A stored tensor that counts as a parameter, and that training updates.
    Weight,
    /// Any other stored tensor: running statistics, masks, index tables.
    Constant,
    /// Changes as the model runs and outlives the pass: recurrent state, a key/value cache.
    State,
    /// Handed in by the enclosing `Repeat`, or by the block before.
    Argument,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Movement {
    Plain,
    /// `innermost` is set when the last axis moves, which defeats vector loads.
    Transpose {
        innermost: bool,
    },
    /// Reads only as much as it writes.
    Slice,
    Broadcast,
    Concat,
    /// Reads nothing.
    Fill,
    /// Resampling, with this many source elements for each result.
    Resize {
        taps: u8,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
    Product,
    Max,
    Min,
    /// Norms, variances, log-sum-exp, indices of extremes.
    Other,
}

/// `batch` independent products of `m x k` by `k x n`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Product {
    pub batch: u64,
    pub m: u64,
    pub n: u64,
    pub k: u64,
}

impl Product {
    pub fn flops(&self) -> f64 {
        2.0 * self.batch as f64 * self.m as f64 * self.n as f64 * self.k as f64
    }
}

/// Which of the three tensors of a convolution is being computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ConvResult {
    Output,
    /// A transposed convolution, or the gradient of the input.
    Input,
    Filter,
}

/// The sizes of a forward convolution. A transposed one is described by the forward one that it reverses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Conv {
    pub batch: u64,
    pub in_channels: u64,
    pub out_channels: u64,
    pub groups: u64,
    pub in_pixels: u64,
    pub out_pixels: u64,
    /// Positions in the window.
    pub taps: u64,
    /// The product of the strides.
    pub stride: u64,
    pub channels_last: bool,
    pub result: ConvResult,
}

impl Conv {
    /// The products that an implicit-GEMM kernel runs, one for each group.
    pub fn as_product(&self) -> Product {
        Product {
            batch: self.groups,
            m: self.batch.saturating_mul(self.out_pixels),
            n: self.out_channels / self.groups,
            k: (self.in_channels / self.groups).saturating_mul(self.taps),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pool {
    pub is_max: bool,
    pub taps: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormKind {
    /// Per channel, from stored statistics: an element-wise op in effect.
    StoredBatch,
    /// Per channel, from the batch itself.
    Batch,
    /// Layer, group and instance norms.
    Layer,
    Rms,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Norm {
    pub kind: NormKind,
    /// Elements that share one mean.
    pub columns: u64,
}

/// Sequences of one length within a batch of attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sequences {
    pub count: u64,
    pub queries: u64,
    /// Keys that the last query can see, its own included.
    pub context: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Attention {
    /// More than one entry makes a ragged batch.
    pub batch: SmallVec<[Sequences; 1]>,
    pub heads: u64,
    pub kv_heads: u64,
    pub key_size: u64,
    pub value_size: u64,
    /// A fused kernel skips the keys that come after a query.
    pub causal: bool,
    /// A sliding window: no query sees more keys than this.
    pub window: Option<u64>,
    pub dropout: bool,
    /// This node computes the three gradients.
    pub backward: bool,
}

impl Attention {
    /// One unmasked forward batch, with keys and values of one size.
    pub fn new(sequences: Sequences, heads: u64, kv_heads: u64, head_size: u64) -> Self {
        let (batch, key_size, value_size) = (SmallVec::from_buf([sequences]), head_size, head_size);
        Self {
            batch,
            heads,
            kv_heads,
            key_size,
            value_size,
            causal: false,
            window: None,
            dropout: false,
            backward: false,
        }
    }

    fn flops_of(&self, pairs: impl Fn(&Sequences) -> f64) -> f64 {
        let per_pair = 2.0 * self.heads as f64 * (self.key_size as f64 + self.value_size as f64);
        self.batch
            .iter()
            .map(|group| group.count as f64 * pairs(group))
            .sum::<f64>()
            * per_pair
    }

    /// FLOPs as model utilization counts them: masks save nothing, and each gradient costs one forward product.
    pub fn nominal_flops(&self) -> f64 {
        self.flops_of(|group| group.queries as f64 * group.context as f64) * if self.backward { 2.0 } else { 1.0 }
    }

    /// FLOPs that a fused kernel runs: it skips masked keys, and recomputes the scores for the gradients.
    pub fn executed_flops(&self) -> f64 {
        self.flops_of(|group| group.queries as f64 * self.mean_keys(group)) * if self.backward { 2.5 } else { 1.0 }
    }

    /// The number of keys that a query sees, on average.
    pub fn mean_keys(&self, group: &Sequences) -> f64 {
        let (context, window) = (group.context as f64, self.window.unwrap_or(u64::MAX) as f64);
        if !self.causal || group.queries == 0 {
            return context.min(window);
        }
        let queries = (group.queries as f64).min(context).max(1.0);
        let first = context - queries + 1.0;
        let growing = (window - first).clamp(0.0, queries);
        (growing * (first + (growing - 1.0) / 2.0) + (queries - growing) * window.min(context)) / queries
    }
}

/// `steps` products, each waiting for the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Recurrent {
    pub steps: u64,
    pub batch: u64,
    /// Elements of all the weight matrices, over both directions.
    pub weights: u64,
}

choice! {
    /// A pattern of communication.
    #[allow(missing_docs)]
    pub enum CollectiveKind as "collective" {
        AllReduce = "all_reduce" | "allreduce",
        AllGather = "all_gather" | "allgather",
        ReduceScatter = "reduce_scatter" | "reducescatter",
        AllToAll = "all_to_all" | "alltoall",
        SendReceive = "send_recv" | "sendrecv",
    }
}

/// The ranks of a plan that communicate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Group {
    Tensor,
    Context,
    Expert,
    /// The ranks that share the width of an expert.
    ExpertTensor,
    /// Every rank that holds the same weights.
    Data,
    /// Every rank that holds the same experts.
    ExpertData,
    Pipeline,
}

/// Its size is the larger of input 0 and output 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Collective {
    /// `None` moves nothing: it marks the place of a collective in the other direction.
    pub forward: Option<CollectiveKind>,
    /// What the gradient goes through.
    pub backward: Option<CollectiveKind>,
    pub group: Group,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    /// Occupies the link from this device to the node's own, where its output lands.
    Send { from: u16 },
    /// Takes delivery on the receiving device. Only TensorFlow's simulator has this step.
    Receive,
}

/// A body that runs `count` times and is scheduled once.
///
/// The node's inputs match the body's. The first `carried` of those are replaced, after each trip, by the body's first
/// `carried` outputs. The node's other outputs stack the body's other outputs over all trips.
#[derive(Debug, Clone, PartialEq)]
pub struct Repeat {
    pub count: u64,
    pub carried: usize,
    /// Each trip has weights of its own, as the layers of a model do.
    pub layers: bool,
    pub body: Graph,
}

impl Repeat {
    /// How many copies of the body's stored tensors exist.
    pub fn copies(&self) -> u64 {
        if self.layers { self.count } else { 1 }
    }
}
