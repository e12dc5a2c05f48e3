//! hyper-util's client, as a layer builds it.

use std::net::SocketAddr;
use std::task::{Context, Poll};

use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::rt::{Read, Write};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::dns::{GaiResolver, Name};
use hyper_util::client::legacy::connect::{Connect, Connection, HttpConnector, HttpInfo};
use hyper_util::client::legacy::{Builder, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::Service;

use super::dialer::{
    CONNECT_TIMEOUT, Dialer, Dialing, PING_INTERVAL, PING_TIMEOUT, Resolver, look_up,
};
use crate::http::Inner;
use crate::layer::{Retry, RetryLayer};
use crate::report::BoxError;

/// The inner service of [`RetryLayer::hyper`], with the connector `C` and request bodies of type `B`.
pub type HyperClient<C, B> = Dialer<Client<TimeoutConnector<C>, B>>;

impl<P: Clone> RetryLayer<P> {
    /// Builds a hyper client with this layer around it. It limits connecting to 5 s, sends HTTP/2
    /// pings, and retries at a name's other addresses.
    ///
    /// `connector` is given the client's builder and a TCP connector. It may change both, and returns
    /// the connector to use, such as one that adds TLS. It runs again for each address that needs a
    /// client of its own, so load certificates before it.
    ///
    /// ```no_run
    /// use tower::ServiceExt;
    /// use tower_reprise::{Policy, RetryLayer};
    ///
    /// # async fn example() -> Result<(), tower_reprise::BoxError> {
    /// let client = RetryLayer::new(Policy::default()).resuming().hyper(|_builder, tcp| tcp);
    /// let response = client.oneshot(http::Request::get("http://localhost:8080/").body(String::new())?).await?;
    /// # Ok(()) }
    /// ```
    pub fn hyper<C, B>(
        &self,
        connector: impl Fn(&mut Builder, HttpConnector<Resolver>) -> C + Send + Sync + 'static,
    ) -> Retry<HyperClient<C, B>, P>
    where
        C: Service<Uri, Error: Into<BoxError>, Future: Send + 'static>
            + Clone
            + Send
            + Sync
            + 'static,
        C::Response: Read + Write + Connection + Send + Unpin,
        B: http_body::Body<Data: Send> + Send + 'static,
    {
        self.hyper_with_resolver(GaiResolver::new(), connector)
    }

    /// Like [`hyper`](Self::hyper), with your own resolver in place of the system's.
    pub fn hyper_with_resolver<R, C, B>(
        &self,
        resolver: R,
        connector: impl Fn(&mut Builder, HttpConnector<Resolver>) -> C + Send + Sync + 'static,
    ) -> Retry<HyperClient<C, B>, P>
    where
        R: Service<
                Name,
                Response: Iterator<Item = SocketAddr>,
                Error: Into<BoxError>,
                Future: Send,
            >,
        R: Clone + Send + Sync + 'static,
        C: Service<Uri, Error: Into<BoxError>, Future: Send + 'static>
            + Clone
            + Send
            + Sync
            + 'static,
        C::Response: Read + Write + Connection + Send + Unpin,
        B: http_body::Body<Data: Send> + Send + 'static,
    {
        let build = move |resolver| {
            let mut tcp = HttpConnector::new_with_resolver(resolver);
            tcp.set_nodelay(true);
            // This one is divided among the addresses, so that a silent one leaves time for the next.
            tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
            let mut builder = Client::builder(TokioExecutor::new());
            builder
                .timer(TokioTimer::new())
                .pool_timer(TokioTimer::new());
            builder
                .http2_keep_alive_interval(PING_INTERVAL)
                .http2_keep_alive_timeout(PING_TIMEOUT);
            let mut connector = TimeoutConnector::new(connector(&mut builder, tcp));
            connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
            builder.build(connector)
        };
        let (layer, names) = self.with_names(look_up(resolver));
        let shared = build(Resolver::new(&names, None));
        let dialer = Dialer::new(shared, names, move |resolver| Ok(build(resolver)));
        layer.wrap(dialer, Some(Inner::Hyper), self.protocol.clone(), None)
    }
}

impl<C, B> Service<Request<B>> for Dialer<Client<C, B>>
where
    C: Connect + Clone + Send + Sync + 'static,
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<Incoming>;
    type Error = BoxError;
    type Future = Dialing<Self::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let pinned = request.extensions_mut().remove();
        let picked = self.pick(request.uri().host(), pinned);
        let send = |client: &Client<C, B>| {
            let sent = client.request(request);
            async { Ok(sent.await?) }
        };
        self.dial(picked, send, |response| {
            let peer = response.extensions().get().map(HttpInfo::remote_addr);
            (response.status(), response.headers(), peer)
        })
    }
}
