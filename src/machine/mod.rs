//! The machine that runs every workload: programs of tasks, their scheduler, and the ledger of their memory.
//!
//! It knows nothing of training or generation. Two tasks overlap when they are on different resources, and contend
//! when they share one.

#[cfg(test)]
pub mod checker;
mod events;
mod fold;
mod lanes;
pub mod ledger;
mod mail;
mod program;
mod scheduler;
#[cfg(test)]
mod tests;
mod trace;

pub use events::{Event, PassLabel, PlacedBuffer, Replay, ServedSteps, Traffic};
pub use lanes::{Split, idle_durations};
pub use program::*;
pub use trace::Trace;
