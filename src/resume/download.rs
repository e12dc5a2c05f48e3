//! Which responses can be resumed, and which answers hold their missing bytes.

use std::ops::Range;
use std::time::Duration;

use http::header::{IF_RANGE, RANGE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::fields::{Field, Fields};
use crate::report::StopReason;

/// A resource can change twice within the second that its date names, and the clocks of its file
/// system and its server may differ. So a date names one version only when it is this old.
const SETTLED: Duration = Duration::from_secs(60);

/// One version of a resource, and the bytes of it that the reader has yet to get.
pub(super) struct Download {
    validator: Validator,
    encoding: Option<HeaderValue>,
    total: Option<u64>,
    pub missing: Range<u64>,
}

enum Validator {
    Tag(HeaderValue),
    Date(HeaderValue, IfRange),
}

/// Whether the server checks `If-Range`. A 206 need not repeat the date, and then nothing else shows
/// that it is of the same version.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfRange {
    Unknown,
    /// The next request has a date that cannot match, to see whether it gets the whole resource.
    Testing,
    /// The endpoint with this index does.
    Checked(usize),
}

const NEVER_MODIFIED: &str = "Thu, 01 Jan 1970 00:00:02 GMT";

impl Download {
    /// `None` if a response with this head cannot be resumed.
    ///
    /// Offsets count encoded bytes. A layer that decompresses a body removes its `Content-Length`
    /// and leaves no other sign, so a body without one is never resumed.
    #[inline]
    pub(super) fn of((status, headers): (StatusCode, &HeaderMap)) -> Option<Self> {
        let fields = Fields::of(headers);
        let validator = Validator::of(&fields)?;
        let (missing, total) = fields
            .span(status, true)
            .filter(|(range, _)| !range.is_empty())?;
        let encoding = fields.encoding.only().cloned();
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
        let validator = match &self.validator {
            Validator::Date(_, IfRange::Testing) => &HeaderValue::from_static(NEVER_MODIFIED),
            Validator::Tag(validator) | Validator::Date(validator, _) => validator,
        };
        Some([
            (RANGE, range.try_into().ok()?),
            (IF_RANGE, validator.clone()),
        ])
    }

    /// Where the body of this `endpoint`'s answer to that request lies, if it is of this version and has the next byte.
    /// `None` if the request must be made again to find out.
    pub(super) fn check(
        &mut self,
        (status, headers): (StatusCode, &HeaderMap),
        endpoint: usize,
        needs_length: bool,
    ) -> Result<Option<Range<u64>>, StopReason> {
        let fields = Fields::of(headers);
        let is_partial = status == StatusCode::PARTIAL_CONTENT;
        let is_same = match &mut self.validator {
            Validator::Tag(tag) => fields.tag == Field::One(tag),
            Validator::Date(_, known) if is_partial && fields.modified == Field::Absent => {
                match known {
                    IfRange::Checked(by) if *by == endpoint => true,
                    IfRange::Unknown | IfRange::Checked(_) => {
                        *known = IfRange::Testing;
                        return Ok(None);
                    }
                    IfRange::Testing => return Err(StopReason::BadRange),
                }
            }
            Validator::Date(date, known @ IfRange::Testing)
                if !is_partial && fields.modified == Field::One(date) =>
            {
                *known = IfRange::Checked(endpoint);
                return Ok(None);
            }
            Validator::Date(date, _) => fields.modified == Field::One(date),
        };
        if !is_same && (is_partial || status == StatusCode::OK) {
            return Err(StopReason::Changed);
        }
        let span = fields.span(status, needs_length);
        match span.filter(|_| fields.encoding.only() == self.encoding.as_ref()) {
            Some((_, Some(total))) if self.total.is_some_and(|own| own != total) => {
                Err(StopReason::Changed)
            }
            Some((range, _)) if self.total.is_some_and(|total| range.end > total) => {
                Err(StopReason::BadRange)
            }
            Some((range, _)) if range.contains(&self.missing.start) => Ok(Some(range)),
            _ => Err(StopReason::BadRange),
        }
    }
}

impl Validator {
    /// The strong validator of a response. A date may stand in only if there is no `ETag` at all.
    #[inline]
    fn of(fields: &Fields<'_>) -> Option<Self> {
        // A copy, since a value from hyper keeps its read buffer alive.
        let copy = |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).ok();
        if fields.tag != Field::Absent {
            let is_strong = |tag: &&HeaderValue| matches!(tag.as_bytes(), [b'"', _, .., b'"']);
            return copy(fields.tag.only().filter(is_strong)?).map(Self::Tag);
        }
        let time = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
        let modified = fields.modified.only()?;
        let age = time(fields.date.only()?)?
            .duration_since(time(modified)?)
            .ok()?;
        copy(modified)
            .filter(|_| age >= SETTLED)
            .map(|date| Self::Date(date, IfRange::Unknown))
    }
}
