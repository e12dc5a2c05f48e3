//! A route's replicas and fallbacks, as users give them and as the layer uses them.

use std::collections::HashSet;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::matcher::Match;
use crate::destination::{Key, Seat};
use crate::dns::{Dial, Lane};
use crate::http::{EndpointUrl, Forwarding, Member, Roster, Via, port};
use crate::policy::BuildError;

const MOST_ENDPOINTS: usize = 1000;

/// Another place to send a route's requests. A URL converts into it.
#[derive(Clone)]
#[must_use]
pub struct Endpoint {
    url: String,
    headers: Vec<(String, String)>,
    forward: Vec<String>,
    drop: Vec<String>,
}

impl Endpoint {
    /// An `http` or `https` URL. Its path, if it has one, is put before each request's path.
    pub fn new(url: impl Into<String>) -> Self {
        let (headers, forward, drop) = Default::default();
        Self {
            url: url.into(),
            headers,
            forward,
            drop,
        }
    }

    /// Sends this header to this endpoint alone, in place of the request's own of that name. Its
    /// value is treated as a secret.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends this fallback the headers and query parameters that have these names. A name may end in
    /// `*`, but a credential is sent only if its whole name is listed.
    ///
    /// A fallback is not used for a request with a part that is neither standard, nor a credential, nor
    /// listed here or in [`drop`](Self::drop). For another region of the same service, list `*` and `authorization`.
    pub fn forward(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.forward.extend(names.into_iter().map(Into::into));
        self
    }

    /// Sends this fallback its requests without the headers and query parameters that have these
    /// names. A name may end in `*`. Of this list and [`forward`](Self::forward), the longer match counts.
    pub fn drop(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.drop.extend(names.into_iter().map(Into::into));
        self
    }

    /// The URL without the parts that may hold a secret: a login, a path and a query.
    fn shown(&self) -> String {
        let (login, url) =
            (self.url.rsplit_once('@')).map_or(("", &*self.url), |(_, rest)| ("…@", rest));
        let host = url.find("://").map_or(0, |at| at + 3);
        match url[host..]
            .find(['/', '?'])
            .map(|at| url.split_at(host + at + 1))
        {
            Some((start, rest)) if !rest.trim().is_empty() => format!("{login}{start}…"),
            _ => format!("{login}{url}"),
        }
    }

    fn address(&self, is_fallback: bool) -> Result<EndpointUrl, String> {
        let uri = self
            .url
            .parse::<Uri>()
            .map(Uri::into_parts)
            .unwrap_or_default();
        let scheme = uri
            .scheme
            .filter(|scheme| ["http", "https"].contains(&scheme.as_str()));
        let authority = uri
            .authority
            .filter(|authority| !authority.host().is_empty());
        let (Some(scheme), Some(authority), Some(path)) = (scheme, authority, uri.path_and_query)
        else {
            return Err("expected an ASCII URL such as \"https://host:8443/prefix\"".into());
        };
        if authority.as_str().contains('@') {
            return Err(
                "a login is not sent from a URL; give the endpoint an `authorization` header"
                    .into(),
            );
        } else if authority.as_str() != authority.host()
            && authority.port_u16().is_none_or(|port| port == 0)
        {
            return Err("the port must be a number from 1 to 65535".into());
        } else if self.url.contains(['?', '#']) {
            return Err("the URL cannot have a query or a fragment".into());
        } else if !is_fallback && self.forward.len() + self.drop.len() > 0 {
            return Err(
                "a replica gets each request whole; `forward` and `drop` are for fallbacks".into(),
            );
        }
        let mut headers = HeaderMap::new();
        for (number, (name, value)) in (1..).zip(&self.headers) {
            // A name that is not valid may be a whole line with its value.
            let name = HeaderName::try_from(name)
                .map_err(|_| format!("its header number {number} has no valid name"))?;
            let bad_value =
                |_| format!("the value of its header {name} must be one line of ASCII text");
            let mut value = HeaderValue::try_from(value).map_err(bad_value)?;
            value.set_sensitive(true);
            headers
                .try_append(name, value)
                .map_err(|_| "it has too many headers")?;
        }
        let prefix = path.path().trim_end_matches('/').to_owned();
        Ok(EndpointUrl {
            scheme,
            authority,
            prefix,
            headers,
            forwarding: is_fallback
                .then(|| Forwarding::new(&self.forward, &self.drop))
                .transpose()?,
        })
    }
}

impl<T: AsRef<str>> From<T> for Endpoint {
    fn from(url: T) -> Self {
        Self::new(url.as_ref())
    }
}

partial_debug!(Endpoint, |endpoint| url: endpoint.shown());

