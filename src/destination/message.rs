//! What a request and a destination tell each other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::key::Key;
use crate::report::StopReason;

/// One of a route's endpoints. A route that has none has the default place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// It stays the same when the route's list changes.
    pub key: Key,
    /// Its position in the list, which a report names it by.
    pub index: Option<u16>,
    /// Zero for the replicas or the request's own host, and then a number for each fallback.
    pub service: u16,
}

/// The attempt that asks to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ask {
    pub kind: AskKind,
    /// How many attempts its request has made at this destination, and when the first and the last failed.
    pub attempts: u32,
    pub failing_since: Instant,
    pub failed_at: Instant,
    /// How long its request waits for a destination that is down.
    pub ride_out: Duration,
    /// Whether its last attempt failed as in a restart.
    pub saw_restart: bool,
    /// While nobody gets an answer, it is saved until then.
    pub saved_until: Option<Instant>,
    /// The last good moment to send it, shortly before its deadline.
    pub latest: Option<Instant>,
    /// Whether its policy has a `cooldown`.
    pub shares_pace: bool,
    pub waits: Waits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AskKind {
    First,
    /// A retry after a failure that was not the destination's. Like a first attempt, it needs no token.
    Free,
    /// A retry after the destination failed.
    Retry,
    /// A retry after a rate limit.
    Throttled,
    Hedge,
}

impl AskKind {
    /// Whether only a cooldown can make it wait.
    pub(super) fn is_free(self) -> bool {
        matches!(self, Self::First | Self::Free)
    }
}

/// How long a retry is willing to wait for its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waits {
    AsBudgeted,
    /// The server's hint has invited it.
    UntilDeadline,
    /// Its policy limits neither attempts nor time.
    Forever,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Granted,
    /// It waits in line, for this reason. Ask again when woken, or at this time at the latest.
    Queued(StopReason, Instant),
    Refused(StopReason),
}

/// How an attempt ended, as far as its destination is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ending {
    pub sign: Sign,
    /// When it began, if that was noted.
    pub began: Option<Instant>,
    /// Its number among its request's attempts at this destination.
    pub number: u32,
    /// The wait that the server asked for, if other requests could wait that long too.
    pub hint: Duration,
    /// How many failed retries it makes good, as a resume that made progress.
    pub repays: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    Succeeded,
    /// An answer such as a 404 or a conflict: the request failed, and the destination is well.
    Refused,
    /// An answer such as a 500 that the policy does not retry. Another endpoint may do better.
    Faulty,
    /// A transient failure. `harm` is what it does to a request that meets it.
    Failed {
        like_restart: bool,
        harm: Harm,
    },
    Throttled,
    /// A later attempt at another endpoint has succeeded first.
    Overtaken,
    /// It says nothing of the destination.
    Nothing,
}

/// What a failure costs the request that meets it, from the least to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Harm {
    /// Nothing much: any request goes on elsewhere.
    #[default]
    None,
    /// A request that is unsafe to repeat is lost.
    Applied,
    /// Any request is held up or lost.
    Hangs,
}

/// What a destination is called in events and snapshots.
#[derive(Clone)]
pub(crate) struct Label {
    pub name: Arc<str>,
    pub has_tenant: bool,
}

/// What a snapshot shows of a destination.
pub(crate) struct Summary {
    pub label: Label,
    pub down_since: Option<Instant>,
    pub failing_since: Option<Instant>,
    /// Since when it has had a pace, and the sends a second.
    pub pace: Option<(Instant, f64)>,
    pub tokens: f64,
    pub waiters: usize,
}

impl Ending {
    pub(crate) fn new(sign: Sign, began: Option<Instant>) -> Self {
        Self {
            sign,
            began,
            number: 1,
            hint: Duration::ZERO,
            repays: 0,
        }
    }
}
