//! A body may be read on a runtime that has no timer, or after its runtime has shut down.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Runs `work`, or gives `None` if it needs a timer and tokio has none to give. tokio cannot be
/// asked about that, and shows it only by a panic. Any other panic goes on.
#[inline]
pub(super) fn unless_timers_are_gone<T>(work: impl FnOnce() -> T) -> Option<T> {
    let panic = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => return Some(result),
        Err(panic) => panic,
    };
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    let text = owned.or(panic.downcast_ref().copied()).unwrap_or_default();
    if text.contains("Tokio 1.x") || text.starts_with("timer error") {
        return None;
    }
    resume_unwind(panic)
}
