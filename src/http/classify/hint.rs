//! What a response's headers say about trying again.

use std::time::{Duration, SystemTime};

use http::header::DATE;
use http::{HeaderMap, HeaderValue};
use sfv::{Dictionary, List, ListEntry, Parser};

use crate::machine::Classified;

const SHOULD_RETRY: [&str; 2] = ["x-should-retry", "stripe-should-retry"];
const IN_MILLISECONDS: [&str; 3] = ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"];
/// The headers that say how much of a quota is left, and when there will be more.
#[rustfmt::skip]
const QUOTAS: [(&str, &str); 10] = [
    ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ("x-ratelimit-remaining", "x-ratelimit-reset-after"),
    ("x-rate-limit-remaining", "x-rate-limit-reset"),
    ("ratelimit-remaining", "ratelimit-reset"),
    ("x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"),
    ("x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"),
    ("anthropic-ratelimit-requests-remaining", "anthropic-ratelimit-requests-reset"),
    ("anthropic-ratelimit-tokens-remaining", "anthropic-ratelimit-tokens-reset"),
    ("anthropic-ratelimit-input-tokens-remaining", "anthropic-ratelimit-input-tokens-reset"),
    ("anthropic-ratelimit-output-tokens-remaining", "anthropic-ratelimit-output-tokens-reset"),
];

/// What the headers of a failed response ask of a retry.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Advice {
    pub wait: Option<Duration>,
    /// What the server says to the question whether to retry, if anything.
    pub should_retry: Option<bool>,
    /// Whether they give a wait, or show a quota that is spent.
    pub shows_limit: bool,
}

impl Advice {
    /// `wall` stands in for a missing `Date`.
    pub(crate) fn of(headers: &HeaderMap, wall: SystemTime) -> Self {
        let answers = SHOULD_RETRY
            .into_iter()
            .flat_map(|name| texts(headers, name));
        let wait = wait(headers, wall);
        Self {
            wait,
            should_retry: answers
                .filter_map(|answer| answer.to_ascii_lowercase().parse().ok())
                .min(),
            shows_limit: wait.is_some() || spent(headers).next().is_some(),
        }
    }

    pub(crate) fn add_to(self, result: &mut Classified) {
        result.refused = self.should_retry == Some(false);
        result.hint = self.wait.unwrap_or_default().max(result.hint);
    }
}

/// The names of the reset headers of the quotas that are spent.
fn spent(headers: &HeaderMap) -> impl Iterator<Item = &'static str> {
    let is_zero = |text| decimal(text, 1.0) == Some(Duration::ZERO);
    (QUOTAS.into_iter())
        .filter_map(move |(left, reset)| texts(headers, left).any(is_zero).then_some(reset))
}

/// Tells the receiver not to retry, unless a hint invites it to.
pub(crate) fn mark_exhausted(headers: &mut HeaderMap) {
    if wait(headers, SystemTime::UNIX_EPOCH).is_none() {
        // A map that is full goes on as it is.
        let _ = headers.try_insert(SHOULD_RETRY[0], HeaderValue::from_static("false"));
    }
}

/// Every hint is a floor, so the longest counts. A quota counts only if no header names a wait.
fn wait(headers: &HeaderMap, wall: SystemTime) -> Option<Duration> {
    let sent = || texts(headers, DATE.as_str()).find_map(date).unwrap_or(wall);
    let until = |time: SystemTime| time.duration_since(sent()).unwrap_or_default();
    let seconds = texts(headers, "retry-after");
    let seconds =
        seconds.filter_map(|value| decimal(value, 1.0).or_else(|| date(value).map(until)));
    let millis = IN_MILLISECONDS.into_iter().flat_map(|n| texts(headers, n));
    let millis = millis.filter_map(|value| decimal(value, 1e3));
    let quota = || {
        let resets = spent(headers).flat_map(|reset| texts(headers, reset));
        let resets = resets.filter_map(|value| reset(value, until));
        let structured = texts(headers, "ratelimit").filter_map(structured_quota);
        resets.chain(structured).max()
    };
    seconds.chain(millis).max().or_else(quota)
}

/// The wait until a quota's reset. Servers write it as a wait in seconds or with units, as a date, or as
/// the seconds or milliseconds since 1970, and only its size tells the numbers apart.
fn reset(text: &str, until: impl Fn(SystemTime) -> Duration) -> Option<Duration> {
    const YEAR: u64 = 365 * 86_400;
    let Some(number) = decimal(text, 1.0) else {
        let time = date(text).or_else(|| text.parse::<jiff::Timestamp>().ok()?.try_into().ok());
        return time
            .map(until)
            .or_else(|| text.parse::<jiff::SignedDuration>().ok()?.try_into().ok());
    };
    let since_1970 = match number.as_secs() / YEAR {
        0 => return Some(number),
        1..1000 => number,
        _ => number / 1000,
    };
    Some((SystemTime::UNIX_EPOCH.checked_add(since_1970)).map_or(Duration::MAX, until))
}

/// The wait for a used-up quota in a `RateLimit` header. The IETF draft writes it as
/// `"name";r=0;t=60`, and its earlier revisions as `limit=9, remaining=0, reset=60`.
fn structured_quota(text: &str) -> Option<Duration> {
    let seconds = |left: Option<&sfv::BareItem>, reset: Option<&sfv::BareItem>| {
        let whole = |item: &sfv::BareItem| u64::try_from(item.as_integer()?).ok();
        (whole(left?)? == 0).then_some(Duration::from_secs(whole(reset?)?))
    };
    fn item(entry: &ListEntry) -> Option<&sfv::Item> {
        match entry {
            ListEntry::Item(item) => Some(item),
            ListEntry::InnerList(_) => None,
        }
    }
    if let Ok(list) = Parser::new(text).parse::<List>() {
        let quotas = list.iter().filter_map(item).map(|quota| &quota.params);
        return quotas.filter_map(|p| seconds(p.get("r"), p.get("t"))).max();
    }
    let keys = Parser::new(text).parse::<Dictionary>().ok()?;
    let value = |key: &str| Some(&item(keys.get(key)?)?.bare_item);
    seconds(value("remaining"), value("reset"))
}

fn texts<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values.filter_map(|value| value.to_str().ok().map(str::trim))
}

/// An HTTP date, or a date as in email, which RFC 9110 §5.6.7 encourages a reader to accept.
fn date(text: &str) -> Option<SystemTime> {
    let email = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
    let as_in_email = || email.parse_timestamp(text).ok()?.try_into().ok();
    httpdate::parse_http_date(text).ok().or_else(as_in_email)
}

/// Digits with an optional fraction, in units of which a second has `per_second`. Saturates.
fn decimal(text: &str, per_second: f64) -> Option<Duration> {
    let plain = text.bytes().all(|b| b.is_ascii_digit() || b == b'.');
    let units: f64 = text.parse().ok().filter(|_| plain)?;
    Some(Duration::try_from_secs_f64(units / per_second).unwrap_or(Duration::MAX))
}
