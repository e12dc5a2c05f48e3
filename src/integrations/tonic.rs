use std::error::Error as StdError;

use crate::http::{Finding, boxed_body};
use crate::report::{BoxError, ErrorKind};

boxed_body!(tonic::body::Body);

pub(crate) fn recognise(cause: &(dyn StdError + 'static), _: bool) -> Option<Finding> {
    if let Some(status) = cause.downcast_ref::<tonic::Status>() {
        // A status with a cause was made from a transport error, which says more.
        return Some(match status.source() {
            Some(_) => Finding::FromGrpc,
            None => Finding::Grpc(status.code() as u8),
        });
    }
    if cause.is::<tonic::transport::Error>() {
        Some(Finding::Channel)
    } else if cause.is::<tonic::ConnectError>() {
        Some(Finding::Connecting)
    } else {
        (cause.is::<tonic::TimeoutExpired>()).then_some(Finding::Transient(ErrorKind::Timeout))
    }
}

/// A generated client looks for a `Status` among an error's causes, and returns that.
pub(crate) fn timeout_error() -> Option<BoxError> {
    Some(tonic::Status::deadline_exceeded("the retry policy's time ran out").into())
}
