//! Request bodies of types that the crate does not know, and boxed ones with any error.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Full, StreamBody};
use tower::{Layer, Service, service_fn};
use tower_reprise::testing::Step;
use tower_reprise::{Body, BoxError, StopReason};

use crate::support::rig::*;

/// Another crate's body, which remembers its bytes if it was made from some.
struct Theirs(Body, Option<Bytes>);

impl Theirs {
    fn new(body: Body) -> Self {
        Self(body, None)
    }

    fn of(bytes: Bytes) -> Self {
        Self(bytes.clone().into(), Some(bytes))
    }

    fn try_clone(&self) -> Option<Self> {
        self.1.clone().map(Self::of)
    }
}

impl http_body::Body for Theirs {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

fn bodies(script: &tower_reprise::testing::Script) -> Vec<Bytes> {
    script
        .seen()
        .into_iter()
        .map(|seen| seen.body.unwrap())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_body_is_cloned_with_the_users_function_or_sent_once() {
    let bytes = noise(3 << 20, 1);
    let layer = layer(exact().cooldown(true)).clone_body(Theirs::try_clone);
    for (body, sends, reason) in [
        (Theirs::of(bytes.clone()), 2, StopReason::Succeeded),
        (
            Theirs::new(bytes.clone().into()),
            1,
            StopReason::BodyUnavailable,
        ),
    ] {
        let script = script([503, 200]);
        let (response, report) = layer
            .layer(script.clone())
            .call(put("").map(|_| body))
            .with_report()
            .await;
        assert!(response.is_ok() && bodies(&script) == vec![bytes.clone(); sends]);
        assert_eq!(report.stop_reason(), reason);
    }

    // It cannot wait for a cooldown either, and must not be lost to one.
    let script = script([status(429).header("retry-after", "9"), status(200)]);
    for _ in 0..2 {
        layer
            .layer(script.clone())
            .call(put("text").map(Theirs::new))
            .await
            .unwrap();
    }
    assert_eq!(bodies(&script), ["text", "text"]);
}

#[tokio::test(start_paused = true)]
async fn a_body_is_rebuilt_with_the_users_function_and_an_empty_one_lets_a_download_resume() {
    let layer = layer(exact()).rebuild_body(Theirs::new).resuming();
    let uploads = script([503, 200]);
    layer
        .layer(uploads.clone())
        .call(put(stream([data("a"), data("b")])).map(Theirs::new))
        .await
        .unwrap();
    assert_eq!(bodies(&uploads), ["ab", "ab"]);

    let file = script([Step::file("text").break_after(2), Step::file("text")]);
    assert_eq!(
        read(
            layer
                .layer(file)
                .call(get().map(Theirs::new))
                .await
                .unwrap()
        )
        .await,
        "text"
    );
}

#[tokio::test(start_paused = true)]
async fn bytes_in_memory_are_not_held_to_the_replay_limit_where_that_shows() {
    let (short, long) = (noise(2000, 1), noise(3 << 20, 1));
    for (body, attempts) in [
        (Body::wrap(Full::new(short.clone())), 2),
        (Body::wrap("x".repeat(2000)), 2),
        (Body::wrap(Body::from(short.clone())), 2),
        (Body::wrap(axum::body::Body::from(long.clone())), 2),
        (Body::wrap(axum::body::Body::from(short)), 1),
        (stream(chunked(&long, 1 << 20)), 1),
    ] {
        let (_, report, _) = play(exact().replay_limit(1000), [503, 200], put(body)).await;
        assert_eq!(report.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn boxed_bodies_are_retried_whatever_their_error_and_from_a_spawned_task() {
    let script = script([503, 200, 503, 200]);
    let mut client = layer(exact()).layer(script.clone());
    let task = async move {
        let never: BoxBody<Bytes, Infallible> = Full::from("one").boxed();
        let hypers: UnsyncBoxBody<Bytes, hyper::Error> = Full::from("two")
            .map_err(|never| match never {})
            .boxed_unsync();
        client.call(put("").map(|_| never)).await.unwrap();
        client.call(put("").map(|_| hypers)).await.unwrap();
    };
    tokio::spawn(task).await.unwrap();
    assert_eq!(bodies(&script), ["one", "one", "two", "two"]);
}

/// The body of a first attempt that was answered before it was read, once the retry has taken over.
async fn cut_off<E: Send + Sync + 'static>(
    frames: Vec<Result<Frame<Bytes>, E>>,
) -> BoxBody<Bytes, E> {
    let held = Arc::new(Mutex::new(Vec::new()));
    let bodies = held.clone();
    let server = service_fn(move |request: Request<BoxBody<Bytes, E>>| {
        bodies.lock().unwrap().push(request.into_body());
        std::future::ready(Response::builder().status(503).body(Body::empty()))
    });
    let body = StreamBody::new(futures_util::stream::iter(frames)).boxed();
    layer(exact().max_attempts(2))
        .layer(server)
        .call(put("").map(|_| body))
        .await
        .unwrap();
    held.lock().unwrap().remove(0)
}

#[tokio::test(start_paused = true)]
async fn a_boxed_upload_never_ends_cleanly_when_it_is_cut_off_and_keeps_its_sources_error() {
    let frame = || Frame::data(Bytes::from("a"));
    assert!(
        cut_off::<io::Error>(vec![Ok(frame())])
            .await
            .collect()
            .await
            .is_err()
    );
    assert!(
        cut_off::<BoxError>(vec![Ok(frame())])
            .await
            .collect()
            .await
            .is_err()
    );
    // This one cannot fail, so it is left to finish and there is no retry.
    assert_eq!(
        read(cut_off::<Infallible>(vec![Ok(frame())]).await).await,
        "a"
    );

    let server = service_fn(|request: Request<BoxBody<Bytes, u8>>| async move {
        assert_eq!(request.collect().await.unwrap_err(), 7);
        Err::<Response<Body>, _>("no body")
    });
    let body = StreamBody::new(futures_util::stream::iter([Ok(frame()), Err(7)])).boxed();
    let error = layer(exact())
        .layer(server)
        .call(put("").map(|_| body))
        .await
        .unwrap_err();
    assert_eq!(error.report().stop_reason(), StopReason::BodyFailed);
}
