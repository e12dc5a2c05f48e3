//! Async closures, retried as plain requests that carry nothing.

use std::pin::Pin;
use std::task::{Context, Poll};

use tower::Service;

use super::retry_layer::RetryLayer;
use super::service::Client;
use super::table::Table;
use crate::driver::{ResponseFuture, impl_future};
use crate::plain::{ByError, Plain, PlainExchange, PlainHook};
use crate::report::{BoxError, Error, Verdict};

/// An async closure as the inner service of a [`ResponseFuture`]. Each attempt calls it once.
pub struct Work<W>(W);

impl<W, F, T, E> Service<()> for Work<W>
where
    W: FnMut() -> F,
    F: Future<Output = Result<T, E>>,
{
    type Response = T;
    type Error = E;
    type Future = F;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), E>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> F {
        (self.0)()
    }
}

partial_debug!(Work<W>);

impl_future! {
    impl[W, F, T, E, C, H] for <Work<W>, F, PlainExchange<(), C, H>, T> -> Result<T, Error>,
    reset: |_| {}, on_error: Err,
    where
        W: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        C: Fn(&Result<T, E>) -> Verdict,
        H: PlainHook<()>,
}

impl_future! {
    impl[W, F, T, E] for <Work<W>, F, PlainExchange<(), ByError>, T> -> Result<T, Error>,
    reset: |_| {}, on_error: Err,
    where
        W: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
}

type ClosureFuture<W, F, T, C, H = ()> = ResponseFuture<Work<W>, F, PlainExchange<(), C, H>, T>;

#[inline]
pub(super) fn start<P, W: FnMut() -> F, F, T, C, H>(
    layer: &RetryLayer<P>,
    mut work: W,
    plain: impl FnOnce(&Table) -> Plain<C, H>,
) -> ClosureFuture<W, F, T, C, H> {
    let table = layer.live.load();
    let (route, account, options) = table.default(layer.own.as_deref());
    let (start, goes) = route.start(account, true);
    let first = goes.then(&mut work);
    let service = (route.resends || first.is_none()).then_some(Work(work));
    let exchange = PlainExchange::new(route, options, &(), plain(&table));
    ResponseFuture::new(exchange, start, first, service)
}

#[inline]
fn by_error(table: &Table, idempotent: bool) -> Plain<ByError> {
    let libraries = table.settings.http.libraries;
    let classifier = ByError {
        libraries,
        idempotent,
    };
    Plain::new(classifier, true)
}

/// Closures, under the layer's default policy. They share one bucket of its budget.
impl RetryLayer<Client> {
    /// Retries an async closure that is harmless to run twice, such as "send, read and parse".
    ///
    /// `Ok` is a success. An error is classified as an HTTP client's would be, by the policy's
    /// [`classify_error`](crate::PolicyBuilder::classify_error) first.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tower_reprise::{Policy, RetryLayer};
    ///
    /// let layer = RetryLayer::new(Policy::default());
    /// let mut calls = 0;
    /// let answer = layer.run_idempotent(|| {
    ///     calls += 1;
    ///     async move { if calls < 3 { Err("not yet") } else { Ok(calls) } }
    /// });
    /// assert_eq!(answer.await.unwrap(), 3);
    /// # }
    /// ```
    #[inline]
    pub fn run_idempotent<F, Fut, T, E>(&self, work: F) -> ClosureFuture<F, Fut, T, ByError>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        start(self, work, |table| by_error(table, true))
    }

    /// Like [`run_idempotent`](Self::run_idempotent), for a closure that must not take effect
    /// twice. Unless the policy is `idempotent`, it runs again only after an error that shows it
    /// had no effect; a connect error shows that only with `sends_once`.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> ClosureFuture<F, Fut, T, ByError>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        start(self, work, |table| by_error(table, false))
    }
}

impl<C, H> RetryLayer<Plain<C, H>> {
    /// Retries an async closure, as the layer's classifier says.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> ClosureFuture<F, Fut, T, C, H>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        C: Fn(&Result<T, E>) -> Verdict + Clone,
        H: PlainHook<()> + Clone,
    {
        start(self, work, |_| self.protocol.clone())
    }
}
