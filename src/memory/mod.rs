//! The memory tracker. It replays a finished timeline, and never steers the scheduler.

mod caching;
mod lifetimes;
mod min_memory;
pub mod packing;
mod parity;
#[cfg(test)]
mod tests;
mod tracker;
mod usage;

pub use caching::{CachingAllocator, Tape};
pub use lifetimes::{Area, Buffer, Lifetimes, Rules, Step};
pub use min_memory::{min_memory_ranks, program_ranks};
pub use tracker::Merge;
pub use usage::{ByKind, Usage, overhead};
