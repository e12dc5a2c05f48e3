use std::any::TypeId;
use std::error::Error as StdError;

use http_body::Body as _;

use crate::engine::{BoxError, ErrorKind};
use crate::http::{Body, Finding, Guard, Rebuild, Repeat};

impl Repeat for tonic::body::Body {
    fn share(&mut self, _: Guard<'_>) -> Option<Self> {
        self.is_end_stream().then(Self::empty)
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((Body::wrap(std::mem::take(self)), Self::new))
    }
}

pub fn is_client_future(future: TypeId) -> bool {
    future == TypeId::of::<tonic::transport::channel::ResponseFuture>()
}

pub fn recognise(cause: &(dyn StdError + 'static), _: bool) -> Option<Finding> {
    if let Some(status) = cause.downcast_ref::<tonic::Status>() {
        // A status with a cause was made from a transport error, which says more.
        return Some(match status.source() {
            Some(_) => Finding::FromGrpc,
            None => Finding::Grpc(status.code() as u8),
        });
    }
    if cause.is::<tonic::transport::Error>() {
        Some(Finding::Transparent)
    } else if cause.is::<tonic::ConnectError>() {
        Some(Finding::Connecting)
    } else {
        (cause.is::<tonic::TimeoutExpired>()).then_some(Finding::Transient(ErrorKind::Timeout))
    }
}

/// A generated client looks for a `Status` among an error's causes, and returns that.
pub fn timeout_error() -> Option<BoxError> {
    Some(tonic::Status::deadline_exceeded("the retry policy's time ran out").into())
}
