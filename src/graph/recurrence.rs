//! Linear attention and state-space layers: each head has a matrix that every token updates and reads.

use smallvec::SmallVec;

use super::Sequences;

/// How a token changes the state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateRule {
    /// Each element decays at a rate of its own, which rules out matrix units: Mamba 1, RG-LRU, RWKV 4.
    Diagonal,
    /// The state decays, and gains the outer product of key and value: Mamba 2, lightning attention, mLSTM.
    Additive,
    /// It first forgets what it held for that key: gated delta networks.
    Delta,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Recurrence {
    pub batch: SmallVec<[Sequences; 1]>,
    pub rule: StateRule,
    pub heads: u64,
    pub key_size: u64,
    pub value_size: u64,
    /// A prompt is taken this many tokens at a time, as products.
    pub chunk: u64,
    /// This node computes the gradients.
    pub backward: bool,
}

impl Recurrence {
    /// Up to this many new tokens, a sequence is stepped through token by token.
    const MOST_STEPPED: u64 = 8;

    fn is_chunked(&self, group: &Sequences) -> bool {
        self.rule != StateRule::Diagonal && group.queries > Self::MOST_STEPPED
    }

    fn sum_over_heads(&self, chunked: bool, each: impl Fn(f64) -> f64) -> f64 {
        let groups = self.batch.iter().filter(|group| self.is_chunked(group) == chunked);
        groups
            .map(|group| group.count as f64 * each(group.queries as f64))
            .sum::<f64>()
            * self.heads as f64
    }

    fn state_size(&self) -> f64 {
        self.key_size as f64 * self.value_size as f64
    }

    /// A backward pass runs the forward one again, and then two products for each of its products.
    pub fn passes(&self) -> f64 {
        if self.backward { 3.0 } else { 1.0 }
    }

    /// The products of one forward pass over the chunked sequences.
    pub fn matrix_flops(&self) -> f64 {
        let (keys, values) = (self.key_size as f64, self.value_size as f64);
        self.sum_over_heads(true, |tokens| {
            let chunk = tokens.min(self.chunk as f64);
            // Within a chunk, queries meet keys and mix values; then the state is read and written. The delta rule
            // also meets keys with keys, solves for corrected keys and values, and reads the state for the former.
            let each = match self.rule {
                StateRule::Delta => chunk * (3.0 * keys + 2.0 * values) + 3.0 * self.state_size(),
                _ => chunk * (keys + values) + 2.0 * self.state_size(),
            };
            2.0 * tokens * each
        })
    }

    /// The arithmetic of one forward pass over the others: decay, update and read, for each element of the state.
    pub fn vector_flops(&self) -> f64 {
        let each = match self.rule {
            StateRule::Diagonal => 6.0 + super::Func::Exp.flops(),
            StateRule::Additive => 5.0,
            StateRule::Delta => 7.0,
        };
        self.sum_over_heads(false, |tokens| tokens * self.state_size() * each)
    }

    /// The elements of the states between chunks, which pass through memory.
    pub fn chunk_states(&self) -> f64 {
        self.sum_over_heads(true, |tokens| (tokens / self.chunk as f64).ceil() * self.state_size())
    }
}
