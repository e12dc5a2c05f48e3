//! The scripted loopback server, over HTTP/1.1 and HTTP/2, with or without TLS.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use futures_util::StreamExt;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{WebPkiClientVerifier, danger::ClientCertVerifier};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::mpsc;
use tower_reprise::{Body, BoxError};

use crate::support::rig::{chunked, data};

#[derive(Clone, Debug)]
pub enum Act {
    Answer(u16, Bytes),
    /// Sends the body a byte at a time.
    Drip(u16, Bytes),
    /// Answers before it reads the request's body.
    Early(u16),
    /// Sends half of a 200's body, then breaks off.
    Truncate(Bytes),
    /// Answers, then closes the connection: on HTTP/2, with a GOAWAY.
    Last(u16, Bytes),
    /// Reads the request, then drops the connection.
    Reset,
    /// Reads the request, and never answers.
    Stall,
    /// `REFUSED_STREAM`. On HTTP/1, closes without reading the body.
    Refuse,
    /// A 303 to this URL.
    SeeOther(String),
    /// A 307 to this URL.
    Moved(String),
    /// Reads the request, then resets its HTTP/2 stream with this code.
    ResetStream(h2::Reason),
}

impl From<u16> for Act {
    fn from(status: u16) -> Self {
        Self::Answer(status, format!("status {status}").into())
    }
}

/// A request that arrived whole.
#[derive(Clone)]
pub struct Applied {
    pub head: Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Http1,
    Http2,
    Tls1,
    Tls2,
}

impl Link {
    pub const ALL: [Self; 4] = [Self::Http1, Self::Http2, Self::Tls1, Self::Tls2];

    pub fn is_http2(self) -> bool {
        matches!(self, Self::Http2 | Self::Tls2)
    }

    fn is_tls(self) -> bool {
        matches!(self, Self::Tls1 | Self::Tls2)
    }

    pub fn url(self, address: SocketAddr) -> String {
        format!("http{}://{address}/", if self.is_tls() { "s" } else { "" })
    }

    pub fn client(self) -> HyperClient {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(IDENTITY.0.clone()).unwrap();
        self.client_trusting(roots)
    }

    pub fn client_trusting(self, roots: rustls::RootCertStore) -> HyperClient {
        let tls = rustls::ClientConfig::builder_with_provider(provider());
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        let tls = tls.with_root_certificates(roots).with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http();
        let connector = connector.enable_http1().wrap_connector(tcp);
        let mut client = Client::builder(TokioExecutor::new());
        client.http2_only(self.is_http2()).build(connector)
    }
}

pub type HyperClient = Client<HttpsConnector<HttpConnector>, Body>;

static IDENTITY: LazyLock<(CertificateDer<'_>, PrivateKeyDer<'_>)> = LazyLock::new(|| {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    (made.cert.into(), made.signing_key.into())
});

#[allow(deprecated)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn acceptor() -> tokio_rustls::TlsAcceptor {
    acceptor_with(WebPkiClientVerifier::no_client_auth())
}

/// One that demands a certificate of its clients, which ours do not have.
pub fn demanding_acceptor() -> tokio_rustls::TlsAcceptor {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(IDENTITY.0.clone()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    acceptor_with(verifier.build().unwrap())
}

fn acceptor_with(clients: Arc<dyn ClientCertVerifier>) -> tokio_rustls::TlsAcceptor {
    let tls = rustls::ServerConfig::builder_with_provider(provider());
    let tls = tls.with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_client_cert_verifier(clients);
    let tls = tls.with_single_cert(vec![IDENTITY.0.clone()], IDENTITY.1.clone_key());
    Arc::new(tls.unwrap()).into()
}

/// A port that is ours, and refuses connections until `listen` is called on it.
pub fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub fn open_port() -> (TcpListener, SocketAddr) {
    let (socket, address) = closed_port();
    (socket.listen(4096).unwrap(), address)
}

/// On each connection, reads until `is_complete`; then writes `reply` and closes.
pub fn raw_server(reply: Vec<u8>, is_complete: fn(&[u8]) -> bool) -> SocketAddr {
    let (listener, address) = open_port();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let reply = reply.clone();
            tokio::spawn(async move {
                let mut received = Vec::new();
                while !is_complete(&received) && socket.read_buf(&mut received).await? > 0 {}
                socket.write_all(&reply).await?;
                socket.shutdown().await?;
                // Closing with unread bytes would reset the connection under the reply.
                socket.read_to_end(&mut received).await
            });
        }
    });
    address
}

/// The URL of an HTTP/2 server that answers the end of a request with a GOAWAY.
pub fn goes_away(last_stream: u8, code: u8) -> String {
    let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    let goaway = [0, 0, 8, 7, 0, 0, 0, 0, 0];
    let payload = [0, 0, 0, last_stream, 0, 0, 0, code];
    let reply = [&settings[..], &goaway, &payload].concat();
    Link::Http2.url(raw_server(reply, |bytes| bytes.windows(6).any(ends_stream)))
}

/// Whether these bytes are the type, flags and id of a DATA or HEADERS frame that ends stream 1.
fn ends_stream(bytes: &[u8]) -> bool {
    bytes == [0, 1, 0, 0, 0, 1] || bytes == [1, 5, 0, 0, 0, 1]
}

