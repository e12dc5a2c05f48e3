use std::sync::Arc;

use super::routes::Entry;
use super::{Override, Policy, Routes};
use crate::budget::Destination;
use crate::engine::{Observer, Route, Shared};
use crate::http::{BoundRules, Boundary, Memory, Options};

pub type BoundRoute = Route<BoundRules>;

/// A layer's own settings and state, which outlive any one set of routes.
#[derive(Clone)]
pub struct Settings {
    pub shared: Shared,
    pub boundary: Boundary,
    pub observers: Vec<Arc<dyn Observer>>,
}

impl Settings {
    pub fn new(trust_keys: bool) -> Self {
        Self {
            shared: Shared::default(),
            boundary: Boundary {
                trust_keys,
                mark_exhausted: false,
                request_memory: Memory::for_requests(64 << 20),
                response_memory: Memory::for_responses(),
                libraries: &crate::LIBRARIES,
            },
            observers: Vec::new(),
        }
    }

    fn rules(&self, policy: &Policy) -> BoundRules {
        BoundRules {
            policy: (*policy.rules).clone(),
            layer: self.boundary.clone(),
        }
    }

    fn bind(&self, entry: &Entry) -> Arc<BoundRoute> {
        let mut observers = crate::telemetry(&entry.name);
        observers.extend_from_slice(&self.observers);
        Arc::new(Route::new(
            entry.name.clone(),
            entry.destination,
            (*entry.policy.timing).clone(),
            self.rules(&entry.policy),
            self.shared.clone(),
            observers.into(),
        ))
    }
}

/// One set of routes, bound to a layer.
pub struct Table {
    pub(super) routes: Routes,
    pub(super) settings: Settings,
    pub(super) default: Arc<BoundRoute>,
    bound: Vec<Arc<BoundRoute>>,
}

impl Table {
    pub(super) fn new(routes: Routes, settings: Settings) -> Self {
        Self {
            default: settings.bind(&routes.default),
            bound: routes.entries.iter().map(|e| settings.bind(e)).collect(),
            routes,
            settings,
        }
    }

    /// The route, bucket and own settings of `request`. A server's callers choose its authority.
    #[inline(always)]
    pub(super) fn select<B>(
        &self,
        request: &http::Request<B>,
        serves: bool,
    ) -> (Arc<BoundRoute>, Destination, Option<Box<Options>>) {
        let original_path = self.settings.boundary.libraries.original_path;
        let whole_path = || original_path(request.extensions()).filter(|_| serves);
        let found = (self.routes.position(request, whole_path)).and_then(|at| self.bound.get(at));
        let route = found.unwrap_or(&self.default);
        let destination = match request.uri().authority() {
            Some(authority) if !serves => Destination::authority(authority.as_str()),
            _ => route.destination,
        };
        let (route, options) = if request.extensions().is_empty() {
            (route.clone(), None)
        } else {
            self.apply_override(route, request.extensions())
        };
        (route, destination, options)
    }

    fn apply_override(
        &self,
        route: &Arc<BoundRoute>,
        extensions: &http::Extensions,
    ) -> (Arc<BoundRoute>, Option<Box<Options>>) {
        let own = extensions.get::<Override>();
        let route = match own.and_then(|own| own.policy.as_ref()) {
            Some(policy) => {
                Arc::new(route.overridden((*policy.timing).clone(), self.settings.rules(policy)))
            }
            None => route.clone(),
        };
        (route, own.map(|own| Box::new(own.options.clone())))
    }
}
