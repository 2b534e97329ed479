//! Following a search or a sweep, and ending it early.

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Watch<'a> {
    /// Gets the number of plans, after each of them.
    pub advance: &'a (dyn Fn(usize) + Sync),
    pub stop: &'a AtomicBool,
}

impl Watch<'_> {
    /// Hears nothing, and never stops.
    pub fn none() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Self {
            advance: &|_| {},
            stop: &NEVER,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}
