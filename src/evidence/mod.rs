//! What published runs have taught: the constants that were fitted to them, and how far predictions missed them.

mod values;

pub use values::{FittedValues, Unit};
