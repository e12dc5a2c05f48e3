use std::fmt;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use super::verdict::Verdict;

/// One line of a [`Report`](crate::Report).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// Its number, from 1.
    pub number: u32,
    /// Why it was made.
    pub role: Role,
    /// What came back.
    pub answer: Answer,
    /// How that was classified, or `None` if the attempt had not ended or was not seen.
    pub verdict: Option<Verdict>,
    /// How long it ran. `None` for a first attempt that nothing needed timed.
    pub duration: Option<Duration>,
    /// The wait that followed it: the backoff, and any time spent waiting for a token.
    pub wait: Option<Duration>,
    /// Its endpoint's place in the route's list, from 1.
    endpoint: Option<NonZeroU16>,
}

/// The names of a route's endpoints, in their order.
pub(crate) type EndpointNames = Arc<[Arc<str>]>;

impl Attempt {
    pub(crate) fn begun(number: u32, role: Role) -> Self {
        Self {
            number,
            role,
            answer: Answer::Unanswered,
            verdict: None,
            duration: None,
            wait: None,
            endpoint: None,
        }
    }

    /// This attempt with a result.
    pub(crate) fn ended(
        self,
        answer: Answer,
        verdict: Option<Verdict>,
        duration: Option<Duration>,
    ) -> Self {
        Self {
            answer,
            verdict,
            duration,
            ..self
        }
    }

    /// This attempt, at the endpoint with this index.
    pub(crate) fn at(mut self, index: Option<u16>) -> Self {
        self.endpoint = index.and_then(|index| NonZeroU16::new(index.wrapping_add(1)));
        self
    }

    pub(crate) fn endpoint_index(&self) -> Option<usize> {
        Some(usize::from(self.endpoint?.get() - 1))
    }

    pub(super) fn endpoint_in<'a>(&self, names: Option<&'a EndpointNames>) -> Option<&'a str> {
        Some(names?.get(self.endpoint_index()?)?)
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {}", self.number)?;
        if matches!(self.role, Role::Hedge | Role::Resume) {
            write!(f, " ({})", self.role.as_str())?;
        }
        write!(f, ": {}", self.answer)?;
        if let Some(verdict) = self.verdict {
            write!(f, ", {}", verdict.as_str())?;
        }
        if let Some(duration) = self.duration {
            write!(f, ", took {duration:.1?}")?;
        }
        if let Some(wait) = self.wait {
            write!(f, ", then waited {wait:.1?}")?;
        }
        Ok(())
    }
}

named_enum! {
    /// Why an attempt was made.
    Role {
        /// The caller asked for it.
        First = "first",
        /// The attempts before it failed.
        Retry = "retry",
        /// The attempt before it was slow.
        Hedge = "hedge",
        /// The response had been handed over, and its body ended early.
        Resume = "resume",
    }
}

/// What came back from an attempt. It holds no text from the request or the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// A response with this HTTP status.
    Status(u16),
    /// A response with this gRPC status code.
    Grpc(u8),
    /// An `Ok` from a plain service or a closure.
    Value,
    /// An error of this kind.
    Error(ErrorKind),
    /// Nothing: the attempt is still running, or lost to a hedge.
    Unanswered,
}

impl Answer {
    /// Whether a destination that is restarting fails in this way.
    pub(crate) fn is_like_restart(self) -> bool {
        use ErrorKind::{Connect, Dns, Refused, Reset, Tls};
        matches!(
            self,
            Self::Status(502..=504)
                | Self::Grpc(14)
                | Self::Error(Connect | Dns | Tls | Refused | Reset)
        )
    }

    /// Whether it says that the server is at fault or overloaded, whether or not it is retried.
    pub(crate) fn blames_server(self) -> bool {
        // UNKNOWN, RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
        matches!(
            self,
            Self::Status(429 | 500..) | Self::Grpc(2 | 8 | 13..=15)
        )
    }

    /// Whether it says that this server will not serve the request, and not that it is in trouble.
    pub(crate) fn is_refusal(self) -> bool {
        // NOT_FOUND, PERMISSION_DENIED, UNIMPLEMENTED and UNAUTHENTICATED.
        matches!(self, Self::Status(400..=428 | 430..=499) | Self::Grpc(5 | 7 | 12 | 16))
    }

    /// Whether the connection may be the cause, if this is a transient failure.
    pub(crate) fn may_blame_connection(self) -> bool {
        match self {
            // These are about the caller, and would be the same on any connection.
            Self::Status(401 | 409 | 429) => false,
            Self::Error(kind) => kind == ErrorKind::Refused || !kind.is_unsent(),
            _ => true,
        }
    }
}

/// A short label from a bounded set: `503`, `grpc_14`, `ok`, `timeout`.
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "{status}"),
            Self::Grpc(code) => write!(f, "grpc_{code}"),
            Self::Value => f.write_str("ok"),
            Self::Error(kind) => f.write_str(kind.as_str()),
            Self::Unanswered => f.write_str("unanswered"),
        }
    }
}

named_enum! {
    /// The kind of error that ended an attempt.
    ErrorKind {
        /// No connection could be made.
        Connect = "connect",
        /// The host's name did not resolve.
        Dns = "dns",
        /// The TLS handshake failed.
        Tls = "tls",
        /// The connection turned the request away unprocessed, as with `REFUSED_STREAM` or `GOAWAY`.
        Refused = "refused",
        /// A load shedder in the stack turned the request away.
        Overloaded = "overloaded",
        /// The connection or stream broke after the request may have been sent.
        Reset = "reset",
        /// A timeout, ours or the inner service's.
        Timeout = "timeout",
        /// The client could not use the request, such as its URL or its body.
        Request = "request",
        /// The response's body broke off, or could not be decoded.
        ResponseBody = "response_body",
        /// Anything else.
        Other = "other",
    }
}

impl ErrorKind {
    /// Whether the send that failed this way never reached the server's application.
    pub(crate) const fn is_unsent(self) -> bool {
        matches!(
            self,
            Self::Connect | Self::Dns | Self::Tls | Self::Refused | Self::Overloaded
        )
    }
}

/// The names of gRPC's status codes, by number.
pub(crate) const GRPC_CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];
