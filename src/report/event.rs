use std::time::Duration;

use super::attempt::{Answer, Attempt};
use super::request::Report;

/// Something that happened to a request. It holds no path, query, header or body.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    /// The name of the request's route.
    pub route: &'a str,
    /// What happened.
    pub kind: EventKind<'a>,
    pub(crate) target: Target<'a>,
}

impl<'a> Event<'a> {
    /// The HTTP method, or `_OTHER` for one that no standard names. `None` when the request has
    /// not been kept or has succeeded at once.
    pub fn method(&self) -> Option<&'a str> {
        self.target.0
    }

    /// The host, without port or credentials. `None` like [`method`](Self::method), and when the
    /// URI has none.
    pub fn host(&self) -> Option<&'a str> {
        self.target.1
    }
}

partial_debug!(Event<'a>, |event| route: event.route, kind: event.kind);

/// The steps of a request. A first-try success has just `AttemptEnded` and `Finished`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum EventKind<'a> {
    /// A retry or a hedge was sent.
    Resent {
        /// The new attempt.
        attempt: &'a Attempt,
        /// What the attempt before it came to.
        cause: Answer,
    },
    /// An attempt ended, or was dropped because another had won.
    AttemptEnded(&'a Attempt),
    /// A wait for a retry began. The retry still needs a token when it ends.
    Retrying {
        /// The attempt that failed.
        attempt: &'a Attempt,
        /// How long the wait is.
        delay: Duration,
    },
    /// A retry began to wait for a token.
    Queued,
    /// It stopped waiting, with or without one.
    Dequeued,
    /// The request is over.
    Finished(&'a Report),
    /// The caller dropped the request after its first attempt had failed or been hedged.
    Cancelled,
}

/// What events may say of a request: its method and its host.
pub(crate) type Target<'a> = (Option<&'a str>, Option<&'a str>);

/// What an observer wants to know of a first-try success.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "which variants are made depends on the features")]
pub(crate) enum Interest {
    None,
    /// Everything, but only while this function returns true.
    While(fn() -> bool),
    /// That it happened.
    Counted,
    /// How long it took, too, which costs a clock read.
    Timed,
}

impl Interest {
    /// The interest that covers both.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, either) | (either, Self::None) => either,
            (Self::Counted, Self::While(_)) | (Self::While(_), Self::Counted) => Self::Counted,
            _ => Self::Timed,
        }
    }

    #[inline]
    pub(crate) fn is_on(self) -> bool {
        match self {
            Self::None => false,
            Self::While(is_on) => is_on(),
            Self::Counted | Self::Timed => true,
        }
    }
}

/// A listener on one route: the user's closure, tracing or metrics.
pub(crate) trait Observer: Send + Sync {
    fn observe(&self, event: &Event<'_>);

    fn interest(&self) -> Interest {
        Interest::Timed
    }

    /// A context for the attempt that this `Resent` event announces.
    fn scope(&self, _resent: &Event<'_>) -> Option<Scoped> {
        None
    }
}

/// A context, such as a span, that one attempt runs in.
pub(crate) trait Scope: Send + Sync {
    fn enter(&self, work: &mut dyn FnMut());

    fn end(&self, attempt: &Attempt);
}

pub(crate) type Scoped = Box<dyn Scope>;

impl<F: Fn(&Event<'_>) + Send + Sync> Observer for F {
    fn observe(&self, event: &Event<'_>) {
        self(event);
    }
}
