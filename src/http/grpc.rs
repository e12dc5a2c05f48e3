//! gRPC over HTTP, after gRFC A6: status codes, pushback, the attempt counter and timeouts.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode};

use super::grpc_timeout as timeout;
use super::request::head::Head;
use crate::machine::{Classified, Sending};
use crate::report::GRPC_CODE_NAMES;

const CANCELLED: u8 = 1;
const UNKNOWN: u8 = 2;
const DEADLINE_EXCEEDED: u8 = 4;
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
const INTERNAL: u8 = 13;
pub(crate) const UNAVAILABLE: u8 = 14;
const UNAUTHENTICATED: u8 = 16;

const MEDIA_TYPE: &str = "application/grpc";
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// Whether a request is a gRPC call. The media type may go on, as in `application/grpc+proto`.
#[inline]
pub(crate) fn is_call<B>(request: &Request<B>) -> bool {
    let names_grpc = |value: &HeaderValue| {
        let start = value.as_bytes().get(..MEDIA_TYPE.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(MEDIA_TYPE.as_bytes()))
    };
    request.method() == Method::POST && request.headers().get(CONTENT_TYPE).is_some_and(names_grpc)
}

/// The status code of a reply, or `None` if the code is still to come in its trailers.
pub(crate) fn code(status: StatusCode, headers: &HeaderMap) -> Option<u8> {
    Some(match (stated_code(headers), status.as_u16()) {
        (Some(code), _) => code,
        (None, 200) => return None,
        (None, 400) => INTERNAL,
        (None, 401) => UNAUTHENTICATED,
        (None, 403) => PERMISSION_DENIED,
        (None, 404) => UNIMPLEMENTED,
        (None, 429 | 502 | 503 | 504) => UNAVAILABLE,
        (None, _) => UNKNOWN,
    })
}

/// The code in `grpc-status`. tonic's own reader is not used, because it can panic.
pub(crate) fn stated_code(headers: &HeaderMap) -> Option<u8> {
    let known =
        number(headers.get(STATUS)?).filter(|code| usize::from(*code) < GRPC_CODE_NAMES.len());
    Some(known.unwrap_or(UNKNOWN))
}

/// The status code that gRPC gives a stream which was reset with this HTTP/2 error code.
pub(crate) fn code_of_reset(reason: u32) -> u8 {
    match reason {
        0x7 => UNAVAILABLE,
        0x8 => CANCELLED,
        0xb => RESOURCE_EXHAUSTED,
        0xc => PERMISSION_DENIED,
        _ => INTERNAL,
    }
}

/// Adds the server's pushback to `result`. Anything but one number from zero up means "stop".
pub(crate) fn read_pushback(headers: &HeaderMap, result: &mut Classified) {
    let mut values = headers.get_all(PUSHBACK).iter();
    let Some(first) = values.next() else { return };
    let millis = number::<i32>(first).and_then(|millis| u64::try_from(millis).ok());
    match millis.filter(|_| values.next().is_none()) {
        Some(millis) => result.hint = result.hint.max(Duration::from_millis(millis)),
        None => result.refused = true,
    }
}

/// Tells the receiver not to retry, unless the server's own pushback is there.
pub(crate) fn mark_exhausted(headers: &mut HeaderMap) {
    if let Ok(entry) = headers.try_entry(PUSHBACK) {
        // A map that is full goes on as it is.
        let _ = entry.or_try_insert(HeaderValue::from_static("-1"));
    }
}

/// The headers of a trailers-only reply that stands in for a missing response.
pub(crate) fn failure_headers(timed_out: bool) -> HeaderMap {
    let code = if timed_out {
        DEADLINE_EXCEEDED
    } else {
        UNAVAILABLE
    };
    HeaderMap::from_iter([
        (CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE)),
        (STATUS, u16::from(code).into()),
    ])
}

/// The deadline that the call carries.
pub(crate) fn deadline(head: &Head) -> Option<Duration> {
    timeout::parse(head.header(TIMEOUT.as_str())?)
}

/// The same, from the headers of one attempt.
pub(crate) fn time_left(headers: &HeaderMap) -> Option<Duration> {
    timeout::parse(headers.get(TIMEOUT)?.as_bytes())
}

/// Tells the server that the caller has this much time `left`, unless the call allows less already.
#[cold]
pub(crate) fn limit(headers: &mut HeaderMap, left: Duration) {
    // A channel times the call by this header, and our own timeout should come first.
    let left = left.saturating_add(Duration::from_millis(5));
    if time_left(headers).is_none_or(|own| own > left) {
        set_time_left(headers, left);
    }
}

fn set_time_left(headers: &mut HeaderMap, left: Duration) {
    // A map that is full goes out as it is.
    let _ =
        HeaderValue::try_from(timeout::format(left)).map(|left| headers.try_insert(TIMEOUT, left));
}

/// Updates the headers that differ between attempts.
pub(crate) fn stamp(headers: &mut HeaderMap, sending: &Sending) {
    // A map that is full goes out as it is.
    if sending.attempt.number > 1 {
        let _ = headers.try_insert(PREVIOUS_ATTEMPTS, (sending.attempt.number - 1).into());
    }
    if let Some(whole) = time_left(headers) {
        set_time_left(headers, whole.saturating_sub(sending.elapsed));
    }
}

fn number<T: std::str::FromStr>(value: &HeaderValue) -> Option<T> {
    value.to_str().ok()?.parse().ok()
}
