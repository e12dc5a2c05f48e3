//! Async closures, retried as plain requests that carry nothing.

use super::plain::{Classify, Hook, PlainExchange, Voucher};
use super::table::Table;
use super::{Client, Plain, RetryLayer};
use crate::engine::{Answer, BoxError, Judgement, Repeated, ResponseFuture, Start};
use crate::schedule::Verdict;

/// `Ok` is a success, and an error is looked up like an HTTP client's.
#[derive(Clone, Copy, Debug)]
pub struct ByError;

impl<T, E> Classify<T, E> for ByError {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Judgement {
        match result {
            Ok(_) => Judgement::answered(Verdict::Success, Answer::Value),
            Err(_) => Judgement::UNREAD_ERROR,
        }
    }
}

impl<C: Clone, H: Clone> Plain<C, H> {
    #[inline]
    fn run<F: FnMut() -> Fut, Fut, T>(
        &self,
        table: &Table,
        mut work: F,
        voucher: Voucher,
    ) -> Running<F, Fut, T, C, H>
    where
        H: Hook<()>,
    {
        let call = self.call(table, &(), voucher);
        match call.start() {
            Start::Now => ResponseFuture::sent(call, work(), || Repeated(work)),
            Start::Later(run) => ResponseFuture::held(call, run, Repeated(work)),
        }
    }
}

type Running<F, Fut, T, C, H> = ResponseFuture<Repeated<F>, Fut, PlainExchange<(), T, C, H>>;

const BY_ERROR: Plain<ByError> = Plain {
    classifier: ByError,
    hook: (),
};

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
    pub fn run_idempotent<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, ByError, ()>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        BY_ERROR.run(&self.live.load(), work, Voucher::Caller)
    }

    /// Like [`run_idempotent`](Self::run_idempotent), for a closure that must not take effect
    /// twice. Unless the policy is `idempotent`, it runs again only after an error that shows it
    /// had no effect; a connect error shows that only with `sends_once`.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, ByError, ()>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        BY_ERROR.run(&self.live.load(), work, Voucher::Nobody)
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
        H: Hook<()> + Clone,
    {
        (self.protocol).run(&self.live.load(), work, Voucher::Classifier)
    }
}
