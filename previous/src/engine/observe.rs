use std::fmt;
use std::time::Duration;

use super::{Answer, Attempt, Report};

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
        self.target?.method()
    }

    /// The host, without port or credentials. `None` like [`method`](Self::method), and when the
    /// URI has none.
    pub fn host(&self) -> Option<&'a str> {
        self.target?.host()
    }
}

impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("route", &self.route)
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}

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
    /// A backoff began. The retry still needs a token when it ends.
    Retrying {
        /// The attempt that failed.
        attempt: &'a Attempt,
        /// How long the backoff is.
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

/// What may be told of a request. It is worked out only for an observer that asks.
pub trait Describe: Sync {
    fn method(&self) -> Option<&str>;

    fn host(&self) -> Option<&str>;
}

pub type Target<'a> = Option<&'a dyn Describe>;

/// What an observer wants to know of a first-try success.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    /// Nothing, unless the `trace` level is on.
    WhenTracing,
    /// That it happened.
    #[cfg_attr(not(feature = "metrics"), allow(dead_code))]
    Counted,
    /// How long it took, too, which costs a clock read.
    Timed,
}

/// A listener on one route: the user's closure, tracing or metrics.
pub trait Observer: Send + Sync {
    fn observe(&self, event: &Event<'_>);

    fn interest(&self) -> Interest {
        Interest::Timed
    }

    /// A context for the attempt that this `Resent` event announces.
    fn scope(&self, _resent: &Event<'_>) -> Option<Box<dyn Scope>> {
        None
    }
}

/// A context, such as a span, that one attempt runs in.
pub trait Scope: Send + Sync {
    fn enter(&self, work: &mut dyn FnMut());

    fn end(&self, attempt: &Attempt);
}

/// Runs `work` in `scope`. `None` only if the scope fails to run it.
pub fn within<T>(scope: Option<&dyn Scope>, work: impl FnOnce() -> T) -> Option<T> {
    let Some(scope) = scope else {
        return Some(work());
    };
    let (mut work, mut result) = (Some(work), None);
    scope.enter(&mut || result = work.take().map(|work| work()));
    result
}

impl<F: Fn(&Event<'_>) + Send + Sync> Observer for F {
    fn observe(&self, event: &Event<'_>) {
        self(event);
    }
}
