//! What published runs have taught: the constants that were fitted to them, and how far predictions missed them.

mod basis;
mod record;
mod setup;
mod values;

pub use basis::{Basis, Evidence, MemoryDoubt, OwnSpread, deviation, spread_of};
pub use record::{Quantity, Ratios, Record, Residuals};
pub use setup::{Feature, Novelty, Setup, Workload};
pub use values::FittedValues;
