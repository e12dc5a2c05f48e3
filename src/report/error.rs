use std::error::Error as StdError;
use std::{fmt, io};

use super::attempt::{Answer, ErrorKind};
use super::request::Report;
use super::stop::StopReason;

/// Any error, as tower passes them around.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// Retries ended with no response to return.
///
/// The last error is its [`source`](StdError::source), and is found by type with
/// [`downcast_ref`](Self::downcast_ref). `Display` and `Debug` show the report and never the
/// source, whose text may hold a URL.
pub struct Error(pub(crate) Box<Failure>);

pub(crate) struct Failure {
    report: Report,
    pub source: Option<BoxError>,
    /// Whether a response made from this error tells its receiver not to retry.
    pub marked: bool,
    /// Whether such a response must be a gRPC reply.
    pub grpc: bool,
}

impl Error {
    /// If `source` is the error of a layer further in and `report` adds nothing, this is that error.
    pub(crate) fn new(report: Report, source: Option<BoxError>) -> Self {
        let source = match source.map(|source| source.downcast::<Self>()) {
            Some(Ok(inner)) if report.defers_to_inner() => return *inner,
            Some(Ok(inner)) => Some(inner as BoxError),
            other => other.and_then(Result::err),
        };
        Self(Box::new(Failure {
            report,
            source,
            marked: false,
            grpc: false,
        }))
    }

    /// The inner service's `poll_ready` failed before the first attempt.
    pub(crate) fn not_ready(source: impl Into<BoxError>) -> Self {
        Self::unattempted(StopReason::NotReady, source.into())
    }

    pub(crate) fn unattempted(reason: StopReason, source: BoxError) -> Self {
        Self::new(Report::new(Vec::new(), 0, reason), Some(source))
    }

    /// Each attempt, and why there was no other.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// Whether the request ran out of time: its last attempt timed out, or the deadline passed
    /// after a failed response had been let go for a retry that never started.
    pub fn is_timeout(&self) -> bool {
        let report = self.report();
        let time_limits = [
            StopReason::Deadline,
            StopReason::TotalTimeout,
            StopReason::CallerDeadline,
        ];
        match report.decisive().map(|attempt| attempt.answer) {
            Some(Answer::Error(kind)) => kind == ErrorKind::Timeout,
            _ => time_limits.contains(&report.stop_reason()),
        }
    }

    /// The last error, or the first of its causes, that has type `E`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        causes(self.source()?).find_map(|cause| cause.downcast_ref())
    }

    /// The last error by value, with the report, if that error itself has type `E`.
    pub fn downcast<E: StdError + 'static>(mut self) -> Result<(E, Report), Self> {
        match self.0.source.take().map(|source| source.downcast()) {
            Some(Ok(error)) => return Ok((*error, self.0.report)),
            other => self.0.source = other.and_then(Result::err),
        }
        Err(self)
    }

    /// The last error, if the request ended on one.
    pub fn into_source(self) -> Option<BoxError> {
        self.0.source
    }
}

impl Report {
    /// The report that `error` or one of its causes carries. This reaches a report through another
    /// library's error, such as reqwest's for a body that failed.
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        (causes(error).find_map(|cause| cause.downcast_ref())).map(Error::report)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.report.fmt(f)
    }
}

partial_debug!(Error, |e| message: format_args!("{e}"), history: e.report().history());

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// `error` and its causes, outermost first.
pub(crate) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // A faulty `source` can form a loop.
    const DEEPEST: usize = 64;
    std::iter::successors(Some(error), |&error| {
        // `io::Error::source` skips the error that it wraps.
        match error.downcast_ref::<io::Error>() {
            Some(io) => Some(io.get_ref()?),
            None => error.source(),
        }
    })
    .take(DEEPEST)
}
