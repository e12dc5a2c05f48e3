//! Turns a request for a route's host into one for an endpoint.

use http::header::HOST;
use http::uri::{self, Authority, Scheme};
use http::{HeaderMap, HeaderValue, Uri};

/// A name is that of a credential if one of its words ends in one of these.
const SECRET_WORDS: [&str; 13] = [
    "auth",
    "authentication",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "jwt",
    "password",
    "secret",
    "session",
    "sessionid",
    "signature",
    "token",
];
/// So is one in which `key` follows one of these, as in `x-api-key` or `accessKey`.
const SECRET_KEYS: [&str; 13] = [
    "access",
    "api",
    "app",
    "application",
    "auth",
    "client",
    "customer",
    "functions",
    "license",
    "master",
    "private",
    "secret",
    "subscription",
];
/// A name that ends in one of these and `token` is a place in a list. Without it, the answer would be wrong.
const PAGING: [&str; 4] = ["continuation", "next", "page", "pagination"];
/// The credentials that are usually among a reqwest client's default headers.
const USUAL_DEFAULTS: [&str; 5] = [
    "api-key",
    "authorization",
    "cookie",
    "x-api-key",
    "x-goog-api-key",
];

/// An endpoint other than the request's own host.
pub(crate) struct Address {
    pub scheme: Scheme,
    pub authority: Authority,
    /// Empty, or a path with no `/` at its end.
    pub prefix: String,
    pub headers: HeaderMap,
    pub is_fallback: bool,
}

impl Address {
    /// Rewrites a request's `uri` and `headers`. A client that `adds_defaults` fills in headers that
    /// are missing, after us. `None` if the result is too large for its type.
    pub(super) fn apply(
        &self,
        uri: &mut Uri,
        headers: &mut HeaderMap,
        adds_defaults: bool,
    ) -> Option<()> {
        let query = uri.query().filter(|_| self.is_fallback);
        let mut parts = uri::Parts::default();
        parts.path_and_query = Some(match uri.path_and_query() {
            Some(own) if self.prefix.is_empty() && query.is_none() => own.clone(),
            _ => self.target(uri)?,
        });
        (parts.scheme, parts.authority) = (Some(self.scheme.clone()), Some(self.authority.clone()));
        *uri = Uri::from_parts(parts).ok()?;

        if self.is_fallback {
            let secrets = headers
                .iter()
                .filter(|(name, value)| value.is_sensitive() || names_a_credential(name.as_str()));
            for name in secrets.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                headers.remove(name);
            }
            for name in USUAL_DEFAULTS.into_iter().filter(|_| adds_defaults) {
                headers
                    .try_insert(name, HeaderValue::from_static(""))
                    .ok()?;
            }
        }
        // Without one, the client makes it from the URI.
        if headers.contains_key(HOST) {
            headers
                .try_insert(HOST, self.authority.as_str().try_into().ok()?)
                .ok()?;
        }
        for name in self.headers.keys() {
            headers.remove(name);
        }
        (self.headers.iter())
            .try_for_each(|(name, value)| headers.try_append(name, value.clone()).map(drop).ok())
    }

    fn target(&self, uri: &Uri) -> Option<uri::PathAndQuery> {
        let is_secret = |pair: &str| {
            let name = pair.split('=').next().unwrap_or(pair);
            self.is_fallback && names_a_credential(&name.to_ascii_lowercase())
        };
        let mut target = format!("{}{}", self.prefix, uri.path());
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        for (index, pair) in pairs.filter(|pair| !is_secret(pair)).enumerate() {
            target.extend([if index == 0 { "?" } else { "&" }, pair]);
        }
        target.try_into().ok()
    }
}

/// Whether a header or a query parameter with this `name`, in lower case, usually holds a credential.
pub(crate) fn names_a_credential(name: &str) -> bool {
    let ends_in = |text: &str, ends: &[&str]| ends.iter().any(|end| text.ends_with(end));
    let is_secret = |word: &str| word == "sig" || ends_in(word, &SECRET_WORDS);
    let joined = name.replace(['-', '_'], "");
    let is_key = (joined.match_indices("key")).any(|(at, _)| ends_in(&joined[..at], &SECRET_KEYS));
    let paging = joined
        .strip_suffix("token")
        .filter(|start| ends_in(start, &PAGING));
    let rest = paging
        .and_then(|_| name.strip_suffix("token"))
        .unwrap_or(name);
    is_key || rest.split(['-', '_']).any(is_secret)
}
