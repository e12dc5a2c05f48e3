use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tower::Layer;

use super::table::{Settings, Table};
use super::{Client, Plain, Policy, Retry, Routes, RoutesHandle, Server};
use crate::clock::{Clock, Random};
use crate::engine::{Event, Shared};
use crate::http::Memory;
use crate::schedule::Verdict;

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
    pub(super) protocol: P,
}

impl RetryLayer<Client> {
    /// A layer for a client: hyper, a tonic `Channel`, reqwest. It takes a [`Policy`] or [`Routes`].
    pub fn new(routes: impl Into<Routes>) -> Self {
        Self::bind(routes.into(), Settings::new(true), Client)
    }

    /// For a gateway: an `Idempotency-Key` comes from a caller and proves nothing about the
    /// upstream, so it counts only on routes that [`trust_keys`](crate::PolicyBuilder::trust_keys).
    #[must_use]
    pub fn distrust_keys(self) -> Self {
        self.change(|settings| settings.boundary.trust_keys = false)
    }
}

impl RetryLayer<Server> {
    /// A layer in front of handlers: an axum `Router`, or one of its routes. It takes a [`Policy`]
    /// or [`Routes`], and the error stays `Infallible`.
    ///
    /// **Handlers run again**, and a timeout **cancels a handler midway**, at whichever `.await` it
    /// has reached. When that leaves no response, the caller gets an empty 504. A caller's
    /// `Idempotency-Key` counts only on routes that [`trust_keys`](crate::PolicyBuilder::trust_keys).
    pub fn server(routes: impl Into<Routes>) -> Self {
        Self::bind(routes.into(), Settings::new(false), Server)
    }
}

impl<C> RetryLayer<Plain<C>> {
    /// A layer for any service with a `Clone` request.
    ///
    /// By calling a result [`Transient`](Verdict::Transient), `classifier` says that the request
    /// may be repeated. It never sees an attempt that timed out or is being hedged, so those are
    /// repeated only if the policy is [`idempotent`](crate::PolicyBuilder::idempotent).
    ///
    /// The policy's `classify_error` is asked first about an error. The policy's `before_retry`
    /// runs with a blank head, which it must not edit: use [`before_retry`](Self::before_retry).
    ///
    /// ```
    /// use std::io;
    /// use tower::{Layer, service_fn};
    /// use tower_reprise::{Policy, RetryLayer, Verdict};
    ///
    /// let layer = RetryLayer::plain(Policy::default(), |result: &io::Result<u64>| match result {
    ///     Ok(_) => Verdict::Success,
    ///     Err(error) if error.kind() == io::ErrorKind::TimedOut => Verdict::Transient,
    ///     Err(_) => Verdict::Permanent,
    /// });
    /// let lookup = layer.layer(service_fn(|key: String| async move { io::Result::Ok(key.len() as u64) }));
    /// ```
    pub fn plain<T, E>(policy: Policy, classifier: C) -> Self
    where
        C: Fn(&Result<T, E>) -> Verdict + Clone,
    {
        let hook = ();
        Self::bind(
            policy.into(),
            Settings::new(false),
            Plain { classifier, hook },
        )
    }
}

impl<P> RetryLayer<P> {
    /// Takes time from `clock` in place of tokio's. The budget starts afresh.
    #[must_use]
    pub fn with_clock(self, clock: impl Clock) -> Self {
        self.change(|s| s.shared = Shared::new(Arc::new(clock), s.shared.random.clone()))
    }

    /// Takes jitter from `draw`, which gives numbers from 0 to 1; 1 is the longest delay.
    #[must_use]
    pub fn with_random(self, draw: impl Fn() -> f64 + Send + Sync + 'static) -> Self {
        self.change(|settings| settings.shared.random = Random::new(draw))
    }

    /// Takes jitter from a generator with this seed, so that a test repeats itself.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        self.change(|settings| settings.shared.random = Random::seeded(seed))
    }

    /// Calls `observer` with every [`Event`], on the request's own task. Keep it quick. It is not
    /// called while the thread is unwinding from a panic.
    #[must_use]
    pub fn with_observer(self, observer: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        // A second panic would abort the process.
        let guarded = move |event: &Event<'_>| {
            if !std::thread::panicking() {
                observer(event);
            }
        };
        self.change(|settings| settings.observers.push(Arc::new(guarded)))
    }

    /// The most bytes of streamed request bodies that the layer keeps at once, not counting the
    /// first 16 KiB of each. Default 64 MiB.
    #[must_use]
    pub fn with_replay_memory(self, bytes: usize) -> Self {
        self.change(|settings| settings.boundary.request_memory = Memory::for_requests(bytes))
    }

    /// Adds `x-should-retry: false` to a response that has used all its attempts and carries no
    /// hint, so that retry layers in the services that called this one do not start over.
    #[must_use]
    pub fn mark_exhausted(self) -> Self {
        self.change(|settings| settings.boundary.mark_exhausted = true)
    }

    /// A handle that replaces the routes of this layer, its services, and every layer that was
    /// made from the same constructor call by `clone` or a setting such as `with_seed`.
    pub fn handle(&self) -> RoutesHandle {
        self.family.clone()
    }

    fn bind(routes: Routes, settings: Settings, protocol: P) -> Self {
        let family = RoutesHandle::new();
        let live = family.join(|| Table::new(routes, settings));
        Self {
            live,
            family,
            protocol,
        }
    }

    /// Clones and services that exist keep their settings.
    fn change(mut self, change: impl FnOnce(&mut Settings)) -> Self {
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
        Retry::new(inner, self.protocol.clone(), self.live.clone())
    }
}

/// `Clone`, with a message that names the fix.
#[diagnostic::on_unimplemented(
    message = "`{Self}` must be `Clone` to be retried",
    note = "each request keeps a clone of the service for its retries: derive `Clone`, or put `tower::buffer::BufferLayer` between the retry layer and the service"
)]
pub trait Reusable: Clone {}

#[diagnostic::do_not_recommend]
impl<S: Clone> Reusable for S {}

impl<P: fmt::Debug> fmt::Debug for RetryLayer<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryLayer")
            .field("protocol", &self.protocol)
            .field("routes", &self.live.load().routes)
            .finish_non_exhaustive()
    }
}
