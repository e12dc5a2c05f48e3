//! Tells a layer what another one, somewhere inside its attempt, has done.
//!
//! A report on the result says so too, but a plain value has no room for one, a handler or a closure
//! may turn the result into something else, and an attempt that times out has no result.

use std::cell::Cell;

thread_local! {
    /// Counts this thread's requests: in the low half those that have given up for good, and in the
    /// high half their retries.
    static COUNTS: Cell<u64> = const { Cell::new(0) };
}

pub fn note_giving_up() {
    let counts = COUNTS.get();
    COUNTS.set(counts >> 32 << 32 | u64::from((counts as u32).wrapping_add(1)));
}

pub fn note_retry() {
    COUNTS.set(COUNTS.get().wrapping_add(1 << 32));
}

/// What layers inside one attempt have done so far: the bits of the counts that changed.
#[derive(Clone, Copy, Default)]
pub struct Inside(u64);

impl Inside {
    pub fn gave_up(self) -> bool {
        self.0 as u32 != 0
    }

    pub fn retried(self) -> bool {
        self.0 >> 32 != 0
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
        inside.0 |= COUNTS.get() ^ self.0;
    }
}