pub trait Behaviour: Send + Sync + 'static {
    fn act(&self, head: &Parts) -> Act;

    fn apply(&self, applied: Applied);
}

/// Plays its acts in order, and repeats the last.
pub struct Scripted {
    acts: Vec<Act>,
    arrived: AtomicUsize,
    applied: Mutex<Vec<Applied>>,
}

impl Behaviour for Scripted {
    fn act(&self, _: &Parts) -> Act {
        let index = self.arrived.fetch_add(1, Ordering::SeqCst);
        self.acts[index.min(self.acts.len() - 1)].clone()
    }

    fn apply(&self, applied: Applied) {
        self.applied.lock().unwrap().push(applied);
    }
}

pub struct Server<B = Scripted> {
    pub url: String,
    pub behaviour: Arc<B>,
    connections: Arc<AtomicUsize>,
}

impl Server {
    pub fn start(link: Link, acts: impl IntoIterator<Item = impl Into<Act>>) -> Self {
        Self::on(open_port().0, link, acts)
    }

    pub fn on(
        port: TcpListener,
        link: Link,
        acts: impl IntoIterator<Item = impl Into<Act>>,
    ) -> Self {
        let script = Scripted {
            acts: acts.into_iter().map(Into::into).collect(),
            arrived: AtomicUsize::new(0),
            applied: Mutex::default(),
        };
        Server::serve(port, link, Arc::new(script))
    }

    pub fn arrivals(&self) -> usize {
        self.behaviour.arrived.load(Ordering::SeqCst)
    }

    pub fn applied(&self) -> Vec<Applied> {
        self.behaviour.applied.lock().unwrap().clone()
    }

    pub fn bodies(&self) -> Vec<Bytes> {
        self.applied()
            .into_iter()
            .map(|applied| applied.body)
            .collect()
    }
}

impl<B: Behaviour> Server<B> {
    pub fn serve(listener: TcpListener, link: Link, behaviour: Arc<B>) -> Self {
        let server = Self {
            url: link.url(listener.local_addr().unwrap()),
            behaviour: behaviour.clone(),
            connections: Arc::default(),
        };
        let (connections, tls) = (server.connections.clone(), acceptor());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                connections.fetch_add(1, Ordering::SeqCst);
                socket.set_nodelay(true).unwrap();
                let (behaviour, tls) = (behaviour.clone(), tls.clone());
                tokio::spawn(async move {
                    if !link.is_tls() {
                        converse(socket, behaviour).await;
                    } else if let Ok(socket) = tls.accept(socket).await {
                        converse(socket, behaviour).await;
                    }
                });
            }
        });
        server
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

enum Close {
    Gracefully,
    Now,
}

async fn converse<S>(socket: S, behaviour: Arc<impl Behaviour>)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (close, mut closes) = mpsc::unbounded_channel();
    let answer = move |request| answer(request, behaviour.clone(), close.clone());
    let builder = auto::Builder::new(TokioExecutor::new());
    let service = hyper::service::service_fn(answer);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
    loop {
        tokio::select! {
            _ = connection.as_mut() => return,
            close = closes.recv() => match close {
                Some(Close::Gracefully) => connection.as_mut().graceful_shutdown(),
                _ => return,
            },
        }
    }
}

async fn answer(
    request: Request<Incoming>,
    behaviour: Arc<impl Behaviour>,
    close: mpsc::UnboundedSender<Close>,
) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    let act = behaviour.act(&head);
    let apply = async move {
        let body = body.collect().await?;
        behaviour.apply(Applied {
            head,
            trailers: body.trailers().cloned(),
            body: body.to_bytes(),
        });
        Ok::<_, BoxError>(())
    };
    match act {
        Act::Refuse => return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into()),
        Act::Early(_) => drop(tokio::spawn(apply)),
        _ => apply.await?,
    }
    // Yielding lets each piece go out by itself.
    let slowly = |pieces: Vec<_>| {
        let yielding = |piece| async { (tokio::task::yield_now().await, piece).1 };
        Body::wrap(StreamBody::new(
            futures_util::stream::iter(pieces).then(yielding),
        ))
    };
    let redirect = |status, url| {
        let response = Response::builder().status(status).header("location", url);
        Ok(response.body(Body::empty())?)
    };
    let (status, body) = match act {
        Act::SeeOther(url) => return redirect(303, url),
        Act::Moved(url) => return redirect(307, url),
        Act::ResetStream(reason) => return Err(h2::Error::from(reason).into()),
        Act::Answer(status, body) => (status, body.into()),
        Act::Drip(status, body) => (status, slowly(chunked(&body, 1))),
        Act::Early(status) => (status, Body::empty()),
        Act::Truncate(body) => {
            let half = data(body.slice(..body.len() / 2));
            (200, slowly(vec![half, Err("broke off".into())]))
        }
        Act::Last(status, body) => {
            drop(close.send(Close::Gracefully));
            (status, body.into())
        }
        Act::Reset | Act::Stall | Act::Refuse => {
            if let Act::Reset = act {
                drop(close.send(Close::Now));
            }
            std::future::pending().await
        }
    };
    Ok(Response::builder().status(status).body(body)?)
}
