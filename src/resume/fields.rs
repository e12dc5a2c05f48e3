//! The headers that say which bytes of which version a response holds.

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG};
use http::header::{LAST_MODIFIED, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::content_range::{self, Span, number};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Field<'a> {
    #[default]
    Absent,
    One(&'a HeaderValue),
    /// It has several values that differ.
    Unclear,
}

impl<'a> Field<'a> {
    pub(super) fn only(self) -> Option<&'a HeaderValue> {
        match self {
            Self::One(value) => Some(value),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Fields<'a> {
    pub tag: Field<'a>,
    pub modified: Field<'a>,
    pub date: Field<'a>,
    pub encoding: Field<'a>,
    length: Field<'a>,
    range: Field<'a>,
    transfer: Field<'a>,
}

impl<'a> Fields<'a> {
    /// One pass over the headers costs less than a lookup for each.
    pub(super) fn of(headers: &'a HeaderMap) -> Self {
        let mut fields = Self::default();
        for (name, value) in headers {
            let field = match *name {
                ETAG => &mut fields.tag,
                LAST_MODIFIED => &mut fields.modified,
                DATE => &mut fields.date,
                CONTENT_ENCODING if value != "identity" => &mut fields.encoding,
                CONTENT_LENGTH => &mut fields.length,
                CONTENT_RANGE => &mut fields.range,
                TRANSFER_ENCODING => &mut fields.transfer,
                _ => continue,
            };
            *field = match *field {
                Field::Absent => Field::One(value),
                Field::One(known) if known == value => continue,
                _ => Field::Unclear,
            };
        }
        fields
    }

    /// Where the body of a 200, or of a 206 with one range, lies in its resource.
    pub(super) fn span(&self, status: StatusCode, needs_length: bool) -> Option<Span> {
        // A transfer coding overrides the length.
        let has_length = self.length != Field::Absent && self.transfer == Field::Absent;
        let length = || number(self.length.only().filter(|_| has_length)?.as_bytes());
        match (status, self.range) {
            _ if self.encoding == Field::Unclear => None,
            (StatusCode::OK, Field::Absent) => length().map(|len| (0..len, Some(len))),
            // Some servers answer a range with a 200.
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, Field::One(range)) => {
                let (range, total) = content_range::parse(range.as_bytes())?;
                let agrees =
                    length() == Some(range.end - range.start) || !(has_length || needs_length);
                agrees.then_some((range, total))
            }
            _ => None,
        }
    }
}
