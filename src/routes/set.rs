use std::fmt;
use std::sync::Arc;

use super::endpoints::Endpoints;
use super::index::Index;
use super::matcher::Match;
use crate::destination::Key;
use crate::http::Roster;
use crate::policy::{BuildError, Policy};

/// A policy for each route, and one for all other requests.
///
/// Of the routes that match, the most specific wins: by host (exact, wildcard, any), then by path
/// (literal, parameter, catch-all, from the left), then by method. Their order does not matter.
///
/// ```
/// use std::time::Duration;
/// use tower_reprise::{Match, Policy, RetryLayer, Routes};
///
/// let patient = Policy::builder().max_attempts(8).deadline(Duration::from_secs(300)).build()?;
/// let routes = Routes::builder(Policy::default())
///     .route(Match::path("/reports/{id}"), patient)
///     .route(Match::path("/payments/{*rest}"), Policy::never())
///     .build()?;
/// let layer = RetryLayer::new(routes);
/// # Ok::<(), tower_reprise::BuildError>(())
/// ```
#[derive(Clone)]
pub struct Routes {
    pub(crate) default: Entry,
    pub(crate) entries: Arc<[Entry]>,
    index: Option<Arc<Index>>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub name: Arc<str>,
    pub destination: Key,
    pub policy: Policy,
    pub endpoints: Option<Arc<Roster>>,
}

impl Routes {
    /// A builder, with the policy for requests that match no route.
    pub fn builder(default: Policy) -> RoutesBuilder {
        let routes = Vec::new();
        RoutesBuilder { default, routes }
    }

    /// The name and policy of the route that covers `request`.
    pub fn find<B>(&self, request: &http::Request<B>) -> (&str, &Policy) {
        let at = self.position(request, || None);
        let entry = at.and_then(|at| self.entries.get(at));
        let entry = entry.unwrap_or(&self.default);
        (&entry.name, &entry.policy)
    }

    /// `whole_path` gives the path as it was before a nested router removed a prefix.
    #[inline]
    pub(crate) fn position<'a, B>(
        &self,
        request: &http::Request<B>,
        whole_path: impl FnOnce() -> Option<&'a str>,
    ) -> Option<usize> {
        let index = self.index.as_ref()?;
        let (method, uri, headers) = (request.method(), request.uri(), request.headers());
        index.find(method, uri, headers, whole_path())
    }
}

impl From<Policy> for Routes {
    fn from(policy: Policy) -> Self {
        Self {
            default: Entry {
                name: "default".into(),
                destination: Key::default().and(""),
                policy,
                endpoints: None,
            },
            entries: Arc::new([]),
            index: None,
        }
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = std::iter::once(&self.default).chain(&*self.entries);
        f.debug_map()
            .entries(entries.map(|entry| (&entry.name, &entry.policy)))
            .finish()
    }
}

/// Builds [`Routes`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RoutesBuilder {
    default: Policy,
    routes: Vec<(Match, Policy, Endpoints)>,
}

impl RoutesBuilder {
    /// Adds a route.
    pub fn route(self, requests: Match, policy: Policy) -> Self {
        self.route_to(requests, policy, Endpoints::NONE)
    }

    /// Adds a route that has replicas or fallbacks. It must match one exact host.
    pub fn route_to(mut self, requests: Match, policy: Policy, endpoints: Endpoints) -> Self {
        self.routes.push((requests, policy, endpoints));
        self
    }

    /// The routes, or the first that has a bad pattern or endpoint, or ties with another.
    pub fn build(self) -> Result<Routes, BuildError> {
        let mut index = Index::default();
        let mut entries = Vec::with_capacity(self.routes.len());
        let place = |at: usize| self.routes[at].0.place(at + 1);
        for (at, (requests, policy, endpoints)) in self.routes.iter().enumerate() {
            let name = requests.name.clone();
            let name = name.unwrap_or_else(|| format!("route_{}", at + 1));
            if name.is_empty() || name.contains(char::is_control) {
                let rule = "must be one line of text";
                return Err(BuildError::new("name", name, rule).at(place(at)));
            }
            (index.insert(requests, at, &place)).map_err(|error| error.at(place(at)))?;
            let covered = (&requests.host, &requests.path, &requests.methods);
            let destination = Key::default().and(format!("{covered:?}"));
            let endpoints = endpoints.check(requests, destination);
            entries.push(Entry {
                endpoints: endpoints
                    .map_err(|error| error.at(place(at)))?
                    .map(Arc::new),
                name: name.into(),
                destination,
                policy: policy.clone(),
            });
        }
        Ok(Routes {
            index: (!entries.is_empty()).then(|| Arc::new(index)),
            entries: entries.into(),
            ..self.default.into()
        })
    }
}
