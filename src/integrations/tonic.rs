use std::error::Error as StdError;

use http::{Extensions, HeaderMap};
use tonic::metadata::MetadataMap;
use tonic::server::NamedService;
use tonic::{GrpcMethod, Status};

use crate::http::{Finding, boxed_body};
use crate::layer::{Retry, Server};
use crate::report::{BoxError, ErrorKind};

boxed_body!(tonic::body::Body);

impl<S: NamedService> NamedService for Retry<S, Server> {
    const NAME: &'static str = S::NAME;
}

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

/// The status that a generated client would make of a reply's `headers`.
pub(crate) fn status_error(request: &Extensions, headers: &HeaderMap) -> Option<BoxError> {
    const DETAILS: &str = "grpc-status-details-bin";
    request.get::<GrpcMethod<'static>>()?;
    // tonic's reader panics on details that are not base64.
    let mut metadata = MetadataMap::from_headers(headers.clone());
    let details = metadata
        .remove_bin(DETAILS)
        .and_then(|details| details.to_bytes().ok());
    let status = Status::from_header_map(&metadata.into_headers())?;
    let (details, metadata) = (details.unwrap_or_default(), status.metadata().clone());
    Some(
        Status::with_details_and_metadata(status.code(), status.message(), details, metadata)
            .into(),
    )
}
