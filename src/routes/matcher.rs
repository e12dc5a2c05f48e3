use http::Method;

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
