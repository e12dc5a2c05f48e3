//! Turns a request for a route's host into one for an endpoint.

use http::header::HOST;
use http::uri::{self, Authority, Scheme};
use http::{HeaderMap, HeaderValue, Uri};

/// A header is a credential if its name has one of these words, or one of these endings.
const SECRET_WORDS: [&str; 12] = [
    "apikey",
    "auth",
    "authentication",
    "authorization",
    "cookie",
    "credential",
    "jwt",
    "password",
    "secret",
    "session",
    "signature",
    "token",
];
const SECRET_ENDINGS: [&str; 7] = [
    "access-key",
    "api-key",
    "api_key",
    "application-key",
    "functions-key",
    "private-key",
    "subscription-key",
];
const SECRET_PARAMETERS: [&str; 4] = ["access_token", "api-key", "api_key", "apikey"];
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
            self.is_fallback
                && SECRET_PARAMETERS
                    .iter()
                    .any(|secret| name.eq_ignore_ascii_case(secret))
        };
        let mut target = format!("{}{}", self.prefix, uri.path());
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        for (index, pair) in pairs.filter(|pair| !is_secret(pair)).enumerate() {
            target.extend([if index == 0 { "?" } else { "&" }, pair]);
        }
        target.try_into().ok()
    }
}

/// Whether a header with this `name`, in lower case, usually holds a credential.
pub(crate) fn names_a_credential(name: &str) -> bool {
    name.split(['-', '_'])
        .any(|word| SECRET_WORDS.contains(&word))
        || SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending))
}
