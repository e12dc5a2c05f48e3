use std::fmt;

named_enum! {
    /// Why no further attempt was made. A [`Report`](crate::Report)'s message also says what would change that.
    StopReason {
        /// An attempt succeeded.
        Succeeded = "succeeded",
        /// The failure is one that another try would not fix.
        Permanent = "permanent",
        /// The request may have taken effect and is not known to be safe to repeat.
        Unsafe = "unsafe",
        /// `max_attempts` were made.
        AttemptsUsed = "attempts_used",
        /// The next attempt could not start before the deadline.
        Deadline = "deadline",
        /// `total_timeout` ran out, or would have before the next attempt.
        TotalTimeout = "total_timeout",
        /// The caller's own limit, from `Override::until`, ran out or would have before the next attempt.
        CallerDeadline = "caller_deadline",
        /// The server asked for a wait that does not fit the deadline.
        HintTooLong = "hint_too_long",
        /// The server asked not to be retried.
        ServerRefused = "server_refused",
        /// Failed retries or hedges have used up the destination's tokens.
        BudgetEmpty = "budget_empty",
        /// The destination gave nobody a healthy answer for as long as the request could wait.
        DestinationDown = "destination_down",
        /// The budget's `max_waiters` were already waiting for the destination.
        TooManyWaiting = "too_many_waiting",
        /// The request body outgrew the replay limits.
        BodyTooLarge = "body_too_large",
        /// The request body could not be cloned, or an attempt that cannot be cut off is still sending it.
        BodyUnavailable = "body_unavailable",
        /// The request body's source, or its factory, failed.
        BodyFailed = "body_failed",
        /// The `before_retry` hook failed or left an invalid request.
        HookFailed = "hook_failed",
        /// The inner service's `poll_ready` failed.
        NotReady = "not_ready",
        /// Another of these layers, further in, has given up or is still retrying.
        InnerLayer = "inner_layer",
        /// The route has endpoints, and the layer is one that cannot choose a host.
        EndpointsUnusable = "endpoints_unusable",
        /// The response's body broke off or stalled, and it is not one that can be resumed.
        NotResumable = "not_resumable",
        /// The answer to a resume was of another version of the resource.
        Changed = "changed",
        /// The answer to a resume did not hold the missing bytes.
        BadRange = "bad_range",
        /// The response is a failure and carries no report, so what led to it is not known.
        Unreported = "unreported",
    }
}

impl StopReason {
    /// How a request that stopped for this reason ended.
    pub const fn outcome(self) -> Outcome {
        match self {
            Self::Succeeded => Outcome::Success,
            Self::Permanent | Self::Unsafe | Self::BodyFailed | Self::Unreported => Outcome::Failed,
            Self::NotResumable | Self::Changed | Self::BadRange | Self::EndpointsUnusable => {
                Outcome::Failed
            }
            _ => Outcome::Exhausted,
        }
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Succeeded => "an attempt succeeded",
            Self::Permanent => "another try would not fix this failure",
            Self::Unsafe => "the request may have taken effect, so it was not repeated",
            Self::AttemptsUsed => "every allowed attempt failed; raise `max_attempts` to try more often",
            Self::Deadline => "the next attempt could not start before the deadline; raise `deadline` or \
                 shorten the backoff",
            Self::TotalTimeout => "the request ran out of time; raise `total_timeout`, or set an `attempt_timeout` \
                 that leaves room for a retry",
            Self::CallerDeadline => "the caller's time ran out, or left none for another attempt",
            Self::HintTooLong => "the server asked for a wait that does not fit the deadline; raise `deadline`, or \
                 send again after the report's hint",
            Self::ServerRefused => "the server asked for no retries (with a header such as `x-should-retry: false`, or \
                 gRPC pushback); only the server can change that",
            Self::BudgetEmpty => "failed retries or hedges have emptied this destination's budget; it refills as \
                 the destination answers, or raise the `budget`'s `per_answer` or `patience`",
            Self::DestinationDown => "the destination has given no request a healthy answer for as long as this one \
                 could wait; retries resume when it does, or raise `ride_out` and any `deadline` (after a \
                 failure such as a 500, the `budget`'s `patience`)",
            Self::TooManyWaiting => "too many retries are already waiting for this destination; raise the `budget`'s \
                 `max_waiters`",
            Self::BodyTooLarge => "the request body outgrew the replay memory and cannot be sent again; raise \
                 `replay_limit` or `with_replay_memory`, or give the `Override` a `body_factory`",
            Self::BodyUnavailable => "the request body could not be cloned, or was still being sent and has an error \
                 type that cannot end that; send a `tower_reprise::Body`, or use `rebuild_body`",
            Self::BodyFailed => "the request body could not be read, so there is nothing whole to send; fix its \
                 source and send it anew",
            Self::HookFailed => "the `before_retry` hook failed; make it return a valid request to go on",
            Self::NotReady => "the inner service failed in `poll_ready` and cannot be used again; build a new one",
            Self::InnerLayer => "a retry layer further in has already retried or refused to; change that layer's \
                 policy, or turn off `inner_layer_decides`",
            Self::EndpointsUnusable => "this request's route has `replicas` or `fallbacks`, which a retry layer around \
                 handlers or a tonic `Channel` cannot use; remove them, or put them on a layer around a hyper or \
                 reqwest client",
            Self::NotResumable => "the response's body ended early and cannot be resumed; that needs a layer that is \
                 `resuming`, a GET, a `Content-Length` and a strong `ETag` or an old `Last-Modified`",
            Self::Changed => "the resource changed while it was being read, or its redirect did; request it anew",
            Self::BadRange => "the server answered a resume with the wrong range or encoding; request the resource \
                 anew",
            Self::Unreported => "this response carries no report; it did not come through a retry layer, or its \
                 extensions were dropped since",
        })
    }
}

/// What kind of request a report is of, which decides what advice can help it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    #[default]
    Http,
    Grpc,
    Plain,
}

named_enum! {
    /// How a request ended.
    Outcome {
        /// An attempt succeeded.
        Success = "success",
        /// The failure was permanent, or the request unsafe to repeat.
        Failed = "failed",
        /// Another try might have worked, but a limit stood in the way.
        Exhausted = "exhausted",
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
