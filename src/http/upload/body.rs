use std::any::Any;
use std::pin::Pin;
use std::sync::PoisonError;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body::{Frame, SizeHint};
use http_body_util::Full;

use super::replay::{Reader, Source};
use crate::report::BoxError;
use crate::sync::{Mutex, lock, unlocked};

/// A request body that the layer can send again, whatever it is made from.
///
/// Use it as a client's body type when the bodies are of a type that cannot be rebuilt, such as
/// hyper's `Incoming` or a `StreamBody`. Bytes in memory are shared between attempts; streams are
/// recorded as they flow, up to the policy's `replay_limit`.
///
/// ```
/// use http_body_util::StreamBody;
/// use tower_reprise::Body;
///
/// let frames = ["a", "b"].map(|text| Ok::<_, std::io::Error>(http_body::Frame::data(text.as_bytes())));
/// let stream = StreamBody::new(futures_util::stream::iter(frames));
/// let streamed = http::Request::new(stream).map(Body::wrap);
/// let in_memory = http::Request::new(Body::from("hello"));
/// ```
pub struct Body(pub(crate) Contents);

pub(crate) enum Contents {
    Memory(Bytes),
    /// The mutex makes the body `Sync`.
    Stream(Mutex<Source>),
    Replay(Reader),
}

impl Body {
    /// No body.
    pub const fn empty() -> Self {
        Self(Contents::Memory(Bytes::new()))
    }

    /// Any body, with its size hint and trailers. A `Full<Bytes>` or a `String` stays in memory, and
    /// any other counts as a stream.
    pub fn wrap<B>(body: B) -> Self
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        if body.is_end_stream() {
            return Self::empty();
        }
        let mut body = Some(body);
        let any: &mut dyn Any = &mut body;
        let own = any.downcast_mut::<Option<Self>>().and_then(Option::take);
        let text = any.downcast_mut::<Option<String>>().and_then(Option::take);
        let full = any
            .downcast_mut::<Option<Full<Bytes>>>()
            .and_then(Option::take);
        let known = own
            .or(text.map(Self::from))
            .or(full.and_then(Full::into_inner).map(Self::from));
        let stream = |body| Self(Contents::Stream(Mutex::new(Box::pin(Erased { body }))));
        known.or(body.map(stream)).unwrap_or_default()
    }

    pub(crate) fn into_source(self) -> Source {
        match self.0 {
            Contents::Stream(source) => source.into_inner().unwrap_or_else(PoisonError::into_inner),
            _ => Box::pin(self),
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.0 {
            Contents::Memory(bytes) if bytes.is_empty() => Poll::Ready(None),
            Contents::Memory(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Contents::Stream(source) => unlocked(source).as_mut().poll_frame(cx),
            Contents::Replay(reader) => Pin::new(reader).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Contents::Memory(bytes) => bytes.is_empty(),
            Contents::Stream(source) => lock(source).is_end_stream(),
            Contents::Replay(reader) => reader.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Contents::Memory(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Contents::Stream(source) => lock(source).size_hint(),
            Contents::Replay(reader) => reader.size_hint(),
        }
    }
}

impl Default for Body {
    fn default() -> Self {
        Self::empty()
    }
}

macro_rules! from_memory {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self(Contents::Memory(bytes.into()))
            }
        }
    )*};
}

from_memory!(Bytes, Vec<u8>, String, &'static str, &'static [u8]);

partial_debug!(Body);

pin_project_lite::pin_project! {
    /// A body with its data as `Bytes` and its error boxed. Unlike `map_frame`, it keeps the hint.
    struct Erased<B> {
        #[pin]
        body: B,
    }
}

impl<B: http_body::Body<Error: Into<BoxError>>> http_body::Body for Erased<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        // For data that is `Bytes` already, this shares and does not copy.
        let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        let polled = self.project().body.poll_frame(cx);
        polled
            .map_ok(|frame| frame.map_data(to_bytes))
            .map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
