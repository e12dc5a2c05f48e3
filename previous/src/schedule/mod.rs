//! The pure core: what follows an attempt. No clock, I/O or shared state.

mod backoff;
mod decision;
mod due;
mod simulate;
mod stop;
mod verdict;

pub use backoff::{Backoff, Curve, Jitter};
pub use decision::{Decision, Limit, Progress, Schedule};
pub use due::{InvalidDue, due_jobs};
pub use simulate::{SimulateError, Simulation, simulate};
pub use stop::{Outcome, StopReason};
pub use verdict::Verdict;
