use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::BodyError;
use super::prefix::Prefixed;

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
    pub(super) fn open(&mut self) -> Option<&mut Prefixed<B>> {
        if let Some(body) = self.untouched.take().filter(|body| !body.is_end_stream()) {
            self.opened = Some(Box::new(Prefixed::new(body)));
        }
        self.opened()
    }

    /// The same, if it has been [opened](Self::open) before.
    pub(super) fn opened(&mut self) -> Option<&mut Prefixed<B>> {
        self.opened.as_deref_mut()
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

impl<B: Body> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
