//! The key/value cache of a server: what the model leaves of the engine's part of the memory.

use super::steps::StepTable;
use crate::error::Result;
use crate::graph::Sequences;
use crate::report::DeviceReport;
use crate::runtime::Runtime;

/// On the device where it is tightest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct KvCache {
    /// In bytes.
    pub room: u64,
    /// For each token, in the layers that see the whole context.
    pub token_bytes: u64,
    /// For each token of a sliding window, in the other layers.
    pub window_bytes: u64,
    pub window: u64,
    /// On average, half of a sequence's last page is empty.
    pub slack: u64,
}

/// A device's memory before any of it becomes cache.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ModelMemory {
    pub needed: u64,
    pub weights: u64,
    /// The engine's part of the capacity, where that is known.
    pub allowed: Option<u64>,
}

impl KvCache {
    /// The bytes for `context` tokens of a request that will reach `length`. A window is taken whole at the start.
    pub fn bytes(&self, context: u64, length: u64) -> u64 {
        let windowed = self.window_bytes.saturating_mul(length.min(self.window) + self.slack);
        self.token_bytes
            .saturating_mul(context + self.slack)
            .saturating_add(windowed)
    }

    /// The longest request that fits alone. `None` when there is no limit.
    pub fn longest(&self) -> Option<u64> {
        match self.room.checked_sub(self.bytes(self.window, self.window)) {
            Some(spare) => spare.checked_div(self.token_bytes).map(|more| self.window + more),
            None => Some((self.room / (self.token_bytes + self.window_bytes)).saturating_sub(self.slack)),
        }
    }

    /// Sizes the cache as engines do, by running their largest step. `window` is given only if a request outgrows it.
    pub fn measure(
        table: &StepTable,
        runtime: &Runtime,
        window: Option<u64>,
        longest: u64,
    ) -> Result<(Self, ModelMemory)> {
        let (count, page) = (runtime.step_sequences.min(runtime.step_tokens), runtime.page_tokens);
        let queries = runtime.step_tokens / count;
        let stages = table.memory(
            Sequences {
                count,
                queries,
                context: queries,
            },
            1,
        )?;
        // Beyond the window, only the other layers grow.
        let one = Sequences {
            count: 1,
            queries: 1,
            context: 1,
        };
        let beyond = window
            .map(|window| Ok((table.memory(one, window)?, table.memory(one, window + page)?)))
            .transpose()?;
        let of_stage = |(index, device): (usize, &DeviceReport)| {
            let held = device.memory.kv_cache_bytes;
            let growth = beyond
                .as_ref()
                .map(|(at, after)| after[index].memory.kv_cache_bytes - at[index].memory.kv_cache_bytes);
            let all_layers = held / page.min(window.unwrap_or(page));
            let token_bytes = growth.map_or(all_layers, |growth| growth / page).min(all_layers);
            let allowed = device
                .capacity_bytes
                .map(|bytes| (bytes as f64 * runtime.memory_fraction.0) as u64);
            let footprint = ModelMemory {
                needed: device.required_bytes - held,
                weights: device.memory.weights_bytes,
                allowed,
            };
            let room = allowed.map_or(u64::MAX / 2, |allowed| allowed.saturating_sub(footprint.needed));
            (
                Self {
                    room,
                    token_bytes,
                    window_bytes: all_layers - token_bytes,
                    window: window.unwrap_or(0),
                    slack: page / 2,
                },
                footprint,
            )
        };
        let requests = |(cache, _): &(Self, ModelMemory)| match cache.room {
            0 => 0.0,
            room => room as f64 / cache.bytes(longest, longest) as f64,
        };
        let tightest = stages
            .iter()
            .enumerate()
            .map(of_stage)
            .min_by(|a, b| requests(a).total_cmp(&requests(b)).then(b.1.needed.cmp(&a.1.needed)));
        tightest.ok_or_else(|| crate::error::error!("the model runs on no device"))
    }
}
