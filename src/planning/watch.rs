//! Following a search or a sweep, and ending it early.

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use super::search::Watch;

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
