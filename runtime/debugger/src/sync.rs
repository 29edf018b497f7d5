//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A debugger that has lost its way in a panic must not take the job's other threads with it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
