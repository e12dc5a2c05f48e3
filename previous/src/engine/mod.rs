//! The one attempt loop, for any protocol.
//!
//! [`ResponseFuture`] holds a first attempt and little else. Everything that only a failure, a
//! hedge or a cooldown needs is in the boxed `Run`, which judges attempts as they land (`run`) and
//! gets the next one off the ground (`launch`).

mod attempt;
mod error;
mod exchange;
mod flight;
mod future;
mod latency;
mod launch;
mod nesting;
mod observe;
mod report;
mod route;
mod run;
#[cfg(feature = "serde")]
mod serialize;
mod transport;

pub use attempt::{Answer, Attempt, ErrorKind, Role};
pub use error::{BoxError, Error, causes};
pub use exchange::{Advice, Exchange, Glance, Halt, HookFuture, Judgement, Reply, Resend, Unread};
pub use future::{Call, ResponseFuture, Start, WithReport};
#[cfg(any(feature = "metrics", feature = "tracing"))]
pub use observe::Interest;
#[cfg(feature = "tracing")]
pub use observe::Scope;
pub use observe::{Describe, Event, EventKind, Observer, Target};
pub use report::Report;
pub use route::{Hedge, Route, Shared, Timing};
pub use transport::{Cloned, Repeated, Transport};
