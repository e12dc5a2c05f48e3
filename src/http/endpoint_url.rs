//! Turns a request for a route's host into one for an endpoint, or says why it cannot be.

use http::header::HOST;
use http::uri::{self, Authority, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use super::forwarding::{Forwarding, KEPT_FROM_REDIRECTS, Named, is_standard};

/// The most that `http`'s types hold of a URI and of headers.
const LONGEST_URI: usize = u16::MAX as usize - 1;
const MOST_HEADERS: usize = 24_576;
/// Callers choose the names in their requests, so this bounds what a warning holds.
const LONGEST_NAME: usize = 64;

/// An endpoint other than the request's own host.
pub(crate) struct EndpointUrl {
    pub scheme: Scheme,
    pub authority: Authority,
    /// Empty, or a path with no `/` at its end.
    pub prefix: String,
    pub headers: HeaderMap,
    /// A fallback has this.
    pub forwarding: Option<Forwarding>,
}

/// What the inner service does to a request after the layer has let go of it.
pub(crate) struct ClientSetup {
    /// The headers that it adds if they are missing, and whether each is marked sensitive. `None` if
    /// it may add any.
    pub default_headers: Option<Vec<(HeaderName, bool)>>,
    pub follows_redirects: bool,
}

impl Default for ClientSetup {
    fn default() -> Self {
        Self {
            default_headers: Some(Vec::new()),
            follows_redirects: false,
        }
    }
}

impl EndpointUrl {
    /// Why it cannot be sent a request with this head, if it cannot.
    pub(super) fn check(
        &self,
        uri: &Uri,
        headers: &HeaderMap,
        client: &ClientSetup,
    ) -> Result<(), String> {
        let target = uri.path_and_query().map_or("", uri::PathAndQuery::as_str);
        if target.len() + self.added_len() > LONGEST_URI
            || headers.len() + self.headers.len() >= MOST_HEADERS
        {
            return Err(
                "the request's URI or headers are too long once the endpoint's are added".into(),
            );
        } else if !self.prefix.is_empty() && may_leave_prefix(uri.path()) {
            return Err("the request's path is `*` or has a `..`, and so could lead out of the endpoint's path".into());
        } else if let (true, Some(name)) = (client.follows_redirects, self.exposed_header()) {
            return Err(format!(
                "the client would send the endpoint's header `{name}` on to wherever a redirect leads; \
                 build it with no redirects, and behind other layers declare that with `sends_once`"
            ));
        }
        let Some(forwarding) = &self.forwarding else {
            return Ok(());
        };
        let unlisted = |part: String| format!("{part} is in neither its `forward` nor its `drop`");
        let Some(defaults) = &client.default_headers else {
            const UNSEEN: &str = "the layer cannot see the reqwest client's default headers from here; if \
                                  this fallback may have them, add \"default_headers\" to its `forward`";
            forwarding
                .passes("default_headers", Named::Secret)
                .filter(|goes| *goes)
                .ok_or(UNSEEN)?;
            let default_headers = Some(Vec::new());
            return self.check(
                uri,
                headers,
                &ClientSetup {
                    default_headers,
                    ..*client
                },
            );
        };
        let own = headers
            .iter()
            .map(|(name, value)| (name, value.is_sensitive()));
        for (name, is_sensitive) in own.chain(defaults.iter().map(|(name, marked)| (name, *marked)))
        {
            if !self.headers.contains_key(name) && passes(forwarding, name, is_sensitive).is_none()
            {
                return Err(unlisted(format!("the header {}", shown(name.as_str()))));
            }
        }
        let mut pairs = uri.query().unwrap_or_default().split('&');
        match pairs
            .find(|pair| passes_pair(forwarding, pair).is_none())
            .map(split_pair)
        {
            // Such a name may be a secret itself.
            Some((_, "" | "=")) => Err(unlisted("a query parameter that has no value".into())),
            Some((name, _)) => Err(unlisted(format!("the query parameter {}", shown(&name)))),
            None => Ok(()),
        }
    }

    /// Rewrites the `uri` and `headers` of a request that it can take.
    pub(super) fn apply(
        &self,
        uri: &mut Uri,
        headers: &mut HeaderMap,
        client: &ClientSetup,
    ) -> Option<()> {
        let mut parts = uri::Parts::default();
        parts.path_and_query = Some(match uri.path_and_query() {
            Some(own)
                if self.prefix.is_empty()
                    && (self.forwarding.is_none() || own.query().is_none()) =>
            {
                own.clone()
            }
            _ => self.target(uri)?,
        });
        (parts.scheme, parts.authority) = (Some(self.scheme.clone()), Some(self.authority.clone()));
        *uri = Uri::from_parts(parts).ok()?;

        if let Some(forwarding) = &self.forwarding {
            let stays = |name: &HeaderName, is_sensitive| {
                passes(forwarding, name, is_sensitive) != Some(true)
            };
            let left_out = headers
                .iter()
                .filter(|(name, value)| stays(name, value.is_sensitive()));
            for name in left_out.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                headers.remove(name);
            }
            // Only a value of our own keeps the client from adding its default.
            for (name, _) in (client.default_headers.iter().flatten())
                .filter(|(name, marked)| stays(name, *marked))
            {
                headers
                    .try_entry(name)
                    .ok()?
                    .or_try_insert(HeaderValue::from_static(""))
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

    /// The path and query of a request for this `url`, if that is one of this endpoint's.
    pub(super) fn target_of(&self, url: &str) -> Option<String> {
        let uri: Uri = url.parse().ok()?;
        let origin = |scheme: &Scheme, at: &Authority| {
            (
                scheme.clone(),
                at.host().to_ascii_lowercase(),
                port(scheme, at),
            )
        };
        let is_here =
            origin(uri.scheme()?, uri.authority()?) == origin(&self.scheme, &self.authority);
        let target = uri.path_and_query()?.as_str().strip_prefix(&self.prefix);
        target.filter(|_| is_here).map(str::to_owned)
    }

    fn target(&self, uri: &Uri) -> Option<uri::PathAndQuery> {
        let goes = |pair: &&str| {
            (self.forwarding.as_ref()).is_none_or(|own| passes_pair(own, pair) == Some(true))
        };
        let mut target = format!("{}{}", self.prefix, uri.path());
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        for (index, pair) in pairs.filter(goes).enumerate() {
            target.extend([if index == 0 { "?" } else { "&" }, pair]);
        }
        target.try_into().ok()
    }

    /// The most that it adds to the length of a URI's path and query.
    pub(super) fn added_len(&self) -> usize {
        "https://".len() + self.authority.as_str().len() + self.prefix.len()
    }

    /// One of its own headers that may be secret, and that a client would send on with a redirect.
    pub(super) fn exposed_header(&self) -> Option<&str> {
        let mut names = self.headers.keys().map(HeaderName::as_str);
        names.find(|name| !KEPT_FROM_REDIRECTS.contains(name) && !is_standard(name))
    }
}

/// The port that an `http` or `https` URL names or implies.
pub(crate) fn port(scheme: &Scheme, authority: &Authority) -> u16 {
    (authority.port_u16()).unwrap_or(if *scheme == Scheme::HTTPS { 443 } else { 80 })
}

/// Whether any server might read `path`, behind a prefix, as one outside that prefix. Servers differ
/// in what they decode first, and in whether a backslash or a `;` ends a segment.
fn may_leave_prefix(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    !path.starts_with('/')
        || decoded
            .split(['/', '\\', ';'])
            .any(|segment| segment == "..")
}

fn passes(forwarding: &Forwarding, header: &HeaderName, is_sensitive: bool) -> Option<bool> {
    forwarding.passes(
        header.as_str(),
        if is_sensitive {
            Named::Secret
        } else {
            Named::Header
        },
    )
}

fn passes_pair(forwarding: &Forwarding, pair: &str) -> Option<bool> {
    match pair {
        "" => Some(true),
        _ => forwarding.passes(&split_pair(pair).0.to_lowercase(), Named::Parameter),
    }
}

/// A query parameter's decoded name, and its value.
fn split_pair(pair: &str) -> (String, &str) {
    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
    (
        percent_decode_str(name).decode_utf8_lossy().into_owned(),
        value,
    )
}

fn shown(name: &str) -> String {
    format!(
        "`{}`",
        name.chars()
            .take(LONGEST_NAME)
            .collect::<String>()
            .escape_debug()
    )
}
