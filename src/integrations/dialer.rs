//! What the clients that a layer builds have in common: an inner client for each address in use.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use hyper_util::client::legacy::connect::dns::Name;
use tower::Service;

use crate::dns::{Lane, LookUp, Names, Visit};
use crate::report::BoxError;

/// It covers the TLS handshake. A request that times out here was never sent, so even a POST is retried.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// An HTTP/2 connection that has been silent for this long gets a ping, which it must answer in time.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(30);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Dialing<T> = Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send>>;

/// The inner service of a client that a layer has built. It gives each attempt to the client of type
/// `C` that connects to the right address.
pub struct Dialer<C>(Arc<Clients<C>>);

struct Clients<C> {
    shared: C,
    names: Arc<Names>,
    build: Box<dyn Fn(Resolver) -> Result<C, BoxError> + Send + Sync>,
}

/// The resolver of the connector that [`RetryLayer::hyper`](crate::RetryLayer::hyper) hands you.
#[derive(Clone)]
pub struct Resolver {
    /// The names own the clients, and so this.
    names: Weak<Names>,
    lane: Option<Lane>,
}

impl<C: Clone + Send + 'static> Dialer<C> {
    /// `shared` is the client for the names that have had no trouble, and `build` makes the others.
    pub(super) fn new(
        shared: C,
        names: Arc<Names>,
        build: impl Fn(Resolver) -> Result<C, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Clients {
            shared,
            names,
            build: Box::new(build),
        }))
    }

    #[cfg(feature = "reqwest")]
    pub(super) fn parts(&self) -> (&C, &Names) {
        (&self.0.shared, &self.0.names)
    }

    /// Finds the client for an attempt at `host`, which its route may have `pinned` to an address.
    pub(super) fn pick(&self, host: Option<&str>, pinned: Option<Lane>) -> Picked<C> {
        let Clients { names, build, .. } = &*self.0;
        let name = host.filter(|host| !host.starts_with('[') && host.parse::<IpAddr>().is_err());
        let (lane, visit) = name.map(|name| names.begin(name, pinned)).unzip();
        let own =
            |lane: Lane| names.client(&lane, || build(Resolver::new(names, Some(lane.clone()))));
        (lane.flatten().map(own).transpose(), visit)
    }

    /// Has `send` start the attempt, and notes how it ends. `look` reads the response for that.
    pub(super) fn dial<T: 'static, F>(
        &self,
        (client, mut visit): Picked<C>,
        send: impl FnOnce(&C) -> F,
        look: fn(&T) -> (StatusCode, &HeaderMap, Option<SocketAddr>),
    ) -> Dialing<T>
    where
        F: Future<Output = Result<T, BoxError>> + Send + 'static,
    {
        let sent = client.map(|own| send(own.as_ref().unwrap_or(&self.0.shared)));
        Box::pin(async move {
            let result = sent?.await;
            if let Some(visit) = &mut visit {
                let head = result.as_ref().ok().map(look);
                let is_failure = |(status, headers, _): (StatusCode, &HeaderMap, _)| {
                    status.is_server_error()
                        || headers.get("grpc-status").is_some_and(|code| code == "14")
                };
                visit.has_failed = Some(head.is_none_or(is_failure));
                visit.peer = head.and_then(|(.., peer)| peer);
            }
            result
        })
    }
}

/// An attempt's client, unless that is the shared one, and the note of its result.
type Picked<C> = (Result<Option<C>, BoxError>, Option<Visit>);

impl<C> Clone for Dialer<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl Resolver {
    pub(super) fn new(names: &Arc<Names>, lane: Option<Lane>) -> Self {
        Self {
            names: Arc::downgrade(names),
            lane,
        }
    }

    pub(super) fn find(&self, name: &str) -> Dialing<std::vec::IntoIter<SocketAddr>> {
        let (names, name, lane) = (self.names.upgrade(), name.to_owned(), self.lane.clone());
        Box::pin(async move {
            let names = names.ok_or("the client has been dropped")?;
            Ok(names.resolve(name, lane).await?.into_iter())
        })
    }
}

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = BoxError;
    type Future = Dialing<Self::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        self.find(name.as_str())
    }
}

/// A resolver of hyper-util's kind, as a function.
pub(super) fn look_up<R>(resolver: R) -> LookUp
where
    R: Service<Name, Response: Iterator<Item = SocketAddr>, Error: Into<BoxError>, Future: Send>,
    R: Clone + Send + Sync + 'static,
{
    Arc::new(move |name| {
        let (mut resolver, name) = (resolver.clone(), name.parse::<Name>());
        Box::pin(async move {
            poll_fn(|cx| resolver.poll_ready(cx).map_err(Into::into)).await?;
            let answer = resolver.call(name?);
            Ok(answer.await.map_err(Into::into)?.collect())
        })
    })
}

partial_debug!(Dialer<C>);
partial_debug!(Resolver);
