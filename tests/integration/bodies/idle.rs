//! `idle_timeout`, for uploads and for bodies that cannot be resumed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, service_fn};
use tower_reprise::{
    Answer, Body, BoxError, ErrorKind, PolicyBuilder, Report, RetryLayer, StopReason,
};

use crate::support::rig::*;

fn idle() -> PolicyBuilder {
    exact().idle_timeout(secs(2))
}

/// Ten frames, each after `gap`.
fn trickle(gap: Duration) -> Body {
    let frames = futures_util::stream::iter(0..10).then(move |_| async move {
        sleep(gap).await;
        data("x")
    });
    Body::wrap(StreamBody::new(frames))
}

/// Uploads to a server whose attempt `n` takes `gap(n)` after each frame, and a minute to answer.
async fn upload(policy: PolicyBuilder, request: Request<Body>, gap: fn(u32) -> Duration) -> Report {
    let calls = Arc::new(AtomicU32::new(0));
    let server = service_fn(move |mut request: Request<Body>| {
        let gap = gap(calls.fetch_add(1, Relaxed) + 1);
        async move {
            while request.frame().await.transpose()?.is_some() {
                sleep(gap).await;
            }
            sleep(secs(60)).await;
            Ok::<_, BoxError>(Response::new(Body::empty()))
        }
    });
    layer(policy)
        .layer(server)
        .call(request)
        .with_report()
        .await
        .1
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_the_peer_stops_reading_is_retried_under_the_usual_rules() {
    let deaf_once = |attempt| if attempt == 1 { secs(9999) } else { ms(1900) };
    for body in [
        trickle(secs(0)),
        noise(4 << 20, 1).into(),
        stream([data(noise(1 << 19, 1))]),
    ] {
        let report = upload(idle(), put(body), deaf_once).await;
        let first = report.history()[0];
        assert_eq!(
            (first.answer, first.duration),
            (Answer::Error(ErrorKind::Timeout), Some(secs(2)))
        );
        assert_eq!(
            (report.attempts(), report.stop_reason()),
            (2, StopReason::Succeeded)
        );
    }
    let report = upload(idle(), request("POST", "/", trickle(secs(0))), deaf_once).await;
    assert_eq!(report.stop_reason(), StopReason::Unsafe);
    let report = upload(idle().max_attempts(1), put(trickle(secs(0))), deaf_once).await;
    assert_eq!(report.stop_reason(), StopReason::AttemptsUsed);
}

#[tokio::test(start_paused = true)]
async fn a_slow_source_and_a_slow_answer_are_no_stall() {
    for request in [put(trickle(secs(100))), post(), get()] {
        let report = upload(idle(), request, |_| secs(0)).await;
        assert_eq!(
            (report.attempts(), report.stop_reason()),
            (1, StopReason::Succeeded)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_stalls_ends_in_a_timeout_and_one_that_trickles_does_not() {
    for (gap, len, took) in [(ms(1900), 10, secs(19)), (ms(2100), 0, secs(2))] {
        let server =
            service_fn(move |_| async move { Ok::<_, BoxError>(Response::new(trickle(gap))) });
        let mut response = layer(idle()).layer(server).call(get()).await.unwrap();
        sleep(secs(100)).await;
        let began = Instant::now();
        let (bytes, error) = read_all(response.body_mut()).await;
        assert_eq!(
            (bytes.len(), began.elapsed(), error.is_some()),
            (len, took, len == 0)
        );
        if let Some(error) = error {
            assert_eq!(
                Report::find(&error).unwrap().history()[0].answer,
                Answer::Error(ErrorKind::Timeout)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_waits_for_our_upload_has_not_stalled() {
    let echo = service_fn(|request: Request<Body>| async move {
        Ok::<_, BoxError>(Response::new(request.into_body()))
    });
    let response = layer(idle()).layer(echo).call(put(trickle(secs(100))));
    assert_eq!(read(response.await.unwrap()).await.len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_stall_while_the_layer_reads_the_body_is_retried() {
    let steps = [
        status(200).body("text").stall_after(2),
        status(200).body("text"),
    ];
    let (response, _, script) = play(idle().buffer_responses(100), steps, get()).await;
    assert_eq!(
        (read(response.unwrap()).await, script.times()),
        ("text".into(), vec![ms(0), ms(2200)])
    );
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_not_a_peer() {
    let handler = service_fn(|_| async move { Ok(Response::new(trickle(secs(100)))) });
    let response = RetryLayer::server(idle().build().unwrap())
        .layer(handler)
        .call(get());
    assert_eq!(read(response.await.unwrap()).await.len(), 10);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_waits_its_turn_has_not_stalled() {
    let queue = service_fn(|request: Request<Body>| async move {
        sleep(secs(60)).await;
        Ok::<_, BoxError>(Response::new(Body::from(read(request).await)))
    });
    let sent = layer(idle())
        .layer(queue)
        .call(request("POST", "/", trickle(secs(0))));
    assert_eq!(read(sent.await.unwrap()).await.len(), 10);
}
