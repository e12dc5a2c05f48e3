use std::error::Error as StdError;
use std::fmt;
use std::sync::OnceLock;

use crate::engine::BoxError;
use crate::sync::{Mutex, lock};

/// The error of a [`ResponseBody`](crate::ResponseBody), whose inner body fails with `E`.
///
/// Either the inner body failed, and its error is the [`source`](StdError::source) and gives the
/// message; or the layer [dropped the end](Self::is_truncated) of a failed response.
pub struct BodyError<E> {
    // `E` is boxed when it is first looked at. Boxing it in `poll_frame` would need a bound on the
    // `Body` impl, which rustc cannot prove in a spawned task when `E` is a boxed error.
    unboxed: Mutex<Option<E>>,
    boxed: OnceLock<Option<BoxError>>,
}

impl<E> BodyError<E> {
    /// `None` stands for a body that the layer truncated.
    pub(super) fn new(inner: Option<E>) -> Self {
        Self {
            unboxed: Mutex::new(inner),
            boxed: OnceLock::new(),
        }
    }
}

impl<E: Into<BoxError>> BodyError<E> {
    /// Whether the body ends early because the layer dropped the rest of it while the request
    /// waited for a retry that then did not happen.
    pub fn is_truncated(&self) -> bool {
        self.inner().is_none()
    }

    fn inner(&self) -> Option<&BoxError> {
        let convert = || lock(&self.unboxed).take().map(Into::into);
        self.boxed.get_or_init(convert).as_ref()
    }
}

impl<E: Into<BoxError>> fmt::Display for BodyError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.inner() {
            Some(inner) => inner.fmt(f),
            None => f.write_str(
                "the rest of this failed response was dropped while the request waited for a retry",
            ),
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
