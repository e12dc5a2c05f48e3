use axum::extract::OriginalUri;
use axum::response::{IntoResponse, Response};

use crate::http::boxed_body;
use crate::report::Error;

boxed_body!(axum::body::Body);

/// As [`Error::into_response`], so that a gateway's handler can use `?`.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Self::into_response(self)
    }
}

pub(crate) fn original_path(extensions: &http::Extensions) -> Option<&str> {
    Some(extensions.get::<OriginalUri>()?.path())
}
