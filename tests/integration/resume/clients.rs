//! Resuming and stalls through real clients, on loopback.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::response::Redirect;
use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, Service, ServiceBuilder};
use tower_http::compression::CompressionLayer;
use tower_http::decompression::DecompressionLayer;
use tower_reprise::testing::{Script, Step};
use tower_reprise::{
    Body, EventKind, MockClock, Policy, Report, RequestBuilderExt, RetryLayer, StopReason,
};

use crate::support::rig::*;

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    (listener, url)
}

/// Serves `app` through a link that closes each connection after `limit` bytes from the server.
pub async fn behind_a_bad_link(app: axum::Router, limit: u64) -> String {
    let ((origin, _), (link, url)) = (listen().await, listen().await);
    let address = origin.local_addr().unwrap();
    tokio::spawn(axum::serve(origin, app).into_future());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = link.accept().await {
            tokio::spawn(async move {
                let mut server = TcpStream::connect(address).await.unwrap();
                let ((mut from_client, mut to_client), (from_server, mut to_server)) =
                    (client.split(), server.split());
                let down = async {
                    let _ = tokio::io::copy(&mut from_server.take(limit), &mut to_client).await;
                    to_client.shutdown().await
                };
                let _ = tokio::join!(down, tokio::io::copy(&mut from_client, &mut to_server));
            });
        }
    });
    url
}

fn app(script: &Script) -> axum::Router {
    axum::Router::new().fallback_service(infallible(script.clone()))
}

pub fn reqwest() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

#[tokio::test(flavor = "multi_thread")]
async fn hyper_and_reqwest_get_a_file_whole_over_either_version_of_http() {
    let bytes = noise(2 << 20, 1);
    let url = behind_a_bad_link(app(&script([Step::file(bytes.clone())])), 200_000).await;
    for http2 in [false, true] {
        let hyper = Client::builder(TokioExecutor::new())
            .http2_only(http2)
            .build_http();
        let response = instant(exact())
            .resuming()
            .layer(hyper)
            .call(request("GET", &url, ""));
        let mut body = response.await.unwrap().into_body();
        let reader =
            tokio::spawn(async move { (read_all(&mut body).await.0, body.report().unwrap()) });
        let (read, report) = reader.await.unwrap();
        assert!(read == bytes && report.resumes() >= 10, "{report}");

        let client = if http2 {
            reqwest().http2_prior_knowledge()
        } else {
            reqwest()
        };
        let response = client
            .build()
            .unwrap()
            .get(&url)
            .send_with(&instant(exact()))
            .await
            .unwrap();
        assert_eq!(
            (response.url().as_str(), response.content_length()),
            (&*url, Some(2 << 20))
        );
        assert!(response.bytes().await.unwrap() == bytes);
    }
}

#[tokio::test]
async fn a_decompressed_body_is_never_resumed_by_its_decoded_length() {
    // A file that is stored compressed has a length and an `ETag`, which the clients keep.
    let text = Bytes::from(format!("{:?}", noise(100_000, 1)));
    let compress = CompressionLayer::new().layer(script([Step::file(text.clone())]));
    let stored = compress
        .clone()
        .call(with_header(get(), "accept-encoding", "gzip"));
    let stored = read(stored.await.unwrap().into_body()).await;
    let origin = script([Step::file(stored.clone()).header("content-encoding", "gzip")]);
    let url = behind_a_bad_link(app(&origin), 50_000).await;
    let hyper = Client::builder(TokioExecutor::new()).build_http();

    let response = reqwest()
        .build()
        .unwrap()
        .get(&url)
        .send_with(&instant(exact()))
        .await;
    let (read, error) = read_all(&mut reqwest::Body::from(response.unwrap())).await;
    assert!(text.starts_with(&read) && !read.is_empty() && error.is_some());

    let decoding = DecompressionLayer::new().layer(hyper.clone());
    let response = instant(exact())
        .resuming()
        .layer(decoding)
        .call(request("GET", &url, ""));
    let (read, error) = read_all(&mut Box::pin(response.await.unwrap().into_body())).await;
    assert!(text.starts_with(&read) && !read.is_empty());
    assert_eq!(
        (error.unwrap().report().stop_reason(), origin.seen().len()),
        (StopReason::NotResumable, 2)
    );

    // Outside the layer, the decoder reads the encoded bytes once they have been joined.
    let stack = ServiceBuilder::new().layer(DecompressionLayer::new());
    let mut client = stack.layer(instant(exact()).resuming()).service(hyper);
    let response = client.call(request("GET", &url, "")).await.unwrap();
    assert!(response.collect().await.unwrap().to_bytes() == text);
}

#[tokio::test]
async fn a_part_that_reqwest_has_decompressed_is_refused() {
    let bytes = noise(100_000, 1);
    let origin = script([
        Step::file(bytes.clone()),
        Step::file(bytes.clone()).header("content-encoding", "gzip"),
    ]);
    let url = behind_a_bad_link(app(&origin), 60_000).await;
    let response = reqwest()
        .build()
        .unwrap()
        .get(url)
        .send_with(&instant(exact()))
        .await;
    let error = response.unwrap().bytes().await.unwrap_err();
    assert_eq!(
        Report::find(&error).unwrap().stop_reason(),
        StopReason::BadRange
    );
}

