//! Async closures that borrow from their caller, and whose errors keep their type.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;

use super::closure::start;
use super::retry_layer::RetryLayer;
use crate::plain::{Plain, Typed};
use crate::report::{Report, StopReason, TypedError, Verdict};
use crate::sync::{Mutex, lock};

impl<P> RetryLayer<P> {
    /// Retries an async closure as `classify` says, and gives its error back with its own type.
    ///
    /// The closure may borrow mutably, as from a connection, so its attempts are never hedged. Calls
    /// with any types share the layer's default policy and one bucket of its budget. Verdicts mean
    /// what they do for [`plain`](RetryLayer::plain), and the policy's `classify_error` is not asked.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tower_reprise::{Policy, RetryLayer, Verdict};
    ///
    /// let retry = RetryLayer::new(Policy::default());
    /// let mut replies = vec![Err("no such topic"), Err("busy")];
    /// let result: Result<(), _> = retry
    ///     .run_typed(async || replies.pop().unwrap(), |result| match result {
    ///         Ok(_) => Verdict::Success,
    ///         Err("busy") => Verdict::NotApplied,
    ///         Err(_) => Verdict::Permanent,
    ///     })
    ///     .await;
    /// let failed = result.unwrap_err();
    /// assert_eq!((failed.report().attempts(), failed.into_error()), (2, Some("no such topic")));
    /// # }
    /// ```
    pub async fn run_typed<T, E>(
        &self,
        work: impl AsyncFnMut() -> Result<T, E>,
        classify: impl Fn(&Result<T, E>) -> Verdict,
    ) -> Result<T, TypedError<E>> {
        let home = Mutex::new(Some(work));
        let plain = Plain {
            classifier: Typed(classify),
            hook: (),
        };
        let (mut running, mut report) = (pin!(start(self, || attempt(&home), |_| plain)), None);
        let result = poll_fn(|cx| running.as_mut().drive(|_| {}, Some(&mut report), cx)).await;
        let error = match result {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => Some(error),
            Err(_) => None,
        };
        let report =
            Box::new(report.unwrap_or_else(|| Report::new(Vec::new(), 0, StopReason::Unreported)));
        Err(TypedError { error, report })
    }
}

/// The closure, while an attempt runs it. It goes home when that ends or is dropped.
struct Loan<'a, W>(Option<W>, &'a Mutex<Option<W>>);

impl<W> Drop for Loan<'_, W> {
    fn drop(&mut self) {
        *lock(self.1) = self.0.take();
    }
}

/// To the driver, the work's whole result is a response, so its error needs no conversion.
async fn attempt<R>(home: &Mutex<Option<impl AsyncFnMut() -> R>>) -> Result<R, Infallible> {
    let mut loan = Loan(lock(home).take(), home);
    match &mut loan.0 {
        Some(work) => Ok(work().await),
        // One attempt is dropped before the next begins.
        None => std::future::pending().await,
    }
}
