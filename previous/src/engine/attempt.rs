use std::fmt;
use std::time::Duration;

use crate::schedule::Verdict;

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
}

impl Attempt {
    pub(crate) fn begun(number: u32, role: Role) -> Self {
        Self {
            number,
            role,
            answer: Answer::Unanswered,
            verdict: None,
            duration: None,
            wait: None,
        }
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {}", self.number)?;
        if self.role == Role::Hedge {
            f.write_str(" (hedge)")?;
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

/// Why an attempt was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The caller asked for it.
    First,
    /// The attempts before it failed.
    Retry,
    /// The attempt before it was slow.
    Hedge,
}

impl Role {
    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::First => "first",
            Self::Retry => "retry",
            Self::Hedge => "hedge",
        }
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

/// The kind of error that ended an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No connection could be made.
    Connect,
    /// The host's name did not resolve.
    Dns,
    /// The TLS handshake failed.
    Tls,
    /// The connection turned the request away unprocessed, as with `REFUSED_STREAM` or `GOAWAY`.
    Refused,
    /// A load shedder in the stack turned the request away.
    Overloaded,
    /// The connection or stream broke after the request may have been sent.
    Reset,
    /// A timeout, ours or the inner service's.
    Timeout,
    /// The client could not use the request, such as its URL or its body.
    Request,
    /// The response's body broke off, or could not be decoded.
    ResponseBody,
    /// Anything else.
    Other,
}

impl ErrorKind {
    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Dns => "dns",
            Self::Tls => "tls",
            Self::Refused => "refused",
            Self::Overloaded => "overloaded",
            Self::Reset => "reset",
            Self::Timeout => "timeout",
            Self::Request => "request",
            Self::ResponseBody => "response_body",
            Self::Other => "other",
        }
    }

    /// Whether the send that failed this way never reached the server's application.
    pub(crate) const fn is_unsent(self) -> bool {
        matches!(
            self,
            Self::Connect | Self::Dns | Self::Tls | Self::Refused | Self::Overloaded
        )
    }
}
