//! Tells whether a call of reqwest has followed a redirect. If it has not, it was one send, so a
//! connect error proves that nothing was sent.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

use reqwest::Response;
use reqwest::redirect::Policy;

use crate::http::WasRedirected;
use crate::report::BoxError;

thread_local! {
    /// How many redirects this thread has seen. reqwest asks its policy while a call is being polled.
    static SEEN: Cell<u64> = const { Cell::new(0) };
}

/// The error of a call that had followed a redirect, so that its first request was sent.
#[derive(Debug, thiserror::Error)]
#[error("the request failed after a redirect")]
pub(super) struct Redirected(#[source] reqwest::Error);

/// reqwest's default policy, which also counts. It owns `mark` for as long as it is in use.
pub(super) fn counting(mark: impl Send + Sync + 'static) -> Policy {
    let default = Policy::default();
    Policy::custom(move |attempt| {
        let _ = &mark;
        SEEN.set(SEEN.get().wrapping_add(1));
        default.redirect(attempt)
    })
}

pub(super) async fn watch(
    call: impl Future<Output = reqwest::Result<Response>>,
) -> Result<Response, BoxError> {
    let (mut call, mut is_redirected) = (pin!(call), false);
    let result = poll_fn(|cx| {
        let before = SEEN.get();
        let polled = call.as_mut().poll(cx);
        is_redirected |= SEEN.get() != before;
        polled
    });
    match (result.await, is_redirected) {
        (Err(error), true) => Err(Redirected(error).into()),
        (Ok(mut response), true) => {
            response.extensions_mut().insert(WasRedirected);
            Ok(response)
        }
        (result, false) => Ok(result?),
    }
}
