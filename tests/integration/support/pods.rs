//! Servers on loopback that share one name, and the DNS that lists them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpSocket;
use tokio_util::sync::CancellationToken;

pub const NAME: &str = "pods.test";

/// A certificate for the name alone, so that a client which puts an address into TLS fails.
pub static CERTIFICATE: LazyLock<(CertificateDer<'_>, PrivateKeyDer<'_>)> = LazyLock::new(|| {
    let made = rcgen::generate_simple_self_signed([NAME.into()]).unwrap();
    (made.cert.into(), made.signing_key.into())
});

#[allow(deprecated)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

#[derive(Clone)]
pub struct Pod(Arc<PodState>);

struct PodState {
    /// Keeps the port ours after the pod has stopped.
    holder: TcpSocket,
    status: AtomicU16,
    /// The method and path of each request, and the connections so far and still open.
    seen: Mutex<Vec<String>>,
    connections: [AtomicUsize; 2],
    stop: CancellationToken,
}

fn bound(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Pod {
    /// It answers with this `status`, and with 421 to a request for another name.
    pub fn start(status: u16, tls: bool) -> Self {
        let pod = Self(Arc::new(PodState {
            holder: bound(([127, 0, 0, 1], 0).into()),
            status: status.into(),
            seen: Mutex::default(),
            connections: Default::default(),
            stop: CancellationToken::new(),
        }));
        let (listener, own) = (bound(pod.address()).listen(1024).unwrap(), pod.clone());
        tokio::spawn(async move {
            while let Some(Ok((socket, _))) =
                own.0.stop.run_until_cancelled(listener.accept()).await
            {
                socket.set_nodelay(true).unwrap();
                own.0
                    .connections
                    .iter()
                    .for_each(|count| _ = count.fetch_add(1, SeqCst));
                let own = own.clone();
                tokio::spawn(async move {
                    if !tls {
                        own.converse(socket).await;
                    } else if let Ok(socket) = acceptor().accept(socket).await {
                        own.converse(socket).await;
                    }
                    own.0.connections[1].fetch_sub(1, SeqCst);
                });
            }
        });
        pod
    }

    async fn converse(&self, socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let state = self.0.clone();
        let answer = hyper::service::service_fn(move |request: Request<Incoming>| {
            let line = format!("{} {}", request.method(), request.uri().path());
            state.seen.lock().unwrap().push(line);
            let host = request
                .headers()
                .get("host")
                .map(|host| host.to_str().unwrap());
            let is_ours = request.uri().host().or(host) == Some(NAME);
            let head = Response::builder().status(if is_ours {
                state.status.load(SeqCst)
            } else {
                421
            });
            std::future::ready(Ok::<_, Infallible>(head.body(String::new()).unwrap()))
        });
        let builder = auto::Builder::new(TokioExecutor::new());
        let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), answer));
        if (self.0.stop.run_until_cancelled(connection.as_mut()).await).is_none() {
            connection.as_mut().graceful_shutdown();
            drop(connection.await);
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.0.holder.local_addr().unwrap()
    }

    pub fn answer_with(&self, status: u16) {
        self.0.status.store(status, SeqCst);
    }

    /// Refuses new connections, and closes the others once their requests have ended.
    pub fn stop(&self) {
        self.0.stop.cancel();
    }

    pub fn seen(&self) -> Vec<String> {
        self.0.seen.lock().unwrap().clone()
    }

    pub fn connections(&self) -> usize {
        self.0.connections[0].load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.0.connections[1].load(SeqCst)
    }
}

fn acceptor() -> tokio_rustls::TlsAcceptor {
    let tls = rustls::ServerConfig::builder_with_provider(provider());
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let mut tls =
        (tls.with_single_cert(vec![CERTIFICATE.0.clone()], CERTIFICATE.1.clone_key())).unwrap();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Arc::new(tls).into()
}

/// The answers for every name. Their ports count, since the tests' URLs have none.
#[derive(Clone, Default)]
pub struct Dns(Arc<Zone>);

#[derive(Default)]
struct Zone {
    /// They are given in turn, and there is an error while there are none.
    answers: Mutex<Vec<Vec<SocketAddr>>>,
    /// How many milliseconds a lookup takes.
    delay: AtomicUsize,
    lookups: AtomicUsize,
}

impl Dns {
    pub fn of(pods: &[Pod]) -> Self {
        let dns = Self::default();
        dns.list(pods);
        dns
    }

    pub fn list(&self, pods: &[Pod]) {
        self.rotate(vec![pods.iter().map(Pod::address).collect()]);
    }

    pub fn rotate(&self, answers: Vec<Vec<SocketAddr>>) {
        *self.0.answers.lock().unwrap() = answers;
    }

    pub fn hang(&self) {
        self.slow_down(usize::MAX >> 24);
    }

    pub fn slow_down(&self, millis: usize) {
        self.0.delay.store(millis, SeqCst);
    }

    pub fn lookups(&self) -> usize {
        self.0.lookups.load(SeqCst)
    }

    pub async fn answer(self) -> std::io::Result<std::vec::IntoIter<SocketAddr>> {
        let turn = self.0.lookups.fetch_add(1, SeqCst);
        if let millis @ 1.. = self.0.delay.load(SeqCst) {
            tokio::time::sleep(std::time::Duration::from_millis(millis as u64)).await;
        }
        let answers = self.0.answers.lock().unwrap();
        let answer = answers.get(turn % answers.len().max(1)).cloned();
        Ok(answer.ok_or(std::io::ErrorKind::NotFound)?.into_iter())
    }
}

impl reqwest::dns::Resolve for Dns {
    fn resolve(&self, _: reqwest::dns::Name) -> reqwest::dns::Resolving {
        let answer = self.clone().answer();
        Box::pin(async { Ok(Box::new(answer.await?) as reqwest::dns::Addrs) })
    }
}
