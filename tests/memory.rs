//! Allocations and sizes. The allocator counts for the whole process, so the checks run in turn.

use std::alloc::System;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, Stats, StatsAlloc};
use tower::{Layer, Service, service_fn};
use tower_reprise::{Budget, Match, MockClock, Policy, RetryLayer, Routes, Verdict};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

type Body = Full<Bytes>;

fn measure<T>(work: impl FnOnce() -> T) -> (T, Stats) {
    let region = Region::new(ALLOCATOR);
    (work(), region.change())
}

fn kept(stats: Stats) -> usize {
    stats
        .bytes_allocated
        .saturating_sub(stats.bytes_deallocated)
}

fn poll<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn finish<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = poll(future.as_mut()) {
            return output;
        }
    }
}

/// Answers 503 to the path `/fail`, and 200 to any other.
fn answer(request: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    let mut response = Response::default();
    if request.uri().path() == "/fail" {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    ready(Ok(response))
}

fn get(uri: &str, headers: usize) -> Request<Body> {
    let add = |request: http::request::Builder, n| {
        request.header(format!("x-header-{n}"), format!("value {n:>12}"))
    };
    (0..headers)
        .fold(Request::get(uri), add)
        .body(Body::default())
        .unwrap()
}

fn a_first_try_success_allocates_nothing() {
    let routes = Routes::builder(Policy::default())
        .route(Match::host("*.test").and_path("/a/{id}"), Policy::default())
        .route(Match::path("/never"), Policy::never());
    let layer = RetryLayer::new(routes.build().unwrap()).with_observer(|_| {});
    let mut client = layer.layer(service_fn(answer));
    let mut allocations = |request| {
        let (_, stats) = measure(|| finish(client.call(request)).unwrap());
        stats.allocations + stats.reallocations
    };
    // The thread's first request makes the buffer that the later ones reuse.
    assert!(allocations(get("http://host.test/", 40)) > 0);
    for (uri, headers) in [
        ("http://host.test/", 8),
        ("http://host.test/a/1", 40),
        ("/never", 400),
    ] {
        assert_eq!(allocations(get(uri, headers)), 0, "{uri}");
    }

    let layer = RetryLayer::plain(Policy::default(), |_: &Result<u8, Infallible>| {
        Verdict::Success
    });
    let mut plain = layer.layer(service_fn(|n: u8| ready(Ok(n))));
    assert_eq!(measure(|| finish(plain.call(1))).1.allocations, 0);
    finish(layer.run(|| ready(Ok(1)))).unwrap();
    assert_eq!(
        measure(|| finish(layer.run(|| ready(Ok(1))))).1.allocations,
        0
    );
}

fn the_future_adds_little_to_the_inner_one() {
    let future = RetryLayer::new(Policy::default())
        .layer(service_fn(answer))
        .call(get("/", 0));
    let added = size_of_val(&future) - size_of_val(&answer(get("/", 0)));
    assert!(added <= 152, "{added}");
}

fn a_request_that_is_backing_off_holds_about_a_kibibyte() {
    let layer = RetryLayer::new(Policy::default()).with_clock(MockClock::new());
    let mut client = layer.layer(service_fn(answer));
    let mut start = |_| {
        let mut future = Box::pin(client.call(get("http://host.test/fail", 8)));
        assert!(poll(future.as_mut()).is_pending());
        future
    };
    // The first failure makes the layer's table of destinations.
    drop(start(0));
    let (_waiting, stats) = measure(|| (0..1000).map(start).collect::<Vec<_>>());
    assert!(kept(stats) / 1000 <= 1272, "{}", kept(stats) / 1000);
}

fn a_million_failing_hosts_take_bounded_memory_and_push_out_no_busy_one() {
    let budget = Budget::default().tokens(20).per_second(0.0);
    let budget = budget.patience(Duration::ZERO);
    let policy = Policy::builder()
        .max_attempts(2)
        .base(Duration::ZERO)
        .ride_out(Duration::ZERO)
        .budget(budget);
    let mut client = RetryLayer::new(policy.build().unwrap()).layer(service_fn(answer));
    let mut retries = |host: &str| {
        let request = get(&format!("http://{host}/fail"), 0);
        finish(client.call(request).with_report()).1.attempts() - 1
    };
    assert_eq!((0..30).map(|_| retries("dead")).sum::<u32>(), 20);
    let (busy, stats) = measure(|| {
        let mut busy = 0;
        for host in 0..1_000_000 {
            assert_eq!(retries(&format!("host-{host}")), 1);
            busy += if host % 1000 == 0 { retries("busy") } else { 0 };
        }
        busy
    });
    assert_eq!((busy, retries("dead")), (20, 0));
    assert!(kept(stats) < 8 << 20, "{}", kept(stats));
}

fn error_pages_that_wait_share_a_limit_and_pin_no_buffer() {
    // As from hyper, the header and the page are slices of one read buffer.
    let page = service_fn(|_| {
        let buffer = Bytes::from(vec![b'a'; 64 << 10]);
        let header = http::HeaderValue::from_maybe_shared(buffer.slice(..9)).unwrap();
        let response = Response::builder().status(503).header("server", header);
        ready(response.body(Body::new(buffer.slice(..50 << 10))))
    });
    let layer = RetryLayer::new(Policy::default()).with_clock(MockClock::new());
    let mut client = layer.layer(page);
    let start = |_| {
        let mut future = Box::pin(client.call(get("http://host.test/", 8)));
        assert!(poll(future.as_mut()).is_pending());
        future
    };
    let (_waiting, stats) = measure(|| (0..20_000).map(start).collect::<Vec<_>>());
    let beyond_the_limit = (kept(stats) - (16 << 20)) / 20_000;
    assert!(beyond_the_limit <= 2260, "{beyond_the_limit}");
}

/// The heap of an axum app that has read 200 unfinished uploads.
async fn heap_of_unfinished_uploads(policy: Policy) -> usize {
    use futures_util::StreamExt;
    use tokio::io::AsyncWriteExt;

    let (read, mut reads) = tokio::sync::mpsc::unbounded_channel();
    let handler = async move |body: axum::body::Body| {
        let mut chunks = body.into_data_stream();
        while let Some(Ok(chunk)) = chunks.next().await {
            read.send(chunk.len()).unwrap();
        }
    };
    let app = axum::Router::new().fallback(handler);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app.layer(RetryLayer::server(policy))).into_future());

    let (region, mut sockets) = (Region::new(ALLOCATOR), Vec::new());
    let (mut rng, bytes) = (fastrand::Rng::with_seed(1), [b'a'; 16 << 10]);
    for _ in 0..200 {
        let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let head = b"PUT / HTTP/1.1\r\nhost: a\r\ncontent-length: 2000000\r\n\r\n";
        socket.write_all(head).await.unwrap();
        // 400 kB each, so that together they fill the layer's limit and none passes its own.
        for _ in 0..40 {
            let mut unread = rng.usize(4 << 10..=16 << 10);
            socket.write_all(&bytes[..unread]).await.unwrap();
            while unread > 0 {
                unread -= reads.recv().await.unwrap();
            }
        }
        sockets.push(socket);
    }
    kept(region.change())
}

