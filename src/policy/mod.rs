//! The settings, and the pure function that decides from them what follows a failed attempt.

mod backoff;
mod budget;
mod decision;
mod invalid;
mod settings;
mod simulate;
mod statuses;
mod user_fn;
mod value;

pub use backoff::Jitter;
pub use budget::Budget;
pub use decision::Decision;
pub(crate) use decision::{Limit, Progress};
pub use invalid::BuildError;
pub use settings::{Hedge, PolicyBuilder};
pub(crate) use settings::{HookFuture, Settings};
pub use simulate::{SimulateError, Simulation};
pub use value::Policy;
#[cfg(feature = "config")]
pub(crate) use {settings::RESUME_AFTER, statuses::Statuses};
