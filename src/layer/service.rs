use std::any::type_name;
use std::convert::Infallible;
use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arc_swap::{ArcSwap, Cache};
use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower::Service;

use super::advice::TakesHttp;
use super::overrides::Override;
use super::table::Table;
use crate::driver::{Exchange, ResponseFuture, Start, impl_future, reset};
use crate::http::{
    ClientSetup, HttpExchange, Inner, Keeper, KeepsBody, RequestBody, ResponseBody, Unresumed,
};
use crate::plain::{Plain, PlainExchange, PlainHook};
use crate::report::{BoxError, Error, Verdict};
use crate::resume::Resuming;

/// Marks a [`RetryLayer`](crate::RetryLayer) around an HTTP or gRPC client. `K` keeps its request bodies.
#[derive(Clone, Copy, Debug)]
pub struct Client<K = ()>(pub(super) K);

impl Client {
    pub(crate) const NEW: Self = Self(());
}

/// Marks a [`RetryLayer`](crate::RetryLayer) in front of handlers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Server;

impl Unresumed for Client {}
impl Unresumed for Server {}

/// A service with retries, made by a [`RetryLayer`](crate::RetryLayer).
///
#[doc = include_str!("../../docs/compile-errors.md")]
// For a method call rustc shows no `on_unimplemented` note, but it does quote the first line.
#[rustfmt::skip]
#[derive(Clone)]
pub struct Retry<S, P = Client> { // Not a Service? Try `Body::wrap`, `clone_body`, `rebuild_body` or a feature; see its docs.
    inner: S,
    protocol: P,
    own: Option<Arc<Override>>,
    pub(crate) kind: Inner,
    table: Cache<Arc<ArcSwap<Table>>, Arc<Table>>,
}

impl<S, P> Retry<S, P> {
    /// If the `kind` of the inner service is not given, its type's name tells.
    pub(super) fn new(
        inner: S,
        kind: Option<Inner>,
        protocol: P,
        live: Arc<ArcSwap<Table>>,
        own: Option<Arc<Override>>,
    ) -> Self {
        let mut table = Cache::new(live);
        let kind = kind.unwrap_or_else(|| {
            (table.load().settings.http.libraries.client_named)(type_name::<S>())
        });
        Self {
            inner,
            protocol,
            own,
            kind,
            table,
        }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service. Requests in flight keep their own clones of it.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The inner service, without retries.
    pub fn into_inner(self) -> S {
        self.inner
    }

    /// Finds the route of an HTTP request, and keeps what its later attempts need. `setup` is shown the
    /// inner service only if an endpoint depends on it, since reading a client's setup is slow.
    #[inline(always)]
    pub(crate) fn begin<B, M, W>(
        &mut self,
        request: &mut Request<B>,
        (inner, keeper): (Inner, impl Keeper<B>),
        setup: fn(Option<&S>) -> ClientSetup,
    ) -> (HttpExchange<B, M, W>, (Start, bool)) {
        let table = self.table.load();
        let (route, to, mut extras) =
            table.select(request, inner == Inner::Handlers, self.own.as_deref());
        if let Some(roster) = &route.roster {
            let mut client = setup(roster.minds_client().then_some(&self.inner));
            client.follows_redirects |= inner == Inner::Redirects;
            client.follows_redirects &= route.settings().sends_once != Some(true);
            extras.get_or_insert_default().client = client;
        }
        HttpExchange::begin(request, (route, to, extras), (inner, keeper))
    }

    /// Sends the first attempt, unless it must wait or cannot be sent.
    #[inline(always)]
    pub(crate) fn start<Req, X>(
        &mut self,
        (exchange, (start, goes)): (X, (Start, bool)),
        request: Req,
    ) -> ResponseFuture<S, S::Future, X, X::Held>
    where
        S: Service<Req, Error: Into<BoxError>> + Clone,
        X: Exchange<S::Response, S::Error, Request = Req>,
    {
        let first = goes.then(|| self.inner.call(request));
        let mut kept = (exchange.route().resends || first.is_none()).then(|| self.inner.clone());
        if first.is_none() {
            reset(&mut self.inner);
        } else if let (true, Some(kept)) = (self.kind.is_stack(), &mut kept) {
            // After a load shedder's refusal, the instance that was polled is still queued for a
            // slot. The future takes that one, so that it can give up the place before it waits.
            std::mem::swap(kept, &mut self.inner);
        }
        ResponseFuture::new(exchange, start, first, kept)
    }
}

/// Implements `Service` for a client layer with this marker. The first bounds are the service's, and
/// the second say the same of its future's parameters.
macro_rules! client {
    ($marker:ident, [$($of_service:tt)*], [$($of_future:tt)*]) => {
        impl<S: TakesHttp<B> + Clone, B, K: KeepsBody<B>> Service<Request<B>> for Retry<S, $marker<K>>
        where
            $($of_service)*
        {
            type Response = Response<ResponseBody<S::Body>>;
            type Error = Error;
            type Future = ResponseFuture<S, S::Call, HttpExchange<B, $marker>, Self::Response>;

            #[inline]
            fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
                self.inner.poll_ready(cx).map_err(Error::not_ready)
            }

            #[inline]
            fn call(&mut self, mut request: Request<B>) -> Self::Future {
                let begun = self.begin(&mut request, (self.kind, self.protocol.0), |_| ClientSetup::default());
                self.start(begun, request)
            }
        }

        impl_future! {
            impl[S, F, E, B, R] for <S, F, HttpExchange<B, $marker>, Response<ResponseBody<R>>>
                -> Result<Response<ResponseBody<R>>, Error>,
            reset: reset, on_error: Err,
            where
                S: Service<Request<B>, Future = F, Error = E> + Clone,
                F: Future<Output = Result<Response<R>, E>>,
                E: Into<BoxError>,
                R: Body<Data = Bytes>,
                $($of_future)*
        }
    };
}

