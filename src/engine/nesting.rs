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

/// Runs `poll`, and sets `given_up` if a layer gave up during it.
#[inline]
pub fn watch<T>(given_up: &mut bool, poll: impl FnOnce() -> T) -> T {
    let before = GIVEN_UP.get();
    let polled = poll();
    *given_up |= GIVEN_UP.get() != before;
    polled
}
