use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

use super::head::Head;
use super::{Rules, hint};
use crate::engine::{Advice, BoxError, Judgement, Resend};

/// What differs between plain HTTP and a protocol carried over it.
pub trait Dialect {
    /// Whether a response's body may be read before it is handed over.
    const READS_BODIES: bool = true;

    #[inline]
    fn classify(rules: &Rules, status: StatusCode, _headers: &HeaderMap) -> Judgement {
        rules.classify_status(status.as_u16())
    }

    /// What the policy says about repeating a request.
    #[inline]
    fn idempotent(rules: &Rules) -> Option<bool> {
        rules.idempotent
    }

    fn advice(headers: &HeaderMap, wall: SystemTime) -> Advice {
        hint::advice(headers, wall)
    }

    /// The deadline that the request carries.
    fn deadline(_head: &Head) -> Option<Duration> {
        None
    }

    /// Updates the headers that differ between attempts.
    fn stamp(_headers: &mut HeaderMap, _resend: Resend) {}

    /// An error that the caller's library will read as a timeout.
    fn timeout_error() -> Option<BoxError> {
        None
    }
}

/// Plain HTTP.
#[derive(Debug)]
pub struct Http;

impl Dialect for Http {}
