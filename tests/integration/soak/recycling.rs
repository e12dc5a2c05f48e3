//! POSTs from several threads to an HTTP/2 server that shuts each connection down gracefully after
//! a few requests, with a ledger on the server. `SOAK_REQUESTS` sets how many each client sends.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Notify;
use tower::{Layer, ServiceExt};
use tower_reprise::{Body, Policy, PolicyBuilder, RequestBuilderExt, RetryLayer};

use crate::support::rig::*;
use crate::support::server::*;

/// Counts each request by the number in its path as soon as its head arrives, as a handler that
/// ignores the body would.
fn serve(ledger: Arc<[AtomicU8]>) -> String {
    let (listener, address) = open_port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let (ledger, served, enough) =
                (ledger.clone(), AtomicU64::new(0), Arc::new(Notify::new()));
            let notify = enough.clone();
            let service = hyper::service::service_fn(move |request: Request<_>| {
                let id: usize = request.uri().path()[1..].parse().unwrap();
                ledger[id].fetch_add(1, Relaxed);
                if served.fetch_add(1, Relaxed) == 4 {
                    notify.notify_one();
                }
                std::future::ready(Ok::<_, Infallible>(Response::new(String::new())))
            });
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let mut connection = Box::pin(server.serve_connection(TokioIo::new(socket), service));
            tokio::spawn(async move {
                tokio::select! {
                    _ = &mut connection => return,
                    () = enough.notified() => connection.as_mut().graceful_shutdown(),
                }
                drop(connection.await);
            });
        }
    });
    Link::Http2.url(address)
}

/// Sends the POST with this number to this URL, and says whether it got a response.
type Sender = Arc<dyn Fn(u64, String) -> BoxFuture<'static, bool> + Send + Sync>;

fn quick(policy: PolicyBuilder) -> RetryLayer {
    layer(policy.base(ms(0)))
}

/// Every other body is empty.
fn text(id: u64) -> &'static str {
    ["", "pay 5"][id as usize % 2]
}

fn post_to<B>(url: String, body: B) -> Request<B> {
    Request::post(url).body(body).unwrap()
}

async fn soak(name: &str, sender: impl FnOnce(&str) -> Sender) {
    let total = setting("SOAK_REQUESTS", 2000);
    let ledger: Arc<[AtomicU8]> = (0..total).map(|_| AtomicU8::new(0)).collect();
    let url = serve(ledger.clone());
    let (send, next) = (sender(&url), Arc::new(AtomicU64::new(0)));
    let caller = |_| {
        let (send, next, url, ledger) = (send.clone(), next.clone(), url.clone(), ledger.clone());
        tokio::spawn(async move {
            let mut failed = 0;
            let ids = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for id in ids.take_while(|id| *id < total) {
                let sent = tokio::time::timeout(secs(60), send(id, format!("{url}{id}")));
                let answered = sent.await.expect("a request hung");
                assert!(!answered || ledger[id as usize].load(Relaxed) > 0);
                failed += u64::from(!answered);
            }
            failed
        })
    };
    let mut failed = 0;
    for caller in (0..32).map(caller).collect::<Vec<_>>() {
        failed += caller.await.unwrap();
    }
    let twice = ledger.iter().filter(|runs| runs.load(Relaxed) > 1).count();
    println!("{name}: {total} POSTs, {twice} ran twice, {failed} failed");
    assert!(twice == 0 && failed < total / 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_post_runs_twice_through_hyper() {
    let layer = quick(Policy::builder());
    let mut full = Client::builder(TokioExecutor::new());
    let full = layer.layer(full.http2_only(true).build_http::<Full<Bytes>>());
    let ours = layer.layer(Link::Http2.client());
    let send = move |id, url| match id / 2 % 3 {
        0 => (full.clone().oneshot(post_to(url, text(id).into())))
            .map(|r| r.is_ok())
            .boxed(),
        form => {
            let body = match form {
                1 => Body::from(text(id)),
                _ => stream([data(text(id))]),
            };
            ours.clone()
                .oneshot(post_to(url, body))
                .map(|r| r.is_ok())
                .boxed()
        }
    };
    soak("hyper", |_| Arc::new(send)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_post_runs_twice_through_reqwest() {
    let builder = || {
        reqwest::Client::builder()
            .no_proxy()
            .http2_prior_knowledge()
    };
    let stock = builder().build().unwrap();
    let tamed = builder().retry(reqwest::retry::never()).build().unwrap();
    let default = quick(Policy::builder());
    let once = quick(Policy::builder().sends_once(true));
    let send = move |id, url| {
        let sent = match id / 2 % 3 {
            // With a body in memory, the stock client's own retry is out of our reach.
            0 => stock.post(url).send_with(&default),
            1 => stock.post(url).body(text(id)).send_with(&once),
            _ => tamed.post(url).body(text(id)).send_with(&default),
        };
        sent.map(|result| result.is_ok()).boxed()
    };
    soak("reqwest", |_| Arc::new(send)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_post_runs_twice_through_a_reqwest_client_that_the_layer_has_built() {
    let client =
        quick(Policy::builder()).reqwest(|builder| builder.no_proxy().http2_prior_knowledge());
    let client = client.unwrap();
    let send = move |id, url| {
        client
            .post(url)
            .body(text(id))
            .send()
            .map(|result| result.is_ok())
            .boxed()
    };
    soak("built reqwest", |_| Arc::new(send)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_post_runs_twice_through_tonic() {
    let sender = |url: &str| -> Sender {
        let channel = tonic::transport::Channel::from_shared(url.to_owned());
        let client = quick(Policy::builder()).layer(channel.unwrap().connect_lazy());
        Arc::new(move |id, url| {
            let body = tonic::body::Body::new(Full::<Bytes>::from(text(id)));
            let call = with_header(post_to(url, body), "content-type", "application/grpc");
            let sent = client.clone().oneshot(call).map_ok(drop);
            sent.map(|result| result.is_ok()).boxed()
        })
    };
    soak("tonic", sender).await;
}
