//! Real clients on loopback. Client and server share one thread, so every nanosecond shows.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::extract::Path;
use axum::routing::any;
use axum::serve::ListenerExt;
use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::runtime::Runtime;
use tonic::transport::Channel;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, Service, ServiceExt};
use tower_reprise::{Body, Policy, RequestBuilderExt, RetryLayer};

use crate::peers::Shape;
use crate::race::*;

const IDLE: &str = "idle";

/// A stream of `len` bytes, in chunks of 16 KiB.
fn stream(len: usize) -> impl http_body::Body<Data = Bytes, Error = Infallible> + Send + Sync {
    static CHUNK: [u8; 16 * 1024] = [7; 16 * 1024];
    let frames = (0..len / CHUNK.len()).map(|_| Ok(Frame::data(Bytes::from_static(&CHUNK))));
    StreamBody::new(futures_util::stream::iter(frames))
}

async fn drain(body: impl http_body::Body<Error: std::fmt::Debug>) {
    let mut body = std::pin::pin!(body);
    while body.frame().await.transpose().unwrap().is_some() {}
}

pub fn app() -> axum::Router {
    let answer = async |Path(len): Path<usize>, body: axum::body::Body| {
        drain(body).await;
        if len == 0 {
            "ok".into()
        } else {
            axum::body::Body::new(stream(len))
        }
    };
    let health = tonic::service::Routes::new(tonic_health::server::health_reporter().1);
    let file = async |Path(len): Path<usize>| {
        let head = [
            ("etag", "\"5f3a-1b2c3d\"".to_owned()),
            ("content-length", len.to_string()),
        ];
        (head, axum::body::Body::new(stream(len)))
    };
    let app = health.into_axum_router().route("/bytes/{len}", any(answer));
    app.route("/file/bytes/{len}", any(file))
}

pub fn serve(runtime: &Runtime, app: axum::Router) -> String {
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
    runtime.spawn(axum::serve(listener, app).into_future());
    base
}

/// Bytes streamed up, and down.
#[derive(Clone, Copy)]
pub struct Load(pub usize, pub usize);

impl Load {
    pub fn request<B: Default>(self, base: &str, wrap: fn(Body) -> B) -> http::Request<B> {
        let (mut head, _) = Shape::USUAL.request().into_parts();
        head.uri = format!("{base}/bytes/{}", self.1).parse().unwrap();
        if self.0 == 0 {
            return http::Request::from_parts(head, B::default());
        }
        head.method = http::Method::PUT;
        http::Request::from_parts(head, wrap(Body::wrap(stream(self.0))))
    }

    pub fn batch<'a>(self, runtime: &'a Runtime, mut send: impl AsyncFnMut() + 'a) -> Batch<'a> {
        let size = if self.0 + self.1 > 1 << 20 { 1 } else { 40 };
        Box::new(move || {
            runtime.block_on(async {
                let start = Instant::now();
                for _ in 0..size {
                    send().await;
                }
                start.elapsed().as_nanos() as f64 / f64::from(size)
            })
        })
    }

    pub fn through<'a, S, B, R>(
        self,
        runtime: &'a Runtime,
        base: &'a str,
        wrap: fn(Body) -> B,
        mut service: S,
    ) -> Batch<'a>
    where
        S: Service<http::Request<B>, Response = http::Response<R>, Error: std::fmt::Debug> + 'a,
        B: Default + 'a,
        R: http_body::Body<Error: std::fmt::Debug>,
    {
        self.batch(runtime, async move || {
            let response = service
                .ready()
                .await
                .unwrap()
                .call(self.request(base, wrap))
                .await
                .unwrap();
            assert_eq!(response.status(), 200);
            drain(response).await;
        })
    }
}

