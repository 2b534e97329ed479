//! Progress and cancelling.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::planning::Watch;

/// Follows one request, and can cancel it. Its clones share that state, so one may be kept by another thread.
#[derive(Clone, Default)]
pub struct Monitor {
    state: Arc<State>,
    listener: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

#[derive(Default)]
struct State {
    is_cancelled: AtomicBool,
    is_searching: AtomicBool,
}

/// How far a search or a sweep has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Counts up to `total`. Calls from different threads may arrive out of order.
    pub done: usize,
    /// All that there is to do.
    pub total: usize,
    /// What is counted, as in `plans`.
    pub unit: &'static str,
}

impl Monitor {
    /// One that reports to nobody.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `listener` after each piece of a search or a sweep, on the thread that did it.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self {
            listener: Some(Arc::new(listener)),
            ..self
        }
    }

    /// A search or a sweep then ends with the best so far, as [interrupted](super::Response::is_interrupted). Other
    /// work runs to its end, and gives [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled) in place of its exports.
    pub fn cancel(&self) {
        self.state.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.state.is_cancelled.load(Ordering::Relaxed)
    }

    /// Whether cancelling now would give a partial result.
    pub fn is_searching(&self) -> bool {
        self.state.is_searching.load(Ordering::Relaxed)
    }

    pub(super) fn watch<T>(&self, unit: &'static str, search: impl FnOnce(&Watch<'_>) -> T) -> T {
        let count = AtomicUsize::new(0);
        let advance = |total| {
            if let Some(listener) = &self.listener {
                let done = count.fetch_add(1, Ordering::Relaxed) + 1;
                listener(Progress { done, total, unit });
            }
        };
        self.state.is_searching.store(true, Ordering::Relaxed);
        let found = search(&Watch {
            advance: &advance,
            stop: &self.state.is_cancelled,
        });
        self.state.is_searching.store(false, Ordering::Relaxed);
        found
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor")
            .field("is_cancelled", &self.is_cancelled())
            .finish_non_exhaustive()
    }
}
