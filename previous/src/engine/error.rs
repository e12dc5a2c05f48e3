use std::error::Error as StdError;
use std::time::Duration;
use std::{fmt, io};

use super::{Answer, ErrorKind, Report};
use crate::schedule::StopReason;

/// Any error, as tower passes them around.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// Retries ended with no response to return.
///
/// The last error is its [`source`](StdError::source), and is found by type with
/// [`downcast_ref`](Self::downcast_ref). `Display` and `Debug` show the report and never the
/// source, whose text may hold a URL.
pub struct Error(Box<Inner>);

struct Inner {
    report: Report,
    source: Option<BoxError>,
    reply: ReplyForm,
}

/// How to answer a caller in place of the missing response.
#[derive(Clone, Copy, Default)]
pub struct ReplyForm {
    /// Whether to tell the receiver not to retry.
    pub marked: bool,
    pub grpc: bool,
}

impl Error {
    pub(crate) fn new(report: Report, source: Option<BoxError>) -> Self {
        Self(Box::new(Inner {
            report,
            source,
            reply: ReplyForm::default(),
        }))
    }

    /// The inner service's `poll_ready` failed before the first attempt.
    pub(crate) fn not_ready(source: BoxError) -> Self {
        Self::unattempted(StopReason::NotReady, source)
    }

    pub(crate) fn unattempted(reason: StopReason, source: BoxError) -> Self {
        let report = Report::new(Vec::new(), 0, reason, None, Duration::ZERO);
        Self::new(report, Some(source))
    }

    /// Each attempt, and why there was no other.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// Whether the request ran out of time: its last attempt timed out, or the deadline passed
    /// after a failed response had been let go for a retry that never started.
    pub fn is_timeout(&self) -> bool {
        let report = self.report();
        let cut_short = matches!(
            report.stop_reason(),
            StopReason::Deadline | StopReason::TotalTimeout
        );
        match report.decisive().map(|attempt| attempt.answer) {
            Some(Answer::Error(kind)) => kind == ErrorKind::Timeout,
            _ => cut_short,
        }
    }

    /// The last error, or the first of its causes, that has type `E`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        causes(self.source()?).find_map(|cause| cause.downcast_ref())
    }

    /// The last error, if the request ended on one.
    pub fn into_source(self) -> Option<BoxError> {
        self.0.source
    }

    pub(crate) fn source_mut(&mut self) -> &mut Option<BoxError> {
        &mut self.0.source
    }

    pub(crate) fn reply_mut(&mut self) -> &mut ReplyForm {
        &mut self.0.reply
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.report.fmt(f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("message", &format_args!("{}", self.0.report))
            .field("history", &self.0.report.history())
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// `error` and its causes, outermost first.
pub fn causes<'a>(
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
