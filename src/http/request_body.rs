use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Empty, Full};

use super::adapter::Kind;
use super::tape::{Reader, Recording};
use super::{Body, BoundRules, Dialect, Http};
use crate::engine::{BoxError, Halt, Role};
use crate::schedule::StopReason;

/// Makes a body of the inner service's type from one attempt's view of a stream.
pub type Rebuild<B> = fn(Reader) -> B;

pub type BodyFactory = Arc<dyn Fn() -> Result<Body, BoxError> + Send + Sync>;

/// A request body type that the layer can build again for each attempt.
///
/// It is implemented for `Full`, `Empty`, `String`, boxed bodies with a boxed error, [`Body`] and,
/// with their features, the bodies of axum, reqwest and tonic. Any other goes through
/// [`Body::wrap`]. It cannot be implemented outside this crate.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request body that can be sent again",
    label = "this body cannot be rebuilt for a retry",
    note = "make the inner service take `tower_reprise::Body`, and send `request.map(tower_reprise::Body::wrap)`",
    note = "for the body type of axum, reqwest or tonic, turn on the tower-reprise feature of that name"
)]
pub trait RequestBody: Sized {
    #[doc(hidden)]
    type Dialect: Dialect;

    /// The same body again, if it is in memory.
    #[doc(hidden)]
    fn share(&mut self) -> Option<Self> {
        None
    }

    /// Takes out a body that could not be shared.
    #[doc(hidden)]
    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        None
    }
}

macro_rules! in_memory {
    ($([$($bounds:tt)*] $body:ty),*) => {$(
        impl<$($bounds)*> RequestBody for $body {
            type Dialect = Http;

            #[inline]
            fn share(&mut self) -> Option<Self> {
                Some(self.clone())
            }
        }
    )*};
}

in_memory!([D: Clone] Full<D>, [D] Empty<D>, [] String);

macro_rules! boxed {
    ($($body:ident),*) => {$(
        impl RequestBody for $body<Bytes, BoxError> {
            type Dialect = Http;

            fn share(&mut self) -> Option<Self> {
                let empty = || Self::new(Empty::new().map_err(Into::into));
                http_body::Body::is_end_stream(self).then(empty)
            }

            fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
                Some((Body::wrap(std::mem::take(self)), Self::new))
            }
        }
    )*};
}

boxed!(BoxBody, UnsyncBoxBody);

impl RequestBody for Body {
    type Dialect = Http;

    #[inline]
    fn share(&mut self) -> Option<Self> {
        match &self.0 {
            Kind::Memory(bytes) => Some(bytes.clone().into()),
            _ => None,
        }
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((std::mem::take(self), |reader| Self(Kind::Replay(reader))))
    }
}

/// What is kept of a request's body for its later attempts.
///
/// It carries its functions, and does not ask for `B: RequestBody`: rustc cannot prove that bound
/// for a body with a boxed error when it checks whether an `async` block is `Send`.
pub enum KeptBody<B> {
    Nothing,
    Shared(B, fn(&mut B) -> Option<B>),
    Recorded(Box<Recorded<B>>),
}

pub struct Recorded<B> {
    recording: Recording,
    rebuild: Rebuild<B>,
    factory: Option<BodyFactory>,
}

impl<B: RequestBody> KeptBody<B> {
    /// Keeps `body`, and leaves the first attempt's in its place.
    #[inline(always)]
    pub fn keep(body: &mut B, rules: &BoundRules, factory: Option<&BodyFactory>) -> Self {
        match body.share() {
            Some(shared) => Self::Shared(shared, B::share),
            None => Self::record(body, rules, factory),
        }
    }

    fn record(body: &mut B, rules: &BoundRules, factory: Option<&BodyFactory>) -> Self {
        let Some((stream, rebuild)) = body.take_stream() else {
            return Self::Nothing;
        };
        // What a factory can make again need not be kept.
        let limit = factory.map_or(rules.policy.replay_limit, |_| 0);
        let memory = rules.layer.memory.clone();
        let (recording, reader) = Recording::new(stream.into_source(), 1, limit, memory);
        *body = rebuild(reader);
        Self::Recorded(Box::new(Recorded {
            recording,
            rebuild,
            factory: factory.cloned(),
        }))
    }
}

impl<B> KeptBody<B> {
    /// Why the body cannot be sent again, if so.
    pub fn obstacle(&self) -> Option<StopReason> {
        let Self::Recorded(recorded) = self else {
            return None;
        };
        let remade = |why: &_| *why == StopReason::BodyTooLarge && recorded.factory.is_some();
        recorded.recording.obstacle().filter(|why| !remade(why))
    }

    pub fn demote(&self, number: u32) {
        if let Self::Recorded(recorded) = self {
            recorded.recording.demote(number);
        }
    }

    pub fn has_factory(&self) -> bool {
        matches!(self, Self::Recorded(recorded) if recorded.factory.is_some())
    }

    /// The body for attempt `number`.
    pub fn again(&mut self, number: u32, role: Role) -> Result<B, Halt> {
        let recorded = match self {
            Self::Nothing => return Err(StopReason::BodyTooLarge.into()),
            Self::Shared(body, share) => return share(body).ok_or(StopReason::BodyTooLarge.into()),
            Self::Recorded(recorded) => &mut **recorded,
        };
        let replayed = recorded.recording.replay(number, role == Role::Hedge);
        let reader = match (replayed, &recorded.factory) {
            (Err(StopReason::BodyTooLarge), Some(factory)) => {
                let body = factory().map_err(|error| Halt::by(StopReason::BodyFailed, error))?;
                recorded.recording.restart(body.into_source(), number)
            }
            (replayed, _) => replayed?,
        };
        Ok((recorded.rebuild)(reader))
    }

    /// Lets go of what is kept. Only the upload of `winner` goes on.
    #[inline]
    pub fn release(&mut self, winner: Option<u32>) {
        if let (Self::Recorded(recorded), Some(winner)) = (&mut *self, winner) {
            recorded.recording.commit(winner);
        }
        *self = Self::Nothing;
    }
}
