//! The synchronisation types, named in one place so that the model checker can swap its own in.

use std::sync::PoisonError;
pub use std::sync::atomic::{AtomicU16, Ordering};
pub use std::sync::{Mutex, MutexGuard};

/// Locks `mutex`, poisoned or not: one request's panic must not fail every later request.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
