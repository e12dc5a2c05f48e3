use std::error::Error as StdError;
use std::fmt;
use std::sync::OnceLock;

use super::idle::stalled;
use crate::report::{BoxError, Error, ErrorKind, Report};
use crate::sync::{Mutex, lock};

/// Why a body ends early.
pub(crate) enum Fault<E> {
    Inner(E),
    Stalled,
    Truncated,
}

/// The error of a [`ResponseBody`](crate::ResponseBody), whose inner body fails with `E`.
///
/// If the inner body failed and could not be resumed, its error is the [`source`](StdError::source)
/// and gives the message. After a stall or a resume that failed, the source is an [`Error`].
pub struct BodyError<E>(Box<Parts<E>>);

struct Parts<E> {
    report: Report,
    // `E` is boxed when it is first looked at. Boxing it in `poll_frame` would need a bound on the
    // `Body` impl, which rustc cannot prove in a spawned task when `E` is a boxed error.
    unboxed: Mutex<Option<E>>,
    boxed: OnceLock<Option<BoxError>>,
}

impl<E> BodyError<E> {
    /// The error of a body that cannot be resumed, whose response had this `report`.
    pub(super) fn new(fault: Fault<E>, report: Report) -> Self {
        let (report, inner) = match fault {
            Fault::Inner(inner) => (report.broken(ErrorKind::ResponseBody), Some(inner)),
            Fault::Stalled => {
                return Self::of(Error::new(
                    report.broken(ErrorKind::Timeout),
                    Some(stalled()),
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

    pub(super) fn of(error: Error) -> Self {
        Self(Box::new(Parts {
            report: error.report().clone(),
            unboxed: Mutex::new(None),
            boxed: OnceLock::from(Some(error.into())),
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
    pub(crate) fn into_cause(mut self) -> BoxError {
        self.inner();
        (self.0.boxed.take().flatten()).unwrap_or_else(|| TRUNCATED.into())
    }

    /// An error in whose causes [`Report::find`] finds the report.
    #[cfg(feature = "reqwest")]
    pub(crate) fn into_error(self) -> BoxError {
        let report = self.report().clone();
        match self.into_cause() {
            cause if cause.is::<Error>() => cause,
            cause => Error::new(report, Some(cause)).into(),
        }
    }

    fn inner(&self) -> Option<&BoxError> {
        let convert = || lock(&self.0.unboxed).take().map(Into::into);
        self.0.boxed.get_or_init(convert).as_ref()
    }
}

const TRUNCATED: &str =
    "the rest of this failed response was dropped while the request waited for a retry";

impl<E: Into<BoxError>> fmt::Display for BodyError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.inner() {
            Some(inner) => inner.fmt(f),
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
        Some(&**self.inner()?)
    }
}
