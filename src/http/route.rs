//! What a route's settings and its layer's mean for an HTTP request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::{Extensions, HeaderMap, Method};

use super::endpoint_url::EndpointUrl;
use super::libraries::{Inner, Libraries};
use super::memory::{Charge, Memory};
use super::request::proof::Trace;
use super::request::safety;
use super::roster::{Member, Roster};
use crate::destination::Key;
use crate::dns::{GivenAddresses, Names, Urgency};
use crate::driver::Route;
use crate::policy::Settings;
use crate::sync::{Mutex, lock};

/// What holds for the HTTP requests of all the routes of a layer.
#[derive(Clone)]
pub(crate) struct HttpSettings {
    /// Whether an `Idempotency-Key` counts on routes that do not say.
    pub trust_keys: bool,
    pub mark_exhausted: bool,
    pub request_memory: Arc<Memory>,
    pub response_memory: Arc<Memory>,
    /// When a connection was last retired, for the destinations in each slot.
    pub retired: Arc<Mutex<[Option<Instant>; 32]>>,
    pub libraries: &'static Libraries,
    /// The endpoints of the newest routes, for requests that began under older ones.
    pub rosters: Arc<Mutex<HashMap<Key, Arc<Roster>>>>,
    pub given: Arc<GivenAddresses>,
    /// It has these if it has built its client.
    pub names: Option<Arc<Names>>,
}

/// All that a request needs of its layer, behind one pointer.
pub(crate) struct HttpRoute {
    pub core: Arc<Route>,
    pub layer: HttpSettings,
    /// Its endpoints, if it has any.
    pub roster: Option<Arc<Roster>>,
    /// If its replicas are a name's addresses: this route with the latest of those.
    resolved: ArcSwapOption<Self>,
    /// Whether even a success needs more than a look at its status.
    pub(super) examines: bool,
    /// Whether a request with a safe method is repeatable, and needs nothing but a copy.
    pub(super) only_copies: bool,
}

impl HttpRoute {
    /// A `core` that has no endpoints is given those of the `roster`.
    pub(crate) fn new(mut core: Route, layer: HttpSettings, roster: Option<Arc<Roster>>) -> Self {
        if let Some(roster) = roster.as_ref().filter(|_| !core.has_endpoints()) {
            let endpoints = roster.bind(&core.shared.endpoints);
            core = core.with_endpoints(endpoints);
        }
        let settings = core.settings();
        let classifies = settings.classify_response.is_some() || settings.classify_body.is_some();
        let watches = settings.idle_timeout.is_some() || core.until.is_some();
        let examines =
            classifies || watches || settings.buffer_responses.is_some() || roster.is_some();
        let only_copies = core.resends && !core.interrupts && settings.idempotent != Some(false);
        let core = Arc::new(core);
        Self {
            core,
            layer,
            roster,
            resolved: ArcSwapOption::empty(),
            examines,
            only_copies,
        }
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        self.core.settings()
    }

    /// Whether a request that does not say so itself may be sent again after it took effect.
    #[inline]
    pub(super) fn is_repeatable(
        &self,
        method: &Method,
        headers: &HeaderMap,
        grpc: bool,
        own_key: bool,
    ) -> bool {
        let settings = self.settings();
        let trusts_key = || own_key || settings.trust_keys.unwrap_or(self.layer.trust_keys);
        safety::is_repeatable(
            method,
            headers,
            self.is_idempotent(method, grpc),
            trusts_key,
        )
    }

    /// Whether a repeat is harmless even without a key, by the policy or else by the method.
    #[inline]
    pub(super) fn is_idempotent(&self, method: &Method, grpc: bool) -> bool {
        let settings = self.settings();
        (settings.idempotent)
            .unwrap_or_else(|| (grpc && settings.grpc_codes != 0) || method.is_idempotent())
    }

    pub(super) fn url(&self, endpoint: Option<usize>) -> Option<&EndpointUrl> {
        self.roster.as_ref()?.url(endpoint?)
    }

    /// This route as a new request finds it, if its replicas are a name's addresses.
    pub(crate) fn resolved(&self) -> Option<Arc<Self>> {
        self.roster.as_ref()?.spreads.as_ref()?;
        let known = self.resolved.load_full();
        let latest = known.as_deref().unwrap_or(self);
        let Some(replicas) = latest.newer_replicas(Urgency::Usual) else {
            return known;
        };
        let resolved = self.with_replicas(replicas, &|_| false);
        self.resolved.store(resolved.clone());
        resolved
    }

