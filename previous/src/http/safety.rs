//! May a request that possibly took effect be sent again?

use http::header::{IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// What has been said of a request, beyond its method and headers.
#[derive(Clone, Copy)]
pub struct Declared {
    /// By the request's own extension.
    pub request: Option<bool>,
    /// By its policy.
    pub policy: Option<bool>,
    /// Whether its `Idempotency-Key`, if it has one, proves anything.
    pub trusts_key: bool,
}

#[inline]
pub fn is_repeatable(method: &Method, headers: &HeaderMap, declared: Declared) -> bool {
    if let Some(mark) = declared.request {
        return mark;
    }
    let idempotent = declared.policy.unwrap_or_else(|| method.is_idempotent());
    (idempotent || (declared.trusts_key && has_key(headers)))
        && (method.is_safe() || !is_conditional(headers))
}

/// Gives a request that needs one a key, and says whether it did.
pub fn generate_key(method: &Method, headers: &mut HeaderMap) -> bool {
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
