use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_reprise::testing::Step;
use tower_reprise::{Body, BoxError, EventKind, Hedge, MockClock, Policy, Reported, StopReason};

use crate::support::fleet::*;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn a_pause_returns_ten_thousand_waiting_requests_at_once_with_their_last_results() {
    // They are backing off at the first time, and in line at the second.
    for time in [ms(50), secs(2)] {
        let (layer, script) = (layer(Policy::builder()), script([status(503).body("busy")]));
        let waiting =
            Vec::from_iter((0..10_000).map(|_| tokio::spawn(send(&layer, &script, get()))));
        let handle = layer.handle();
        drop(layer);
        sleep(time).await;
        let (sent, start) = (script.seen().len(), Instant::now());
        handle.pause();
        for request in waiting {
            let (response, report) = request.await.unwrap();
            assert!(
                report.stop_reason() == StopReason::Paused && report.total_wait() <= time,
                "{report}"
            );
            assert_eq!(read(response.unwrap().into_body()).await, "busy");
        }
        assert_eq!(start.elapsed(), ms(0));
        sleep(secs(60)).await;
        assert_eq!(script.seen().len(), sent);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_pause_that_races_the_start_of_a_wait_is_never_missed() {
    for _ in 0..300 {
        // The clock stands still, so only the pause can end a wait.
        let (layer, script) = (layer(exact()).with_clock(MockClock::new()), script([503]));
        let waiting = Vec::from_iter((0..8).map(|_| tokio::spawn(send(&layer, &script, get()))));
        layer.handle().pause();
        let ended = tokio::time::timeout(secs(60), join_all(waiting))
            .await
            .unwrap();
        assert!(
            (ended.into_iter()).all(|ended| ended.unwrap().1.stop_reason() == StopReason::Paused)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_leaves_first_attempts_and_other_reasons_alone_and_ends_with_resume() {
    let retries = Arc::new(AtomicUsize::new(0));
    let counted = retries.clone();
    let layer = layer(exact().hedge(Hedge::After(ms(10)))).with_observer(move |event| {
        counted.fetch_add(
            matches!(
                event.kind,
                EventKind::Retrying { .. } | EventKind::Resent { .. }
            )
            .into(),
            SeqCst,
        );
    });
    layer.handle().pause();
    for (step, request, reason) in [
        (status(200).after(secs(1)), get(), StopReason::Succeeded),
        (status(404), get(), StopReason::Permanent),
        (status(503), post(), StopReason::Unsafe),
        (Step::refuse(), get(), StopReason::Paused),
    ] {
        assert_eq!(
            send(&layer, &script([step]), request).await.1.stop_reason(),
            reason
        );
    }
    assert_eq!(retries.load(SeqCst), 0);
    layer.handle().resume();
    assert_eq!(
        send(&layer, &script([200, 200]), get()).await.1.attempts(),
        1
    );
    assert_eq!(
        send(&layer, &script([503, 200]), get()).await.1.attempts(),
        2
    );
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_one_host_holds_only_that_host() {
    for (name, is_held) in [
        ("a.test", true),
        (" A.test:80", true),
        ("a.test:443", false),
        ("b.test", false),
    ] {
        let layer = layer(exact());
        let call = || {
            send(
                &layer,
                &script([503, 200]),
                request("GET", "http://a.test/", ""),
            )
        };
        let waiting = tokio::spawn(call());
        sleep(ms(50)).await;
        layer.handle().pause_host(name);
        assert_eq!(
            waiting.await.unwrap().1.stop_reason() == StopReason::Paused,
            is_held,
            "{name}"
        );
        layer.handle().resume_host(name);
        assert_eq!(call().await.1.stop_reason(), StopReason::Succeeded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_fallback_gets_no_retry_and_the_first_host_still_does() {
    let (fleet, layer) = (
        Fleet::default().with("host.test", [503, 200]),
        in_order(exact(), fallbacks(&["b"])),
    );
    layer.handle().pause_host("b");
    assert_eq!(
        way(&fleet.send(&layer, get()).await),
        "host.test 200 host.test"
    );
}

#[tokio::test(start_paused = true)]
async fn a_pause_ends_first_attempts_that_a_cooldown_holds_and_sends_none_of_them() {
    let (layer, script) = (
        layer(exact().cooldown(true)),
        script([status(429).header("retry-after", "20")]),
    );
    let waiting = Vec::from_iter([get(), get()].map(|request| {
        let client = layer.layer(script.clone());
        tokio::spawn(async move {
            client
                .oneshot(request)
                .await
                .map_or_else(|e| e.report().clone(), |r| r.report())
        })
    }));
    sleep(secs(1)).await;
    layer.handle().pause();
    let mut reports = Vec::from_iter(join_all(waiting).await.into_iter().map(Result::unwrap));
    reports.push(send(&layer, &script, get()).await.1);
    let ends = Vec::from_iter(
        reports
            .iter()
            .map(|report| (report.attempts(), report.stop_reason())),
    );
    assert_eq!(
        ends,
        [1, 0, 0].map(|attempts| (attempts, StopReason::Paused))
    );
}

#[tokio::test(start_paused = true)]
async fn a_pause_stops_closures_and_a_hook_that_is_running() {
    let policy = exact().before_retry(|head, _| async { Ok((sleep(secs(5)).await, head).1) });
    let layer = layer(policy);
    let failing = service_fn(|_: http::Request<Body>| async {
        Err::<http::Response<Body>, BoxError>("no".into())
    });
    let hooked = tokio::spawn(tower::Service::call(&mut layer.layer(failing), get()));
    let closure = tokio::spawn(layer.run_idempotent(|| async { Err::<(), _>("no") }));
    sleep(secs(1)).await;
    layer.handle().pause();
    for error in [
        hooked.await.unwrap().unwrap_err(),
        closure.await.unwrap().unwrap_err(),
    ] {
        assert_eq!(error.report().stop_reason(), StopReason::Paused);
        assert_eq!(error.into_source().unwrap().to_string(), "no");
    }
}
