use axum_core::response::{IntoResponse, Response};
use http_body::Body as _;

use crate::engine::Error;
use crate::http::{Body, Http, Rebuild, RequestBody};

impl RequestBody for axum_core::body::Body {
    type Dialect = Http;

    #[inline]
    fn share(&mut self) -> Option<Self> {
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
