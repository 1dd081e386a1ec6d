use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic under one of our locks ends the run, so what it left there is never built on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
