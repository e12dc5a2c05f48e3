//! Tells a layer what another one, somewhere inside its attempt, has done.
//!
//! A report on the result says so too, but a plain value has no room for one, a handler or a closure
//! may turn the result into something else, and an attempt that times out has no result.

use std::cell::Cell;

thread_local! {
    /// How many requests on this thread have given up for good, and how many have tried again.
    static COUNTS: Cell<[u32; 2]> = const { Cell::new([0; 2]) };
}

pub fn note_giving_up() {
    COUNTS.with(|counts| counts.update(|[gave_up, retried]| [gave_up.wrapping_add(1), retried]));
}

pub fn note_retry() {
    COUNTS.with(|counts| counts.update(|[gave_up, retried]| [gave_up, retried.wrapping_add(1)]));
}

/// What layers inside one attempt have done so far.
#[derive(Clone, Copy, Default)]
pub struct Inside {
    pub gave_up: bool,
    pub retried: bool,
}

/// Spans one poll of an attempt.
pub struct Watch([u32; 2]);

impl Watch {
    #[inline]
    pub fn start() -> Self {
        Self(COUNTS.get())
    }

    #[inline]
    pub fn stop(self, inside: &mut Inside) {
        let now = COUNTS.get();
        if now != self.0 {
            inside.gave_up |= now[0] != self.0[0];
            inside.retried |= now[1] != self.0[1];
        }
    }
}
