use std::fmt;

/// Why no further attempt was made. Its `Display` says what would change that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// An attempt succeeded.
    Succeeded,
    /// The failure is one that another try would not fix.
    Permanent,
    /// The request may have taken effect and is not known to be safe to repeat.
    Unsafe,
    /// `max_attempts` were made.
    AttemptsUsed,
    /// The next attempt could not start before the deadline.
    Deadline,
    /// `total_timeout` ran out, or would have before the next attempt.
    TotalTimeout,
    /// The server asked for a wait that does not fit the deadline.
    HintTooLong,
    /// The server asked not to be retried.
    ServerRefused,
    /// The destination's budget had no token.
    BudgetEmpty,
    /// The request body outgrew the replay limits.
    BodyTooLarge,
    /// The request body's source, or its factory, failed.
    BodyFailed,
    /// The `before_retry` hook failed or left an invalid request.
    HookFailed,
    /// The inner service's `poll_ready` failed.
    NotReady,
    /// Another of these layers, further in, has given up or is still retrying.
    InnerLayer,
    /// The response is a failure and carries no report, so what led to it is not known.
    Unreported,
}

impl StopReason {
    /// How a request that stopped for this reason ended.
    pub const fn outcome(self) -> Outcome {
        match self {
            Self::Succeeded => Outcome::Success,
            Self::Permanent | Self::Unsafe | Self::BodyFailed | Self::Unreported => Outcome::Failed,
            _ => Outcome::Exhausted,
        }
    }

    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        self.words().0
    }

    const fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Succeeded => ("succeeded", "an attempt succeeded"),
            Self::Permanent => (
                "permanent",
                "another try would not fix this failure; if it would, list it in `statuses` or \
                 `grpc_codes`, or add a classifier",
            ),
            Self::Unsafe => (
                "unsafe",
                "the request (a POST, say) may have taken effect, so it was not repeated; if a \
                 repeat is harmless, make its policy `idempotent`, or send an `Idempotency-Key` (a \
                 server or gateway must also `trust_keys`); a conditional write needs \
                 `Override::idempotent`",
            ),
            Self::AttemptsUsed => (
                "attempts_used",
                "every allowed attempt failed; raise `max_attempts` to try more often",
            ),
            Self::Deadline => (
                "deadline",
                "the next attempt could not start before the deadline; raise `deadline` or \
                 shorten the backoff",
            ),
            Self::TotalTimeout => (
                "total_timeout",
                "the request ran out of time; raise `total_timeout`, or set an `attempt_timeout` \
                 that leaves room for a retry",
            ),
            Self::HintTooLong => (
                "hint_too_long",
                "the server asked for a wait that does not fit the deadline; raise `deadline`, or \
                 send again after the report's hint",
            ),
            Self::ServerRefused => (
                "server_refused",
                "the server asked for no retries (with a header such as `x-should-retry: false`, or \
                 gRPC pushback); only the server can change that",
            ),
            Self::BudgetEmpty => (
                "budget_empty",
                "too many retries to this destination have failed, so its budget is empty; it \
                 refills as the destination recovers, or raise the `budget`'s `tokens` or `patience`",
            ),
            Self::BodyTooLarge => (
                "body_too_large",
                "the request body outgrew the replay memory and cannot be sent again; raise \
                 `replay_limit` or `with_replay_memory`, or give the `Override` a `body_factory`",
            ),
            Self::BodyFailed => (
                "body_failed",
                "the request body could not be read, so there is nothing whole to send; fix its \
                 source and send it anew",
            ),
            Self::HookFailed => (
                "hook_failed",
                "the `before_retry` hook failed; make it return a valid request to go on",
            ),
            Self::NotReady => (
                "not_ready",
                "the inner service failed in `poll_ready` and cannot be used again; build a new one",
            ),
            Self::InnerLayer => (
                "inner_layer",
                "a retry layer further in has already retried or refused to; change that layer's \
                 policy",
            ),
            Self::Unreported => (
                "unreported",
                "this response carries no report; it did not come through a retry layer, or its \
                 extensions were dropped since",
            ),
        }
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().1)
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// An attempt succeeded.
    Success,
    /// The failure was permanent, or the request unsafe to repeat.
    Failed,
    /// Another try might have worked, but a limit stood in the way.
    Exhausted,
}

impl Outcome {
    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failed => "failed",
            Self::Exhausted => "exhausted",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
