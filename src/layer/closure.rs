//! Async closures, retried as plain requests that carry nothing.

use std::pin::Pin;
use std::task::{Context, Poll};

use tower::Service;

use super::retry_layer::RetryLayer;
use super::service::Client;
use crate::driver::{ResponseFuture, impl_future};
use crate::plain::{Mode, Plain, PlainExchange, PlainHook};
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

type Running<W, F, T, C, H = ()> = ResponseFuture<Work<W>, F, PlainExchange<(), C, H>, T>;
type ByError<T, E> = fn(&Result<T, E>) -> Verdict;

impl<P> RetryLayer<P> {
    #[inline]
    fn start<W, F, T, E, C, H>(
        &self,
        mut work: W,
        plain: Plain<C, H>,
        mode: Mode,
    ) -> Running<W, F, T, C, H>
    where
        W: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        C: Fn(&Result<T, E>) -> Verdict,
        H: PlainHook<()>,
    {
        let (route, destination) = self.live.load().default();
        let exchange = PlainExchange::new(route, &(), plain, mode);
        ResponseFuture::new(exchange, destination, |admitted, resends| {
            (admitted.then(&mut work), resends.then_some(Work(work)))
        })
    }
}

/// `Ok` is a success. The verdict on an error is left to the exchange, which can look into it.
fn by_error<T, E>() -> Plain<ByError<T, E>> {
    let classifier: ByError<T, E> = |result| match result {
        Ok(_) => Verdict::Success,
        Err(_) => Verdict::Transient,
    };
    Plain {
        classifier,
        hook: (),
    }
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
    pub fn run_idempotent<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, ByError<T, E>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        self.start(work, by_error(), Mode::IdempotentClosure)
    }

    /// Like [`run_idempotent`](Self::run_idempotent), for a closure that must not take effect
    /// twice. Unless the policy is `idempotent`, it runs again only after an error that shows it
    /// had no effect; a connect error shows that only with `sends_once`.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, ByError<T, E>>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        self.start(work, by_error(), Mode::Closure)
    }
}

impl<C, H> RetryLayer<Plain<C, H>> {
    /// Retries an async closure, as the layer's classifier says.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, C, H>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        C: Fn(&Result<T, E>) -> Verdict + Clone,
        H: PlainHook<()> + Clone,
    {
        self.start(work, self.protocol.clone(), Mode::Classifier)
    }
}
