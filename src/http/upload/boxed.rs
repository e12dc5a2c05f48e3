//! `BoxBody` and `UnsyncBoxBody` as request bodies, whatever their error type.

use std::any::{Any, TypeId};
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};

use super::body::Body;
use super::kept::{Rebuild, Repeat};
use crate::http::request::proof::Guard;
use crate::report::BoxError;

macro_rules! boxed {
    ($($body:ident),*) => {$(
        impl<E: Send + Sync + 'static> Repeat for $body<Bytes, E> {
            #[inline]
            fn share(&mut self, _: Guard<'_>) -> Option<Self> {
                self.is_end_stream().then(Self::default)
            }

            fn can_be_cut_off() -> bool {
                [TypeId::of::<BoxError>(), TypeId::of::<io::Error>()].contains(&TypeId::of::<E>())
            }

            fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
                let source = Body::wrap(std::mem::take(self).map_err(Carried));
                Some((source, |body| Self::new(Restored::<E>(Some(body), PhantomData))))
            }
        }
    )*};
}

boxed!(BoxBody, UnsyncBoxBody);

/// The source's own error, on its way through the recording.
struct Carried<E>(E);

partial_debug!(Carried<E>);

impl<E> fmt::Display for Carried<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request body failed")
    }
}

impl<E> std::error::Error for Carried<E> {}

/// An attempt's body, with errors of the source's type again.
///
/// An upload that is cut off must not end cleanly, or it would look complete. If `E` cannot hold our
/// error, as `Infallible` and `hyper::Error` cannot, the body stays silent. That happens only to an
/// attempt that was dropped or whose connection failed, and the client then drops its body.
struct Restored<E>(Option<Body>, PhantomData<fn() -> E>);

impl<E: Send + Sync + 'static> http_body::Body for Restored<E> {
    type Data = Bytes;
    type Error = E;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, E>>> {
        let Some(body) = &mut self.0 else {
            return Poll::Pending;
        };
        match ready!(Pin::new(body).poll_frame(cx))
            .transpose()
            .map_err(restore)
        {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
            Err(Some(error)) => Poll::Ready(Some(Err(error))),
            Err(None) => {
                self.0 = None;
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

fn restore<E: Send + Sync + 'static>(error: BoxError) -> Option<E> {
    let error = match error.downcast::<Carried<E>>() {
        Ok(carried) => return Some(carried.0),
        Err(error) => error,
    };
    let mut restored = None::<E>;
    let slot: &mut dyn Any = &mut restored;
    if let Some(slot) = slot.downcast_mut::<Option<BoxError>>() {
        *slot = Some(error);
    } else if let Some(slot) = slot.downcast_mut() {
        *slot = Some(io::Error::other(error));
    }
    restored
}
