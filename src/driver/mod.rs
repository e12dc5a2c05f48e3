//! The future of a request. It polls the attempts, the timer and the destination, and does what the
//! machine says.
//!
//! [`ResponseFuture`] holds the first attempt and little else. Everything that only a failure, a
//! hedge or a cooldown needs is boxed, in `retries`. The loop that works on it is in `steps`.
//! A [`Continuation`] runs the same loop again when a response's body ends early.

mod continuation;
mod exchange;
mod future;
mod latency;
mod nesting;
mod pause;
mod reporting;
mod retries;
mod route;
mod start;
mod steps;

pub(crate) use continuation::Continuation;
pub(crate) use exchange::{Abort, Exchange, Handover, Leftovers, Received, Unread};
pub(crate) use future::impl_future;
pub use future::{ResponseFuture, WithReport};
pub(crate) use pause::Pauses;
pub(crate) use route::{Route, Shared};
pub(crate) use start::Start;
pub(crate) use steps::reset;
