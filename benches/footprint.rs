//! Memory and connections, beside tower. Apart from `overhead`, whose times counting would skew.

#[allow(dead_code)]
mod peers;

use std::alloc::System;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::serve::ListenerExt;
use futures_util::FutureExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tower::retry::Retry;
use tower::{Layer, Service, service_fn};
use tower_reprise::{Policy, RetryLayer};

use peers::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Bytes for each of 100,000 GETs that are backing off, the future included.
fn backing_off(shape: Shape, mut service: impl Service<Request>) -> usize {
    const REQUESTS: usize = 100_000;
    let mut waiting = Vec::with_capacity(REQUESTS);
    let region = Region::new(ALLOCATOR);
    for _ in 0..REQUESTS {
        let mut future = Box::pin(service.call(shape.request()));
        (0..2).for_each(|_| assert!(future.as_mut().now_or_never().is_none()));
        waiting.push(future);
    }
    let stats = region.change();
    (stats.bytes_allocated - stats.bytes_deallocated) / REQUESTS
}

async fn allocations(shape: Shape, mut service: impl Service<Request>) -> usize {
    drop(service.call(shape.request()).await);
    let request = shape.request();
    let region = Region::new(ALLOCATOR);
    drop(service.call(request).await);
    region.change().allocations
}

/// Connections made by 1,000 GETs in turn, each first failing with 16 KiB that arrive late.
async fn connections(mut service: impl Service<Request, Response: Judged>) -> usize {
    let (connections, requests) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let app = axum::Router::new().fallback(async move || {
        let late = async {
            tokio::time::sleep(Duration::from_micros(1)).await;
            Ok::<_, Failure>(vec![0; 16 * 1024])
        };
        match requests.fetch_add(1, Relaxed) % 2 {
            0 => Err((
                http::StatusCode::BAD_GATEWAY,
                axum::body::Body::from_stream(late.into_stream()),
            )),
            _ => Ok(()),
        }
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let counter = connections.clone();
    let listener = listener.tap_io(move |socket| {
        counter.fetch_add(1, Relaxed);
        socket.set_nodelay(true).unwrap();
    });
    tokio::spawn(axum::serve(listener, app).into_future());
    for _ in 0..1000 {
        let request = http::Request::get(&url).body(Default::default()).unwrap();
        assert!(!is_transient(&service.call(request).await));
    }
    connections.load(Relaxed)
}

fn row(case: &str, ours: usize, tower: usize) {
    println!(
        "| {case} | {ours} | {tower} | **{:.3}** |",
        ours as f64 / tower as f64
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!("\n| Footprint | ours | tower + budget | ratio |\n|---|---:|---:|---:|");
    let answering = |status| service_fn(move |request: Request| later::<Response>(request, status));
    let ours = |delay| RetryLayer::new(Policy::builder().constant(delay).build().unwrap());
    let (long, short) = (Duration::from_secs(10), Duration::from_millis(10));
    let tower = TowerPolicy::new;
    for (name, shape) in [
        ("static", Shape::USUAL),
        (
            "fresh",
            Shape {
                fresh: true,
                ..Shape::USUAL
            },
        ),
    ] {
        row(
            &format!("allocations of a success, 8 {name} headers"),
            allocations(shape, ours(long).layer(answering(200))).await,
            allocations(shape, Retry::new(tower(long), answering(200))).await,
        );
        row(
            &format!("bytes of a GET that is backing off, 8 {name} headers"),
            backing_off(shape, ours(long).layer(answering(503))),
            backing_off(shape, Retry::new(tower(long), answering(503))),
        );
    }
    let hyper = || Client::builder(TokioExecutor::new()).build_http();
    row(
        "connections for 1,000 requests that each fail once",
        connections(ours(short).layer(hyper())).await,
        connections(Retry::new(tower(short), hyper())).await,
    );
}
