//! The `Content-Range` and `Content-Length` headers (RFC 9110 §14.4 and §8.6).

use std::ops::Range;

/// The end of a range whose response does not state it.
pub(super) const UNKNOWN: u64 = u64::MAX;

/// Where a body lies in its resource, and that resource's length if the server states it.
pub(super) type Span = (Range<u64>, Option<u64>);

/// Reads `bytes 0-99/1000` or `bytes 0-99/*`.
pub(super) fn parse(value: &[u8]) -> Option<Span> {
    let (unit, span) = std::str::from_utf8(value)
        .ok()?
        .trim_ascii()
        .split_once(' ')?;
    let (range, total) = span.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let range = number(first.as_bytes())?..number(last.as_bytes())?.checked_add(1)?;
    let total = match total {
        "*" => None,
        total => Some(number(total.as_bytes())?),
    };
    let fits =
        !range.is_empty() && range.end <= total.unwrap_or(UNKNOWN - 1) && total != Some(UNKNOWN);
    (fits && unit.eq_ignore_ascii_case("bytes")).then_some((range, total))
}

/// Digits and nothing else.
pub(super) fn number(text: &[u8]) -> Option<u64> {
    let digits = std::str::from_utf8(text).ok()?;
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}
