//! The steps that one engine took, for a trace.

use super::steps::Batch;
use crate::error::Result;
use crate::graph::MemoryKind;
use crate::machine::{Event, PlacedBuffer, Replay, ServedSteps};
use crate::memory::ByKind;
use crate::units::Picos;

/// One step, or several in a row that only decode.
#[derive(Debug, Clone, Copy)]
pub struct LogEntry {
    /// Seconds from the start.
    pub start: f64,
    pub end: f64,
    pub steps: u64,
    pub batch: Batch,
    pub cache_bytes: u64,
}

pub struct StepLog {
    pub entries: Vec<LogEntry>,
    /// Of the device where the cache is tightest.
    pub weight_bytes: u64,
}

impl Replay for StepLog {
    fn event_count(&self) -> u64 {
        self.entries.len() as u64
    }

    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        for entry in &self.entries {
            let Batch {
                decoding,
                starting,
                continuing,
                ..
            } = entry.batch;
            visitor(Event::Served(ServedSteps {
                start: Picos::from_seconds(entry.start),
                end: Picos::from_seconds(entry.end),
                steps: entry.steps,
                decoding: decoding.count as u64,
                prompt_tokens: (starting.tokens() + continuing.tokens()).round() as u64,
                live: ByKind::of(MemoryKind::Weights, self.weight_bytes)
                    + ByKind::of(MemoryKind::KvCache, entry.cache_bytes),
            }));
        }
        Ok(())
    }

    fn offsets(&self) -> Option<Vec<PlacedBuffer>> {
        None
    }
}
