use std::any::TypeId;
use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;

use super::table::Table;
use crate::engine::{BoxError, Call, Error, Exchange, Glance};
use crate::http::{BoundRules, ClientWire, HttpExchange, RequestBody, ServerWire, Wire};

/// Marks a [`RetryLayer`](crate::RetryLayer) around an HTTP or gRPC client.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Client;

/// Marks a [`RetryLayer`](crate::RetryLayer) in front of handlers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Server;

/// A kind of layer that can wrap a service from `Req` to `Res` with errors of type `E`.
///
/// It cannot be implemented outside this crate.
#[diagnostic::on_unimplemented(
    message = "a `RetryLayer<{Self}>` cannot wrap a service from `{Req}` to `{Res}`",
    note = "`RetryLayer::new` takes `http::Request`, and `reqwest::Request` with the tower-reprise feature `reqwest`",
    note = "`RetryLayer::server` needs a service whose error is `Infallible`",
    note = "for any other `Clone` request, use `RetryLayer::plain` with a classifier"
)]
pub trait Protocol<Req, Res, E> {
    #[doc(hidden)]
    type Exchange: Glance<E, Rules = BoundRules, Request = Req, Response = Res>;

    /// Finds the request's route, and keeps what a later attempt needs. `future` is the type of
    /// the inner service's future.
    #[doc(hidden)]
    fn begin(&self, table: &Table, request: &mut Req, future: TypeId) -> Call<Self::Exchange>;

    /// The caller's form of an error from `poll_ready`.
    #[doc(hidden)]
    fn not_ready(error: E) -> <Self::Exchange as Exchange>::Err;
}

impl<B, R, E> Protocol<Request<B>, Response<R>, E> for Client
where
    B: RequestBody,
    R: Body<Data = Bytes>,
    E: Into<BoxError>,
{
    type Exchange = HttpExchange<ClientWire<B, R>>;

    #[inline(always)]
    fn begin(
        &self,
        table: &Table,
        request: &mut Request<B>,
        future: TypeId,
    ) -> Call<Self::Exchange> {
        begin_http(table, request, future)
    }

    fn not_ready(error: E) -> Error {
        Error::not_ready(error.into())
    }
}

impl<B, R> Protocol<Request<B>, Response<R>, Infallible> for Server
where
    B: RequestBody,
    R: Body<Data = Bytes>,
{
    type Exchange = HttpExchange<ServerWire<B, R>>;

    #[inline(always)]
    fn begin(
        &self,
        table: &Table,
        request: &mut Request<B>,
        future: TypeId,
    ) -> Call<Self::Exchange> {
        begin_http(table, request, future)
    }

    fn not_ready(error: Infallible) -> Infallible {
        error
    }
}

#[inline(always)]
pub fn begin_http<W: Wire<Outgoing: RequestBody>>(
    table: &Table,
    request: &mut Request<W::Outgoing>,
    future: TypeId,
) -> Call<HttpExchange<W>> {
    let (route, destination, options) = table.select(request, W::SERVES);
    let limits = (
        route.timing.resends(),
        route.timing.attempt_timeout.is_some(),
    );
    Call {
        exchange: HttpExchange::new(request, &route.rules, options, limits, future),
        route,
        destination,
    }
}
