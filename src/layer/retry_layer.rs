use std::fmt::Debug;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tower::Layer;

use super::advice::Reusable;
use super::handle::RoutesHandle;
use super::overrides::Override;
use super::service::{Client, Retry};
use super::table::{LayerSettings, Table};
use crate::driver::Shared;
use crate::http::{Body, BodyFn, Inner, Memory};
use crate::plain::Plain;
use crate::report::{Attempt, BoxError, Event, Verdict};
use crate::resume::Resuming;
use crate::routes::Routes;
use crate::time::{Clock, seeded};

/// Adds retries to a service.
///
/// A layer holds the budget's tokens, and its clones and services share them. Make it once, not
/// for each request.
///
/// Layers do not multiply. An attempt is not retried if another of these layers gave up on a
/// transient failure inside it, even in a call whose result a handler or a closure went on to ignore.
///
/// | Constructor | Wraps | Returns |
/// |---|---|---|
/// | [`new`](Self::new) | an HTTP or gRPC client | the last response, or an [`Error`](crate::Error) |
/// | [`server`](Self::server) | handlers | always a response |
/// | [`plain`](Self::plain) | any service with a `Clone` request | the last `Ok`, or an [`Error`](crate::Error) |
#[derive(Clone)]
pub struct RetryLayer<P = Client> {
    pub(super) live: Arc<ArcSwap<Table>>,
    pub(super) family: RoutesHandle,
    pub(crate) protocol: P,
    pub(super) own: Option<Arc<Override>>,
}

impl RetryLayer<Client> {
    /// For a body type of another crate that can be cloned, as with `kube::client::Body::try_clone`. A
    /// request whose body gives `None` is sent once.
    #[must_use]
    pub fn clone_body<B>(self, clone: fn(&B) -> Option<B>) -> RetryLayer<Client<BodyFn<B>>> {
        self.with_protocol(|_| Client(BodyFn::clones(clone)))
    }

    /// For a body type of another crate that can be made from our [`Body`], as with `OctoBody::new`.
    /// Bodies are then recorded as streams are.
    #[must_use]
    pub fn rebuild_body<B>(self, rebuild: fn(Body) -> B) -> RetryLayer<Client<BodyFn<B>>>
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        self.with_protocol(|_| Client(BodyFn::rebuilds(rebuild)))
    }
}

impl<K> RetryLayer<Client<K>> {
    /// Continues the body of a GET when it breaks off or stalls, by asking for the missing range.
    /// The reader gets one unbroken body, or a correct start of it and then an error.
    ///
    /// The response needs a strong `ETag` or an old `Last-Modified`, and must not be decoded. The body
    /// keeps a clone of the inner service, which must therefore be `Send + 'static`.
    #[must_use]
    pub fn resuming(self) -> RetryLayer<Resuming<K>> {
        self.with_protocol(|Client(keeper)| Resuming(keeper))
    }
}

impl<C, H> RetryLayer<Plain<C, H>> {
    /// Runs `hook` before each retry or hedge, with the request and the attempt before. The
    /// request it returns is used from then on; an error ends the request.
    pub fn before_retry<Req, G, Fut>(self, hook: G) -> RetryLayer<Plain<C, G>>
    where
        G: Fn(Req, Attempt) -> Fut + Clone,
        Fut: Future<Output = Result<Req, BoxError>> + Send + 'static,
    {
        self.with_protocol(
            |Plain {
                 classifier,
                 shares_policy,
                 ..
             }| Plain {
                classifier,
                hook,
                shares_policy,
            },
        )
    }
}

impl<P> RetryLayer<P> {
    /// Takes time from `clock` in place of tokio's. The budget starts afresh.
    #[must_use]
    pub fn with_clock(self, clock: impl Clock) -> Self {
        self.change(|s| {
            s.shared = Shared::new(clock, s.shared.random.clone(), s.shared.pauses.clone())
        })
    }

    /// Takes jitter from `draw`, which gives numbers from 0 to 1; 1 is the longest delay.
    #[must_use]
    pub fn with_random(self, draw: impl Fn() -> f64 + Send + Sync + 'static) -> Self {
        self.change(|settings| settings.shared.random = Arc::new(draw))
    }

