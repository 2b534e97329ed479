//! Time, bytes, rates and money: parsing, arithmetic and printing.

mod parse;
pub mod show;
mod time;

pub use parse::{ByteRate, ByteSize, Duration, FlopRate, Lifetime, Share, parse_count, parse_number};
pub use time::Picos;

pub const MIB: u64 = 1 << 20;