#[tokio::test]
async fn a_redirect_that_has_moved_on_is_noticed_behind_the_paths_of_replicas() {
    let bytes = noise(100_000, 1);
    for (second, expected) in [("/two/v1", Ok(true)), ("/two/v2", Err(StopReason::Changed))] {
        let targets = Arc::new(Mutex::new(vec![second, "/one/v1"]));
        let latest =
            async move || Redirect::temporary(targets.lock().unwrap().pop().unwrap_or("/v3"));
        let file = status(200).header("etag", "\"1\"").body(bytes.clone());
        let app = app(&script(
            [file.clone().stall_after(60_000), file]
                .map(|step| step.header("content-length", "100000")),
        ))
        .route("/{prefix}/latest", axum::routing::get(latest));
        let url = behind_a_bad_link(app, u64::MAX).await;
        let endpoints =
            tower_reprise::Endpoints::replicas([format!("{url}one"), format!("{url}two")]);
        let layer = crate::support::fleet::in_order(exact().idle_timeout(ms(300)), endpoints);
        let response = reqwest()
            .build()
            .unwrap()
            .get("http://host.test/latest")
            .send_with(&layer)
            .await;
        let whole = response.unwrap().bytes().await.map(|read| read == bytes);
        assert_eq!(
            whole.map_err(|error| Report::find(&error).unwrap().stop_reason()),
            expected
        );
    }
}

/// A server that reads nothing of the first upload, and answers later ones with their length.
async fn deaf_once() -> (
    String,
    tokio::sync::mpsc::UnboundedReceiver<Request<axum::body::Body>>,
) {
    let ((listener, url), (first, firsts)) =
        (listen().await, tokio::sync::mpsc::unbounded_channel());
    let first = Arc::new(Mutex::new(Some(first)));
    let handler = async move |request: axum::extract::Request| {
        let first = first.lock().unwrap().take();
        if let Some(first) = first {
            first.send(request).unwrap();
            return std::future::pending().await;
        }
        let chunks = request.into_body().into_data_stream();
        let len = chunks
            .fold(0, async |len, chunk| len + chunk.unwrap().len())
            .await;
        Response::new(len.to_string())
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
    (url, firsts)
}

#[tokio::test]
async fn an_upload_from_memory_that_the_server_does_not_read_is_sent_again() {
    let bytes = Bytes::from(vec![7; 32 << 20]);
    for through_reqwest in [false, true] {
        let ((url, mut firsts), clock) = (deaf_once().await, MockClock::new());
        let policy = Policy::builder()
            .idle_timeout(secs(5))
            .base(secs(0))
            .deadline(None)
            .sends_once(true);
        let layer = RetryLayer::new(policy.build().unwrap()).with_clock(clock.clone());
        let (bytes, resent) = (bytes.clone(), Arc::new(AtomicBool::new(false)));
        let heard = resent.clone();
        let layer = layer.with_observer(move |event| {
            heard.fetch_or(matches!(event.kind, EventKind::Resent { .. }), Relaxed);
        });
        let upload = tokio::spawn(async move {
            if through_reqwest {
                let response = reqwest()
                    .build()
                    .unwrap()
                    .put(url)
                    .body(bytes)
                    .send_with(&layer)
                    .await;
                return response.unwrap().bytes().await.unwrap();
            }
            let hyper = Client::builder(TokioExecutor::new()).build_http::<Body>();
            read(
                layer
                    .layer(hyper)
                    .call(request("PUT", &url, bytes))
                    .await
                    .unwrap(),
            )
            .await
        });
        let first = firsts.recv().await.unwrap();
        assert_eq!(first.headers()["content-length"], (32 << 20).to_string());
        // The client may still be filling the socket's buffers, which counts as movement.
        while !resent.load(Relaxed) {
            clock.advance(secs(5));
            tokio::task::yield_now().await;
        }
        assert_eq!(upload.await.unwrap(), (32 << 20).to_string());
    }
}

#[tokio::test]
async fn reqwests_own_timeout_still_ends_a_download() {
    let origin = script([Step::file(noise(100_000, 1)).stall_after(10_000)]);
    let url = behind_a_bad_link(app(&origin), u64::MAX).await;
    let request = reqwest().build().unwrap().get(url).timeout(secs(3600));
    let response = request.send_with(&instant(exact())).await.unwrap();
    tokio::time::pause();
    let error = response.bytes().await.unwrap_err();
    assert_eq!(
        (error.is_timeout(), Report::find(&error).unwrap().attempts()),
        (true, 1)
    );
}

#[test]
fn a_download_can_be_read_and_resumed_on_a_thread_that_has_no_runtime() {
    let (runtime, bytes) = (tokio::runtime::Runtime::new().unwrap(), noise(100_000, 1));
    let response = runtime.block_on(async {
        let url = behind_a_bad_link(app(&script([Step::file(bytes.clone())])), 60_000).await;
        let layer = layer(exact().base(ms(0)));
        reqwest().build().unwrap().get(url).send_with(&layer).await
    });
    let mut read = std::pin::pin!(response.unwrap().bytes());
    let read = loop {
        match poll_once(read.as_mut()) {
            std::task::Poll::Ready(read) => break read,
            std::task::Poll::Pending => std::thread::yield_now(),
        }
    };
    assert!(read.unwrap() == bytes);
}

#[tokio::test]
async fn a_range_of_a_file_is_resumed_too() {
    let bytes = noise(200_000, 1);
    let url = behind_a_bad_link(app(&script([Step::file(bytes.clone())])), 60_000).await;
    let request = reqwest()
        .build()
        .unwrap()
        .get(url)
        .header("range", "bytes=1000-149999");
    let response = request.send_with(&instant(exact())).await.unwrap();
    assert!(response.bytes().await.unwrap() == bytes[1000..150_000]);
}
