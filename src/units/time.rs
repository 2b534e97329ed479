//! Simulated time.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub};

/// Whole picoseconds, so that sums are the same in any order. Arithmetic saturates at about 213 days.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Picos(pub(crate) u64);

impl Picos {
    /// No time at all.
    pub const ZERO: Self = Self(0);
    pub(crate) const MAX: Self = Self(u64::MAX);

    /// The nearest whole picosecond. A negative or NaN input gives zero.
    pub fn from_seconds(seconds: f64) -> Self {
        Self((seconds * 1e12 + 0.5) as u64)
    }

    /// This time in seconds.
    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e12
    }

    pub(crate) const fn from_nanos(nanos: u64) -> Self {
        Self(nanos.saturating_mul(1000))
    }

    pub(crate) fn whole_nanos(self) -> u64 {
        self.0 / 1000
    }

    pub(crate) fn whole_micros(self) -> u64 {
        self.0 / 1_000_000
    }

    pub(crate) fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 {
            self
        } else {
            Self((self.0 as f64 * factor + 0.5) as u64)
        }
    }
}

impl Add for Picos {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Picos {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Picos {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u64> for Picos {
    type Output = Self;
    fn mul(self, times: u64) -> Self {
        Self(self.0.saturating_mul(times))
    }
}

impl Sum for Picos {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::ZERO, Add::add)
    }
}
