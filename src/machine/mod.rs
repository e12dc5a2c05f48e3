//! Every decision about one request that needs more than its first attempt.
//!
//! The machine has no clock, waker, lock or I/O, and knows attempts only by their numbers. The
//! driver asks it for the next [`Action`], carries that out, and tells it what came of it.

mod attempts;
mod choose;
mod limits;
mod message;
mod moves;
mod results;
mod resuming;
mod state;

pub(crate) use message::{Action, Classified, Facts, Sending, Shortfall};
pub(crate) use state::Machine;

#[cfg(test)]
#[path = "../../tests/unit/machine.rs"]
mod tests;
