use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Empty, Full};

use super::Body;
use super::adapter::Kind;
use super::memory::Charge;
use super::tape::{Reader, Recording};
use super::trace::Trace;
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
///
/// ```compile_fail,E0277
/// struct Mine;
/// impl tower_reprise::RequestBody for Mine {}
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request body that can be sent again",
    label = "this body cannot be rebuilt for a retry",
    note = "make the inner service take `tower_reprise::Body`, and send `request.map(tower_reprise::Body::wrap)`",
    note = "for the body type of axum, reqwest or tonic, turn on the tower-reprise feature of that name"
)]
pub trait RequestBody: Repeat {}

#[diagnostic::do_not_recommend]
impl<B: Repeat> RequestBody for B {}

/// The methods of [`RequestBody`]. It is not exported, which seals that trait.
pub trait Repeat: Sized {
    /// The same body again, if it is in memory.
    fn share(&mut self, guard: Guard<'_>) -> Option<Self>;

    /// Takes out a body that could not be shared.
    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        None
    }
}

/// What the copy of a body should do to keep its request from running twice.
pub enum Guard<'a> {
    /// Nothing: the request is safe to repeat.
    None,
    /// Keep the client from resending it, where that changes nothing else.
    Unsafe,
    /// The same, and note in the attempt's trace when it is polled. The client is bare and follows
    /// no redirects, so it does not need the bytes in memory.
    Watch(&'a mut Option<Arc<Trace>>),
}

macro_rules! in_memory {
    ($([$($bounds:tt)*] $body:ty),*) => {$(
        impl<$($bounds)*> Repeat for $body {
            #[inline]
            fn share(&mut self, _: Guard<'_>) -> Option<Self> {
                Some(self.clone())
            }
        }
    )*};
}

in_memory!([D: Clone] Full<D>, [D] Empty<D>, [] String);

macro_rules! boxed {
    ($($body:ident),*) => {$(
        impl Repeat for $body<Bytes, BoxError> {
            fn share(&mut self, _: Guard<'_>) -> Option<Self> {
                let empty = || Self::new(Empty::new().map_err(Into::into));
                http_body::Body::is_end_stream(self).then(empty)
            }

            fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
                Some((Body::wrap(take(self)), Self::new))
            }
        }
    )*};
}

boxed!(BoxBody, UnsyncBoxBody);

impl Repeat for Body {
    #[inline]
    fn share(&mut self, guard: Guard<'_>) -> Option<Self> {
        match &self.0 {
            Kind::Memory(bytes) => Some(Self(Kind::Memory(bytes.share(guard)))),
            _ => None,
        }
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((take(self), |reader| Self(Kind::Replay(reader))))
    }
}

/// What is kept of a request's body for its later attempts.
///
/// It carries its functions, and does not ask for `B: RequestBody`: rustc cannot prove that bound
/// for a body with a boxed error when it checks whether an `async` block is `Send`.
pub enum KeptBody<B> {
    Nothing,
    Shared(B, fn(&mut B, Guard<'_>) -> Option<B>),
    Recorded(Box<Recorded<B>>),
}

pub struct Recorded<B> {
    recording: Recording,
    rebuild: Rebuild<B>,
    factory: Option<BodyFactory>,
}

impl<B: RequestBody> KeptBody<B> {
    /// Keeps `body` if it is in memory, and leaves the first attempt's copy in its place.
    #[inline(always)]
    pub fn share(body: &mut B, guard: Guard<'_>) -> Option<Self> {
        let first = body.share(guard)?;
        Some(Self::Shared(std::mem::replace(body, first), B::share))
    }

    /// Starts to record `body`, and leaves the first attempt's reader in its place.
    pub fn record(body: &mut B, charge: Charge, factory: Option<&BodyFactory>) -> Self {
        let Some((stream, rebuild)) = body.take_stream() else {
            return Self::Nothing;
        };
        let (recording, reader) = Recording::new(stream.into_source(), 1, charge);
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
        let remade = |why: &_| *why == StopReason::BodyTooLarge && self.has_factory();
        self.recording()?.obstacle().filter(|why| !remade(why))
    }

    pub fn recording(&self) -> Option<&Recording> {
        match self {
            Self::Recorded(recorded) => Some(&recorded.recording),
            _ => None,
        }
    }

    pub fn has_factory(&self) -> bool {
        matches!(self, Self::Recorded(recorded) if recorded.factory.is_some())
    }

    /// The stream for attempt `number`, or `None` for a body in memory, which is always at hand.
    pub fn claim(&mut self, number: u32, role: Role) -> Result<Option<B>, Halt> {
        let recorded = match self {
            Self::Nothing => return Err(StopReason::BodyTooLarge.into()),
            Self::Shared(..) => return Ok(None),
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
        Ok(Some((recorded.rebuild)(reader)))
    }

    /// A copy of a body in memory.
    pub fn copy(&mut self, guard: Guard<'_>) -> Option<B> {
        match self {
            Self::Shared(body, share) => share(body, guard),
            _ => None,
        }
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
