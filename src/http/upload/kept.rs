use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Empty, Full};

use super::body::{Body, Contents};
use super::replay::{Reader, Recording};
use crate::driver::Abort;
use crate::http::memory::Charge;
use crate::http::request::proof::Guard;
use crate::report::{BoxError, Role, StopReason};

/// Makes a body of the inner service's type from one attempt's view of a stream.
pub(crate) type Rebuild<B> = fn(Body) -> B;

pub(crate) type BodyFactory = Arc<dyn Fn() -> Result<Body, BoxError> + Send + Sync>;

/// A request body type that the layer can build again for each attempt.
///
/// It is implemented for `Full`, `Empty`, `String`, boxed bodies, [`Body`] and,
/// with their features, the bodies of axum, reqwest and tonic. It cannot be implemented outside this
/// crate. [`Retry`](crate::Retry) says what to do with any other body.
///
/// ```compile_fail,E0277
/// struct Mine;
/// impl tower_reprise::RequestBody for Mine {}
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request body that can be sent again",
    label = "this body cannot be rebuilt for a retry",
    note = "make the inner service take `tower_reprise::Body`, and send `request.map(tower_reprise::Body::wrap)`",
    note = "if another crate fixes the type, give the layer a function: `.clone_body(..)` or `.rebuild_body(..)`",
    note = "for the body type of axum, reqwest or tonic, turn on the tower-reprise feature of that name"
)]
#[allow(private_bounds, reason = "this seals the trait")]
pub trait RequestBody: Repeat {}

#[diagnostic::do_not_recommend]
impl<B: Repeat> RequestBody for B {}

/// The methods of [`RequestBody`]. It is not exported, which seals that trait.
pub(crate) trait Repeat: Sized {
    /// The same body again, if it is in memory.
    fn share(&mut self, guard: Guard<'_>) -> Option<Self>;

    /// Its bytes, if it is in memory and could also be sent as a stream.
    fn bytes(&mut self) -> Option<Bytes> {
        None
    }

    /// Whether an attempt's stream can be made to fail, when another takes its place.
    fn can_be_cut_off() -> bool {
        true
    }

    /// Takes out the body, to send it as a stream.
    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        None
    }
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

/// Implements [`Repeat`] for a boxed body, which hides whether it is in memory unless it is empty.
#[allow(unused_macros, reason = "the features decide whether it is used")]
macro_rules! boxed_body {
    ($body:ty) => {
        impl $crate::http::Repeat for $body {
            #[inline]
            fn share(&mut self, _: $crate::http::Guard<'_>) -> Option<Self> {
                http_body::Body::is_end_stream(self).then(Self::default)
            }

            fn take_stream(&mut self) -> Option<($crate::http::Body, $crate::http::Rebuild<Self>)> {
                Some(($crate::http::Body::wrap(std::mem::take(self)), Self::new))
            }
        }
    };
}

pub(crate) use boxed_body;

impl Repeat for Body {
    #[inline]
    fn share(&mut self, guard: Guard<'_>) -> Option<Self> {
        match (&self.0, &guard) {
            (Contents::Memory(bytes), Guard::Watch(_)) => {
                Some(Self::wrap(guard.stream(bytes.clone())))
            }
            (Contents::Memory(bytes), _) => Some(bytes.clone().into()),
            _ => None,
        }
    }

