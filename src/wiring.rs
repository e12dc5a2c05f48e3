//! Makes a layer, and hands it what the enabled integrations recognise and observe. No module below
//! `integrations` names another library's types, so this is the one place where they meet.

use std::sync::Arc;

use crate::driver::Shared;
use crate::http::{HttpSettings, Memory};
use crate::integrations::{LIBRARIES, telemetry};
use crate::layer::{Client, LayerSettings, RetryLayer, Server};
use crate::plain::Plain;
use crate::policy::Policy;
use crate::report::Verdict;
use crate::routes::Routes;
use crate::time::TokioClock;

impl RetryLayer<Client> {
    /// A layer for a client: hyper, a tonic `Channel`, reqwest. It takes a [`Policy`] or [`Routes`].
    pub fn new(routes: impl Into<Routes>) -> Self {
        Self::bind(routes.into(), settings(true), Client::NEW)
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
        Self::bind(routes.into(), settings(false), Server)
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
        Self::bind(
            policy.into(),
            settings(false),
            Plain::new(classifier, false),
        )
    }
}

fn settings(trust_keys: bool) -> LayerSettings {
    LayerSettings {
        shared: Shared::new(TokioClock, Arc::new(fastrand::f64), Arc::default()),
        http: HttpSettings {
            trust_keys,
            mark_exhausted: false,
            request_memory: Memory::for_requests(64 << 20),
            response_memory: Memory::for_responses(),
            retired: Arc::default(),
            libraries: &LIBRARIES,
            rosters: Arc::default(),
            given: Arc::default(),
            names: None,
        },
        telemetry,
        observers: Vec::new(),
    }
}
