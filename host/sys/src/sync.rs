//! Locking a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock here guards anything that a panic could leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
