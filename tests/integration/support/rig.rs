//! Short ways to build policies, requests and scripted runs.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;
use tower::util::MapErr;
use tower::{Layer, Service};
use tower_reprise::testing::{Script, Step};
use tower_reprise::{
    Body, BoxError, Error, Jitter, MockClock, Policy, PolicyBuilder, Report, ResponseBody,
    RetryLayer, TokioClock,
};

pub type Outcome = Result<http::Response<ResponseBody<Body>>, Error>;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The default attempts and backoff, followed exactly: with no jitter, and not spread over `ride_out`.
pub fn exact() -> PolicyBuilder {
    Policy::builder()
        .max_attempts(5)
        .jitter(Jitter::None)
        .spread(false)
}

pub fn layer(policy: PolicyBuilder) -> RetryLayer {
    RetryLayer::new(policy.build().unwrap()).with_seed(1)
}

/// A layer whose waits pass at once, for use beside real sockets.
pub fn instant(policy: PolicyBuilder) -> RetryLayer {
    layer(policy).with_clock(MockClock::auto())
}

pub fn request(method: &str, uri: &str, body: impl Into<Body>) -> Request<Body> {
    let request = Request::builder().method(method).uri(uri);
    request.body(body.into()).unwrap()
}

pub fn get() -> Request<Body> {
    request("GET", "http://host.test/", "")
}

pub fn post() -> Request<Body> {
    request("POST", "http://host.test/", "pay 5")
}

pub fn put(body: impl Into<Body>) -> Request<Body> {
    request("PUT", "http://host.test/", body)
}

pub fn with_header<B>(mut request: Request<B>, name: &'static str, value: &str) -> Request<B> {
    request.headers_mut().append(name, value.parse().unwrap());
    request
}

pub fn status(status: u16) -> Step {
    Step::status(status)
}

pub fn script(steps: impl IntoIterator<Item = impl Into<Step>>) -> Script {
    Script::new(TokioClock, steps)
}

/// `script` as a handler, which cannot fail.
pub fn infallible(script: Script) -> MapErr<Script, fn(BoxError) -> Infallible> {
    MapErr::new(script, |error| panic!("{error}"))
}

/// Sends `request` through `layer` to `script`, which is always ready.
pub fn send(
    layer: &RetryLayer,
    script: &Script,
    request: Request<Body>,
) -> impl Future<Output = (Outcome, Report)> + use<> {
    layer.layer(script.clone()).call(request).with_report()
}

/// One request on tokio's clock, which the test has paused.
pub async fn play(
    policy: PolicyBuilder,
    steps: impl IntoIterator<Item = impl Into<Step>>,
    request: Request<Body>,
) -> (Outcome, Report, Script) {
    let script = script(steps);
    let (outcome, report) = send(&layer(policy), &script, request).await;
    (outcome, report, script)
}

pub fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

pub type Piece = Result<Frame<Bytes>, BoxError>;

pub fn data(bytes: impl Into<Bytes>) -> Piece {
    Ok(Frame::data(bytes.into()))
}

pub fn checksum() -> HeaderMap {
    [("checksum".parse().unwrap(), "abc".parse().unwrap())]
        .into_iter()
        .collect()
}

/// A body of unknown length.
pub fn stream(pieces: impl IntoIterator<Item = Piece, IntoIter: Send + 'static>) -> Body {
    Body::wrap(StreamBody::new(futures_util::stream::iter(pieces)))
}

/// A body that the test feeds piece by piece.
pub fn pipe() -> (mpsc::UnboundedSender<Piece>, Body) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let pieces = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (sender, Body::wrap(StreamBody::new(pieces)))
}

pub async fn read(body: impl http_body::Body<Error: std::fmt::Debug>) -> Bytes {
    body.collect().await.unwrap().to_bytes()
}

/// `len` bytes in which a lost, doubled or swapped chunk shows.
pub fn noise(len: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

pub fn chunked(bytes: &Bytes, size: usize) -> Vec<Piece> {
    bytes
        .chunks(size)
        .map(|chunk| data(bytes.slice_ref(chunk)))
        .collect()
}

/// Seeded, and quick unless `PROPTEST_CASES` asks for more.
pub fn cases() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}

pub fn paused<T>(test: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test)
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// What a body gives before it ends or fails.
pub async fn read_all<B: http_body::Body<Data = Bytes> + Unpin>(
    body: &mut B,
) -> (Vec<u8>, Option<B::Error>) {
    let mut bytes = Vec::new();
    loop {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap_or_default()),
            end => return (bytes, end.and_then(Result::err)),
        }
    }
}

/// Serves `app` on loopback, and gives its URL.
pub async fn serve(app: axum::Router) -> String {
    use axum::serve::ListenerExt;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}
