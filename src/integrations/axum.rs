use std::convert::Infallible;

use axum::extract::OriginalUri;
use axum::response::{IntoResponse, Response};

use crate::http::boxed_body;
use crate::report::Error;

boxed_body!(axum::body::Body);

/// The response that the error converts into, so that a gateway's handler can use `?`.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        self.into()
    }
}

/// Nothing implements this. It lets rustc name the fix when a client's layer is put on a `Router`.
#[diagnostic::on_unimplemented(
    message = "this `RetryLayer` can fail, and axum needs a layer that always answers",
    note = "in front of handlers, use `RetryLayer::server` in place of `RetryLayer::new`"
)]
pub trait NeverFails {
    /// The value that cannot exist.
    fn never(self) -> Infallible;
}

impl From<Error> for Infallible
where
    for<'a> &'a Error: NeverFails,
{
    fn from(error: Error) -> Self {
        error.never()
    }
}

pub(crate) fn original_path(extensions: &http::Extensions) -> Option<&str> {
    Some(extensions.get::<OriginalUri>()?.path())
}
