//! What names one version of a resource, and how far it can be trusted.

use std::time::{Duration, SystemTime};

use http::HeaderValue;

use super::fields::{Field, Fields};

/// A resource can change twice within the second that its date names, and the clocks of its file
/// system and its server may differ. So a date names one version only when it is this old.
const SETTLED_DATE: Duration = Duration::from_secs(60);
/// A tag that is made of the time stays the same if the file is written again within that second.
const SETTLED_TAG: Duration = Duration::from_secs(2);
/// A tag looks like a hash or a unique version if it has this many letters and digits in a row, or
/// twice as many in all, as a UUID has. The time and the size in nginx's and Apache's tags have fewer.
const UNIQUE_LENGTH: usize = 16;

pub(super) enum Validator {
    Tag(HeaderValue),
    Date(HeaderValue),
}

impl Validator {
    /// The strong validator of a response. A date may stand in only if there is no `ETag` at all.
    /// `wall` stands in for a missing `Date`.
    #[inline]
    pub(super) fn of(fields: &Fields<'_>, wall: impl FnOnce() -> SystemTime) -> Option<Self> {
        // A copy, since a value from hyper keeps its read buffer alive.
        let copy = |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).ok();
        if fields.tag == Field::Absent {
            let modified = fields.modified.only()?;
            let age = time(fields.date)?.duration_since(time(fields.modified)?);
            return age
                .ok()
                .filter(|age| *age >= SETTLED_DATE)
                .and(copy(modified).map(Self::Date));
        }
        let is_strong =
            |tag: &&HeaderValue| !matches!(tag.as_bytes(), [] | b"\"\"" | [b'W' | b'w', b'/', ..]);
        let tag = fields.tag.only().filter(is_strong)?;
        let is_fresh = || {
            let now = time(fields.date).unwrap_or_else(wall);
            let is_recent = |written| now.duration_since(written).unwrap_or_default() < SETTLED_TAG;
            // Any number looks like a time, so the tag's counts only if it is not far ahead.
            let in_tag = || time_in(tag).filter(|written| *written <= now + SETTLED_TAG);
            time(fields.modified).or_else(in_tag).is_some_and(is_recent)
        };
        (is_unique(tag) || !is_fresh()).then(|| copy(tag).map(Self::Tag))?
    }

    pub(super) fn value(&self) -> &HeaderValue {
        let (Self::Tag(value) | Self::Date(value)) = self;
        value
    }

    /// Whether it names the same bytes at any URL.
    pub(super) fn holds_anywhere(&self) -> bool {
        matches!(self, Self::Tag(tag) if is_unique(tag))
    }
}

fn is_unique(tag: &HeaderValue) -> bool {
    // The three symbols are base64's.
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/=".contains(byte);
    let runs = || tag.as_bytes().split(|byte| !is_part(byte)).map(<[u8]>::len);
    runs().any(|run| run >= UNIQUE_LENGTH) || runs().sum::<usize>() >= 2 * UNIQUE_LENGTH
}

fn time(field: Field<'_>) -> Option<SystemTime> {
    httpdate::parse_http_date(field.only()?.to_str().ok()?).ok()
}

/// The time that a tag such as nginx's starts with.
fn time_in(tag: &HeaderValue) -> Option<SystemTime> {
    let (seconds, _) = tag.to_str().ok()?.trim_start_matches('"').split_once('-')?;
    Some(
        SystemTime::UNIX_EPOCH + Duration::from_secs(u32::from_str_radix(seconds, 16).ok()?.into()),
    )
}
