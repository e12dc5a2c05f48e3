use std::error::Error as StdError;
use std::time::Duration;

use http::StatusCode;
use reqwest::Response;

use super::redirects::Redirected;
use crate::http::{Advice, Finding};
use crate::report::{Error, ErrorKind, StopReason};
use crate::time::{Clock, TokioClock};

/// Turns a failed reqwest response into an error that a closure's retries can go by.
pub trait ResponseExt: Sized {
    /// Like `error_for_status`, but the error keeps the server's hints, such as `Retry-After`, and
    /// [`run_idempotent`](crate::RetryLayer::run_idempotent) obeys them.
    fn check_status(self) -> Result<Self, StatusError>;
}

impl ResponseExt for Response {
    fn check_status(self) -> Result<Self, StatusError> {
        let Err(source) = self.error_for_status_ref() else {
            return Ok(self);
        };
        let (status, advice) = (self.status(), Advice::of(self.headers(), TokioClock.wall()));
        Err(StatusError {
            source,
            status,
            advice,
        })
    }
}

/// The error of [`check_status`](ResponseExt::check_status). Its source is reqwest's own.
#[derive(thiserror::Error)]
#[error("the server answered {status}")]
pub struct StatusError {
    source: reqwest::Error,
    status: StatusCode,
    advice: Advice,
}

// reqwest's error shows the URL.
partial_debug!(StatusError, |error| status: error.status, hint: error.hint());

impl StatusError {
    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The wait that the server asked for.
    pub fn hint(&self) -> Option<Duration> {
        self.advice.wait.filter(|hint| !hint.is_zero())
    }
}

impl Error {
    /// For a request that reqwest's builder has refused.
    pub(super) fn unbuilt(error: reqwest::Error) -> Self {
        Self::unattempted(StopReason::Permanent, error.into())
    }
}

/// An error that is left unrecognised counts as an unknown wrapper, which is right: reqwest may
/// have followed redirects before it.
pub(crate) fn recognise(cause: &(dyn StdError + 'static), _: bool) -> Option<Finding> {
    if let Some(&StatusError { advice, .. }) = cause.downcast_ref() {
        return Some(Finding::Advice(advice));
    }
    if cause.is::<Redirected>() {
        return Some(Finding::Redirected);
    }
    let error = cause.downcast_ref::<reqwest::Error>()?;
    Some(match error.status() {
        Some(status) => Finding::Status(status.as_u16()),
        None if error.is_builder() || error.is_redirect() => Finding::Permanent(ErrorKind::Request),
        None if error.is_timeout() && !error.is_connect() => Finding::Transient(ErrorKind::Timeout),
        // A body that broke off has a cause that says so; one that does not parse has none.
        None if error.is_decode() => Finding::PermanentUnlessCaused(ErrorKind::ResponseBody),
        None => return None,
    })
}
