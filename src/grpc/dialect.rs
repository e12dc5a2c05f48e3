use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{CODE_NAMES, timeout};
use crate::engine::{Advice, Answer, BoxError, Judgement, Resend};
use crate::http::{Dialect, Head, Http, Rules};
use crate::schedule::Verdict;

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

const UNKNOWN: u8 = 2;
const PERMISSION_DENIED: u8 = 7;
const UNIMPLEMENTED: u8 = 12;
const INTERNAL: u8 = 13;
const UNAVAILABLE: u8 = 14;
const UNAUTHENTICATED: u8 = 16;

#[derive(Debug)]
pub struct Grpc;

impl Dialect for Grpc {
    /// Response headers commit a call, and a stream may never end.
    const READS_BODIES: bool = false;

    #[inline]
    fn classify(rules: &Rules, status: StatusCode, headers: &HeaderMap) -> Judgement {
        // Read by hand: tonic's own reader panics on details that are not base64.
        let code = match (headers.get(STATUS), status.as_u16()) {
            (Some(code), _) => number(code)
                .filter(|code| usize::from(*code) < CODE_NAMES.len())
                .unwrap_or(UNKNOWN),
            (None, 200) => return Judgement::answered(Verdict::Success, Answer::Status(200)),
            (None, 400) => INTERNAL,
            (None, 401) => UNAUTHENTICATED,
            (None, 403) => PERMISSION_DENIED,
            (None, 404) => UNIMPLEMENTED,
            (None, 429 | 502 | 503 | 504) => UNAVAILABLE,
            (None, _) => UNKNOWN,
        };
        rules.classify_grpc(code)
    }

    #[inline]
    fn idempotent(rules: &Rules) -> Option<bool> {
        rules.idempotent.or((rules.grpc_codes != 0).then_some(true))
    }

    fn advice(headers: &HeaderMap, wall: SystemTime) -> Advice {
        let mut advice = Http::advice(headers, wall);
        for pushback in headers.get_all(PUSHBACK) {
            match number::<i32>(pushback).and_then(|millis| u64::try_from(millis).ok()) {
                Some(millis) => advice.wait = advice.wait.max(Duration::from_millis(millis)),
                None => advice.refused = true,
            }
        }
        advice
    }

    fn deadline(head: &Head) -> Option<Duration> {
        timeout::parse(head.header(TIMEOUT.as_str())?)
    }

    fn stamp(headers: &mut HeaderMap, resend: Resend) {
        // A map that is full goes out as it is.
        if resend.number > 1 {
            let _ = headers.try_insert(PREVIOUS_ATTEMPTS, (resend.number - 1).into());
        }
        let whole = headers
            .get(TIMEOUT)
            .and_then(|value| timeout::parse(value.as_bytes()));
        let left = whole.map(|whole| timeout::format(whole.saturating_sub(resend.elapsed)));
        if let Some(Ok(left)) = left.map(HeaderValue::try_from) {
            let _ = headers.try_insert(TIMEOUT, left);
        }
    }

    /// A generated client looks for a `Status` among an error's causes, and returns that.
    fn timeout_error() -> Option<BoxError> {
        let status = tonic::Status::deadline_exceeded("the retry policy's time ran out");
        Some(status.into())
    }
}

fn number<T: std::str::FromStr>(value: &HeaderValue) -> Option<T> {
    value.to_str().ok()?.parse().ok()
}
