use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::body_error::BodyError;
use super::memory::Memory;
use super::prefix::{Prefixed, unshare};

pin_project! {
    /// The inner service's response body, with whatever the layer has read of it put back in front.
    pub struct ResponseBody<B: Body> {
        #[pin]
        untouched: Option<B>,
        opened: Option<Box<Prefixed<B>>>,
    }
}

impl<B: Body<Data = Bytes>> ResponseBody<B> {
    #[inline]
    pub(crate) fn new(body: B) -> Self {
        Self {
            untouched: Some(body),
            opened: None,
        }
    }

    /// The body in a form that the layer can read from, or `None` if it is empty.
    fn open(&mut self) -> Option<&mut Prefixed<B>> {
        if let Some(body) = self.untouched.take_if(|body| !body.is_end_stream()) {
            self.opened = Some(Box::new(Prefixed::new(body)));
        }
        self.opened.as_deref_mut()
    }

    /// Reads until `limit` bytes are held, or the body has ended or failed.
    pub(super) fn poll_read(&mut self, limit: usize, cx: &mut Context<'_>) -> Poll<()> {
        (self.open()).map_or(Poll::Ready(()), |body| body.poll_read(limit, cx))
    }

    /// Up to `limit` of the bytes that have been read, or `None` if reading ran into an error.
    pub(super) fn prefix(&self, limit: usize) -> Option<&[u8]> {
        (self.opened.as_ref()).map_or(Some(&[]), |opened| opened.prefix(limit))
    }

    /// Makes a failed response let go of its connection and its read buffers, and says whether it
    /// has. Unless it `reads` the rest of the body for that, it drops it.
    pub(super) fn drain(
        response: &mut Response<Self>,
        reads: bool,
        memory: &Arc<Memory>,
        cx: &mut Context<'_>,
    ) -> bool {
        let Self { untouched, opened } = response.body();
        if untouched.is_some() || opened.as_ref().is_some_and(|opened| !opened.is_draining()) {
            unshare(response.headers_mut());
        }
        let body = response.body_mut();
        let is_drained =
            (body.open()).is_none_or(|body| body.poll_drain(reads, memory, cx).is_ready());
        // An empty body is dropped too, which marks the response as done.
        body.untouched = None;
        is_drained
    }

    /// Stops counting what has been read against the layer, because the caller has it now.
    pub(super) fn hand_over(&mut self) {
        self.opened.as_deref_mut().map(Prefixed::hand_over);
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BodyError<B::Error>;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let this = self.project();
        match (this.untouched.as_pin_mut(), this.opened) {
            (Some(body), _) => (body.poll_frame(cx)).map_err(|error| BodyError::new(Some(error))),
            (None, Some(opened)) => opened.poll_frame(cx),
            (None, None) => Poll::Ready(None),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match (&self.untouched, &self.opened) {
            (Some(body), _) => body.is_end_stream(),
            (None, Some(opened)) => opened.is_end_stream(),
            (None, None) => true,
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (&self.untouched, &self.opened) {
            (Some(body), _) => body.size_hint(),
            (None, Some(opened)) => opened.size_hint(),
            (None, None) => SizeHint::with_exact(0),
        }
    }
}

/// An empty body.
impl<B: Body> Default for ResponseBody<B> {
    fn default() -> Self {
        Self {
            untouched: None,
            opened: None,
        }
    }
}

partial_debug!(ResponseBody<B: Body>);