    /// Takes jitter from a generator with this seed, so that a test repeats itself.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        self.change(|settings| settings.shared.random = seeded(seed))
    }

    /// Calls `observer` with every [`Event`], on the request's own task. Keep it quick. It is not
    /// called while the thread is unwinding from a panic.
    #[must_use]
    pub fn with_observer(self, observer: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.change(|settings| settings.observers.push(Arc::new(observer)))
    }

    /// The most bytes of streamed request bodies that the layer keeps at once, not counting the
    /// first 16 KiB of each. Default 64 MiB.
    #[must_use]
    pub fn with_replay_memory(self, bytes: usize) -> Self {
        self.change(|settings| settings.http.request_memory = Memory::for_requests(bytes))
    }

    /// For a gateway: an `Idempotency-Key` comes from a caller and proves nothing about the
    /// upstream, so it counts only on routes that [`trust_keys`](crate::PolicyBuilder::trust_keys).
    #[must_use]
    pub fn distrust_keys(self) -> Self {
        self.change(|settings| settings.http.trust_keys = false)
    }

    /// Adds `x-should-retry: false` to a response that has used all its attempts and carries no
    /// hint, so that retry layers in the services that called this one do not start over.
    #[must_use]
    pub fn mark_exhausted(self) -> Self {
        self.change(|settings| settings.http.mark_exhausted = true)
    }

    /// A clone that gives everything it runs or sends these settings, unless a request's own say
    /// otherwise. It is cheap enough to make for each call.
    #[must_use]
    pub fn with_override(&self, own: Override) -> Self
    where
        P: Clone,
    {
        let own = self.merged(Some(own));
        Self {
            own,
            ..self.clone()
        }
    }

    /// A [`plain`](RetryLayer::plain) layer with this `classifier`, which shares this layer's settings,
    /// default policy and budget. So one budget can serve services of different types. The policy's
    /// `before_retry` does not run for them.
    #[must_use]
    pub fn with_classifier<C, T, E>(&self, classifier: C) -> RetryLayer<Plain<C>>
    where
        P: Clone,
        C: Fn(&Result<T, E>) -> Verdict + Clone,
    {
        (self.clone()).with_protocol(|_| Plain::new(classifier, true))
    }

    /// A handle that replaces the routes, pauses the retries and shows the state of this layer, its services, and every layer that was
    /// made from the same constructor call by `clone` or a setting such as `with_seed`.
    pub fn handle(&self) -> RoutesHandle {
        self.family.clone()
    }

    pub(crate) fn bind(routes: Routes, settings: LayerSettings, protocol: P) -> Self {
        let family = RoutesHandle::new(&settings);
        let live = family.join(|| Table::new(routes, settings));
        Self {
            live,
            family,
            protocol,
            own: None,
        }
    }

    /// `inner` with this layer's settings and routes, for any `protocol`.
    pub(crate) fn wrap<S, Q>(
        &self,
        inner: S,
        kind: Option<Inner>,
        protocol: Q,
        own: Option<Override>,
    ) -> Retry<S, Q> {
        Retry::new(inner, kind, protocol, self.live.clone(), self.merged(own))
    }

    /// This layer for a client of its own, and the names that the two share.
    #[cfg(feature = "hyper")]
    pub(crate) fn with_names(&self, look_up: crate::dns::LookUp) -> (Self, Arc<crate::dns::Names>)
    where
        P: Clone,
    {
        let LayerSettings { shared, http, .. } = self.live.load().settings.clone();
        let names = Arc::new(crate::dns::Names::new(look_up, http.given, shared.clock));
        let layer = (self.clone()).change(|settings| settings.http.names = Some(names.clone()));
        (layer, names)
    }

    /// `own`, with what it leaves out taken from the layer's.
    fn merged(&self, own: Option<Override>) -> Option<Arc<Override>> {
        match (own, &self.own) {
            (Some(own), Some(layers)) => Some(Arc::new(own.or(layers))),
            (own, layers) => own.map(Arc::new).or(layers.clone()),
        }
    }

    fn with_protocol<Q>(self, change: impl FnOnce(P) -> Q) -> RetryLayer<Q> {
        RetryLayer {
            live: self.live,
            family: self.family,
            protocol: change(self.protocol),
            own: self.own,
        }
    }

    /// Clones and services that exist keep their settings.
    fn change(mut self, change: impl FnOnce(&mut LayerSettings)) -> Self {
        self.live = self.family.join(|| {
            let table = self.live.load();
            let mut settings = table.settings.clone();
            change(&mut settings);
            Table::new(table.routes.clone(), settings)
        });
        self
    }
}

impl<S: Reusable, P: Clone> Layer<S> for RetryLayer<P> {
    type Service = Retry<S, P>;

    fn layer(&self, inner: S) -> Retry<S, P> {
        self.wrap(inner, None, self.protocol.clone(), None)
    }
}

partial_debug!(RetryLayer<P: Debug>, |it| protocol: it.protocol, routes: it.live.load().routes);
