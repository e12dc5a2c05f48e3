//! What the layer tells its users: attempts, reasons, reports, errors and events.

mod attempt;
mod error;
mod event;
mod request;
#[cfg(feature = "serde")]
mod serialize;
mod status;
mod stop;
mod typed_error;
mod verdict;

pub use attempt::{Answer, Attempt, ErrorKind, Role};
pub(crate) use attempt::{EndpointNames, GRPC_CODE_NAMES};
pub(crate) use error::causes;
pub use error::{BoxError, Error};
pub use event::{Event, EventKind};
pub(crate) use event::{Interest, Observer, Scope, Scoped, Target};
pub use request::Report;
pub(crate) use request::Sums;
pub use status::{DestinationState, DestinationStatus};
pub(crate) use stop::Protocol;
pub use stop::{Outcome, StopReason};
pub use typed_error::TypedError;
pub(crate) use verdict::Cause;
pub use verdict::{Scan, Verdict, Wait};
