//! Tells a layer what another one, somewhere inside its attempt, has done.
//!
//! A report on the result says so too, but a plain value has no room for one, a handler or a closure
//! may turn the result into something else, and an attempt that times out has no result.

use std::cell::Cell;

thread_local! {
    /// Counts this thread's requests: in the low half those that have given up for good, and in the
    /// high half those that are retrying. Only changes in the counts have a meaning.
    static COUNTS: Cell<u64> = const { Cell::new(0) };
}

const ONE_RETRYING: u64 = 1 << 32;

pub(crate) fn note_giving_up() {
    COUNTS.set(COUNTS.get().wrapping_add(1));
}

/// Counts a request as retrying until it is dropped.
pub(crate) struct Retrying(());

impl Retrying {
    pub(crate) fn begin() -> Self {
        COUNTS.set(COUNTS.get().wrapping_add(ONE_RETRYING));
        Self(())
    }
}

impl Drop for Retrying {
    fn drop(&mut self) {
        COUNTS.set(COUNTS.get().wrapping_sub(ONE_RETRYING));
    }
}

/// What layers inside one attempt have done so far: how the counts changed while it was polled.
#[derive(Clone, Copy, Default)]
pub(crate) struct Inside(u64);

impl Inside {
    /// Runs one `poll` of the attempt.
    #[inline(always)]
    pub(crate) fn watch<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        let before = COUNTS.get();
        let polled = poll();
        self.0 = self.0.wrapping_add(COUNTS.get().wrapping_sub(before));
        polled
    }

    pub(crate) fn gave_up(self) -> bool {
        self.0 as u32 != 0
    }

    pub(crate) fn is_retrying(self) -> bool {
        (self.0 >> 32) as i32 > 0
    }
}
