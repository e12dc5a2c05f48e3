//! How a layer keeps request bodies: by their type, or with a function that the user gave it.

use bytes::Bytes;

use super::body::Body;
use super::kept::{KeptBody, Rebuild, RequestBody};
use crate::http::request::proof::Guard;
use crate::report::BoxError;

/// A way to keep bodies of type `B`: `()` for any [`RequestBody`], or a [`BodyFn`].
#[allow(private_bounds, reason = "this seals the trait")]
pub trait KeepsBody<B>: Keeper<B> {}

impl<B: RequestBody> KeepsBody<B> for () {}
impl<B> KeepsBody<B> for BodyFn<B> {}

/// The methods of [`KeepsBody`].
pub(crate) trait Keeper<B>: Copy {
    /// Keeps `body` if it is in memory, and leaves the first attempt's copy in its place.
    fn share(self, body: &mut B, guard: Guard<'_>) -> Option<KeptBody<B>>;

    /// Its bytes, if it is in memory and could also be sent as a stream.
    fn bytes(self, _: &mut B) -> Option<Bytes> {
        None
    }

    /// Whether an attempt's stream can be made to fail, when another takes its place.
    fn can_be_cut_off(self) -> bool {
        true
    }

    /// Takes out the body, to send it as a stream.
    fn take_stream(self, body: &mut B) -> Option<(Body, Rebuild<B>)>;
}

impl<B: RequestBody> Keeper<B> for () {
    #[inline(always)]
    fn share(self, body: &mut B, guard: Guard<'_>) -> Option<KeptBody<B>> {
        let first = body.share(guard)?;
        Some(KeptBody::Shared(std::mem::replace(body, first), B::share))
    }

    fn bytes(self, body: &mut B) -> Option<Bytes> {
        body.bytes()
    }

    fn can_be_cut_off(self) -> bool {
        B::can_be_cut_off()
    }

    fn take_stream(self, body: &mut B) -> Option<(Body, Rebuild<B>)> {
        body.take_stream()
    }
}

/// The function that was given to [`clone_body`](crate::RetryLayer::clone_body) or
/// [`rebuild_body`](crate::RetryLayer::rebuild_body).
pub struct BodyFn<B>(Way<B>);

enum Way<B> {
    Clones(fn(&B) -> Option<B>),
    Rebuilds {
        rebuild: Rebuild<B>,
        wrap: fn(B) -> Body,
        is_empty: fn(&B) -> bool,
    },
}

impl<B> BodyFn<B> {
    pub(crate) fn clones(clone: fn(&B) -> Option<B>) -> Self {
        Self(Way::Clones(clone))
    }

    pub(crate) fn rebuilds(rebuild: Rebuild<B>) -> Self
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let (wrap, is_empty) = (Body::wrap, B::is_end_stream);
        Self(Way::Rebuilds {
            rebuild,
            wrap,
            is_empty,
        })
    }
}

impl<B> Keeper<B> for BodyFn<B> {
    fn share(self, body: &mut B, _: Guard<'_>) -> Option<KeptBody<B>> {
        match self.0 {
            Way::Clones(clone) => Some(KeptBody::Cloned(clone(body)?, clone)),
            Way::Rebuilds {
                rebuild, is_empty, ..
            } => is_empty(body).then_some(KeptBody::Empty(rebuild)),
        }
    }

    fn take_stream(self, body: &mut B) -> Option<(Body, Rebuild<B>)> {
        let Way::Rebuilds { rebuild, wrap, .. } = self.0 else {
            return None;
        };
        Some((
            wrap(std::mem::replace(body, rebuild(Body::empty()))),
            rebuild,
        ))
    }
}

// Derived, these would ask the same of `B`.
impl<B> Copy for Way<B> {}
impl<B> Copy for BodyFn<B> {}

impl<B> Clone for Way<B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Clone for BodyFn<B> {
    fn clone(&self) -> Self {
        *self
    }
}

partial_debug!(BodyFn<B>);