fn slow_uploads_hold_no_more_than_the_stated_limit() {
    let heap = |policy| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        (runtime.enable_io().build().unwrap()).block_on(heap_of_unfinished_uploads(policy))
    };
    let recorded = heap(Policy::default()) - heap(Policy::never());
    let limit = (64 << 20) + 200 * (16 << 10);
    assert!((limit * 9 / 10..=limit).contains(&recorded), "{recorded}");
}

/// The connector refuses by itself, so nothing is sent to these addresses.
fn changes_of_address_leave_memory_flat() {
    let routes = Routes::builder(Policy::never());
    let routes = routes.route_to(
        Match::host("pods.test"),
        Policy::never(),
        tower_reprise::Endpoints::dns(),
    );
    let layer = RetryLayer::new(routes.build().unwrap());
    type Socket = hyper_util::rt::TokioIo<tokio::net::TcpStream>;
    let mut client = layer.hyper(|_, _| service_fn(|_| ready(Err::<Socket, _>("refused"))));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    let runtime = runtime.unwrap();
    let mut change = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let pods =
                (number..number + 4).map(|pod| ((0x7f01_0000 + pod).to_be_bytes(), 0).into());
            layer.handle().set_addresses("pods.test", pods);
            let sent = runtime.block_on(async { client.call(get("http://pods.test/", 0)).await });
            assert_eq!(sent.unwrap_err().report().attempts(), 1);
        }
    };
    change(0..2000);
    let growth = kept(measure(|| change(2000..12_000)).1);
    assert!(growth < 16 << 10, "{growth}");
}

#[test]
fn memory() {
    changes_of_address_leave_memory_flat();
    a_first_try_success_allocates_nothing();
    the_future_adds_little_to_the_inner_one();
    a_request_that_is_backing_off_holds_about_a_kibibyte();
    a_million_failing_hosts_take_bounded_memory_and_push_out_no_busy_one();
    error_pages_that_wait_share_a_limit_and_pin_no_buffer();
    slow_uploads_hold_no_more_than_the_stated_limit();
}
