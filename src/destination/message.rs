//! What a request and a destination tell each other.

use std::time::{Duration, Instant};

use crate::report::StopReason;

/// The attempt that asks to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ask {
    First,
    Retry(Retry),
    Hedge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Retry {
    /// How many attempts its request has made, and when the first of them failed.
    pub attempts: u32,
    pub failing_since: Instant,
    /// How long its request waits for a destination that is down.
    pub ride_out: Duration,
    /// Whether its last attempt failed as in a restart.
    pub saw_restart: bool,
    /// While nobody gets an answer, it is saved until then.
    pub saved_until: Option<Instant>,
    /// The last good moment to send it, shortly before its deadline.
    pub latest: Option<Instant>,
    /// Whether the user chose its attempts or its backoff.
    pub has_own_schedule: bool,
    pub waits: Waits,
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
    /// It waits in line, for this reason. Ask again when woken, or after this long at the latest.
    Queued(StopReason, Duration),
    /// The destination has asked all requests to wait until then.
    Cooling(Instant),
    Refused(StopReason),
}

/// How an attempt ended, as far as its destination is concerned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ending {
    /// Whether it got an answer that is not a transient failure.
    pub healthy: bool,
    /// How many failed retries it makes good, as a resume that made progress.
    pub repays: u32,
    /// Its number, if it was a transient failure.
    pub failed: Option<u32>,
    /// Whether it failed as in a restart.
    pub saw_restart: bool,
    /// When it began, if that was noted.
    pub began: Option<Instant>,
    /// The wait that the server asked for, and whether that holds for all requests.
    pub hint: Duration,
    pub cools: bool,
}
