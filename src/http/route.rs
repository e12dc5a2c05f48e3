//! What a route's settings and its layer's mean for an HTTP request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Extensions, HeaderMap, Method};

use super::address::{Address, Addresses};
use super::libraries::{Inner, Libraries};
use super::memory::{Charge, Memory};
use super::request::proof::Trace;
use super::request::safety;
use crate::destination::Key;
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
}

/// All that a request needs of its layer, behind one pointer.
pub(crate) struct HttpRoute {
    pub core: Arc<Route>,
    pub layer: HttpSettings,
    /// Those of its endpoints, if it has any.
    pub addresses: Option<Arc<Addresses>>,
    /// Whether even a success needs more than a look at its status.
    pub(super) examines: bool,
    /// Whether a request with a safe method is repeatable, and needs nothing but a copy.
    pub(super) only_copies: bool,
}

impl HttpRoute {
    pub(crate) fn new(core: Route, layer: HttpSettings, addresses: Option<Arc<Addresses>>) -> Self {
        let settings = core.settings();
        let classifies = settings.classify_response.is_some() || settings.classify_body.is_some();
        let watches = settings.idle_timeout.is_some() || core.until.is_some();
        let examines =
            classifies || watches || settings.buffer_responses.is_some() || addresses.is_some();
        let only_copies = core.resends && !core.interrupts && settings.idempotent != Some(false);
        let core = Arc::new(core);
        Self {
            core,
            layer,
            addresses,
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

    pub(super) fn address(&self, endpoint: Option<usize>) -> Option<&Address> {
        self.addresses.as_ref()?.get(endpoint?)
    }

    /// Whether a call of the inner service is known to be one send.
    pub(super) fn sends_once(&self, inner: Inner) -> bool {
        let by_itself = matches!(inner, Inner::Hyper | Inner::Channel);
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
