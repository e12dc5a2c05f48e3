use std::sync::Arc;

use super::overrides::Override;
use crate::destination::{Account, Key};
use crate::driver::{Route, Shared};
use crate::http::{Extras, HttpRoute, HttpSettings, Options, Roster};
use crate::report::Observer;
use crate::routes::{Entry, Routes};
use crate::sync::lock;

/// A layer's own settings and state, which outlive any one set of routes.
#[derive(Clone)]
pub(crate) struct LayerSettings {
    pub shared: Shared,
    pub http: HttpSettings,
    /// Makes the observers that the enabled features give a route of this name.
    pub telemetry: fn(&Arc<str>) -> Vec<Arc<dyn Observer>>,
    pub observers: Vec<Arc<dyn Observer>>,
}

impl LayerSettings {
    fn bind(&self, entry: &Entry) -> Arc<HttpRoute> {
        let mut observers = (self.telemetry)(&entry.name);
        observers.extend_from_slice(&self.observers);
        let (name, policy) = (entry.name.clone(), entry.policy.clone());
        let route = Route::new(name, policy, self.shared.clone(), observers.into());
        self.share(route, entry.endpoints.clone())
    }

    fn share(&self, route: Route, roster: Option<Arc<Roster>>) -> Arc<HttpRoute> {
        Arc::new(HttpRoute::new(route, self.http.clone(), roster))
    }
}

type Selected = (Arc<HttpRoute>, Key, Option<Box<Extras>>);

/// One set of routes, bound to a layer.
pub(super) struct Table {
    pub(super) routes: Routes,
    pub(super) settings: LayerSettings,
    /// Each route with its destination for requests that name no host, the default first.
    default: (Arc<HttpRoute>, Key),
    bound: Vec<(Arc<HttpRoute>, Key)>,
}

impl Table {
    pub(super) fn new(routes: Routes, settings: LayerSettings) -> Self {
        let rosters = routes
            .entries
            .iter()
            .filter_map(|entry| entry.endpoints.clone());
        *lock(&settings.http.rosters) = rosters.map(|roster| (roster.route, roster)).collect();
        let bind = |entry: &Entry| (settings.bind(entry), entry.destination);
        Self {
            default: bind(&routes.default),
            bound: routes.entries.iter().map(bind).collect(),
            routes,
            settings,
        }
    }

    /// The routes that have endpoints, each with those of the moment.
    pub(super) fn with_endpoints(&self) -> impl Iterator<Item = Arc<Route>> {
        let with_endpoints = self
            .bound
            .iter()
            .filter(|(route, _)| route.roster.is_some());
        with_endpoints.map(|(route, _)| route.latest_core())
    }

    /// The route, destination and own settings of a request that is not HTTP.
    #[inline]
    pub(super) fn default<'a>(
        &self,
        own: Option<&'a Override>,
    ) -> (Arc<Route>, Account, Option<&'a Options>) {
        let (route, origin) = &self.default;
        let route = own.map_or_else(
            || route.core.clone(),
            |own| self.apply(own, route).core.clone(),
        );
        let options = own.map(|own| &own.options);
        (
            route,
            Account {
                origin: *origin,
                tenant: options.and_then(|own| own.budget_key),
            },
            options,
        )
    }

    /// The route, destination and own settings of `request`. A server's callers choose its
    /// authority, so there that is no destination.
    #[inline(always)]
    pub(super) fn select<B>(
        &self,
        request: &http::Request<B>,
        serves: bool,
        own: Option<&Override>,
    ) -> Selected {
        let original_path = self.settings.http.libraries.original_path;
        let whole_path = || original_path(serves.then(|| request.extensions())?);
        let found = (self.routes.position(request, whole_path)).and_then(|at| self.bound.get(at));
        let (route, own_destination) = found.unwrap_or(&self.default);
        let destination = match request.uri().authority() {
            Some(authority) if !serves => Key::origin(request.uri().scheme(), authority),
            _ => *own_destination,
        };
        if own.is_none() && request.extensions().is_empty() && route.roster.is_none() {
            return (route.clone(), destination, None);
        }
        self.apply_both(request.extensions().get(), own, route, destination)
    }

    /// Applies a request's own settings, and then its layer's.
    fn apply_both(
        &self,
        first: Option<&Override>,
        second: Option<&Override>,
        route: &Arc<HttpRoute>,
        to: Key,
    ) -> Selected {
        let resolved = route.resolved();
        let both = first.zip(second).map(|(first, second)| first.or(second));
        let Some(own) = both.as_ref().or(first).or(second) else {
            return (resolved.unwrap_or_else(|| route.clone()), to, None);
        };
        (
            self.apply(own, resolved.as_ref().unwrap_or(route)),
            to,
            Extras::of(&own.options),
        )
    }

    fn apply(&self, own: &Override, route: &Arc<HttpRoute>) -> Arc<HttpRoute> {
        if own.policy.is_none() && own.until.is_none() {
            return route.clone();
        }
        let policy = own.policy.as_ref().unwrap_or(&route.core.policy).clone();
        (self.settings).share(
            route.core.overridden(policy, own.until),
            route.roster.clone(),
        )
    }
}
