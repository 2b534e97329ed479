//! Memoisation across the scenarios of a sweep or a search.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustc_hash::FxHashMap;

use crate::error::Result;

/// A cache whose values weigh more than this starts afresh, so that a long sweep has bounded memory.
const MOST_WEIGHT: usize = 256;

/// Computes each key's value once, however many threads ask. The key must be all that the value depends on.
pub struct Cache<K, V>(Mutex<Entries<K, V>>);

struct Entries<K, V> {
    slots: FxHashMap<K, Arc<OnceLock<Result<Arc<V>>>>>,
    /// Beyond the one that each entry counts for.
    extra_weight: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::new(Entries {
            slots: FxHashMap::default(),
            extra_weight: 0,
        }))
    }
}

impl<K: Hash + Eq + Clone, V> Cache<K, V> {
    fn entries(&self) -> MutexGuard<'_, Entries<K, V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `make` must not wait on the thread pool, since other workers may be waiting on it.
    pub fn get(&self, key: &K, make: impl FnOnce(&K) -> Result<V>) -> Result<Arc<V>> {
        let mut entries = self.entries();
        let slot = match entries.slots.get(key) {
            Some(slot) => slot.clone(),
            None => {
                if entries.slots.len() + entries.extra_weight >= MOST_WEIGHT {
                    entries.slots.clear();
                    entries.extra_weight = 0;
                }
                entries.slots.entry(key.clone()).or_default().clone()
            }
        };
        drop(entries);
        slot.get_or_init(|| make(key).map(Arc::new)).clone()
    }

    /// Counts a large value as this many more entries.
    pub fn add_weight(&self, weight: usize) {
        self.entries().extra_weight += weight;
    }
}

/// A large value within a key. It compares by identity, and since it keeps the value alive, no other can take that.
pub struct Shared<T: ?Sized>(pub Arc<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> Eq for Shared<T> {}

impl<T: ?Sized> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().hash(state);
    }
}
