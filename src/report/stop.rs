use std::fmt;

/// Declares [`StopReason`], whose messages are also the documentation of its variants.
macro_rules! stop_reasons {
    ($($variant:ident = $name:literal: $message:literal,)*) => {
        named_enum! {
            /// Why no further attempt was made. Each reason prints as the text that describes it here.
            StopReason { $(#[doc = $message] $variant = $name,)* }
        }

        impl fmt::Display for StopReason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $message,)* })
            }
        }
    };
}

stop_reasons! {
    Succeeded = "succeeded":
        "an attempt succeeded",
    Permanent = "permanent":
        "another try would not fix this failure",
    Unsafe = "unsafe":
        "the request may have taken effect, so it was not repeated",
    AttemptsUsed = "attempts_used":
        "every allowed attempt failed; raise `max_attempts` to try more often",
    Deadline = "deadline":
        "the next attempt could not start before the deadline; raise `deadline` or \
         shorten the backoff",
    TotalTimeout = "total_timeout":
        "the request ran out of time; raise `total_timeout`, or set an `attempt_timeout` \
         that leaves room for a retry",
    CallerDeadline = "caller_deadline":
        "the caller's time ran out, or left none for another attempt",
    HintTooLong = "hint_too_long":
        "the server asked for a wait that does not fit the deadline; raise `deadline`, or \
         send again after the report's hint",
    ServerRefused = "server_refused":
        "the server asked for no retries (with a header such as `x-should-retry: false`, or \
         gRPC pushback); only the server can change that",
    BudgetEmpty = "budget_empty":
        "failed retries or hedges have emptied this destination's budget; it refills as \
         the destination answers, or raise the `budget`'s `per_answer` or `patience`",
    DestinationDown = "destination_down":
        "the destination has given no request a healthy answer for as long as this one \
         could wait; retries resume when it does, or raise `ride_out` and any `deadline` (after a \
         failure such as a 500, the `budget`'s `patience`)",
    RateLimited = "rate_limited":
        "the destination's rate limit left no turn for a retry before the deadline; raise `deadline`, \
         and for a batch turn on `cooldown`",
    FailedFast = "failed_fast":
        "the destination has been down for longer than `ride_out`, so `fail_fast` did not send the \
         request; a probe goes each second, and requests flow again once one is answered",
    Paused = "paused":
        "retries have been paused through the layer's handle; they go on after its `resume`",
    TooManyWaiting = "too_many_waiting":
        "too many retries are already waiting for this destination; raise the `budget`'s \
         `max_waiters`",
    BodyTooLarge = "body_too_large":
        "the request body outgrew the replay memory and cannot be sent again; raise \
         `replay_limit` or `with_replay_memory`, or give the `Override` a `body_factory`",
    BodyUnavailable = "body_unavailable":
        "the request body could not be cloned, or was still being sent and has an error \
         type that cannot end that; send a `tower_reprise::Body`, or use `rebuild_body`",
    BodyFailed = "body_failed":
        "the request body could not be read, so there is nothing whole to send; fix its \
         source and send it anew",
    HookFailed = "hook_failed":
        "the `before_retry` hook failed; make it return a valid request to go on",
    NotReady = "not_ready":
        "the inner service failed in `poll_ready` and cannot be used again; build a new one",
    InnerLayer = "inner_layer":
        "a retry layer further in has already retried or refused to; change that layer's \
         policy, or turn off `inner_layer_decides`",
    EndpointsUnusable = "endpoints_unusable":
        "this request's route has `replicas` or `fallbacks`, which a retry layer around \
         handlers or a tonic `Channel` cannot use; they need a hyper or reqwest client, and `dns` needs one \
         that was built with `RetryLayer::hyper` or `RetryLayer::reqwest`",
    Unsendable = "unsendable":
        "the request's URL or headers cannot be used, by the client or at its route's endpoints",
    NotResumable = "not_resumable":
        "the response's body ended early and cannot be resumed; that needs a layer that is \
         `resuming`, a GET, a body that the client has not decoded, and a strong `ETag` or an old \
         `Last-Modified` of a file that was not written just now",
    Changed = "changed":
        "the resource changed while it was being read, or a redirect may have led elsewhere and its \
         `ETag` is not unique; request it anew",
    BadRange = "bad_range":
        "the server answered a resume with the wrong range or encoding; request the resource \
         anew",
    Unreported = "unreported":
        "this response carries no report; it did not come through a retry layer, or its \
         extensions were dropped since",
}

impl StopReason {
    /// How a request that stopped for this reason ended.
    pub const fn outcome(self) -> Outcome {
        match self {
            Self::Succeeded => Outcome::Success,
            Self::Permanent
            | Self::Unsafe
            | Self::Unsendable
            | Self::BodyFailed
            | Self::Unreported => Outcome::Failed,
            Self::NotResumable | Self::Changed | Self::BadRange | Self::EndpointsUnusable => {
                Outcome::Failed
            }
            _ => Outcome::Exhausted,
        }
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
