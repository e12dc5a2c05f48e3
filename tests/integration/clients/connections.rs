//! What a request that fails does to the connection that it shares with others.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tower::{Layer, Service, ServiceExt};
use tower_reprise::{Body, MockClock, Reported};

use crate::support::rig::*;
use crate::support::server::*;

/// An HTTP/2 server that allows this many `streams` on a connection. `answer` gets the
/// connection's number, from 0, and the path; `None` is silence. Returns the URL and the counts of
/// connections and requests.
fn serve(
    streams: u32,
    answer: impl Fn(usize, &str) -> Option<(u16, Body)> + Clone + Send + 'static,
) -> (String, Arc<[AtomicUsize; 2]>) {
    let ((listener, address), counts) = (open_port(), Arc::new([0, 0].map(AtomicUsize::new)));
    let counted = counts.clone();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let (number, answer, counted) = (
                counted[0].fetch_add(1, SeqCst),
                answer.clone(),
                counted.clone(),
            );
            let service =
                hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
                    counted[1].fetch_add(1, SeqCst);
                    let answer = answer(number, request.uri().path());
                    tokio::spawn(http_body_util::BodyExt::collect(request.into_body()));
                    async {
                        let Some((status, body)) = answer else {
                            return std::future::pending().await;
                        };
                        Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
                    }
                });
            let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let server = server.max_concurrent_streams(streams);
            tokio::spawn(server.serve_connection(TokioIo::new(socket), service));
        }
    });
    (Link::Http2.url(address), counts)
}

async fn until(done: impl Fn() -> bool) {
    while !done() {
        tokio::task::yield_now().await;
    }
}

/// The clock never moves, so the backoffs never end: a stall would be a hang.
#[tokio::test]
async fn large_error_pages_do_not_stall_their_connection_during_the_backoff() {
    let (url, counts) = serve(200, |_, path| {
        let status = if path == "/fail" { 503 } else { 200 };
        Some((status, noise(700 << 10, 0).into()))
    });
    let clock = MockClock::new();
    let mut client = (layer(exact()).with_clock(clock.clone())).layer(Link::Http2.client());
    for _ in 0..20 {
        tokio::spawn(client.call(request("GET", &format!("{url}fail"), "")));
    }
    until(|| clock.pending().len() == 20).await;
    let healthy = async { read(client.call(request("GET", &url, "")).await.unwrap()).await };
    let body = tokio::time::timeout(secs(60), healthy).await.unwrap();
    assert_eq!((body.len(), counts[0].load(SeqCst)), (700 << 10, 1));
}

#[tokio::test]
async fn an_error_page_that_stalls_gives_up_its_stream_after_a_second() {
    let (url, _) = serve(1, |_, path| {
        let endless = http_body_util::StreamBody::new(futures_util::stream::pending::<Piece>());
        Some(match path {
            "/fail" => (503, Body::wrap(endless)),
            _ => (200, Body::empty()),
        })
    });
    let clock = MockClock::new();
    let layer = layer(exact().base(secs(20))).with_clock(clock.clone());
    let mut client = layer.layer(Link::Http2.client());
    tokio::spawn(client.call(request("GET", &format!("{url}fail"), "")));
    clock.until_sleeping().await;
    assert_eq!(clock.pending(), [secs(20)]);
    clock.advance(secs(1));
    let healthy = tokio::time::timeout(secs(60), client.call(request("GET", &url, "")));
    assert_eq!(healthy.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn an_attempt_that_times_out_retires_its_silent_connection() {
    // A GET's first attempt is not traced, so its retry does it. A POST does it for the next one.
    for (method, timeouts) in [("GET", 2), ("POST", 1)] {
        let (url, counts) = serve(200, |number, _| (number > 0).then(|| (200, Body::empty())));
        let clock = MockClock::auto();
        let layer = layer(exact().attempt_timeout(secs(1))).with_clock(clock.clone());
        let mut client = layer.layer(Link::Http2.client());
        let sent = tokio::spawn(client.call(request(method, &url, "")));
        for count in 1..=timeouts {
            until(|| counts[1].load(SeqCst) == count).await;
            clock.advance(secs(1));
        }
        assert_eq!(sent.await.unwrap().is_ok(), method == "GET");
        let next = client.call(request(method, &url, "")).await.unwrap();
        assert_eq!((next.report().attempts(), counts[0].load(SeqCst)), (1, 2));
    }
}

#[tokio::test]
async fn a_second_failure_in_a_row_retires_its_connection_unless_it_is_a_rate_limit() {
    for (status, attempts) in [(503, 3), (429, 5)] {
        let by_connection = move |number| if number == 0 { status } else { 200 };
        let (url, _) = serve(200, move |n, _| Some((by_connection(n), Body::empty())));
        let client = instant(exact()).layer(Link::Http2.client());
        let response = client.oneshot(request("GET", &url, "")).await.unwrap();
        assert_eq!(response.report().attempts(), attempts);
    }
}

#[tokio::test]
async fn failures_retire_one_connection_a_second() {
    let (url, counts) = serve(200, |_, _| Some((503, Body::empty())));
    let clock = MockClock::new();
    let layer = layer(exact().base(ms(0)).budget(None)).with_clock(clock.clone());
    let mut client = layer.layer(Link::Http2.client());
    for second in 1..=3 {
        for _ in 0..20 {
            client.call(request("GET", &url, "")).await.unwrap();
        }
        assert_eq!(counts[0].load(SeqCst), second + 1);
        clock.advance(secs(1));
    }
}

#[tokio::test]
async fn an_upload_that_was_answered_early_gives_up_its_stream_after_a_second() {
    let by_path = |path: &str| if path == "/fail" { 503 } else { 200 };
    let (url, _) = serve(1, move |_, path| Some((by_path(path), Body::empty())));
    let clock = MockClock::new();
    let layer = layer(exact().base(secs(20))).with_clock(clock.clone());
    let mut client = layer.layer(Link::Http2.client());
    read(client.call(request("GET", &url, "")).await.unwrap()).await;
    let (feed, body) = pipe();
    feed.send(data("x")).unwrap();
    tokio::spawn(client.call(request("PUT", &format!("{url}fail"), body)));
    clock.until_sleeping().await;
    clock.advance(secs(1));
    let healthy = client.call(request("GET", &url, "")).await;
    assert_eq!(healthy.unwrap().status(), 200);
}
