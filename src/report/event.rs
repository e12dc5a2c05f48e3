use std::time::Duration;

use super::attempt::{Answer, Attempt, EndpointNames};
use super::request::Report;

/// Something that happened to a request. It holds no path, query, header or body.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    /// The name of the request's route.
    pub route: &'a str,
    /// What happened.
    pub kind: EventKind<'a>,
    pub(crate) target: Target<'a>,
    pub(crate) endpoints: Option<&'a EndpointNames>,
}

impl<'a> Event<'a> {
    /// The HTTP method, or `_OTHER` for one that no standard names. `None` when the request has
    /// succeeded at once, and for an event that concerns no one request.
    pub fn method(&self) -> Option<&'a str> {
        self.target.0
    }

    /// The host, without port or credentials. `None` like [`method`](Self::method), and when the
    /// URI has none.
    pub fn host(&self) -> Option<&'a str> {
        self.target.1
    }

    /// The host and port of the endpoint that the event concerns, if the route has
    /// [`Endpoints`](crate::Endpoints). For a report, that is its decisive attempt's.
    pub fn endpoint(&self) -> Option<&'a str> {
        use EventKind::*;
        let attempt = match self.kind {
            Resent { attempt, .. } | AttemptEnded(attempt) => attempt,
            Retrying { attempt, .. } | Resumed { attempt, .. } => attempt,
            Finished(report) | BodyFailed(report) => report.decisive()?,
            EndpointAvoided(name) | EndpointBack(name) => return Some(name),
            EndpointSkipped { endpoint, .. } => return Some(endpoint),
            Queued | Dequeued | Cancelled | DestinationDown(_) | DestinationUp(_) => return None,
        };
        attempt.endpoint_in(self.endpoints)
    }
}

partial_debug!(Event<'a>, |event| route: event.route, kind: event.kind);

/// The steps of a request. A first-try success has just `AttemptEnded` and `Finished`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum EventKind<'a> {
    /// A retry, a hedge or a resume was sent.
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
    /// An attempt began to wait in its destination's line.
    Queued,
    /// It stopped waiting, because its turn had come or it gave up.
    Dequeued,
    /// The request has its result. The events of a response's body come after this one.
    Finished(&'a Report),
    /// A body that ended early goes on.
    Resumed {
        /// The attempt that continues it.
        attempt: &'a Attempt,
        /// How many of its bytes had been delivered.
        delivered: u64,
    },
    /// A response's body has failed for good.
    BodyFailed(&'a Report),
    /// The destination of this name, as a [snapshot](crate::RoutesHandle::snapshot) gives it, has failed
    /// for a second or more and has answered nobody.
    DestinationDown(&'a str),
    /// It has answered again.
    DestinationUp(&'a str),
    /// First attempts now avoid this endpoint, because it fails or hangs.
    EndpointAvoided(&'a str),
    /// It has answered, and gets its share again.
    EndpointBack(&'a str),
    /// A request cannot go to this endpoint as it is. This comes before its first attempt, and once
    /// for each endpoint and cause.
    EndpointSkipped {
        /// Its host and port.
        endpoint: &'a str,
        /// What stands in the way. It may name a header or a query parameter, and holds no value.
        cause: &'a str,
    },
    /// The caller dropped the request after its first attempt had failed or been hedged.
    Cancelled,
}

/// What events may say of a request: its method and its host.
pub(crate) type Target<'a> = (Option<&'a str>, Option<&'a str>);

/// What an observer wants to know of a first-try success.
#[derive(Clone, Copy)]
pub(crate) struct Interest {
    /// Whether it wants to hear of one now.
    pub is_on: fn() -> bool,
    /// Whether it always wants the duration, which costs a clock read.
    pub is_timed: bool,
}

impl Interest {
    pub(crate) const TIMED: Self = Self::always(true);

    pub(crate) const fn always(is_timed: bool) -> Self {
        let is_on = || true;
        Self { is_on, is_timed }
    }

    /// The interest that covers both.
    pub(crate) fn and(self, other: Self) -> Self {
        Self::always(self.is_timed || other.is_timed)
    }
}

/// A listener on one route: the user's closure, tracing or metrics.
pub(crate) trait Observer: Send + Sync {
    /// For a `Resent` event, it may return a context for that attempt.
    fn observe(&self, event: &Event<'_>) -> Option<Scoped>;

    fn interest(&self) -> Interest {
        Interest::TIMED
    }
}

/// A context, such as a span, that one attempt runs in.
pub(crate) trait Scope: Send + Sync {
    fn enter(&self, work: &mut dyn FnMut());

    fn end(&self, attempt: &Attempt);
}

pub(crate) type Scoped = Box<dyn Scope>;

impl<F: Fn(&Event<'_>) + Send + Sync> Observer for F {
    /// While the thread is unwinding, a second panic would abort the process.
    fn observe(&self, event: &Event<'_>) -> Option<Scoped> {
        if !std::thread::panicking() {
            self(event);
        }
        None
    }
}
