//! May a request that possibly took effect be sent again?

use http::header::{IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// `idempotent` is what its policy or its method says, and `trusts_key` whether its `Idempotency-Key` would count.
#[inline]
pub(crate) fn is_repeatable(
    method: &Method,
    headers: &HeaderMap,
    idempotent: bool,
    trusts_key: impl FnOnce() -> bool,
) -> bool {
    (idempotent || (trusts_key() && has_key(headers)))
        && (method.is_safe() || !is_conditional(headers))
}

/// Gives a request that needs one a key, and says whether it did.
pub(crate) fn generate_key(method: &Method, headers: &mut HeaderMap) -> bool {
    if method.is_idempotent() || has_key(headers) {
        return false;
    }
    let mut quoted = [b'"'; 38];
    (uuid::Uuid::new_v4().as_hyphenated()).encode_lower(&mut quoted[1..37]);
    HeaderValue::from_bytes(&quoted)
        .is_ok_and(|key| headers.try_insert(IDEMPOTENCY_KEY, key).is_ok())
}

fn has_key(headers: &HeaderMap) -> bool {
    let key = headers.get(IDEMPOTENCY_KEY);
    key.is_some_and(|key| !matches!(key.as_bytes().trim_ascii(), b"" | b"\"\""))
}

/// The repeat of such a write would fail its own condition, and report a false 412.
fn is_conditional(headers: &HeaderMap) -> bool {
    headers.contains_key(IF_MATCH)
        || headers.contains_key(IF_NONE_MATCH)
        || headers.contains_key(IF_UNMODIFIED_SINCE)
}
