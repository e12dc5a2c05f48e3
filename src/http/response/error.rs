use std::error::Error as StdError;
use std::fmt;
use std::sync::OnceLock;

use crate::report::{BoxError, Error, ErrorKind, Report, StopReason};
use crate::sync::{Mutex, lock};

/// Why a body ends early.
pub(crate) enum Fault<E> {
    Inner(E),
    Stalled(StopReason),
    Truncated,
}

/// The error of a [`ResponseBody`](crate::ResponseBody), whose inner body fails with `E`.
///
/// Its [`source`](StdError::source) is an [`Error`] with the report, whose own source is the last
/// error of the inner body or of a resume. Only a [truncated](Self::is_truncated) body has none.
pub struct BodyError<E>(Box<Parts<E>>);

struct Parts<E> {
    report: Report,
    // `E` is boxed when it is first looked at. Boxing it in `poll_frame` would need a bound on the
    // `Body` impl, which rustc cannot prove in a spawned task when `E` is a boxed error.
    unboxed: Mutex<Option<E>>,
    boxed: OnceLock<Option<Error>>,
}

impl<E> BodyError<E> {
    /// The error of a body that cannot be resumed, whose response had this `report`.
    pub(crate) fn new(fault: Fault<E>, report: Report, timeout: impl FnOnce() -> BoxError) -> Self {
        let (report, inner) = match fault {
            Fault::Inner(inner) => (
                report.broken(ErrorKind::ResponseBody, StopReason::NotResumable),
                Some(inner),
            ),
            Fault::Stalled(reason) => {
                return Self::of(Error::new(
                    report.broken(ErrorKind::Timeout, reason),
                    Some(timeout()),
                ));
            }
            Fault::Truncated => (report, None),
        };
        let (unboxed, boxed) = (Mutex::new(inner), OnceLock::new());
        Self(Box::new(Parts {
            report,
            unboxed,
            boxed,
        }))
    }

    pub(crate) fn of(error: Error) -> Self {
        Self(Box::new(Parts {
            report: error.report().clone(),
            unboxed: Mutex::new(None),
            boxed: OnceLock::from(Some(error)),
        }))
    }

    /// Every attempt of the request, the resumes included, and why the body ends here.
    pub fn report(&self) -> &Report {
        &self.0.report
    }
}

impl<E: Into<BoxError>> BodyError<E> {
    /// Whether the body ends early because the layer dropped the rest of it while the request
    /// waited for a retry that then did not happen.
    pub fn is_truncated(&self) -> bool {
        self.inner().is_none()
    }

    /// What the body failed with.
    pub(crate) fn into_cause(self) -> BoxError {
        (self.into_inner().and_then(Error::into_source)).unwrap_or_else(|| TRUNCATED.into())
    }

    fn into_inner(mut self) -> Option<Error> {
        self.inner();
        self.0.boxed.take().flatten()
    }

    fn inner(&self) -> Option<&Error> {
        let failed = |inner: E| Error::new(self.0.report.clone(), Some(inner.into()));
        (self
            .0
            .boxed
            .get_or_init(|| lock(&self.0.unboxed).take().map(failed)))
        .as_ref()
    }
}

const TRUNCATED: &str =
    "the rest of this failed response was dropped while the request waited for a retry";

impl<E: Into<BoxError>> fmt::Display for BodyError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.inner() {
            Some(_) => write!(
                f,
                "the response's body ended early ({})",
                self.report().stop_reason().as_str()
            ),
            None => f.write_str(TRUNCATED),
        }
    }
}

impl<E: Into<BoxError>> fmt::Debug for BodyError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.inner() {
            Some(inner) => inner.fmt(f),
            None => f.write_str("Truncated"),
        }
    }
}

impl<E: Into<BoxError>> StdError for BodyError<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.inner()?)
    }
}
