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

pub fn note_giving_up() {
    COUNTS.set(COUNTS.get().wrapping_add(1));
}

/// Counts a request as retrying until it is dropped.
pub struct Retrying(());

impl Retrying {
    pub fn begin() -> Self {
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
pub struct Inside(u64);

impl Inside {
    pub fn gave_up(self) -> bool {
        self.0 as u32 != 0
    }

    pub fn is_retrying(self) -> bool {
        (self.0 >> 32) as i32 > 0
    }
}

/// Spans one poll of an attempt.
pub struct Watch(u64);

impl Watch {
    #[inline]
    pub fn start() -> Self {
        Self(COUNTS.get())
    }

    #[inline]
    pub fn stop(self, inside: &mut Inside) {
        inside.0 = inside.0.wrapping_add(COUNTS.get().wrapping_sub(self.0));
    }
}
