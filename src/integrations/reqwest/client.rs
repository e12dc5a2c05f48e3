//! reqwest's client, as a layer builds it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use hyper_util::client::legacy::connect::dns::GaiResolver;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, ClientBuilder, Request, Response};
use tower::Service;

use super::{redirects, setup};
use crate::dns::{Lane, LookUp};
use crate::http::Inner;
use crate::integrations::dialer::{
    CONNECT_TIMEOUT, Dialer, Dialing, PING_INTERVAL, PING_TIMEOUT, Resolver, look_up,
};
use crate::layer::{Override, Retry, RetryLayer};
use crate::report::{BoxError, Error};
use crate::resume::Resuming;

/// A reqwest client with retries, from [`RetryLayer::reqwest`]. Its clones share their connections.
///
/// It is also a tower `Service` that takes reqwest's requests, and is always ready.
#[derive(Clone)]
pub struct ReqwestClient {
    layer: RetryLayer,
    pub(super) dialer: Dialer<Client>,
    kind: Inner,
}

impl RetryLayer {
    /// Builds a reqwest client with this layer around it. It has no retry of reqwest's own, limits
    /// connecting to 5 s, sends HTTP/2 pings, resumes downloads, and retries at a name's other addresses.
    ///
    /// `configure` adds your own settings. It runs again for each address that needs a client of its
    /// own, so make what those must share, such as a cookie jar, before it.
    ///
    /// ```no_run
    /// use tower_reprise::{Policy, RetryLayer};
    ///
    /// # async fn example() -> Result<(), tower_reprise::BoxError> {
    /// let client = RetryLayer::new(Policy::default()).reqwest(|builder| builder.user_agent("shop"))?;
    /// let text = client.get("http://localhost:8080/").send().await?.text().await?;
    /// # Ok(()) }
    /// ```
    pub fn reqwest(
        &self,
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<ReqwestClient, BoxError> {
        ReqwestClient::new(self, look_up(GaiResolver::new()), configure)
    }

    /// Like [`reqwest`](Self::reqwest), with your own resolver in place of the system's.
    pub fn reqwest_with_resolver(
        &self,
        resolver: impl Resolve + 'static,
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<ReqwestClient, BoxError> {
        let look_up: LookUp = Arc::new(move |name| {
            let answer = name.parse().map(|name| resolver.resolve(name));
            Box::pin(async move { Ok(answer?.await?.collect()) })
        });
        ReqwestClient::new(self, look_up, configure)
    }
}

impl ReqwestClient {
    fn new(
        layer: &RetryLayer,
        look_up: LookUp,
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<Self, BoxError> {
        let (layer, names) = layer.with_names(look_up);
        let (shared, kind) = build(&configure, Resolver::new(&names, None))?;
        let build = move |resolver| Ok(build(&configure, resolver)?.0);
        Ok(Self {
            layer,
            dialer: Dialer::new(shared, names, build),
            kind,
        })
    }

    pub(super) fn service(&self, own: Option<Override>) -> Retry<Dialer<Client>, Resuming> {
        (self.layer).wrap(self.dialer.clone(), Some(self.kind), Resuming(()), own)
    }
}

/// A builder has no getters, but it drops a setting that is replaced, which a count of references shows.
fn build(
    configure: &impl Fn(ClientBuilder) -> ClientBuilder,
    resolver: Resolver,
) -> Result<(Client, Inner), BoxError> {
    let (resolver, counts_redirects) = (Arc::new(resolver), Arc::new(()));
    let builder = Client::builder()
        .dns_resolver(resolver.clone())
        .redirect(redirects::counting(counts_redirects.clone()))
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIMEOUT);
    let builder = configure(builder).retry(reqwest::retry::never());
    if Arc::strong_count(&resolver) == 1 {
        return Err(
            "the closure must return the builder that it was given, and must not set its \
                    `dns_resolver`; give a resolver to `reqwest_with_resolver`"
                .into(),
        );
    }
    let client = builder.build()?;
    let shows_redirects =
        Arc::strong_count(&counts_redirects) > 1 || !setup::of(&client).follows_redirects;
    Ok((
        client,
        if shows_redirects {
            Inner::OwnReqwest
        } else {
            Inner::Reqwest
        },
    ))
}

impl Service<Request> for ReqwestClient {
    type Response = Response;
    type Error = Error;
    type Future = <Retry<Dialer<Client>, Resuming> as Service<Request>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.service(None).call(request)
    }
}

impl Service<Request> for Dialer<Client> {
    type Response = Response;
    type Error = BoxError;
    type Future = Dialing<Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (request, pinned) = match self.parts().1.pins.load(Ordering::Relaxed) {
            false => (request, None),
            true => match take_lane(request) {
                Ok(both) => both,
                Err(error) => return Box::pin(async { Err(error.into()) }),
            },
        };
        let picked = self.pick(request.url().domain(), pinned);
        let send = |client: &Client| redirects::watch(client.execute(request));
        self.dial(picked, send, |response| {
            (
                response.status(),
                response.headers(),
                response.remote_addr(),
            )
        })
    }
}

/// Only `http`'s type shows a request's extensions.
fn take_lane(mut request: Request) -> reqwest::Result<(Request, Option<Lane>)> {
    let body = request.body_mut().take();
    let mut lent = http::Request::try_from(request)?;
    let lane = lent.extensions_mut().remove();
    let mut request = Request::try_from(lent)?;
    *request.body_mut() = body;
    Ok((request, lane))
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let found = self.find(name.as_str());
        Box::pin(async { Ok(Box::new(found.await?) as Addrs) })
    }
}

partial_debug!(ReqwestClient, |client| layer: client.layer);
