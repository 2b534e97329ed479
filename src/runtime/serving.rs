//! The parts of a profile that only servers have.

use serde::{Deserialize, Serialize};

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
