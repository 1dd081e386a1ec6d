use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks data that a panic can't leave half changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value for each GPU, made on first use and kept for the life of the process.
pub(super) struct PerGpu<T: 'static>(Mutex<BTreeMap<usize, &'static Mutex<T>>>);

impl<T: Default> PerGpu<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn lock(&self, gpu: usize) -> MutexGuard<'static, T> {
        let value = *lock(&self.0).entry(gpu).or_insert_with(|| Box::leak(Box::default()));
        lock(value)
    }
}
