use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use arc_swap::{ArcSwap, Cache};
use tower::Service;

use super::table::Table;
use super::{Client, Protocol};
use crate::engine::{BoxError, Cloned, Exchange, ResponseFuture, Start};

/// A service with retries, made by a [`RetryLayer`](crate::RetryLayer).
///
/// # If rustc says that it is not a `Service`
///
/// - The request's body cannot be rebuilt. Make the inner service take [`Body`](crate::Body), and
///   send `request.map(Body::wrap)`.
/// - The types are axum's, reqwest's or tonic's, and the feature of that name is off.
/// - The request is not HTTP. Use [`RetryLayer::plain`](crate::RetryLayer::plain).
///
/// Write the call as `Service::call(&mut client, request)`, and rustc says which.
// For a method call rustc shows no `on_unimplemented` note, but it does quote the first line.
#[rustfmt::skip]
#[derive(Clone)]
pub struct Retry<S, P = Client> { // Not a Service? Try `Body::wrap` or a feature; see its docs.
    inner: S,
    protocol: P,
    table: Cache<Arc<ArcSwap<Table>>, Arc<Table>>,
}

impl<S, P> Retry<S, P> {
    pub(super) fn new(inner: S, protocol: P, live: Arc<ArcSwap<Table>>) -> Self {
        Self {
            inner,
            protocol,
            table: Cache::new(live),
        }
    }
}

impl<S, P, Req> Service<Req> for Retry<S, P>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    P: Protocol<Req, S::Response, S::Error>,
{
    type Response = <P::Exchange as Exchange>::Ok;
    type Error = <P::Exchange as Exchange>::Err;
    type Future = ResponseFuture<Cloned<S>, S::Future, P::Exchange>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(P::not_ready)
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let future = typeid::of::<S::Future>();
        let call = self.protocol.begin(self.table.load(), &mut request, future);
        match call.start() {
            Start::Now => {
                let first = self.inner.call(request);
                ResponseFuture::sent(call, first, || Cloned(self.inner.clone()))
            }
            Start::Later(run) => {
                // A clone is not ready, and readiness must not be held through a wait.
                self.inner = self.inner.clone();
                ResponseFuture::held(call, run, Cloned(self.inner.clone()))
            }
        }
    }
}

impl<S, P: fmt::Debug> fmt::Debug for Retry<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A client's own `Debug` may show its default headers.
        f.debug_struct("Retry")
            .field("inner", &format_args!("{}", std::any::type_name::<S>()))
            .field("protocol", &self.protocol)
            .finish_non_exhaustive()
    }
}
