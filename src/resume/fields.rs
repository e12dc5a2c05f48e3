//! The headers that say which bytes of which version a response holds.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG};
use http::header::{
    CONTENT_LANGUAGE, CONTENT_LOCATION, CONTENT_TYPE, LAST_MODIFIED, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::content_range::{self, Span, UNKNOWN, number};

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

    /// A transfer coding overrides the length.
    pub(super) fn has_length(&self) -> bool {
        self.length != Field::Absent && !self.is_chunked()
    }

    pub(super) fn is_chunked(&self) -> bool {
        self.transfer != Field::Absent
    }

    /// Where the body of a 200, or of a 206 with one range, lies in its resource. It needs no length
    /// if it `is_raw` or still has its encoding, since nothing has then decoded it.
    pub(super) fn span(&self, status: StatusCode, is_raw: bool) -> Option<Span> {
        let length = match self.has_length() {
            true => Some(number(self.length.only()?.as_bytes()).filter(|len| *len != UNKNOWN)?),
            false if is_raw || self.encoding != Field::Absent => None,
            false => return None,
        };
        match (status, self.range) {
            _ if self.encoding == Field::Unclear => None,
            (StatusCode::OK, Field::Absent) => Some((0..length.unwrap_or(UNKNOWN), length)),
            // Some servers answer a range with a 200.
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, Field::One(range)) => {
                let span = content_range::parse(range.as_bytes());
                span.filter(|(range, _)| length.is_none_or(|len| len == range.end - range.start))
            }
            _ => None,
        }
    }
}

/// A hash of each further header that describes the version, if the response has that header.
pub(super) struct Description([Option<u64>; 7]);

impl Description {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let mut hashes = [None; 7];
        for (name, value) in headers {
            let index = match *name {
                CONTENT_LOCATION => 0,
                LAST_MODIFIED => 1,
                ETAG => 2,
                CONTENT_TYPE => 3,
                CONTENT_LANGUAGE => 4,
                _ if name == "repr-digest" => 5,
                _ if name == "digest" => 6,
                _ => continue,
            };
            // Or-ing makes a line that is repeated count once.
            *hashes[index].get_or_insert(0) |= FixedState::default().hash_one(value.as_bytes());
        }
        Self(hashes)
    }

    /// Whether the headers that both have are the same. A link that `has_moved` has another location.
    pub(super) fn agrees_with(&self, other: &Self, has_moved: bool) -> bool {
        let mut pairs = self.0.iter().zip(other.0).skip(has_moved.into());
        pairs.all(|(own, other)| own.zip(other).is_none_or(|(own, other)| own == other))
    }
}
