//! Memoisation across the scenarios of a sweep or a search.

use std::hash::Hash;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustc_hash::FxHashMap;

use crate::error::Result;

/// Computes each key's value once, however many threads ask. It never changes a result.
pub struct Cache<K, V>(Mutex<FxHashMap<K, Arc<Slot<V>>>>);

type Slot<V> = OnceLock<Result<Arc<V>>>;

/// A cache that holds more than this starts afresh, so that a long sweep has bounded memory.
const MOST_ENTRIES: usize = 256;

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> Cache<K, V> {
    /// `make` must not wait on the thread pool, since other workers may be waiting on it.
    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let cell = {
            let mut cells = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if cells.len() >= MOST_ENTRIES {
                cells.clear();
            }
            cells.entry(key).or_default().clone()
        };
        cell.get_or_init(|| make().map(Arc::new)).clone()
    }
}
