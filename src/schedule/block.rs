//! Folding: how a block that was scheduled once moves the clocks, wherever it is put.
//!
//! With the order fixed, every time in a block is the later of two paths: one from the host's clock at entry, one from
//! the device's. So two offsets for each moment describe the block exactly, however far the host has run ahead.

use std::ops::Add;

use crate::units::Picos;

/// A point in a block.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Moment {
    /// After the block's start, on an idle machine.
    pub cold: Picos,
    /// After the device's clock at entry, when the host is so far ahead that no kernel waits for its launch.
    pub queued: Picos,
}

impl Moment {
    /// A time in a pass that is only ever run from an idle machine.
    pub fn fixed(time: Picos) -> Self {
        Self {
            cold: time,
            queued: time,
        }
    }

    pub fn later(self, other: Self) -> Self {
        Self {
            cold: self.cold.max(other.cold),
            queued: self.queued.max(other.queued),
        }
    }

    /// No earlier than a launch that ends at `host`.
    pub fn after_launch(self, host: Picos) -> Self {
        Self {
            cold: self.cold.max(host),
            ..self
        }
    }
}

impl Add<Picos> for Moment {
    type Output = Self;
    fn add(self, time: Picos) -> Self {
        Self {
            cold: self.cold + time,
            queued: self.queued + time,
        }
    }
}

/// When the host and the device are next free.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Clocks {
    pub host: Picos,
    pub device: Picos,
}

impl Clocks {
    /// When a moment falls, in a block that is entered with these clocks.
    pub fn at(self, moment: Moment) -> Picos {
        (self.host + moment.cold).max(self.device + moment.queued)
    }
}

/// All that an outer level needs to know about the time of a block.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Summary {
    /// The host's own work.
    pub host: Picos,
    /// The block's length on an idle machine.
    pub cold: Picos,
    /// Its length when no kernel waits for the host.
    pub queued: Picos,
    /// The part of `queued` in which a kernel computes. The rest is exposed communication.
    pub compute: Picos,
}

impl Summary {
    /// The clocks after `count` runs of the block, back to back.
    pub fn advance(&self, clocks: Clocks, count: u64) -> Clocks {
        let all = self.repeated(count);
        Clocks {
            host: clocks.host + all.host,
            device: clocks.at(Moment {
                cold: all.cold,
                queued: all.queued,
            }),
        }
    }

    pub fn repeated(&self, count: u64) -> Self {
        let Some(later) = count.checked_sub(1) else {
            return Self::default();
        };
        let cold = self.cold + self.queued.max(self.host) * later;
        Self {
            host: self.host * count,
            cold,
            queued: self.queued * count,
            compute: self.compute * count,
        }
    }
}
