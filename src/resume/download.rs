//! Which responses can be resumed, and which answers hold their missing bytes.

use std::ops::Range;
use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG};
use http::header::{IF_RANGE, LAST_MODIFIED, RANGE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::content_range::{self, Span, number};
use crate::report::StopReason;

/// A resource can change twice within the second that its date names, and the clocks of its file
/// system and its server may differ. So a date names one version only when it is this old.
const SETTLED: Duration = Duration::from_secs(60);

/// One version of a resource, and the bytes of it that the reader has yet to get.
pub(super) struct Download {
    validator: Validator,
    encoding: Vec<HeaderValue>,
    total: Option<u64>,
    pub missing: Range<u64>,
}

enum Validator {
    Tag(HeaderValue),
    Date(HeaderValue),
}

impl Download {
    /// `None` if a response with this head cannot be resumed.
    ///
    /// Offsets count encoded bytes. A layer that decompresses a body removes its `Content-Length`
    /// and leaves no other sign, so a body without one is never resumed.
    #[inline]
    pub(super) fn of((status, headers): (StatusCode, &HeaderMap)) -> Option<Self> {
        let validator = Validator::of(headers)?;
        let (missing, total) =
            span(status, headers, true).filter(|(range, _)| !range.is_empty())?;
        let encoding = encoding(headers).cloned().collect();
        Some(Self {
            validator,
            encoding,
            total,
            missing,
        })
    }

    /// The headers that ask for the missing bytes of this version.
    pub(super) fn request(&self) -> Option<[(HeaderName, HeaderValue); 2]> {
        let Range { start, end } = self.missing;
        let range = match self.total == Some(end) {
            true => format!("bytes={start}-"),
            false => format!("bytes={start}-{}", end - 1),
        };
        let (Validator::Tag(validator) | Validator::Date(validator)) = &self.validator;
        Some([
            (RANGE, range.try_into().ok()?),
            (IF_RANGE, validator.clone()),
        ])
    }

    /// Where the body of an answer to that request lies, if it is of this version and has the next byte.
    pub(super) fn check(
        &self,
        (status, headers): (StatusCode, &HeaderMap),
        needs_length: bool,
    ) -> Result<Range<u64>, StopReason> {
        let is_partial = status == StatusCode::PARTIAL_CONTENT;
        let is_same = match &self.validator {
            Validator::Tag(tag) => only(headers, &ETAG) == Some(tag),
            // A 206 need not repeat the date that `If-Range` has matched.
            Validator::Date(_) if is_partial && !headers.contains_key(LAST_MODIFIED) => true,
            Validator::Date(date) => only(headers, &LAST_MODIFIED) == Some(date),
        };
        if !is_same && (is_partial || status == StatusCode::OK) {
            return Err(StopReason::Changed);
        }
        let span = span(status, headers, needs_length);
        match span.filter(|_| encoding(headers).eq(&self.encoding)) {
            Some((_, Some(total))) if self.total.is_some_and(|own| own != total) => {
                Err(StopReason::Changed)
            }
            Some((range, _)) if self.total.is_some_and(|total| range.end > total) => {
                Err(StopReason::BadRange)
            }
            Some((range, _)) if range.contains(&self.missing.start) => Ok(range),
            _ => Err(StopReason::BadRange),
        }
    }
}

impl Validator {
    /// The strong validator of a response. A date may stand in only if there is no `ETag` at all.
    #[inline]
    fn of(headers: &HeaderMap) -> Option<Self> {
        // A copy, since a value from hyper keeps its read buffer alive.
        let copy = |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).ok();
        if headers.contains_key(ETAG) {
            let is_strong = |tag: &&HeaderValue| matches!(tag.as_bytes(), [b'"', _, .., b'"']);
            return copy(only(headers, &ETAG).filter(is_strong)?).map(Self::Tag);
        }
        let time = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
        let modified = only(headers, &LAST_MODIFIED)?;
        let age = time(only(headers, &DATE)?)?
            .duration_since(time(modified)?)
            .ok()?;
        copy(modified).filter(|_| age >= SETTLED).map(Self::Date)
    }
}

/// Where the body of a 200, or of a 206 with one range, lies in its resource.
fn span(status: StatusCode, headers: &HeaderMap, needs_length: bool) -> Option<Span> {
    // A transfer coding overrides the length.
    let has_length =
        headers.contains_key(CONTENT_LENGTH) && !headers.contains_key(TRANSFER_ENCODING);
    let length = || {
        number(
            only(headers, &CONTENT_LENGTH)
                .filter(|_| has_length)?
                .as_bytes(),
        )
    };
    match status {
        // Some servers answer a range with a 200, whose length then says nothing of the offset.
        StatusCode::OK if !headers.contains_key(CONTENT_RANGE) => {
            length().map(|len| (0..len, Some(len)))
        }
        StatusCode::OK | StatusCode::PARTIAL_CONTENT => {
            let (range, total) = content_range::parse(only(headers, &CONTENT_RANGE)?.as_bytes())?;
            let agrees = length() == Some(range.end - range.start) || !(has_length || needs_length);
            agrees.then_some((range, total))
        }
        _ => None,
    }
}

fn encoding(headers: &HeaderMap) -> impl Iterator<Item = &HeaderValue> {
    let values = headers.get_all(CONTENT_ENCODING).into_iter();
    values.filter(|value| !value.as_bytes().eq_ignore_ascii_case(b"identity"))
}

/// The value of a header, unless it has several that differ.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let mut values = headers.get_all(name).into_iter();
    values
        .next()
        .filter(|first| values.all(|other| other == *first))
}
