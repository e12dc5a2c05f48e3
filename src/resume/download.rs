//! Which responses can be resumed, and which answers hold their missing bytes.

use std::ops::Range;
use std::time::SystemTime;

use http::header::{IF_RANGE, RANGE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::content_range::{Span, UNKNOWN};
use super::fields::{Description, Field, Fields};
use super::validator::Validator;
use crate::report::StopReason;

/// How many of the last bytes that were delivered a resume asks for again, to compare them.
const OVERLAP: usize = 1024;

/// One version of a resource, and the bytes of it that the reader has yet to get.
pub(super) struct Download {
    validator: Validator,
    if_range: IfRange,
    description: Description,
    encoding: Option<HeaderValue>,
    /// Whether it is known that nothing between the layer and the server decodes a body.
    is_raw: bool,
    /// A hash of the URL that the first response came from, if that is known.
    pub source: Option<u64>,
    pub total: Option<u64>,
    /// Its end is [`UNKNOWN`] until a response has stated it.
    pub missing: Range<u64>,
    /// The last bytes that were delivered, and where those ended when the rest was last asked for.
    tail: Vec<u8>,
    asked_at: u64,
}

/// Whether the server checks a date in `If-Range`. A 206 need not repeat the date, and then nothing
/// else shows that it is of the same version.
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
    /// Offsets count encoded bytes. A layer that decompresses a body removes its `Content-Length` and
    /// its `Content-Encoding`, so a body with neither is resumed only if the client `is_raw`.
    #[inline]
    pub(super) fn of(
        (status, headers): (StatusCode, &HeaderMap),
        is_raw: impl FnOnce(bool) -> bool,
        wall: impl FnOnce() -> SystemTime,
    ) -> Option<Self> {
        let fields = Fields::of(headers);
        let validator = Validator::of(&fields, wall)?;
        let is_raw = is_raw(fields.has_length());
        let (missing, total) =
            (fields.span(status, is_raw)).filter(|(range, _)| !range.is_empty())?;
        Some(Self {
            validator,
            if_range: IfRange::Unknown,
            description: Description::of(headers),
            encoding: fields.encoding.only().cloned(),
            is_raw,
            source: None,
            total,
            asked_at: missing.start,
            missing,
            tail: Vec::new(),
        })
    }

    /// The headers that ask for the last bytes that were delivered, and for the missing ones.
    pub(super) fn request(&mut self) -> Option<[(HeaderName, HeaderValue); 2]> {
        self.asked_at = self.missing.start;
        let start = self.tail_start();
        // Azure's older API refuses a range with no end.
        let range = match self.missing.end {
            UNKNOWN => format!("bytes={start}-"),
            end => format!("bytes={start}-{}", end - 1),
        };
        let validator = match self.if_range {
            IfRange::Testing => HeaderValue::from_static(NEVER_MODIFIED),
            _ => self.validator.value().clone(),
        };
        Some([(RANGE, range.try_into().ok()?), (IF_RANGE, validator)])
    }

    /// Where the body of an answer to that request lies, if its head is of this version and it has
    /// the next byte. `None` if the request must be made again to find out.
    pub(super) fn check(
        &mut self,
        head: &http::response::Parts,
        source: Option<u64>,
        endpoint: usize,
    ) -> Result<Option<Span>, StopReason> {
        let (fields, status) = (Fields::of(&head.headers), head.status);
        let is_partial = status == StatusCode::PARTIAL_CONTENT;
        let has_moved = source.is_none() || source != self.source;
        if !is_partial && status != StatusCode::OK {
            return Err(StopReason::BadRange);
        } else if (has_moved && !self.validator.holds_anywhere())
            || !(self.description).agrees_with(&Description::of(&head.headers), has_moved)
        {
            return Err(StopReason::Changed);
        }
        match (&self.validator, fields.modified, self.if_range) {
            (Validator::Tag(tag), ..) if fields.tag == Field::One(tag) => {}
            (Validator::Date(_), Field::One(_), IfRange::Testing) if !is_partial => {
                self.if_range = IfRange::Checked(endpoint);
                return Ok(None);
            }
            (Validator::Date(_), Field::One(_), _) => {}
            (Validator::Date(_), Field::Absent, known) if is_partial => match known {
                IfRange::Checked(by) if by == endpoint => {}
                IfRange::Testing => return Err(StopReason::BadRange),
                _ => {
                    self.if_range = IfRange::Testing;
                    return Ok(None);
                }
            },
            _ => return Err(StopReason::Changed),
        }
        let (range, total) = (fields.span(status, self.is_raw)).ok_or(StopReason::BadRange)?;
        // A 206 may leave out the encoding. The bytes or the length must then show that it is the same.
        let is_implied = (is_partial && fields.encoding == Field::Absent)
            && (!self.tail.is_empty() || (total.is_some() && total == self.total));
        // A body that ends when its connection closes would look whole wherever it was cut.
        let marks_end = fields.is_chunked() || head.version >= http::Version::HTTP_2;
        let shows_end = match range.end {
            UNKNOWN => self.missing.end == UNKNOWN && marks_end,
            _ => self.missing.end != UNKNOWN || total.is_some(),
        };
        let has_next = range.contains(&self.asked_at) || total == Some(self.asked_at);
        match (total, self.total) {
            _ if fields.encoding.only() != self.encoding.as_ref() && !is_implied => {
                Err(StopReason::BadRange)
            }
            (Some(total), own)
                if total < self.missing.start || own.is_some_and(|own| own != total) =>
            {
                Err(StopReason::Changed)
            }
            (_, Some(own)) if range.end > own => Err(StopReason::BadRange),
            _ if shows_end && has_next => Ok(Some((range, total))),
            _ => Err(StopReason::BadRange),
        }
    }

    /// Whether `bytes`, which lie `at` this offset and were delivered before, are the same again.
    pub(super) fn matches(&self, at: u64, bytes: &[u8]) -> bool {
        let skip =
            |from: u64, to: u64| usize::try_from(to.saturating_sub(from)).unwrap_or(usize::MAX);
        let own = self.tail.iter().skip(skip(self.tail_start(), at));
        let theirs = bytes.iter().skip(skip(at, self.tail_start()));
        own.zip(theirs).all(|(own, theirs)| own == theirs)
    }

    /// Notes that the reader gets these next `bytes`.
    #[inline]
    pub(super) fn deliver(&mut self, bytes: &[u8]) {
        self.missing.start += bytes.len() as u64;
        if self.missing.is_empty() {
            return;
        }
        // A copy, since a frame keeps the whole buffer alive that it was read into.
        let new = &bytes[bytes.len().saturating_sub(OVERLAP)..];
        self.tail
            .drain(..(self.tail.len() + new.len()).saturating_sub(OVERLAP));
        self.tail.extend_from_slice(new);
    }

    fn tail_start(&self) -> u64 {
        self.missing.start - self.tail.len() as u64
    }
}
