//! Tells a layer that another one, somewhere inside its attempt, has given up for good.
//!
//! A report on the result says so too, but a plain value has no room for one, and a handler or a
//! closure may turn the result into something else.

use std::cell::Cell;

thread_local! {
    static GIVEN_UP: Cell<u32> = const { Cell::new(0) };
}

pub fn give_up() {
    GIVEN_UP.set(GIVEN_UP.get().wrapping_add(1));
}

/// Spans one poll of an attempt.
pub struct Watch(u32);

impl Watch {
    #[inline]
    pub fn start() -> Self {
        Self(GIVEN_UP.get())
    }

    #[inline]
    pub fn saw_one_give_up(self) -> bool {
        GIVEN_UP.get() != self.0
    }
}