    /// The route that was last [`resolved`](Self::resolved), or else this one.
    pub(crate) fn latest_core(&self) -> Arc<Route> {
        self.resolved.load().as_deref().unwrap_or(self).core.clone()
    }

    /// The replicas that its route has now, with their version, if they are not its own.
    pub(super) fn newer_replicas(&self, urgency: Urgency) -> Option<(u64, Vec<Member>)> {
        let own = self.roster.as_ref()?;
        if let Some(name) = &own.spreads {
            let (version, addresses) = self.layer.names.as_ref()?.addresses(name, urgency);
            return (version != own.version).then(|| (version, own.members_at(name, &addresses)));
        }
        let newest = lock(&self.layer.rosters).get(&own.route)?.clone();
        let is_newer =
            newest.version != own.version && own.lists_replicas() && newest.lists_replicas();
        is_newer.then(|| (newest.version, newest.replicas().cloned().collect()))
    }

    /// As [`Roster::with_replicas`].
    pub(super) fn with_replicas(
        &self,
        replicas: (u64, Vec<Member>),
        has_tried: &dyn Fn(usize) -> bool,
    ) -> Option<Arc<Self>> {
        let roster = self.roster.as_ref()?.with_replicas(replicas, has_tried);
        let core = self
            .core
            .overridden(self.core.policy.clone(), self.core.until);
        let core = core.with_endpoints(roster.bind(&self.core.shared.endpoints));
        Some(Arc::new(Self::new(
            core,
            self.layer.clone(),
            Some(Arc::new(roster)),
        )))
    }

    /// Whether a call of the inner service is known to be one send.
    pub(super) fn sends_once(&self, inner: Inner) -> bool {
        let by_itself = matches!(inner, Inner::Hyper | Inner::Channel | Inner::OwnReqwest);
        self.settings().sends_once.unwrap_or(by_itself)
    }

    /// Whether a poll of the body can only be the client's own, for the one send that it makes.
    pub(super) fn is_watchable(&self, inner: Inner) -> bool {
        matches!(inner, Inner::Hyper | Inner::Channel | Inner::Reqwest) && self.sends_once(inner)
    }

    /// The `idle_timeout` that was set. A handler is not a peer, so there it does not apply.
    #[inline]
    pub(super) fn idle_timeout(&self, inner: Inner) -> Option<Duration> {
        (self.settings().idle_timeout).filter(|_| inner != Inner::Handlers)
    }

    /// Whether tracing the first attempt of an unsafe request can show anything.
    pub(super) fn traces_first(&self, inner: Inner) -> bool {
        let settings = self.settings();
        settings.times_out() || (inner.is_stack() && settings.sends_once.is_none())
    }

    /// Handlers have no connection, and reqwest and tonic do not tell of theirs.
    pub(super) fn start_trace(
        &self,
        inner: Inner,
        n: u32,
        to: &mut Extensions,
    ) -> Option<Arc<Trace>> {
        let attach = || Trace::attach(n, to, self.layer.libraries.watch_connection);
        (inner.is_stack() || inner == Inner::Hyper).then(attach)
    }

    /// How much of a streamed body may be kept. What a factory can make again need not be.
    pub(super) fn charge_for_recording(&self, inner: Inner, safe: bool, factory: bool) -> Charge {
        let settings = self.settings();
        let limit = if factory || !self.core.resends {
            0
        } else {
            settings.replay_limit
        };
        let charge = |limit| Charge::new(limit, &self.layer.request_memory);
        // A classifier may declare any result not applied.
        let has_classifier = settings.classify_response.is_some()
            || settings.classify_body.is_some()
            || settings.classify_error.is_some();
        match inner {
            _ if safe || has_classifier => charge(limit),
            // Once a handler has read from it, an unsafe request is never repeated.
            Inner::Handlers => charge(0),
            // From then on, only an HTTP/2 server's refusal can let a client repeat it.
            _ => charge(limit).with_low_priority(),
        }
    }

    /// Whether a connection `to` this destination may be retired now. One may in each second.
    pub(super) fn may_retire(&self, to: Key) -> bool {
        let (now, mut slots) = (self.core.now(), lock(&self.layer.retired));
        let slot = to.slot(slots.len());
        let may = slots[slot].is_none_or(|last| now - last >= Duration::from_secs(1));
        may.then(|| slots[slot] = Some(now)).is_some()
    }
}