client!(Client, [], []);
client!(
    Resuming,
    [S: Send + 'static, S::Call: Send + 'static, B: Send + 'static, S::Body: Body<Error: Into<BoxError> + Send> + Send + 'static],
    [S: Send + 'static, F: Send + 'static, B: Send + 'static, R: Body<Error: Into<BoxError> + Send> + Send + 'static]
);

impl<S, B, R> Service<Request<B>> for Retry<S, Server>
where
    S: Service<Request<B>, Response = Response<R>, Error = Infallible> + Clone,
    B: RequestBody,
    R: Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Infallible;
    type Future = ResponseFuture<S, S::Future, HttpExchange<B, Server>, Self::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let begun = self.begin(&mut request, (Inner::Handlers, ()), |_| {
            ClientSetup::default()
        });
        self.start(begun, request)
    }
}

impl_future! {
    impl[S, F, B, R] for <S, F, HttpExchange<B, Server>, Response<ResponseBody<R>>>
        -> Result<Response<ResponseBody<R>>, Infallible>,
    reset: reset, on_error: |error| Ok(ResponseBody::in_place_of(error)),
    where
        S: Service<Request<B>, Future = F, Error = Infallible> + Clone,
        F: Future<Output = Result<Response<R>, Infallible>>,
        R: Body<Data = Bytes>,
}

impl<S, C, H, Req> Service<Req> for Retry<S, Plain<C, H>>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    C: Fn(&Result<S::Response, S::Error>) -> Verdict + Clone,
    H: PlainHook<Req> + Clone,
    Req: Clone,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, S::Future, PlainExchange<Req, C, H>, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::not_ready)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (route, account, options) = self.table.load().default(self.own.as_deref());
        let start = route.start(account, true);
        let exchange = PlainExchange::new(route, options, &request, self.protocol.clone());
        self.start((exchange, start), request)
    }
}

impl_future! {
    impl[S, F, E, Req, Res, C, H] for <S, F, PlainExchange<Req, C, H>, Res> -> Result<Res, Error>,
    reset: reset, on_error: Err,
    where
        S: Service<Req, Future = F, Error = E> + Clone,
        F: Future<Output = Result<Res, E>>,
        E: Into<BoxError>,
        C: Fn(&Result<Res, E>) -> Verdict,
        H: PlainHook<Req>,
        Req: Clone,
}

// A client's own `Debug` may show its default headers.
partial_debug!(Retry<S, P: Debug>, |retry|
    inner: format_args!("{}", type_name::<S>()), protocol: retry.protocol);
