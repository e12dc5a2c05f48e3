//! Two bounds that say nothing new, and exist so that rustc can name the fix when they fail.

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower::Service;

use crate::report::BoxError;

/// Any `Clone` type. Each request keeps a clone of the inner service for its retries.
#[diagnostic::on_unimplemented(
    message = "`{Self}` must be `Clone` to be retried",
    note = "derive `Clone`, or put tower's `BufferLayer` inside the `RetryLayer`"
)]
pub trait Reusable: Clone {}

#[diagnostic::do_not_recommend]
impl<S: Clone> Reusable for S {}

/// Any service from HTTP requests with bodies of type `B` to HTTP responses.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a service from these HTTP requests to HTTP responses",
    note = "for a service that is not HTTP, use `RetryLayer::plain`"
)]
pub trait TakesHttp<B>:
    Service<Request<B>, Response = Response<Self::Body>, Future = Self::Call, Error: Into<BoxError>>
{
    /// The body of its responses.
    type Body: Body<Data = Bytes>;
    /// Its future.
    type Call: Future<Output = Result<Self::Response, Self::Error>>;
}

#[diagnostic::do_not_recommend]
impl<S, B, R> TakesHttp<B> for S
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    R: Body<Data = Bytes>,
{
    type Body = R;
    type Call = S::Future;
}
