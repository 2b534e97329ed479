//! The memory tracker. It replays a finished timeline, and never steers the scheduler.

mod caching;
mod footprint;
mod free_list;
mod grappler;
mod interpreter;
mod lifetimes;
mod min_memory;
pub mod packing;

#[cfg(test)]
mod tests;
mod tracker;
mod usage;

pub use caching::{CachingAllocator, Handle, Tape, TapeEntry};
pub use footprint::{END_OF_STEP, Footprint, Level};
pub use interpreter::interpreter_bytes;
pub use lifetimes::{Area, Buffer, Lifetimes, Point, Rules};
pub use min_memory::{min_memory_ranks, program_ranks};
pub use tracker::Merge;
pub use usage::{ByKind, least_capacity, overhead};
