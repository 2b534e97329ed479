//! The memory tracker. It replays a finished timeline, and never steers the scheduler.

mod caching;
mod in_place;
mod lifetimes;
mod min_memory;
pub mod packing;
mod parity;
#[cfg(test)]
mod tests;
mod usage;

pub use caching::{CachingAllocator, Tape};
pub use in_place::Merge;
pub use lifetimes::{Area, Buffer, Lifetimes, Rules, Step};
pub use min_memory::min_memory_ranks;
pub use usage::{ByKind, Usage, overhead};
