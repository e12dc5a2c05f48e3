//! Request bodies.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, Full};
use tokio::sync::oneshot;
use tower::{Layer, Service, ServiceExt};
use tower_reprise::testing::Step;
use tower_reprise::{Body, BoxError, Hedge, MockClock, Override, Reported, RetryLayer, StopReason};
use tower_reprise::{ResponseBody, Verdict};

use crate::support::rig::*;
use crate::support::server::*;

#[tokio::test]
async fn a_body_in_memory_is_sent_again_whatever_its_size() {
    let bytes = noise(3 << 20, 1);
    let server = Server::start(Link::Http1, [503, 200]);
    let hyper = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let request = Request::put(&server.url)
        .body(Full::new(bytes.clone()))
        .unwrap();
    instant(exact())
        .layer(hyper.build_http())
        .oneshot(request)
        .await
        .unwrap();
    assert!(server.bodies() == [bytes.clone(), bytes]);
}

#[tokio::test]
async fn a_stream_and_its_trailers_go_out_alike_each_time() {
    for link in Link::ALL {
        let server = Server::start(link, [503, 503, 200]);
        let body = stream([
            data("one"),
            data("two"),
            data("three"),
            Ok(Frame::trailers(checksum())),
        ]);
        let request = with_header(request("PUT", &server.url, body), "trailer", "checksum");
        instant(exact())
            .layer(link.client())
            .oneshot(request)
            .await
            .unwrap();
        assert_eq!(server.bodies(), ["onetwothree"; 3]);
        for applied in server.applied() {
            assert_eq!(applied.trailers, Some(checksum()), "{link:?}");
            assert_eq!(applied.head.headers, server.applied()[0].head.headers);
        }
    }
}

#[tokio::test]
async fn a_stream_of_known_length_keeps_its_length() {
    let server = Server::start(Link::Http1, [503, 200]);
    let request = request("PUT", &server.url, Body::wrap(Full::<Bytes>::from("12345")));
    instant(exact())
        .layer(Link::Http1.client())
        .oneshot(request)
        .await
        .unwrap();
    assert_eq!(server.applied()[1].head.headers["content-length"], "5");
    assert_eq!(server.bodies(), ["12345"; 2]);
}

#[tokio::test]
async fn a_stream_above_the_limit_goes_out_whole_and_once() {
    let bytes = noise(3 << 20, 2);
    for link in [Link::Http1, Link::Http2] {
        for (status, reason) in [
            (200, StopReason::Succeeded),
            (503, StopReason::BodyTooLarge),
        ] {
            let server = Server::start(link, [status]);
            let request = request("PUT", &server.url, stream(chunked(&bytes, 50_000)));
            let response = instant(exact())
                .layer(link.client())
                .oneshot(request)
                .await
                .unwrap();
            assert_eq!(
                (response.report().stop_reason(), response.report().delays()),
                (reason, vec![])
            );
            assert!(server.bodies() == [bytes.clone()]);
        }
    }
}

#[tokio::test]
async fn after_an_early_answer_the_retry_takes_over_and_the_old_upload_never_looks_whole() {
    for link in Link::ALL {
        let server = Server::start(link, [Act::Early(503), 200.into()]);
        let (feed, body) = pipe();
        feed.send(data("first ")).unwrap();
        let feed = Mutex::new(Some(feed));
        let layer = instant(exact()).with_observer(move |event| {
            if let tower_reprise::EventKind::Resent { .. } = event.kind {
                feed.lock()
                    .unwrap()
                    .take()
                    .map(|feed| feed.send(data("second")));
            }
        });
        let response = layer
            .layer(link.client())
            .oneshot(request("PUT", &server.url, body));
        assert_eq!(response.await.unwrap().status(), 200);
        assert_eq!(server.bodies(), ["first second"], "{link:?}");
    }
}

