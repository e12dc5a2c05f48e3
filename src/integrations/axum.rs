use axum::extract::OriginalUri;
use axum::response::{IntoResponse, Response};
use http_body::Body as _;

use crate::http::{Body, Guard, Rebuild, Repeat};
use crate::report::Error;

impl Repeat for axum::body::Body {
    #[inline]
    fn share(&mut self, _: Guard<'_>) -> Option<Self> {
        self.is_end_stream().then(Self::empty)
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((Body::wrap(std::mem::take(self)), Self::new))
    }
}

/// As [`Error::into_response`], so that a gateway's handler can use `?`.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Self::into_response(self)
    }
}

pub(crate) fn original_path(extensions: &http::Extensions) -> Option<&str> {
    Some(extensions.get::<OriginalUri>()?.path())
}