    fn bytes(&mut self) -> Option<Bytes> {
        match &self.0 {
            Contents::Memory(bytes) => Some(bytes.clone()),
            _ => None,
        }
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((take(self), |body| body))
    }
}

/// What is kept of a request's body for its later attempts.
///
/// It carries its functions, and does not ask for `B: RequestBody`: rustc cannot prove that bound
/// for a body with a boxed error when it checks whether an `async` block is `Send`.
pub(crate) enum KeptBody<B> {
    Nothing,
    Shared(B, fn(&mut B, Guard<'_>) -> Option<B>),
    Cloned(B, fn(&B) -> Option<B>),
    Empty(Rebuild<B>),
    Recorded(Box<Recorded<B>>),
}

pub(crate) struct Recorded<B> {
    recording: Recording,
    rebuild: Rebuild<B>,
    factory: Option<BodyFactory>,
    /// The body of the next attempt.
    claimed: Option<Reader>,
    can_be_cut_off: bool,
    /// Whether the last attempt to fail got a response, and so may go on uploading.
    was_answered: bool,
}

impl<B> KeptBody<B> {
    /// Starts to record a `stream` that was taken out of `body`, and puts the first attempt's reader there.
    pub(crate) fn record(
        body: &mut B,
        (stream, rebuild): (Body, Rebuild<B>),
        (charge, can_be_cut_off): (Charge, bool),
        factory: Option<BodyFactory>,
        watch: impl FnOnce(Body) -> Body,
    ) -> Self {
        let (recording, reader) = Recording::new(stream.into_source(), 1, charge);
        *body = rebuild(watch(Body(Contents::Replay(reader))));
        Self::Recorded(Box::new(Recorded {
            recording,
            rebuild,
            factory,
            claimed: None,
            can_be_cut_off,
            was_answered: false,
        }))
    }

    pub(crate) fn is_in_memory(&self) -> bool {
        !matches!(self, Self::Nothing | Self::Recorded(_))
    }

    /// Why the body cannot be sent again, if so.
    pub(crate) fn why_lost(&self) -> Option<StopReason> {
        if let Self::Nothing = self {
            return Some(StopReason::BodyUnavailable);
        }
        let remade = |why: &_| *why == StopReason::BodyTooLarge && self.has_factory();
        self.recording()?.why_lost().filter(|why| !remade(why))
    }

    pub(crate) fn recording(&self) -> Option<&Recording> {
        match self {
            Self::Recorded(recorded) => Some(&recorded.recording),
            _ => None,
        }
    }

    /// Notes that attempt `number` has failed, with a response or without.
    pub(crate) fn demote(&mut self, number: u32, was_answered: bool) {
        if let Self::Recorded(recorded) = self {
            recorded.was_answered = was_answered;
            recorded.recording.demote(number);
        }
    }

    /// The recording, if the uploads that read from it can be cut off.
    pub(crate) fn uploads_to_cut(&self) -> Option<&Recording> {
        (self.recording())
            .filter(|_| matches!(self, Self::Recorded(recorded) if recorded.can_be_cut_off))
    }

    /// Whether two attempts can send it at once.
    pub(crate) fn may_overlap(&self) -> bool {
        self.is_in_memory() || (self.uploads_to_cut().is_some() && !self.has_factory())
    }

    fn has_factory(&self) -> bool {
        matches!(self, Self::Recorded(recorded) if recorded.factory.is_some())
    }

    /// Secures the body for attempt `number`. One in memory is always at hand.
    pub(crate) fn claim(&mut self, number: u32, role: Role) -> Result<(), Abort> {
        let recorded = match self {
            Self::Nothing => return Err((StopReason::BodyUnavailable, None)),
            Self::Recorded(recorded) => &mut **recorded,
            _ => return Ok(()),
        };
        if !recorded.can_be_cut_off
            && recorded.was_answered
            && recorded.recording.has_failed_readers()
        {
            return Err((StopReason::BodyUnavailable, None));
        }
        let replayed = recorded.recording.replay(number, role == Role::Hedge);
        let reader = match (replayed, &recorded.factory) {
            (Err(StopReason::BodyTooLarge), Some(factory)) => {
                let body = factory().map_err(|error| (StopReason::BodyFailed, Some(error)))?;
                recorded.recording.restart(body.into_source(), number)
            }
            (replayed, _) => replayed.map_err(|reason| (reason, None))?,
        };
        recorded.claimed = Some(reader);
        Ok(())
    }

    /// The body that was secured. A stream goes through `watch`.
    pub(crate) fn take_claimed(
        &mut self,
        guard: Guard<'_>,
        watch: impl FnOnce(Body) -> Body,
    ) -> Option<B> {
        match self {
            Self::Nothing => None,
            Self::Shared(body, share) => share(body, guard),
            Self::Cloned(body, clone) => clone(body),
            Self::Empty(rebuild) => Some(rebuild(Body::empty())),
            Self::Recorded(recorded) => {
                let body = Body(Contents::Replay(recorded.claimed.take()?));
                Some((recorded.rebuild)(watch(body)))
            }
        }
    }

    pub(crate) fn drop_claimed(&mut self) {
        if let Self::Recorded(recorded) = self {
            recorded.claimed = None;
        }
    }

    /// Lets go of a recording. Only the upload of `winner` goes on.
    #[inline]
    pub(crate) fn release(&mut self, winner: Option<u32>) {
        if let Self::Recorded(recorded) = self {
            winner.inspect(|winner| recorded.recording.commit(*winner));
            *self = Self::Nothing;
        }
    }
}
