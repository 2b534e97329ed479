//! The parts of a profile that only servers have.

use serde::{Deserialize, Serialize};

use super::Runtime;
use crate::error::Result;
use crate::names::choice;
use crate::units::ByteSize;

choice! {
    /// What an engine's memory fraction is a fraction of.
    pub enum MemoryRule as "memory rule" {
        /// The device, for all that the engine allocates, as in vLLM.
        Total = "total",
        /// What the model leaves free, for the cache, as in TensorRT-LLM.
        Free = "free",
        /// What is free at the start, for the weights and the cache, as in SGLang.
        Static = "static",
    }
}

/// How a runtime that sizes its cache ahead rounds it up, in tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct CacheCells {
    pub multiple: u64,
    /// A layer with a window holds this many more.
    pub beyond_window: u64,
}

impl CacheCells {
    pub fn held(self, tokens: u64, window: Option<u64>) -> u64 {
        let most = window.map_or(u64::MAX, |window| window.saturating_add(self.beyond_window));
        tokens.min(most).next_multiple_of(self.multiple.max(1))
    }
}

/// An engine's default limits for a step, on some devices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepBudget {
    /// The least memory of such a device.
    pub memory: ByteSize,
    /// Not on devices with one of these in their name.
    #[serde(default)]
    pub except: Vec<String>,
    pub tokens: u64,
    pub sequences: u64,
}

impl StepBudget {
    /// Unknown memory is taken to be large.
    pub fn applies_to(&self, name: &str, memory: Option<u64>) -> bool {
        memory.is_none_or(|memory| memory >= self.memory.0) && !self.except.iter().any(|part| name.contains(part))
    }
}

/// What an engine keeps back from its default fraction, under the static rule.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StaticReserve {
    pub base: ByteSize,
    /// For each rank of a replica.
    pub rank: ByteSize,
    /// For the activations of each token of a step, which counts as at least `least_tokens`.
    pub token: ByteSize,
    pub least_tokens: u64,
    /// For the captured graphs of each token, up to `most_graph_tokens`.
    pub graph_token: ByteSize,
    pub most_graph_tokens: u64,
    /// A device with more than `large_memory` keeps back at least `large_reserve`.
    pub large_memory: ByteSize,
    pub large_reserve: ByteSize,
}

impl StaticReserve {
    /// The share of `memory` that is left, to three decimals.
    pub fn fraction(&self, memory: u64, step_tokens: u64, ranks: u64) -> f64 {
        let tokens = step_tokens.max(self.least_tokens);
        let parts = [
            (self.base, 1),
            (self.rank, ranks),
            (self.token, tokens),
            (self.graph_token, tokens.min(self.most_graph_tokens)),
        ];
        let reserved: f64 = parts.iter().map(|(size, count)| size.0 as f64 * *count as f64).sum();
        let least = if memory > self.large_memory.0 {
            self.large_reserve.0
        } else {
            0
        };
        ((1.0 - reserved.max(least as f64) / memory as f64).max(0.001) * 1000.0).round() / 1000.0
    }
}

impl Runtime {
    /// Files from before `static_reserve` and `rocm_share_context` were keys meant SGLang's.
    pub(super) fn with_implied_keys(mut self) -> Result<Self> {
        let lacks_reserve = self.memory_rule == MemoryRule::Static && self.static_reserve.is_none();
        let lacks_context = self.rocm_memory_share.0 < 1.0 && self.rocm_share_context.is_none();
        if lacks_reserve || lacks_context {
            let origin = Self::from_spec("sglang")?;
            self.static_reserve = self.static_reserve.or(origin.static_reserve.filter(|_| lacks_reserve));
            self.rocm_share_context = self
                .rocm_share_context
                .or(origin.rocm_share_context.filter(|_| lacks_context));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_static_fraction_keeps_back_room_for_a_step() {
        let reserve = Runtime::from_spec("sglang").unwrap().static_reserve.unwrap();
        // In MiB: 1,024 + 128 + 1.5 x 8,192 + 8,192 / 16 = 13,952.
        assert_eq!(reserve.fraction(81_559 << 20, 8192, 1), 0.829);
        // A step of 2,048 tokens takes 4,352 MiB, and a large device keeps 10 GiB.
        assert_eq!([40, 80].map(|gib| reserve.fraction(gib << 30, 1, 1)), [0.894, 0.875]);
    }

    #[test]
    fn an_older_file_gets_the_keys_that_its_own_imply() {
        let own = Runtime::from_bytes("mine.toml", b"memory_rule = 'static'\nrocm_memory_share = '85%'").unwrap();
        assert_eq!(own.static_reserve, Runtime::from_spec("sglang").unwrap().static_reserve);
        assert_eq!(own.rocm_share_context, Some(8192));
    }
}