#[tokio::test]
async fn a_source_that_fails_is_not_retried() {
    for link in [Link::Http1, Link::Http2] {
        let server = Server::start(link, [200]);
        // Its own cause would mean "never sent", had it been the request's connection.
        let refused = std::io::Error::from(std::io::ErrorKind::ConnectionRefused);
        let request = request(
            "PUT",
            &server.url,
            stream([data("half"), Err(refused.into())]),
        );
        let error = instant(exact())
            .layer(link.client())
            .oneshot(request)
            .await
            .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("failed after 1 attempt (request)"),
            "{error}"
        );
        assert_eq!(error.report().stop_reason(), StopReason::BodyFailed);
        assert!(server.bodies().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn each_frame_is_charged_its_overhead() {
    let trailers = || Ok(Frame::trailers(checksum()));
    for (pieces, limit, attempts) in [
        (vec![data("1234"), data("")], 196, 2),
        (vec![data("1234"), data("")], 195, 1),
        (vec![trailers()], 203, 2),
        (vec![trailers()], 202, 1),
        ((0..20_000).map(|_| data("")).collect(), 1 << 20, 1),
    ] {
        let (_, report, _) =
            play(exact().replay_limit(limit), [503, 200], put(stream(pieces))).await;
        assert_eq!(report.attempts(), attempts, "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_layers_memory_is_shared_spares_small_requests_and_comes_back() {
    // Beyond its exempt 16 KiB and with its frame's overhead, `BIG` takes all of it.
    const BIG: usize = 100_000 + 16 * 1024 - 96;
    let layer = layer(exact()).with_replay_memory(100_000);
    let upload = |len| {
        send(
            &layer,
            &script([503, 200]),
            put(stream([data(noise(len, 0))])),
        )
    };
    let mut hog = Box::pin(upload(BIG));
    assert!(poll_once(hog.as_mut()).is_pending());
    assert_eq!(
        upload(16 * 1024 - 95).await.1.stop_reason(),
        StopReason::BodyTooLarge
    );
    assert_eq!(upload(16 * 1024 - 96).await.1.attempts(), 2);
    drop(hog);
    for (len, attempts) in [(BIG, 2), (BIG + 1, 1), (BIG, 2)] {
        assert_eq!(upload(len).await.1.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_factory_makes_any_upload_retryable() {
    let (bytes, made) = (noise(2 << 20, 3), Arc::new(AtomicUsize::new(0)));
    let (source, counter) = (bytes.clone(), made.clone());
    let make = move || match counter.fetch_add(1, SeqCst) {
        ..3 => Ok(stream(chunked(&source, 9999))),
        _ => Err(BoxError::from("the file is gone")),
    };
    let mut request = put(make().unwrap());
    request
        .extensions_mut()
        .insert(Override::new().body_factory(make));
    let steps = [Step::refuse(), status(503).after(secs(1))];
    let (outcome, report, script) = play(exact().hedge(Hedge::After(ms(1))), steps, request).await;
    // The refused attempt read nothing, so its body served the second.
    let whole = |seen: &tower_reprise::testing::Seen| seen.body.as_ref() == Some(&bytes);
    assert_eq!(
        script.seen().iter().map(whole).collect::<Vec<_>>(),
        [false, true, true, true]
    );
    assert_eq!(
        (report.stop_reason(), report.delays().len()),
        (StopReason::BodyFailed, 4)
    );
    assert_eq!(
        outcome.unwrap_err().into_source().unwrap().to_string(),
        "the file is gone"
    );
}

type Call = (Body, oneshot::Sender<u16>);

/// Sends a PUT to a service whose attempts the test reads and answers by hand.
struct ByHand {
    clock: MockClock,
    calls: Arc<Mutex<Vec<Call>>>,
    sent: Pin<Box<dyn Future<Output = StopReason>>>,
}

impl ByHand {
    fn new(layer: RetryLayer, body: Body) -> Self {
        let (clock, calls) = (MockClock::new(), Arc::new(Mutex::new(Vec::new())));
        let inbox = calls.clone();
        let inner = tower::service_fn(move |request: Request<Body>| {
            let (answer, answered) = oneshot::channel();
            inbox.lock().unwrap().push((request.into_body(), answer));
            async {
                Ok::<_, BoxError>(
                    Response::builder()
                        .status(answered.await?)
                        .body(String::new())?,
                )
            }
        });
        let sent = layer
            .with_clock(clock.clone())
            .layer(inner)
            .call(put(body))
            .with_report();
        let sent = Box::pin(async { sent.await.1.stop_reason() });
        Self { clock, calls, sent }
    }

    /// Moves time on until the next attempt has started.
    fn next(&mut self) -> Call {
        loop {
            if let Some(call) = self.calls.lock().unwrap().pop() {
                return call;
            }
            assert!(poll_once(self.sent.as_mut()).is_pending());
            if self.calls.lock().unwrap().is_empty() {
                self.clock.advance_to_next().unwrap();
            }
        }
    }

    fn end(&mut self, answer: oneshot::Sender<u16>, status: u16) -> Poll<StopReason> {
        answer.send(status).unwrap();
        poll_once(self.sent.as_mut())
    }
}

/// The next piece of `body` as text.
fn step(body: &mut Body, waker: &Waker) -> String {
    match Pin::new(body).poll_frame(&mut Context::from_waker(waker)) {
        Poll::Pending => "pending".into(),
        Poll::Ready(None) => "end".into(),
        Poll::Ready(Some(Err(_))) => "error".into(),
        Poll::Ready(Some(Ok(frame))) => {
            String::from_utf8(frame.into_data().unwrap().into()).unwrap()
        }
    }
}

fn steps<const N: usize>(body: &mut Body) -> [String; N] {
    [(); N].map(|()| step(body, Waker::noop()))
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl std::task::Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Wakes {
    fn wait_on(body: &mut Body) -> Arc<Self> {
        let wakes = Arc::new(Self::default());
        assert_eq!(step(body, &wakes.clone().into()), "pending");
        wakes
    }

    fn came(&self) -> bool {
        self.0.load(SeqCst) > 0
    }
}

#[test]
fn a_waiting_upload_is_woken_to_its_error_when_a_retry_takes_over() {
    let (feed, body) = pipe();
    let mut run = ByHand::new(layer(exact()), body);
    let (mut old, answer) = run.next();
    feed.send(data("a")).unwrap();
    assert_eq!(steps(&mut old), ["a"]);
    let wakes = Wakes::wait_on(&mut old);
    answer.send(503).unwrap();
    let (mut new, _answer) = run.next();
    assert!(wakes.came());
    feed.send(data("b")).unwrap();
    drop(feed);
    assert_eq!(steps(&mut old), ["error", "error"]);
    assert_eq!(steps(&mut new), ["a", "b", "end"]);
    assert!(!old.is_end_stream() && new.is_end_stream());
}

#[test]
fn hedges_share_the_source_and_only_the_winner_goes_on() {
    let (feed, body) = pipe();
    let mut run = ByHand::new(layer(exact().hedge(Hedge::After(secs(1)))), body);
    let ((mut first, _answer), (mut hedge, answer)) = (run.next(), run.next());
    // The source's one waker is the first attempt's, which may never poll again.
    let (hedge_wakes, _) = (Wakes::wait_on(&mut hedge), Wakes::wait_on(&mut first));
    feed.send(data("a")).unwrap();
    assert!(hedge_wakes.came());
    feed.send(data("b")).unwrap();
    assert_eq!(steps(&mut first), ["a", "b"]);
    assert_eq!(steps(&mut hedge), ["a"]);
    assert_eq!(run.end(answer, 200), Poll::Ready(StopReason::Succeeded));
    feed.send(data("c")).unwrap();
    assert_eq!(steps(&mut first), ["error"]);
    assert_eq!(steps(&mut hedge), ["b", "c", "pending"]);
    drop(hedge);
    assert!(
        feed.is_closed(),
        "a cut-off upload must not keep the source"
    );
}

#[test]
fn past_the_limit_the_body_belongs_to_the_oldest_attempt_that_has_not_failed() {
    for first_fails in [false, true] {
        let policy = exact().hedge(Hedge::After(secs(1))).replay_limit(100);
        let mut run = ByHand::new(layer(policy), stream([data("a"), data("b"), data("c")]));
        let ((mut keeps, answer), (mut yields, _other)) = (run.next(), run.next());
        if first_fails {
            assert!(run.end(answer, 503).is_pending());
            std::mem::swap(&mut keeps, &mut yields);
        }
        assert_eq!(steps(&mut yields), ["a", "error"]);
        assert_eq!(steps(&mut keeps), ["a", "b", "c", "end"]);
    }
}

#[test]
fn a_recorded_frame_does_not_keep_its_buffer_alive() {
    for len in [1, 4096, 16 * 1024] {
        let buffer = Bytes::from(vec![b'a'; 32 * 1024]);
        let mut run = ByHand::new(layer(exact()), stream([data(buffer.slice(..len))]));
        assert_eq!(steps(&mut run.next().0), ["a".repeat(len)]);
        assert!(buffer.is_unique());
    }
}

#[test]
fn an_upload_that_outgrows_the_limit_during_the_backoff_keeps_its_response() {
    let mut run = ByHand::new(
        layer(exact().replay_limit(100)),
        stream([data("a"), data("b"), data("c")]),
    );
    let (mut first, answer) = run.next();
    assert!(run.end(answer, 503).is_pending());
    assert_eq!(steps(&mut first), ["a", "b"]);
    run.clock.advance_to_next();
    assert_eq!(
        poll_once(run.sent.as_mut()),
        Poll::Ready(StopReason::BodyTooLarge)
    );
    assert_eq!(steps(&mut first), ["c", "end"]);
}

#[test]
fn an_upload_outlives_its_response_and_not_a_cancellation() {
    for (answered, rest) in [(true, "a"), (false, "error")] {
        let mut run = ByHand::new(layer(exact()), stream([data("a")]));
        let (mut body, answer) = run.next();
        assert!(!answered || run.end(answer, 200).is_ready());
        drop(run);
        assert_eq!(steps(&mut body), [rest]);
    }
}

#[test]
fn frames_are_let_go_once_no_retry_can_follow() {
    for (attempts, kept_while_running) in [(5, true), (2, false)] {
        let mut run = ByHand::new(
            layer(exact().max_attempts(attempts)),
            stream(["a", "b"].map(data)),
        );
        let (mut first, answer) = run.next();
        let frames = [(); 2].map(|()| match poll_once(pin!(first.frame())) {
            Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap(),
            _ => panic!("no frame"),
        });
        let kept = || frames.each_ref().map(|frame| !frame.is_unique());
        answer.send(503).unwrap();
        let (mut second, answer) = run.next();
        steps::<1>(&mut second);
        assert_eq!(kept(), [kept_while_running, true]);
        assert!(run.end(answer, 200).is_ready());
        assert_eq!(kept(), [false, true]);
        steps::<1>(&mut second);
        assert_eq!(kept(), [false, false]);
    }
}

#[tokio::test(start_paused = true)]
async fn unfinished_posts_leave_a_put_the_memory_for_its_retry() {
    async fn put_after_posts<S>(client: S)
    where
        S: Service<Request<Body>, Response = Response<ResponseBody<Body>>> + Clone,
        S::Error: std::fmt::Debug,
    {
        let mut unfinished = Vec::new();
        for _ in 0..70 {
            let (feed, body) = pipe();
            (0..100).for_each(|_| feed.send(data(vec![0; 10_000])).unwrap());
            let post = request("POST", "http://host.test/", body);
            let mut sent = Box::pin(tokio::task::unconstrained(client.clone().oneshot(post)));
            assert!(poll_once(sent.as_mut()).is_pending());
            unfinished.push((feed, sent));
        }
        let upload = put(stream(chunked(&noise(500_000, 0), 10_000)));
        assert_eq!(client.oneshot(upload).await.unwrap().report().attempts(), 2);
    }
    let script = || script([503; 71].into_iter().chain([200]));
    put_after_posts(layer(exact()).layer(script())).await;
    let handlers = infallible(script());
    put_after_posts(RetryLayer::server(exact().build().unwrap()).layer(handlers)).await;
}

#[tokio::test(start_paused = true)]
async fn a_post_that_a_classifier_may_clear_is_recorded_like_any_other() {
    let policy =
        exact().classify_response(|status, _| (status == 429).then_some(Verdict::NotApplied));
    let layer = layer(policy).with_replay_memory(100_000);
    let post = request(
        "POST",
        "http://host.test/",
        stream([data(noise(100_000, 0))]),
    );
    assert_eq!(
        send(&layer, &script([429, 200]), post).await.1.attempts(),
        2
    );
}

#[test]
fn a_replay_reports_its_size_and_its_end_as_the_source_did() {
    let mut run = ByHand::new(layer(exact()), Body::wrap(Full::<Bytes>::from("abc")));
    for _ in 0..2 {
        let (mut body, answer) = run.next();
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(3), false)
        );
        assert_eq!(steps(&mut body), ["abc"]);
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(0), true)
        );
        answer.send(503).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn boxed_bodies_and_strings_keep_their_own_type() {
    async fn twice<B>(body: B)
    where
        B: tower_reprise::RequestBody + http_body::Body<Data = Bytes, Error: Into<BoxError>>,
        B: Send + 'static,
    {
        let script = script([503, 200]);
        pin!(
            layer(exact())
                .layer(script.clone())
                .oneshot(Request::new(body))
        )
        .await
        .unwrap();
        assert_eq!(script.seen()[1].body, Some("text".into()));
    }
    let full = || Full::<Bytes>::from("text").map_err(BoxError::from);
    twice(full().boxed()).await;
    twice(full().boxed_unsync()).await;
    twice(String::from("text")).await;
}

#[tokio::test(start_paused = true)]
async fn our_own_body_shares_bytes_in_memory_past_the_replay_limit() {
    let (_, report, _) = play(exact().replay_limit(0), [503, 200], put("text")).await;
    assert_eq!(report.attempts(), 2);
}

#[test]
fn a_hedge_is_woken_for_a_frame_that_the_source_gave_without_a_wake_up() {
    let mut polls = 0;
    let source = futures_util::stream::poll_fn(move |_| {
        polls += 1;
        if polls == 1 {
            Poll::Pending
        } else {
            Poll::Ready(Some(data("a")))
        }
    });
    let body = Body::wrap(http_body_util::StreamBody::new(source));
    let mut run = ByHand::new(layer(exact().hedge(Hedge::After(secs(1)))), body);
    let ((mut first, _answer), (mut hedge, _other)) = (run.next(), run.next());
    let wakes = Wakes::wait_on(&mut hedge);
    assert_eq!(steps(&mut first), ["a"]);
    assert!(wakes.came());
}
