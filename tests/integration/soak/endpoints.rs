//! Downloads and POSTs through replicas that misbehave, while callers cancel and routes are replaced.
//!
//! It takes the same settings from the environment as the other soak.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use axum::extract::Request;
use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower::{Layer, Service};
use tower_reprise::testing::Step;
use tower_reprise::{Endpoint, Endpoints, Hedge, Policy, Routes};

use crate::soak::one_host::footprint;
use crate::support::fleet::routes;
use crate::support::rig::*;

#[derive(Default)]
struct Ledger {
    /// How often each POST was applied.
    applied: Vec<AtomicU8>,
    arrivals: AtomicU64,
    leaks: AtomicU64,
}

fn file(id: u64) -> Bytes {
    noise([10, 3000, 60_000][(id % 3) as usize], id)
}

/// The last of the four hosts is the fallback, and the first has another version of some files.
async fn answer(
    ledger: Arc<Ledger>,
    host: usize,
    request: Request,
) -> http::Response<tower_reprise::Body> {
    let id: u64 = request.uri().path()[1..].parse().unwrap();
    let expected = if host == 3 {
        "the fallback's"
    } else {
        "the caller's"
    };
    ledger.leaks.fetch_add(
        u64::from(request.headers()["authorization"] != expected),
        Relaxed,
    );
    if request.method() == "POST" {
        ledger.applied[id as usize].fetch_add(1, Relaxed);
    }
    let arrival = ledger.arrivals.fetch_add(1, Relaxed);
    let mut rng = fastrand::Rng::with_seed(arrival);
    let version = Step::file(file(id + 3 * u64::from(host == 0 && id.is_multiple_of(10))));
    let step = match rng.u32(..1000) {
        // Each host in turn is down for a while, and then all are.
        _ if [host as u64, 9].contains(&(arrival / 200 % 10)) && rng.u32(..10) > 0 => status(503),
        0..2 => Step::hang(),
        2..4 => version.stall_after(rng.usize(..20_000)),
        4..30 => status(503),
        30..130 => version.break_after(rng.usize(..20_000)),
        _ => version,
    };
    // Without a pause before a break, the server would close the connection before it sent the head.
    let pause = async |piece: Piece| {
        if piece.is_err() {
            tokio::time::sleep(ms(2)).await;
        }
        piece
    };
    let response = script([step]).call(request).await.unwrap();
    response
        .map(|body| tower_reprise::Body::wrap(StreamBody::new(BodyStream::new(body).then(pause))))
}

/// Each generation of routes leaves out one replica or none, and every other one hedges.
fn generation(urls: &[String], number: usize) -> Routes {
    let policy = Policy::builder()
        .base(ms(1))
        .ride_out(ms(200))
        .attempt_timeout(secs(2))
        .idle_timeout(secs(1));
    let policy = policy.hedge(number.is_multiple_of(2).then_some(Hedge::After(ms(500))));
    let replicas = (0..3).filter(|at| *at != number % 4).map(|at| &urls[at]);
    let fallback = Endpoint::new(&urls[3]).header("authorization", "the fallback's");
    routes(
        policy,
        Endpoints::replicas(replicas).and_fallbacks([fallback]),
    )
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_download_is_mixed_no_post_repeated_and_no_credential_misplaced() {
    let (total, concurrency) = (
        setting("SOAK_REQUESTS", 4000) / 2,
        setting("SOAK_CONCURRENCY", 64),
    );
    let applied = (0..total).map(|_| AtomicU8::new(0)).collect();
    let (ledger, mut urls) = (
        Arc::new(Ledger {
            applied,
            ..Ledger::default()
        }),
        Vec::new(),
    );
    for host in 0..4 {
        let ledger = ledger.clone();
        urls.push(
            serve(axum::Router::new().fallback(move |request| answer(ledger, host, request))).await,
        );
    }
    let layer = tower_reprise::RetryLayer::new(generation(&urls, 0)).resuming();
    let clients = [false, true].map(|http2| {
        let mut tcp = hyper_util::client::legacy::connect::HttpConnector::new();
        tcp.set_nodelay(true);
        layer.layer(
            Client::builder(TokioExecutor::new())
                .http2_only(http2)
                .build(tcp),
        )
    });

    // Each counts the downloads that were whole, that failed, and that were resumed.
    let (next, counts) = (
        Arc::new(AtomicU64::new(0)),
        Arc::new([0; 3].map(AtomicU64::new)),
    );
    let worker = |_| {
        let (next, counts, mut clients, urls, handle) = (
            next.clone(),
            counts.clone(),
            clients.clone(),
            urls.clone(),
            layer.handle(),
        );
        tokio::spawn(async move {
            for id in
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|id| *id < total)
            {
                if id % 300 == 0 {
                    handle.replace(generation(&urls, id as usize / 300));
                }
                let (method, body) = if id % 4 == 1 {
                    ("POST", "pay")
                } else {
                    ("GET", "")
                };
                let request = with_header(
                    request(method, &format!("http://host.test/{id}"), body),
                    "authorization",
                    "the caller's",
                );
                let sent = clients[(id / 7 % 2) as usize].call(request);
                let download = async {
                    let mut response = sent
                        .await
                        .ok()
                        .filter(|response| response.status() == 200)?;
                    let (bytes, error) = read_all(response.body_mut()).await;
                    let fits = |version: Bytes| {
                        if error.is_some() {
                            version.starts_with(&bytes)
                        } else {
                            version == bytes
                        }
                    };
                    assert!(
                        fits(file(id)) || fits(file(id + 3)),
                        "{id} is of no one version"
                    );
                    counts[2].fetch_add(response.body().report().is_some().into(), Relaxed);
                    error.is_none().then_some(())
                };
                // One caller in twenty gives up within a few milliseconds.
                let patience = if id % 20 == 7 {
                    ms(id / 20 % 8)
                } else {
                    secs(120)
                };
                match tokio::time::timeout(patience, download).await {
                    Ok(whole) if method == "GET" => {
                        _ = counts[usize::from(whole.is_none())].fetch_add(1, Relaxed)
                    }
                    ended => assert!(ended.is_ok() || patience < secs(1), "{id} hung"),
                }
            }
        })
    };
    futures_util::future::try_join_all(Vec::from_iter((0..concurrency).map(worker)))
        .await
        .unwrap();

    let [whole, failed, resumed] = counts.each_ref().map(|count| count.load(Relaxed));
    let repeated = ledger
        .applied
        .iter()
        .filter(|count| count.load(Relaxed) > 1)
        .count();
    println!(
        "{whole} downloads were whole, {resumed} of them resumed, and {failed} failed; (KiB, descriptors): {:?}",
        footprint()
    );
    assert_eq!((repeated, ledger.leaks.load(Relaxed)), (0, 0));
    assert!(resumed > whole / 100 && failed < whole / 3);
}
