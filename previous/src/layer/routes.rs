use std::fmt;
use std::sync::Arc;

use http::Method;

use super::matching::Index;
use super::{BuildError, Policy};
use crate::budget::Destination;

/// Which requests a route covers. What is left out matches anything.
///
/// ```
/// use http::Method;
/// use tower_reprise::Match;
///
/// Match::host("*.example.com").and_path("/search/{*rest}").and_methods([Method::GET]).named("search");
/// Match::path("/helloworld.Greeter/{method}"); // a gRPC service
/// ```
#[derive(Clone, Debug, Default)]
pub struct Match {
    pub(super) name: Option<String>,
    pub(super) host: Option<String>,
    pub(super) path: Option<String>,
    pub(super) methods: Option<Vec<Method>>,
}

impl Match {
    /// A host without a port, in any letter case. `*.example.com` covers every name below
    /// `example.com`, and not that name itself.
    pub fn host(host: impl Into<String>) -> Self {
        Self::default().and_host(host)
    }

    /// A path pattern as in axum: `/reports/{id}`, `/payments/{*rest}`. The latter also covers
    /// `/payments` and `/payments/`.
    pub fn path(path: impl Into<String>) -> Self {
        Self::default().and_path(path)
    }

    /// Any of these methods.
    pub fn methods(methods: impl IntoIterator<Item = Method>) -> Self {
        Self::default().and_methods(methods)
    }

    /// Narrows the match to a [host](Self::host).
    #[must_use]
    pub fn and_host(mut self, host: impl Into<String>) -> Self {
        self.host = Some(host.into());
        self
    }

    /// Narrows the match to a [path pattern](Self::path).
    #[must_use]
    pub fn and_path(mut self, path: impl Into<String>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Narrows the match to these methods.
    #[must_use]
    pub fn and_methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.methods = Some(methods.into_iter().collect());
        self
    }

    /// The route's name in logs and metrics. Without one it is `route_1`, `route_2`, by its place.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// How messages refer to this route, which is the `number`th.
    pub(crate) fn place(&self, number: usize) -> String {
        match (&self.name, self.path.as_ref().or(self.host.as_ref())) {
            (Some(name), _) => format!("route {name:?}"),
            (None, Some(pattern)) => format!("route {number} ({pattern:?})"),
            (None, None) => format!("route {number}"),
        }
    }
}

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
    pub(super) default: Entry,
    pub(super) entries: Arc<[Entry]>,
    pub(super) index: Option<Arc<Index>>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub name: Arc<str>,
    pub destination: Destination,
    pub policy: Policy,
}

impl Routes {
    /// A builder, with the policy for requests that match no route.
    pub fn builder(default: Policy) -> RoutesBuilder {
        let routes = Vec::new();
        RoutesBuilder { default, routes }
    }

    /// The name and policy of the route that covers `request`.
    pub fn find<B>(&self, request: &http::Request<B>) -> (&str, &Policy) {
        let entry = self
            .position(request, || None)
            .and_then(|at| self.entries.get(at));
        let entry = entry.unwrap_or(&self.default);
        (&entry.name, &entry.policy)
    }

    /// `whole_path` gives the path as it was before a nested router removed a prefix.
    #[inline]
    pub(super) fn position<'a, B>(
        &self,
        request: &http::Request<B>,
        whole_path: impl FnOnce() -> Option<&'a str>,
    ) -> Option<usize> {
        let index = self.index.as_ref()?;
        index.find(
            request.method(),
            request.uri(),
            request.headers(),
            whole_path(),
        )
    }
}

impl From<Policy> for Routes {
    fn from(policy: Policy) -> Self {
        Self {
            default: Entry {
                name: "default".into(),
                destination: Destination::route(""),
                policy,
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
    routes: Vec<(Match, Policy)>,
}

impl RoutesBuilder {
    /// Adds a route.
    pub fn route(mut self, requests: Match, policy: Policy) -> Self {
        self.routes.push((requests, policy));
        self
    }

    /// The routes, or the first that has a bad pattern or ties with another.
    pub fn build(self) -> Result<Routes, BuildError> {
        let mut index = Index::default();
        let mut entries = Vec::with_capacity(self.routes.len());
        let place = |at: usize| self.routes[at].0.place(at + 1);
        for (at, (requests, policy)) in self.routes.iter().enumerate() {
            let name = requests.name.clone();
            let name = name.unwrap_or_else(|| format!("route_{}", at + 1));
            if name.is_empty() || name.contains(char::is_control) {
                let rule = "must be one line of text";
                return Err(BuildError::new("name", name, rule).at(place(at)));
            }
            (index.insert(requests, at, &place)).map_err(|error| error.at(place(at)))?;
            let covered = (&requests.host, &requests.path, &requests.methods);
            entries.push(Entry {
                name: name.into(),
                destination: Destination::route(&format!("{covered:?}")),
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