fn row(case: &str, mut entries: Vec<(&str, Batch<'_>)>) {
    if is_wanted(case) {
        let times = time(&mut entries, Duration::from_secs(3));
        let share = |added: &f64| format!("{:+.1}%", 100.0 * added / times[0]);
        let of = |name| {
            entries
                .iter()
                .position(|(n, _)| *n == name)
                .map(|at| share(&times[at]))
        };
        let [ours, idle, middleware, peer] =
            [OURS, IDLE, "middleware", "peer"].map(|name| of(name).unwrap_or_default());
        println!(
            "| {case} | {} | **{ours}** | {idle} | {middleware} | {peer} |",
            nanos(times[0])
        );
    }
}

pub fn run(runtime: &Runtime) {
    heading(
        "On loopback",
        &[
            "bare",
            OURS,
            "a layer that does nothing",
            "ours as a middleware",
            "reqwest-retry",
        ],
    );
    let retry = &RetryLayer::new(Policy::default());
    let base = &serve(runtime, app());
    let layered = &serve(runtime, app().layer(RetryLayer::server(Policy::default())));

    let idle = tower::util::MapResponseLayer::new(std::convert::identity);
    let idling = &serve(runtime, app().layer(idle));

    // Client contenders share one connection, since connections differ by more than we add.
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    let hyper = Client::builder(TokioExecutor::new()).build(tcp);
    let reqwest = &reqwest::Client::builder().no_proxy().build().unwrap();
    let backoff = reqwest_retry::policies::ExponentialBackoff::builder().build_with_max_retries(4);
    let middleware = reqwest_retry::RetryTransientMiddleware::new_with_policy(backoff);
    let reqwest_retry = &reqwest_middleware::ClientBuilder::new(reqwest.clone())
        .with(middleware)
        .build();
    let ours_middleware = &reqwest_middleware::ClientBuilder::new(reqwest.clone())
        .with(retry.clone())
        .build();
    let channel = Channel::from_shared(base.clone()).unwrap().connect_lazy();

    let reqwests = |load: Load, base: &str| {
        let base: &str = base.to_owned().leak();
        let builder = move || {
            let (head, _) = load.request(base, drop).into_parts();
            let request = reqwest
                .request(head.method, head.uri.to_string())
                .headers(head.headers);
            if load.0 == 0 {
                request
            } else {
                request.body(reqwest::Body::wrap(stream(load.0)))
            }
        };
        let read = async |mut response: reqwest::Response| {
            while response.chunk().await.unwrap().is_some() {}
        };
        let mut entries = vec![
            (
                "bare",
                load.batch(runtime, async move || {
                    read(builder().send().await.unwrap()).await
                }),
            ),
            (
                OURS,
                load.batch(runtime, async move || {
                    read(builder().send_with(retry).await.unwrap()).await
                }),
            ),
        ];
        let send = move || ours_middleware.execute(builder().build().unwrap());
        entries.push((
            "middleware",
            load.batch(runtime, async move || read(send().await.unwrap()).await),
        ));
        // It refuses a streamed body.
        if load.0 == 0 {
            let send = move || reqwest_retry.execute(builder().build().unwrap());
            entries.push((
                "peer",
                load.batch(runtime, async move || read(send().await.unwrap()).await),
            ));
        }
        entries
    };

    let files = &format!("{base}/file");
    for (size, load) in [("64 KiB", Load(0, 64 << 10)), ("64 MiB", Load(0, 64 << 20))] {
        let resuming = retry.clone().resuming().layer(hyper.clone());
        let idle = hyper.clone().map_response(|r| r);
        let entries = vec![
            (
                "bare",
                load.through(runtime, files, |body| body, hyper.clone()),
            ),
            (OURS, load.through(runtime, files, |body| body, resuming)),
            (IDLE, load.through(runtime, files, |body| body, idle)),
        ];
        row(&format!("hyper, {size} resumable"), entries);
        row(&format!("reqwest, {size} resumable"), reqwests(load, files));
    }

    for (size, load) in [
        ("small", Load(0, 0)),
        ("64 KiB up", Load(64 << 10, 0)),
        ("64 KiB down", Load(0, 64 << 10)),
        ("64 MiB up", Load(64 << 20, 0)),
        ("64 MiB down", Load(0, 64 << 20)),
    ] {
        let bare = |base| {
            (
                "bare",
                load.through(runtime, base, |body| body, hyper.clone()),
            )
        };
        let ours = load.through(runtime, base, |body| body, retry.layer(hyper.clone()));
        let idle = load.through(
            runtime,
            base,
            |body| body,
            hyper.clone().map_response(|r| r),
        );
        row(
            &format!("hyper, {size}"),
            vec![bare(base), (OURS, ours), (IDLE, idle)],
        );
        row(
            &format!("axum, {size}"),
            vec![bare(base), (OURS, bare(layered).1), (IDLE, bare(idling).1)],
        );

        row(&format!("reqwest, {size}"), reqwests(load, base));

        let (bare, ours) = (channel.clone(), retry.layer(channel.clone()));
        let (bare, ours) = if load.0 + load.1 == 0 {
            let (mut bare, mut ours) = (HealthClient::new(bare), HealthClient::new(ours));
            let check = HealthCheckRequest::default;
            (
                load.batch(runtime, async move || {
                    drop(bare.check(check()).await.unwrap())
                }),
                load.batch(runtime, async move || {
                    drop(ours.check(check()).await.unwrap())
                }),
            )
        } else {
            let wrap = tonic::body::Body::new;
            (
                load.through(runtime, base, wrap, bare),
                load.through(runtime, base, wrap, ours),
            )
        };
        row(
            &format!("tonic, {size}"),
            vec![("bare", bare), (OURS, ours)],
        );
    }
}