/// Where a route's requests go beside or in place of their own host.
///
/// ```
/// use tower_reprise::{Endpoint, Endpoints, Match, Policy, Routes};
///
/// let cluster = Endpoints::replicas(["http://10.0.0.1:9200", "http://10.0.0.2:9200"])
///     .and_fallbacks([Endpoint::new("https://search.example/v2").header("x-api-key", "secret")]);
/// let routes = Routes::builder(Policy::default())
///     .route_to(Match::host("search.internal"), Policy::default(), cluster)
///     .build()?;
/// # Ok::<(), tower_reprise::BuildError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Endpoints {
    pub(crate) replicas: Option<Vec<Endpoint>>,
    pub(crate) fallbacks: Option<Vec<Endpoint>>,
    /// Whether the replicas are the addresses of the route's host.
    pub(crate) is_dns: bool,
}

impl Endpoints {
    pub(crate) const NONE: Self = Self {
        replicas: None,
        fallbacks: None,
        is_dns: false,
    };

    /// Makes each address of the route's host a replica, and follows them as they change. The name
    /// stays in `Host` and in TLS. This needs a client that the layer has built.
    pub fn dns() -> Self {
        Self {
            is_dns: true,
            ..Self::NONE
        }
    }

    /// Copies of one service, which share the traffic in place of the request's own host. They get
    /// the caller's credentials.
    pub fn replicas(replicas: impl IntoIterator<Item = impl Into<Endpoint>>) -> Self {
        let replicas = Some(replicas.into_iter().map(Into::into).collect());
        Self {
            replicas,
            ..Self::NONE
        }
    }

    /// Other services, which are used in this order while the request's own host fails. They get only
    /// standard headers and what they [`forward`](Endpoint::forward).
    pub fn fallbacks(fallbacks: impl IntoIterator<Item = impl Into<Endpoint>>) -> Self {
        Self::NONE.and_fallbacks(fallbacks)
    }

    /// Sets the [fallbacks](Self::fallbacks), which are used while all the replicas fail.
    pub fn and_fallbacks(
        mut self,
        fallbacks: impl IntoIterator<Item = impl Into<Endpoint>>,
    ) -> Self {
        self.fallbacks = Some(fallbacks.into_iter().map(Into::into).collect());
        self
    }

    /// Checks them for a `route` that covers these `requests`. `None` if there are none.
    pub(super) fn check(&self, requests: &Match, route: Key) -> Result<Option<Roster>, BuildError> {
        let host = requests.host.as_deref().filter(|host| !host.contains('*'));
        const NO_HOST: &str = "endpoints need a route with an exact `host`";
        let own_name = Arc::<str>::from(host.unwrap_or_default());
        let mut authorities = HashSet::new();
        let (mut all, mut urls, mut service) = (Vec::new(), HashSet::new(), 0);
        if self.is_dns {
            host.ok_or_else(|| BuildError::new("replicas", "dns", NO_HOST))?;
            all.push(Member::of_address(
                route,
                Lane {
                    name: own_name,
                    dial: Dial::Any,
                },
            ));
        } else if self.replicas.is_none() {
            authorities.insert(own_name.to_string());
            all.push(Member {
                seat: Seat::new(route, 0),
                name: own_name,
                via: Via::OwnHost,
            });
        }
        for (field, list) in [("replicas", &self.replicas), ("fallbacks", &self.fallbacks)] {
            if let Some(none @ []) = list.as_deref() {
                return Err(BuildError::new(
                    field,
                    none,
                    "the list is empty; for none, leave it out",
                ));
            }
            for endpoint in list.iter().flatten() {
                let refuse = |problem: &str| BuildError::new(field, endpoint.shown(), problem);
                host.ok_or_else(|| refuse(NO_HOST))?;
                if all.len() >= MOST_ENDPOINTS {
                    return Err(refuse(&format!(
                        "a route has at most {MOST_ENDPOINTS} endpoints"
                    )));
                }
                let address = endpoint
                    .address(field == "fallbacks")
                    .map_err(|problem| refuse(&problem))?;
                let url = normal(&address);
                service += u16::from(field == "fallbacks");
                let seat = Seat::new(route.and(&url), service);
                if !urls.insert(url) {
                    return Err(refuse("this endpoint is listed twice"));
                }
                let name = name(&address, all.len(), &mut authorities).into();
                all.push(Member {
                    seat,
                    name,
                    via: Via::Url(Arc::new(address)),
                });
            }
        }
        Ok((self.is_dns || !urls.is_empty()).then(|| Roster::new(route, all)))
    }
}

/// A URL that is the same for all the ways to write it.
fn normal(
    EndpointUrl {
        scheme,
        authority,
        prefix,
        ..
    }: &EndpointUrl,
) -> String {
    let port = port(scheme, authority);
    let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
    format!("{scheme}://{host}:{port}{prefix}")
}

/// The host and port, and its place in the list if those are `taken`. A path may hold a key.
fn name(address: &EndpointUrl, index: usize, taken: &mut HashSet<String>) -> String {
    match taken.insert(address.authority.to_string()) {
        true => address.authority.to_string(),
        false => format!("{}#{}", address.authority, index + 1),
    }
}
