use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tokio::time::Instant;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_reprise::testing::{Script, Step};
use tower_reprise::{Answer, Body, BoxError, ErrorKind, MockClock, Outcome, Override, Policy};
use tower_reprise::{Reported, RetryLayer, StopReason, Verdict};

use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn the_allowance_holds_and_no_wait_follows_the_last_attempt() {
    for (attempts, end) in [(1, 0), (3, 600)] {
        let start = Instant::now();
        let policy = exact().max_attempts(attempts);
        let always = policy.classify_response(|_, _| Some(Verdict::NotApplied));
        let (outcome, report, script) = play(always, [200], post()).await;
        assert_eq!(
            (script.seen().len(), start.elapsed()),
            (attempts as usize, ms(end))
        );
        assert_eq!(report.stop_reason(), StopReason::AttemptsUsed);
        assert_eq!(outcome.unwrap().report(), report);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_cannot_fit_returns_the_response_now() {
    for (policy, reason) in [
        (exact().deadline(secs(1)), StopReason::Deadline),
        (exact().total_timeout(secs(1)), StopReason::TotalTimeout),
    ] {
        let start = Instant::now();
        let (outcome, report, _) =
            play(policy.base(secs(5)), [status(503).body("busy")], get()).await;
        assert_eq!(
            (report.stop_reason(), start.elapsed()),
            (reason, Duration::ZERO)
        );
        assert_eq!(read(outcome.unwrap()).await, "busy");
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_counts_from_the_first_attempt_and_cuts_nothing_off() {
    let slow = |code| status(code).after(secs(6));
    let (_, report, script) = play(exact().deadline(secs(10)), [slow(503)], get()).await;
    assert_eq!(
        (script.times(), report.stop_reason()),
        (vec![ms(0), ms(6200)], StopReason::Deadline)
    );
    let (_, report, _) = play(exact().deadline(secs(1)), [slow(200)], get()).await;
    assert_eq!(report.history()[0].duration, Some(secs(6)));
    assert_eq!(report.outcome(), Outcome::Success);
}

#[test]
fn a_wake_up_after_the_deadline_starts_nothing() {
    let clock = MockClock::new();
    let script = Script::new(clock.clone(), [503]);
    let mut sent = pin!(send(
        &layer(exact()).with_clock(clock.clone()),
        &script,
        get()
    ));
    assert!(poll_once(sent.as_mut()).is_pending());
    clock.advance(secs(30));
    let Poll::Ready((outcome, report)) = poll_once(sent) else {
        panic!("pending")
    };
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (1, StopReason::Deadline)
    );
    assert_eq!(outcome.unwrap().status(), 503);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_gets_the_smaller_of_what_is_left_of_the_two_timeouts() {
    let policy = exact().attempt_timeout(secs(1)).total_timeout(ms(1500));
    let (outcome, report, _) = play(policy, [Step::hang()], get()).await;
    let durations: Vec<_> = report
        .history()
        .iter()
        .map(|a| a.duration.unwrap())
        .collect();
    assert_eq!(durations, [ms(1000), ms(300)]);
    assert_eq!(report.stop_reason(), StopReason::TotalTimeout);
    assert!(outcome.unwrap_err().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_possibly_applied() {
    let policy = || exact().attempt_timeout(secs(1));
    let (outcome, report, _) = play(policy(), [Step::hang(), status(200)], post()).await;
    assert_eq!((report.attempts(), report.outcome()), (1, Outcome::Failed));
    assert_eq!(Response::<()>::from(outcome.unwrap_err()).status(), 504);
    let (_, report, _) = play(policy(), [Step::hang(), status(200)], get()).await;
    assert_eq!(
        report.history()[0].answer,
        Answer::Error(ErrorKind::Timeout)
    );
    assert!(report.earlier_possibly_applied() && report.outcome() == Outcome::Success);
}

#[tokio::test(start_paused = true)]
async fn the_last_error_is_the_source_and_is_found_by_type() {
    let steps = [Step::refuse(), Step::error(io::ErrorKind::BrokenPipe)];
    let (outcome, report, _) = play(exact().max_attempts(2), steps, get()).await;
    let error = outcome.unwrap_err();
    assert_eq!(
        error.downcast_ref::<io::Error>().unwrap().kind(),
        io::ErrorKind::BrokenPipe
    );
    assert!(std::error::Error::source(&error).unwrap().is::<io::Error>());
    assert_eq!(error.report(), &report);
    assert!(!report.earlier_possibly_applied() && !error.is_timeout());
    assert!(error.into_source().unwrap().is::<io::Error>());
}

#[tokio::test(start_paused = true)]
async fn a_first_try_success_has_a_report_and_no_extension() {
    let unhedged = exact()
        .max_attempts(1)
        .hedge(tower_reprise::Hedge::After(ms(1)));
    for policy in [exact(), exact().attempt_timeout(secs(1)), unhedged] {
        let (outcome, ..) = play(policy, [status(204).after(ms(5))], get()).await;
        let response = outcome.unwrap();
        assert!(response.extensions().is_empty());
        assert_eq!(
            response.report().to_string(),
            "success after 1 attempt (204)"
        );
    }
}

/// Panics when called without readiness, and fails or hangs in `poll_ready` when told to.
struct Strict {
    ready: bool,
    readiness: fn(calls: usize) -> Poll<Result<(), BoxError>>,
    script: Script,
}

impl Clone for Strict {
    fn clone(&self) -> Self {
        strict(self.script.clone(), self.readiness)
    }
}

fn strict(script: Script, readiness: fn(usize) -> Poll<Result<(), BoxError>>) -> Strict {
    Strict {
        ready: false,
        readiness,
        script,
    }
}

impl Service<Request<Body>> for Strict {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = <Script as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        (self.readiness)(self.script.seen().len()).map_ok(|()| self.ready = true)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        assert!(std::mem::take(&mut self.ready), "called without poll_ready");
        self.script.call(request)
    }
}

#[tokio::test(start_paused = true)]
async fn every_attempt_waits_for_readiness() {
    let inner = strict(script([503, 503, 200]), |_| Poll::Ready(Ok(())));
    let response = layer(exact()).layer(inner).oneshot(get()).await.unwrap();
    assert_eq!(response.report().attempts(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_bounds_the_wait_for_readiness() {
    let start = Instant::now();
    let once = |calls| {
        if calls == 0 {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    };
    let sent = layer(exact())
        .layer(strict(script([503]), once))
        .oneshot(get());
    let error = sent.await.unwrap_err();
    assert_eq!(
        (error.report().stop_reason(), start.elapsed()),
        (StopReason::Deadline, secs(30))
    );
    assert_eq!(
        error.report().decisive().unwrap().answer,
        Answer::Status(503)
    );
    assert!(error.is_timeout());
}

#[tokio::test(start_paused = true)]
async fn a_readiness_error_ends_the_request() {
    let never: fn(usize) -> _ = |_| Poll::Ready(Err("gone".into()));
    let once: fn(usize) -> _ = |calls| Poll::Ready((calls == 0).then_some(()).ok_or("gone".into()));
    for (readiness, attempts) in [(never, 0), (once, 1)] {
        let sent = layer(exact())
            .layer(strict(script([503]), readiness))
            .oneshot(get());
        let error = sent.await.unwrap_err();
        let report = error.report();
        assert_eq!(
            (report.attempts(), report.stop_reason()),
            (attempts, StopReason::NotReady)
        );
        assert_eq!(error.into_source().unwrap().to_string(), "gone");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_backing_off_holds_no_slot() {
    let script = script([503, 200]);
    let stack = ServiceBuilder::new()
        .layer(layer(exact()))
        .buffer(1)
        .concurrency_limit(1);
    let client = stack.timeout(secs(9)).service(script.clone());
    let first = tokio::spawn(client.clone().oneshot(get()));
    tokio::time::sleep(ms(50)).await;
    assert_eq!(client.oneshot(get()).await.unwrap().status(), 200);
    assert_eq!(first.await.unwrap().unwrap().status(), 200);
    assert_eq!(script.times(), [0, 50, 200].map(ms));
}

#[tokio::test(start_paused = true)]
async fn the_failed_response_is_dropped_before_the_retry_needs_what_it_holds() {
    let (slot, script) = (Arc::new(tokio::sync::Semaphore::new(1)), script([503, 200]));
    let inner = tower::service_fn(move |request: Request<Body>| {
        let permit = Arc::new(slot.clone().try_acquire_owned().expect("the slot is free"));
        futures_util::TryFutureExt::map_ok(script.clone().oneshot(request), |mut response| {
            response.extensions_mut().insert(permit);
            response
        })
    });
    assert_eq!(
        layer(exact())
            .layer(inner)
            .oneshot(get())
            .await
            .unwrap()
            .status(),
        200
    );
}

#[tokio::test(start_paused = true)]
async fn a_zero_delay_lets_other_tasks_run_and_uses_no_timer() {
    let (ran, clock) = (Arc::new(AtomicBool::new(false)), MockClock::new());
    let flag = ran.clone();
    tokio::spawn(async move { flag.store(true, SeqCst) });
    let policy = exact().base(Duration::ZERO).max_attempts(500).budget(None);
    let layer = layer(policy).with_clock(clock.clone());
    let (_, report) = send(&layer, &script([Step::refuse()]), post()).await;
    assert!(ran.load(SeqCst) && clock.waits().is_empty());
    assert_eq!(report.attempts(), 500);
}

#[test]
fn dropping_the_future_stops_everything() {
    for first in [status(503), Step::hang()] {
        let clock = MockClock::new();
        let script = Script::new(clock.clone(), [first]);
        let layer = layer(exact().attempt_timeout(secs(1))).with_clock(clock.clone());
        let mut sent = Box::pin(send(&layer, &script, get()));
        assert!(poll_once(sent.as_mut()).is_pending());
        assert_eq!(clock.pending().len(), 1);
        drop(sent);
        assert_eq!((clock.pending().len(), script.seen().len()), (0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_changes_the_request_from_then_on() {
    let refreshes = Arc::new(AtomicU32::new(0));
    let counter = refreshes.clone();
    let policy = exact()
        .classify_response(|status, _| {
            (status == 401 || status == 503).then_some(Verdict::NotApplied)
        })
        .before_retry(move |mut head, previous| {
            let counter = counter.clone();
            async move {
                if previous.answer == Answer::Status(401) {
                    tokio::time::sleep(secs(1)).await;
                    counter.fetch_add(1, SeqCst);
                    head.headers.insert("authorization", "new".parse()?);
                    head.uri = "http://standby.test/".parse()?;
                }
                Ok(head)
            }
        });
    let request = with_header(post(), "authorization", "old");
    let (_, _, script) = play(policy, [401, 503, 200], request).await;
    let seen = script.seen();
    let tokens: Vec<_> = seen
        .iter()
        .map(|seen| &seen.head.headers["authorization"])
        .collect();
    assert_eq!(tokens, ["old", "new", "new"]);
    assert_eq!(
        (seen[2].head.uri.host(), seen[2].body.clone()),
        (Some("standby.test"), Some("pay 5".into()))
    );
    assert_eq!(
        (refreshes.load(SeqCst), script.times()),
        (1, [0, 1200, 1600].map(ms).to_vec())
    );
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_hangs_or_makes_the_request_unsafe_ends_it() {
    let fails = exact().before_retry(|_, _| async { Err("no token".into()) });
    let hangs = exact().before_retry(|_, _| std::future::pending());
    let posts = exact().before_retry(|mut head, _| async {
        head.method = http::Method::POST;
        Ok(head)
    });
    for (policy, attempts, reason) in [
        (fails, 1, StopReason::HookFailed),
        (hangs, 1, StopReason::Deadline),
        (posts, 2, StopReason::Unsafe),
    ] {
        let (_, report, _) = play(policy, [503], get()).await;
        assert_eq!(
            (report.attempts(), report.stop_reason()),
            (attempts, reason)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_overrides_its_route() {
    let patient = exact().max_attempts(7).build().unwrap();
    for (mut request, own, attempts) in [
        (get(), Override::new(), 5),
        (get(), Override::new().policy(Policy::never()), 1),
        (get(), Override::new().policy(patient.clone()), 7),
        (get(), Override::new().deadline(ms(500)), 2),
        (get(), Override::new().policy(patient).deadline(secs(1)), 3),
        (get(), Override::new().idempotent(false), 1),
        (post(), Override::new().idempotent(true), 5),
    ] {
        request.extensions_mut().insert(own.clone());
        assert_eq!(
            play(exact(), [503], request).await.1.attempts(),
            attempts,
            "{own:?}"
        );
    }
}

#[tokio::test]
async fn the_one_line_is_as_send_and_sync_as_its_inner_service() {
    fn wrap<S, B>(
        inner: S,
    ) -> impl Service<Request<Full<Bytes>>, Future: Send> + Clone + Send + Sync
    where
        S: Service<Request<Full<Bytes>>, Response = Response<B>> + Clone + Send + Sync,
        S::Error: Into<BoxError>,
        S::Future: Send,
        B: http_body::Body<Data = Bytes, Error: Send> + Send,
    {
        ServiceBuilder::new()
            .layer(RetryLayer::new(Policy::default()))
            .service(inner)
    }
    assert!(
        wrap(script([200]))
            .oneshot(Request::default())
            .await
            .is_ok()
    );

    let local = std::rc::Rc::new("not Send");
    let inner = tower::service_fn(move |_: Request<Full<Bytes>>| {
        let local = local.clone();
        async move { Ok::<_, Infallible>(Response::new(Full::<Bytes>::from(*local))) }
    });
    let response = layer(exact())
        .layer(inner)
        .oneshot(Request::default())
        .await;
    assert_eq!(read(response.unwrap()).await, "not Send");
}

#[tokio::test(start_paused = true)]
async fn a_call_can_be_awaited_inside_a_spawned_task() {
    type Boxed = http_body_util::combinators::BoxBody<Bytes, BoxError>;
    let mut client = layer(exact()).layer(script([503, 200]));
    let task = tokio::spawn(async move {
        let first = client.clone().oneshot(get()).await?.status();
        let second = client.call(Request::new(Boxed::default())).await?.status();
        Ok::<_, BoxError>([first, second])
    });
    assert_eq!(task.await.unwrap().unwrap(), [200, 200]);
}

#[tokio::test(start_paused = true)]
async fn the_total_timeout_is_the_reason_even_on_the_last_attempt() {
    let (_, report, _) = play(
        exact().max_attempts(1).total_timeout(secs(1)),
        [Step::hang()],
        get(),
    )
    .await;
    assert_eq!(report.stop_reason(), StopReason::TotalTimeout);
}

#[test]
fn a_hook_that_ends_just_as_the_deadline_passes_starts_nothing() {
    let clock = MockClock::auto();
    let slow = clock.clone();
    let policy = exact().before_retry(move |head, _| {
        slow.advance(secs(30));
        async { Ok(head) }
    });
    let (_, report) = paused(send(
        &layer(policy).with_clock(clock.clone()),
        &Script::new(clock, [503]),
        get(),
    ));
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (1, StopReason::Deadline)
    );
}

#[tokio::test(start_paused = true)]
async fn only_the_latest_round_decides() {
    let denied = io::ErrorKind::PermissionDenied;
    let policy = exact().classify_error(move |error| {
        (error.downcast_ref::<io::Error>()?.kind() == denied).then_some(Verdict::Permanent)
    });
    let (outcome, report, _) = play(policy, [Step::refuse(), Step::error(denied)], get()).await;
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (2, StopReason::Permanent)
    );
    assert!(format!("{:?}", outcome.unwrap_err()).contains("failed after 2 attempts"));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_failed_to_become_ready_for_a_hedge_is_not_used_again() {
    static FAILED: AtomicBool = AtomicBool::new(false);
    let once = |calls| match calls == 1 && !FAILED.swap(true, SeqCst) {
        true => Poll::Ready(Err("gone".into())),
        false => Poll::Ready(Ok(())),
    };
    let inner = strict(script([status(503).after(secs(2))]), once);
    let client = layer(exact().hedge(tower_reprise::Hedge::After(secs(1)))).layer(inner);
    let response = client.oneshot(get()).await.unwrap();
    let report = response.report();
    assert_eq!(
        (
            response.status().as_u16(),
            report.attempts(),
            report.stop_reason()
        ),
        (503, 1, StopReason::NotReady)
    );
}

#[tokio::test(start_paused = true)]
async fn limits_count_from_the_first_poll() {
    let timed = || exact().attempt_timeout(secs(1)).total_timeout(secs(9));
    let slow = || status(200).after(ms(500));
    for (request, steps) in [(get(), vec![status(503), slow()]), (post(), vec![slow()])] {
        let sent = send(&layer(timed()), &script(steps), request);
        tokio::time::sleep(secs(45)).await;
        assert_eq!(sent.await.1.outcome(), Outcome::Success);
    }
    let cooling = layer(timed().cooldown(true).max_attempts(1));
    let script = script([status(429).header("retry-after", "5"), slow()]);
    send(&cooling, &script, get()).await.0.unwrap();
    let held = send(&cooling, &script, post());
    tokio::time::sleep(secs(45)).await;
    let (_, report) = held.await;
    assert_eq!(
        (report.outcome(), report.total_wait()),
        (Outcome::Success, ms(0))
    );
}

#[test]
fn polling_a_finished_future_panics() {
    for code in [200, 404] {
        let mut sent = pin!(layer(exact()).layer(script([code])).call(get()));
        assert!(poll_once(sent.as_mut()).is_ready());
        let again = std::panic::AssertUnwindSafe(|| poll_once(sent).is_ready());
        assert!(std::panic::catch_unwind(again).is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_with_no_report_is_a_success_only_if_it_looks_like_one() {
    let response = |code: u16| Response::builder().status(code);
    for failed in [response(503), response(200).header("grpc-status", "14")] {
        let report = failed.body(()).unwrap().report();
        assert_eq!(report.stop_reason(), StopReason::Unreported);
        assert!(report.to_string().starts_with("failed"), "{report}");
    }
    for policy in [
        exact().classify_response(|_, _| Some(Verdict::Success)),
        exact().classify_body(9, |_, _, _| Some(Verdict::Success)),
        (exact().buffer_responses(9)).classify_response(|_, _| Some(Verdict::Success)),
    ] {
        let (outcome, ..) = play(policy, [404], get()).await;
        assert_eq!(
            outcome.unwrap().report().to_string(),
            "success after 1 attempt (404)"
        );
    }
}

/// The stack is the one in the recipe for layer order.
#[tokio::test(start_paused = true)]
async fn behind_load_shedders_no_call_outlasts_the_total_timeout() {
    let policy = exact().attempt_timeout(secs(2)).total_timeout(secs(10));
    let outside = ServiceBuilder::new().load_shed().concurrency_limit(1000);
    let inside = outside
        .layer(layer(policy))
        .load_shed()
        .concurrency_limit(100);
    let (client, start) = (inside.service(script([Step::hang()])), Instant::now());
    let calls = (0..2000).map(|_| tokio::spawn(client.clone().oneshot(get())));
    futures_util::future::join_all(calls.collect::<Vec<_>>()).await;
    assert!((secs(2)..=secs(10)).contains(&start.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_was_shed_holds_no_place_in_line_through_its_backoff() {
    let script = script([status(503), status(200).after(ms(150)), status(200)]);
    let limited = ServiceBuilder::new().load_shed().concurrency_limit(1);
    let client = layer(exact()).layer(limited.service(script));
    let mut calls = Vec::new();
    // The first is shed at 200 ms, while the second runs. The third must find the slot free.
    for wait in [100, 200, 0] {
        calls.push(tokio::spawn(client.clone().oneshot(get())));
        tokio::time::sleep(ms(wait)).await;
    }
    let mut attempts = Vec::new();
    for call in calls {
        attempts.push(call.await.unwrap().unwrap().report().attempts());
    }
    assert_eq!(attempts, [3, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn nor_does_a_first_attempt_that_was_shed_by_a_service_that_the_caller_keeps() {
    let limited = ServiceBuilder::new().load_shed().concurrency_limit(1);
    let mut client = layer(exact()).layer(limited.service(script([status(200).after(ms(50))])));
    let other = client.clone();
    let later = async |wait| {
        tokio::time::sleep(ms(wait)).await;
        other.clone().oneshot(get()).await
    };
    let shed = async {
        tokio::time::sleep(ms(1)).await;
        ServiceExt::<Request<Body>>::ready(&mut client)
            .await?
            .call(get())
            .await
    };
    let outcomes: [_; 3] = tokio::join!(later(0), shed, later(100)).into();
    assert_eq!(outcomes.map(|o| o.unwrap().report().attempts()), [1, 2, 1]);
}

#[tokio::test(start_paused = true)]
async fn the_inner_service_can_be_reached_replaced_and_taken_back() {
    let mut client = layer(exact()).layer(script([404]));
    *client.get_mut() = script([503, 200, 503]);
    assert_eq!(client.call(get()).await.unwrap().status(), 200);
    assert_eq!(client.get_ref().seen().len(), 2);
    assert_eq!(client.into_inner().call(get()).await.unwrap().status(), 503);
}

#[tokio::test(start_paused = true)]
async fn a_builder_from_a_policy_keeps_its_settings_and_its_closures() {
    let retries_404 = |status, _: &_| (status == 404).then_some(Verdict::Transient);
    let policy = exact().base(secs(1)).classify_response(retries_404);
    let changed = policy.build().unwrap().to_builder().max_attempts(2);
    let (_, report, _) = play(changed, [404], get()).await;
    assert_eq!(report.delays(), [secs(1)]);
}
