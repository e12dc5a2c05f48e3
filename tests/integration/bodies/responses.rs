//! Draining, buffering and classifying response bodies.

use std::sync::Mutex;

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use tower::{Layer, Service, ServiceExt};
use tower_reprise::{Answer, Body, BoxError, Budget, ErrorKind, Hedge, MockClock, PolicyBuilder};
use tower_reprise::{Reported, ResponseBody, StopReason, Verdict};

use crate::support::rig::*;
use crate::support::server::*;

/// One request to a service that gives these responses in turn.
async fn answered(
    policy: PolicyBuilder,
    request: Request<Body>,
    responses: impl IntoIterator<Item = (u16, Body)>,
) -> Result<Response<ResponseBody<Body>>, tower_reprise::Error> {
    let responses = Mutex::new(responses.into_iter());
    let inner = tower::service_fn(|_| {
        let (status, body) = responses.lock().unwrap().next().unwrap();
        std::future::ready(Response::builder().status(status).body(body))
    });
    layer(policy).layer(inner).oneshot(request).await
}

#[tokio::test]
async fn failed_responses_are_drained_so_that_the_connection_is_reused() {
    let failure = || Act::Answer(503, noise(16 * 1024, 0));
    let server = Server::start(
        Link::Http1,
        (0..1000).flat_map(|_| [failure(), Act::Answer(200, Bytes::new())]),
    );
    // The backoff lasts until the body has arrived, as it does in real time.
    let clock = MockClock::new();
    let arrived = clock.clone();
    let hyper = Link::Http1.client().map_response(move |response| {
        let (clock, mut left) = (arrived.clone(), 16 * 1024);
        response.map(|body| {
            body.map_frame(move |frame| {
                left -= frame.data_ref().map_or(0, Bytes::len);
                if left == 0 {
                    let clock = clock.clone();
                    tokio::spawn(async move { clock.advance_to_next() });
                }
                frame
            })
        })
    });
    let mut client = layer(exact()).with_clock(clock).layer(hyper);
    for _ in 0..1000 {
        let response = client.call(request("GET", &server.url, "")).await.unwrap();
        assert_eq!(response.report().attempts(), 2);
    }
    assert!(server.connections() <= 2, "{}", server.connections());
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_or_never_ends_does_not_delay_the_retry() {
    let (_feed, stalls) = pipe();
    let endless = stream(std::iter::repeat_with(|| data(vec![0; 1000])));
    let start = tokio::time::Instant::now();
    let responses = [(503, stalls), (503, endless), (200, Body::empty())];
    answered(exact().buffer_responses(1 << 30), get(), responses)
        .await
        .unwrap();
    assert_eq!(start.elapsed(), ms(600));
}

#[tokio::test(start_paused = true)]
async fn a_drained_response_reaches_the_caller_intact_when_no_retry_follows() {
    // The second retry backs off, and then finds no token.
    let policy = || exact().budget(Budget::default().tokens(1).per_second(0.0));
    for len in [0, 10, 64 * 1024] {
        let bytes = noise(len, 4);
        let mut pieces = chunked(&bytes, 7000);
        pieces.push(Ok(Frame::trailers(checksum())));
        let response = answered(
            policy(),
            get(),
            [(503, Body::empty()), (503, stream(pieces))],
        );
        let response = response.await.unwrap();
        assert_eq!(response.report().stop_reason(), StopReason::BudgetEmpty);
        assert!(!response.is_end_stream() && response.size_hint().exact().is_none());
        let body = response.collect().await.unwrap();
        assert!(
            body.trailers() == Some(&checksum()) && body.to_bytes() == bytes,
            "{len}"
        );

        let response = answered(
            policy(),
            get(),
            [(503, Body::empty()), (503, bytes.clone().into())],
        );
        let mut body = response.await.unwrap().into_body();
        assert_eq!(body.size_hint().exact(), Some(len as u64));
        assert!(read(&mut body).await == bytes);
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(0), true)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_or_stalled_page_that_is_returned_after_a_wait_ends_in_an_error() {
    let page = noise(300_000, 4);
    let (feed, stalls) = pipe();
    feed.send(data(page.slice(..10))).unwrap();
    for (body, kept) in [
        (page.slice(..64 * 1024 + 1).into(), 64 * 1024),
        (page.clone().into(), 64 * 1024),
        (stream(chunked(&page, 7000)), 64 * 1024),
        (stalls, 10),
    ] {
        // The second retry backs off, and then finds no token.
        let policy = exact().budget(Budget::default().tokens(1).per_second(0.0));
        let policy = policy.classify_body(kept, |_, _, _| None);
        let response = answered(policy, get(), [(503, Body::empty()), (503, body)]);
        let mut body = response.await.unwrap().into_body();
        let prefix = body.frame().await.unwrap().unwrap().into_data().unwrap();
        assert!(prefix == page[..kept] && !body.is_end_stream());
        assert!(body.frame().await.unwrap().unwrap_err().is_truncated());
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_page_that_is_returned_at_once_is_whole() {
    let page = noise(300_000, 4);
    let responses = [(503, Body::empty()), (503, stream(chunked(&page, 7000)))];
    let response = answered(exact().max_attempts(2), get(), responses).await;
    assert!(read(response.unwrap()).await == page);
}

#[tokio::test]
async fn a_body_error_has_the_inner_one_as_its_source_and_can_be_read_in_a_task() {
    let server = Server::start(Link::Http1, [Act::Truncate(noise(100, 0))]);
    let client = instant(exact()).layer(Link::Http1.client());
    let response = client.oneshot(request("GET", &server.url, "")).await;
    let error = anyhow::Error::from(response.unwrap().collect().await.unwrap_err());
    assert!(error.chain().any(|cause| cause.is::<hyper::Error>()));

    let boxed = |body: tower_reprise::Body| body.boxed();
    let inner =
        tower::util::MapResponse::new(script([status(200).body("text")]), move |r: Response<_>| {
            r.map(boxed)
        });
    let response = layer(exact()).layer(inner).oneshot(get()).await.unwrap();
    let task = tokio::spawn(async { response.into_body().collect().await.unwrap().to_bytes() });
    assert_eq!(task.await.unwrap(), "text");
}

#[tokio::test]
async fn buffering_makes_a_failure_in_mid_body_retryable() {
    let bytes = noise(50_000, 5);
    for link in Link::ALL {
        let acts = [
            Act::Truncate(bytes.clone()),
            Act::Answer(200, bytes.clone()),
        ];
        let server = Server::start(link, acts);
        let client = instant(exact().buffer_responses(50_000)).layer(link.client());
        let response = client
            .oneshot(request("GET", &server.url, ""))
            .await
            .unwrap();
        assert_eq!(response.report().attempts(), 2);
        assert!(read(response).await == bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_body_that_is_not_retried_still_shows_its_error() {
    let broken = || (200, stream([data("half"), Err("broke off".into())]));
    for (policy, request, answer) in [
        (exact(), get(), Answer::Status(200)),
        (exact().buffer_responses(3), get(), Answer::Status(200)),
        (
            exact().buffer_responses(4),
            post(),
            Answer::Error(ErrorKind::ResponseBody),
        ),
    ] {
        let mut response = answered(policy, request, [broken()]).await.unwrap();
        assert_eq!(response.report().history()[0].answer, answer);
        assert_eq!(
            response
                .frame()
                .await
                .unwrap()
                .unwrap()
                .into_data()
                .unwrap(),
            "half"
        );
        let error = anyhow::Error::from(response.frame().await.unwrap().unwrap_err());
        assert_eq!(error.root_cause().to_string(), "broke off");
    }
}

#[tokio::test(start_paused = true)]
async fn timeouts_cover_buffering_and_end_at_the_hand_over() {
    let policy = || exact().total_timeout(secs(1));
    let (_feed, stalls) = pipe();
    let buffered = answered(policy().buffer_responses(10), get(), [(200, stalls)]).await;
    assert!(buffered.unwrap_err().is_timeout());

    let (feed, late) = pipe();
    let streamed = answered(policy(), get(), [(200, late)]).await.unwrap();
    tokio::time::sleep(secs(5)).await;
    feed.send(data("late")).unwrap();
    drop(feed);
    assert_eq!(read(streamed).await, "late");
}

#[tokio::test(start_paused = true)]
async fn a_classifier_sees_a_bounded_prefix_and_the_caller_the_whole_body() {
    let policy = exact()
        .classify_response(|status, _| (status == 202).then_some(Verdict::Transient))
        .classify_body(4, |status, _, prefix| {
            assert!(status != 202 && prefix.len() <= 4);
            (prefix == b"busy").then_some(Verdict::Transient)
        });
    let text = |text: &'static str| stream(chunked(&text.into(), 3));
    let responses = [
        (200, text("busy now")),
        (202, text("")),
        (503, text("no")),
        (200, text("all done")),
    ];
    let response = answered(policy, get(), responses).await.unwrap();
    assert_eq!(response.report().attempts(), 4);
    assert_eq!(read(response).await, "all done");
}

#[tokio::test(start_paused = true)]
async fn upgrades_and_tunnels_are_never_read_or_hedged() {
    let untouchable = || {
        stream(std::iter::from_fn(|| -> Option<Result<_, BoxError>> {
            panic!("read")
        }))
    };
    let policy = || {
        exact()
            .idempotent(true)
            .buffer_responses(9)
            .classify_body(9, |_, _, _| None)
    };
    let requests = || {
        [
            with_header(get(), "upgrade", "websocket"),
            request("CONNECT", "host.test:443", ""),
        ]
    };
    for request in requests() {
        let response = answered(
            policy(),
            request,
            [(503, untouchable()), (200, untouchable())],
        );
        assert_eq!(response.await.unwrap().report().attempts(), 2);
    }
    for request in requests() {
        let hedged = policy().hedge(Hedge::After(ms(1)));
        assert_eq!(
            play(hedged, [status(200).after(secs(1))], request)
                .await
                .1
                .attempts(),
            1
        );
    }
}
