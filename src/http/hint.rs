//! What a response's headers say about trying again.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::engine::Advice;

const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
const IN_MILLISECONDS: [&str; 3] = ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"];

/// Every hint is a floor, so the longest counts. Those that cannot be read are passed over.
pub fn advice(headers: &HeaderMap, wall: SystemTime) -> Advice {
    let texts = |name| headers.get_all(name).iter().filter_map(text);
    let until = |date| {
        let sent = headers.get(DATE).and_then(text).and_then(parse_date);
        parse_date(date)?.duration_since(sent.unwrap_or(wall)).ok()
    };
    let seconds = headers.get_all(RETRY_AFTER).iter().filter_map(text);
    let seconds = seconds.filter_map(|value| decimal(value, 1.0).or_else(|| until(value)));
    let millis = IN_MILLISECONDS.into_iter().flat_map(texts);
    let millis = millis.filter_map(|value| decimal(value, 1e3));
    let mut verdicts = headers.get_all(SHOULD_RETRY).iter().filter_map(text);
    Advice {
        wait: seconds.chain(millis).max().unwrap_or_default(),
        refused: verdicts.any(|value| value.eq_ignore_ascii_case("false")),
    }
}

/// Tells the receiver not to retry, unless a hint invites it to.
pub fn mark(headers: &mut HeaderMap) {
    let hinted = headers.contains_key(RETRY_AFTER)
        || IN_MILLISECONDS
            .iter()
            .any(|name| headers.contains_key(*name));
    if !hinted {
        // A map that is full goes on as it is.
        let _ = headers.try_insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
}

fn text(value: &HeaderValue) -> Option<&str> {
    value.to_str().ok().map(str::trim)
}

fn parse_date(text: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text).ok()
}

/// Digits with an optional fraction, in units of which a second has `per_second`. Saturates.
fn decimal(text: &str, per_second: f64) -> Option<Duration> {
    let plain = text.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    let units: f64 = text.parse().ok().filter(|_| plain)?;
    Some(Duration::try_from_secs_f64(units / per_second).unwrap_or(Duration::MAX))
}
