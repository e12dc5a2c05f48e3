//! What the driver and the machine tell each other.

use std::time::{Duration, Instant};

use crate::report::{Answer, Attempt, Cause, ErrorKind, Protocol, Role, StopReason, Verdict};

/// What the driver must do now. Each names the method that tells the machine how it went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Nothing, until an attempt ends or the machine's `wakeup` comes.
    Sleep,
    /// Let other tasks run. This is a wait of zero, which needs no timer.
    Yield,
    /// Drop this attempt, whose time is up: `on_result`.
    TimeOut(u32),
    /// Give back whatever was secured for the next attempt.
    CallOff,
    /// All attempts have failed: `decide`.
    Decide,
    /// Run the user's hook, which is shown this attempt: `on_edited`.
    Edit(Attempt),
    /// Ask the destination whether the next attempt may start: `on_admission`.
    Admit,
    /// Secure the body for the attempt with this number, and go on as for `Send`.
    Claim(u32, Role),
    /// Wait for the inner service to be ready, and call it: `sending`, then `on_sent`.
    Send,
    Stop(StopReason),
}

/// What the protocol knows of the request as it stands.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Facts {
    /// Its deadline, which may differ from its policy's.
    pub deadline: Option<Duration>,
    /// The caller's hard limit.
    pub until: Option<Instant>,
    pub protocol: Protocol,
    /// Whether it may be sent again after it possibly took effect.
    pub repeatable: bool,
    pub hedgeable: bool,
    /// Why it cannot be sent again, such as a body that is lost.
    pub cannot_resend: Option<StopReason>,
    /// Whether only its `Idempotency-Key` makes it repeatable.
    pub is_keyed: bool,
    /// Whether its upload may take so long that the time of its answer says nothing of the endpoint.
    pub uploads: bool,
    /// Whether its client follows the addresses of its name.
    pub may_move: bool,
}

/// The result of one attempt, without its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Classified {
    pub verdict: Verdict,
    pub answer: Answer,
    /// Whether the destination has shown that it is well, and whether it has asked for fewer requests.
    pub healthy: bool,
    pub throttled: bool,
    /// Whether the caller would get a response, as opposed to an error.
    pub is_response: bool,
    /// The least wait that the server asked for, or zero.
    pub hint: Duration,
    /// Whether the server asked for no retry.
    pub refused: bool,
    /// The verdict at another endpoint, if the failure is permanent only at this one.
    pub elsewhere: Option<Verdict>,
    /// Whether a retry layer inside the attempt has given up.
    pub inner_decided: bool,
    /// Whether one is still retrying.
    pub inner_is_retrying: bool,
    /// Whether our own timeout cut the attempt off.
    pub cut_off: bool,
}

impl Classified {
    /// Something that the destination said.
    #[inline]
    pub(crate) const fn answered(verdict: Verdict, answer: Answer) -> Self {
        let (verdict, hint, cause) = verdict.split();
        let throttled = verdict.is_transient()
            && (matches!(cause, Cause::RateLimit)
                || matches!(answer, Answer::Status(429) | Answer::Grpc(8))
                || (matches!(answer, Answer::Status(403)) && !hint.is_zero()));
        // A stale login and a conflict are the request's own trouble.
        let is_own =
            matches!(cause, Cause::Conflict) || matches!(answer, Answer::Status(401 | 409));
        Self {
            verdict,
            answer,
            healthy: !verdict.is_transient() || (is_own && !throttled),
            throttled,
            is_response: false,
            hint,
            refused: false,
            elsewhere: if matches!(cause, Cause::Elsewhere) {
                Some(Verdict::NotApplied)
            } else {
                None
            },
            inner_decided: false,
            inner_is_retrying: false,
            cut_off: false,
        }
    }

    /// A transient error.
    pub(crate) const fn failed(kind: ErrorKind) -> Self {
        Self::error(Verdict::Transient, kind)
    }

    /// This error, as the failure of a body whose head had come.
    pub(crate) fn of_body(self) -> Self {
        let verdict = match self.verdict.is_transient() {
            true => Verdict::Transient,
            false => Verdict::Permanent,
        };
        match self.answer {
            Answer::Error(ErrorKind::Timeout) => Self::error(verdict, ErrorKind::Timeout),
            _ => Self::error(verdict, ErrorKind::ResponseBody),
        }
    }

    /// An error, which says nothing good of the destination.
    pub(crate) const fn error(verdict: Verdict, kind: ErrorKind) -> Self {
        Self {
            healthy: false,
            ..Self::answered(verdict, Answer::Error(kind))
        }
    }
}

/// Why the body of a response that was handed over needs another attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shortfall {
    /// It broke off or stalled.
    Broke(Classified),
    /// It was only a part of what was asked for, and that part came whole.
    Part,
    /// It cannot be used, and its destination would send the same again.
    Unusable(StopReason),
}

/// The attempt that is about to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sending {
    pub attempt: Attempt,
    /// What the attempt that led to it came to. `None` for the first.
    pub cause: Option<Answer>,
    /// Time since the request began.
    pub elapsed: Duration,
    /// Whether no other attempt is running, and none can follow.
    pub is_final: bool,
}
