//! reqwest's responses and bodies, as those of `http`.

use std::any::Any;
use std::error::Error as StdError;
use std::mem::{swap, take};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Body as _;
use reqwest::{Request, Response, ResponseBuilderExt};

use super::setup;
use crate::http::{Body, ClientTypes, Guard, Held, HttpRoute, Rebuild, Repeat, Reported};
use crate::report::{Report, causes};

impl Reported for Response {
    fn report(&self) -> Report {
        Report::of(self.status(), self.headers(), self.extensions())
    }
}

impl ClientTypes<reqwest::Body> for Response {
    type Request = Request;
    type Body = reqwest::Body;
    type Output = Self;

    fn request(request: http::Request<reqwest::Body>) -> Option<Request> {
        request.try_into().ok()
    }

    fn head(&self) -> (StatusCode, &HeaderMap) {
        (self.status(), self.headers())
    }

    /// The conversion loses the URL, and the way back finds it in an extension.
    fn open(mut self) -> http::Response<reqwest::Body> {
        let mut lent = http::Response::builder();
        lent.extensions_mut()
            .into_iter()
            .for_each(|own| swap(own, self.extensions_mut()));
        lent = lent.url(self.url().clone());
        lent.extensions_mut()
            .into_iter()
            .for_each(|own| swap(own, self.extensions_mut()));
        self.into()
    }

    fn close(response: Held<reqwest::Body>) -> Self {
        response.map(reqwest::Body::wrap).into()
    }

    fn pass(self, _: &Arc<HttpRoute>) -> Self {
        self
    }

    /// The timeouts of the system and of HTTP/2's pings have causes of their own types.
    fn is_callers_limit(error: &(dyn StdError + 'static)) -> bool {
        error.downcast_ref().is_some_and(reqwest::Error::is_timeout)
            && !causes(error)
                .any(|cause| cause.is::<std::io::Error>() || cause.is::<hyper::Error>())
    }

    fn source(&self) -> Option<&str> {
        Some(self.url().as_str())
    }

    fn never_decodes(service: &dyn Any) -> bool {
        setup::never_decodes(service)
    }
}

impl Repeat for reqwest::Body {
    /// reqwest's own retry needs a body in memory, so a stream stops it. But reqwest cannot follow
    /// a 307 or a 308 with a stream either, unless that is empty.
    fn share(&mut self, guard: Guard<'_>) -> Option<Self> {
        let bytes = self.bytes()?;
        Some(match guard {
            Guard::None => bytes.into(),
            Guard::Unsafe if !bytes.is_empty() => bytes.into(),
            guard => Self::wrap(guard.stream(bytes)),
        })
    }

    fn bytes(&mut self) -> Option<Bytes> {
        let mut bytes = Bytes::new();
        if !self.as_bytes()?.is_empty() {
            // Polling is the only way to its bytes that does not copy them.
            let polled = Pin::new(&mut *self).poll_frame(&mut Context::from_waker(Waker::noop()));
            let Poll::Ready(Some(Ok(frame))) = polled else {
                return None;
            };
            bytes = frame.into_data().ok()?;
            *self = bytes.clone().into();
        }
        Some(bytes)
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((Body::wrap(take(self)), Self::wrap))
    }
}
