//! Keeps the latest plans, in a bounded amount of the host's memory.

use std::hash::Hash;

use lru::LruCache;

/// A cache holds plans of so many steps in all, which take about 400 MB of the host's memory. A
/// recurrent layer's plan has steps for each position in the sequence.
pub(super) const MOST_CACHED_STEPS: usize = 1 << 19;
/// Even the shortest plan takes about as much memory as so many steps do.
const LEAST_STEPS: usize = 32;

/// What a plan of so many steps counts towards [`MOST_CACHED_STEPS`].
pub(super) fn weight_of(steps: usize) -> usize {
    steps.max(LEAST_STEPS)
}

pub(super) struct PlanCache<K, V> {
    /// Each value has its weight.
    entries: LruCache<K, (V, usize)>,
    total_weight: usize,
}

impl<K: Hash + Eq, V> Default for PlanCache<K, V> {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), total_weight: 0 }
    }
}

impl<K: Hash + Eq, V> PlanCache<K, V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&mut self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|(value, _)| value)
    }

    /// From the most recently used on.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter().map(|(key, (value, _))| (key, value))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (value, weight) = self.entries.pop(key)?;
        self.total_weight -= weight;
        Some(value)
    }

    /// Adds a plan of so many `steps`, and drops the least recently used others if there is no room.
    pub fn insert(&mut self, key: K, value: V, steps: usize) {
        self.total_weight += weight_of(steps);
        let replaced = self.entries.put(key, (value, weight_of(steps)));
        self.total_weight -= replaced.map_or(0, |(_, weight)| weight);
        while self.total_weight > MOST_CACHED_STEPS && self.len() > 1 {
            self.total_weight -= self.entries.pop_lru().map_or(0, |(_, (_, weight))| weight);
        }
    }
}
