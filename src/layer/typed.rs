//! Async closures that borrow from their caller, and whose errors keep their type.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::closure::start;
use super::retry_layer::RetryLayer;
use crate::plain::{Plain, Typed};
use crate::report::{Answer, ErrorKind, Report, TypedError, Verdict};

/// The context of [`run_typed`](RetryLayer::run_typed), while one attempt has it.
// An `AsyncFnMut` could borrow by itself, but rustc cannot prove that its future is `Send`.
pub struct Lent<C>(OwnedMutexGuard<C>);

impl<C> Deref for Lent<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.0
    }
}

impl<C> DerefMut for Lent<C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.0
    }
}

partial_debug!(Lent<C>);

impl<P> RetryLayer<P> {
    /// Retries an async closure as `classify` says, and gives its error back with its own type.
    ///
    /// Each attempt in turn is lent the `context`, such as a `&mut` connection or `()`, so none is hedged.
    /// Calls with any types share the layer's default policy and one bucket of its budget. Verdicts mean
    /// what they do for [`plain`](RetryLayer::plain), and the policy's `classify_error` and `before_retry`
    /// are not used.
    ///
    /// An `async` closure must be one that only reads what it captures, and not a `move` one. Put whatever
    /// it changes into the context.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tower_reprise::{Policy, RetryLayer, Verdict};
    ///
    /// let retry = RetryLayer::new(Policy::default());
    /// let mut replies = vec![Err("no such topic"), Err("busy")];
    /// let result: Result<(), _> = retry
    ///     .run_typed(&mut replies, async |mut replies| replies.pop().unwrap(), |result| match result {
    ///         Ok(_) => Verdict::Success,
    ///         Err("busy") => Verdict::NotApplied,
    ///         Err(_) => Verdict::Permanent,
    ///     })
    ///     .await;
    /// let failed = result.unwrap_err();
    /// assert_eq!((failed.report().attempts(), failed.into_error()), (2, Some("no such topic")));
    /// # }
    /// ```
    pub async fn run_typed<C, F, T, E>(
        &self,
        context: C,
        mut work: impl FnMut(Lent<C>) -> F,
        classify: impl Fn(&Result<T, E>) -> Verdict,
    ) -> Result<T, TypedError<E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        let context = Arc::new(Mutex::new(context));
        let work = move || {
            let lent = context.clone().try_lock_owned().ok().map(Lent);
            attempt(lent.map(&mut work))
        };
        let plain = Plain::new(Typed(classify), true);
        let (mut running, mut report) = (pin!(start(self, work, |_| plain)), None);
        let result = poll_fn(|cx| running.as_mut().drive(|_| {}, Some(&mut report), cx)).await;
        let error = match result {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => Some(error),
            Err(_) => None,
        };
        // There is no report yet if `classify` called the first attempt's error a success.
        let first_try = || Report::first_try(Answer::Error(ErrorKind::Other), None);
        let report = Box::new(report.unwrap_or_else(first_try));
        Err(TypedError { error, report })
    }
}

/// To the driver, the work's whole result is a response, so its error needs no conversion. There is no
/// work if an earlier attempt has kept the context.
async fn attempt<F: Future>(work: Option<F>) -> Result<F::Output, std::fmt::Error> {
    Ok(work.ok_or(std::fmt::Error)?.await)
}
