use std::error::Error as StdError;

use http_body::Body as _;

use crate::engine::ErrorKind;
use crate::grpc::Grpc;
use crate::http::{Body, Finding, Rebuild, RequestBody};

impl RequestBody for tonic::body::Body {
    type Dialect = Grpc;

    fn share(&mut self) -> Option<Self> {
        self.is_end_stream().then(Self::empty)
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((Body::wrap(std::mem::take(self)), Self::new))
    }
}

pub fn recognise(cause: &(dyn StdError + 'static), _: bool) -> Option<Finding> {
    if cause.is::<tonic::ConnectError>() {
        return Some(Finding::Connecting);
    }
    // A status with a cause was made from a transport error, which says more.
    if let Some(status) = cause
        .downcast_ref::<tonic::Status>()
        .filter(|s| s.source().is_none())
    {
        return Some(Finding::Grpc(status.code() as u8));
    }
    (cause.is::<tonic::TimeoutExpired>()).then_some(Finding::Transient(ErrorKind::Timeout))
}
