use std::error::Error as StdError;
use std::fmt;

use super::request::Report;

/// The error of [`run_typed`](crate::RetryLayer::run_typed): the work's own last error, and the report.
///
/// As with [`Error`](crate::Error), `Display` and `Debug` show only the report.
pub struct TypedError<E> {
    pub(crate) error: Option<E>,
    pub(crate) report: Box<Report>,
}

impl<E> TypedError<E> {
    /// Each attempt, and why there was no other.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The last attempt's error. `None` if a time limit cut that attempt off or allowed none, or
    /// if an attempt did not give its context back.
    pub fn error(&self) -> Option<&E> {
        self.error.as_ref()
    }

    /// The same [error](Self::error), by value.
    pub fn into_error(self) -> Option<E> {
        self.error
    }
}

impl<E> fmt::Display for TypedError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report.fmt(f)
    }
}

partial_debug!(TypedError<E>, |e| message: format_args!("{e}"), history: e.report.history());

impl<E: StdError + 'static> StdError for TypedError<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.error.as_ref()?)
    }
}
