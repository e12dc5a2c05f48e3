use std::time::Duration;

use tokio::time::Instant;
use tower_reprise::testing::Script;
use tower_reprise::{MockClock, Outcome, Policy, StopReason};

use crate::support::rig::*;

const NONE_LEFT: (&str, &str) = ("x-ratelimit-remaining", "0");
const DATE: (&str, &str) = ("date", "Sun, 06 Nov 1994 08:49:30 GMT");

#[tokio::test]
async fn a_hint_is_a_floor_and_a_bad_one_leaves_the_backoff() {
    let after = |value| ("retry-after", value);
    let reset = |value| ("x-ratelimit-reset", value);
    let cases: &[(&[(&str, &str)], u64)] = &[
        (&[after("20")], 20_000),
        (&[after("1.5")], 1500),
        (&[after(" 2 ")], 2000),
        (&[after("0.05")], 200),
        (&[after("1"), after("3"), after("2")], 3000),
        (&[DATE, after("Sun, 06 Nov 1994 08:49:37 GMT")], 7000),
        (&[DATE, after("Sunday, 06-Nov-94 08:49:37 GMT")], 7000),
        (&[DATE, after("Sun Nov  6 08:49:37 1994")], 7000),
        (&[DATE, after("Sun, 06 Nov 1994 08:49:37 UTC")], 7000),
        (&[DATE, after("Sun, 06 Nov 1994 08:49:37 +0000")], 7000),
        (&[DATE, after("Sun, 06 Nov 1994 09:49:37 +0100")], 7000),
        (&[DATE, after("Sun, 6 Nov 1994 08:49:37 GMT")], 7000),
        (&[DATE, after("Mon, 06 Nov 1994 08:49:37 GMT")], 7000),
        (&[NONE_LEFT, reset("9")], 9000),
        (&[DATE, NONE_LEFT, reset("784111777")], 7000),
        (&[DATE, NONE_LEFT, reset("784111777500")], 7500),
        (
            &[DATE, NONE_LEFT, reset("Sun, 06 Nov 1994 08:49:37 GMT")],
            7000,
        ),
        (&[DATE, NONE_LEFT, reset("784111700")], 200),
        (&[NONE_LEFT, reset("9"), after("2")], 2000),
        (&[("x-ratelimit-remaining", "1"), reset("9")], 200),
        (&[reset("9")], 200),
        (
            &[("ratelimit-remaining", "0"), ("ratelimit-reset", "9")],
            9000,
        ),
        (&[("ratelimit", r#""a";r=0;t=9"#)], 9000),
        (&[("ratelimit", r#""a";r=0;t=3, "day";r=7;t=9"#)], 3000),
        (&[("ratelimit", r#""a;r=0;t=9";r=1;t=9"#)], 200),
        (&[("ratelimit", r#""a";r=0;t=-9"#)], 200),
        (&[("ratelimit", "limit=5, remaining=0, reset=9")], 9000),
        // The mock's wall time starts at the epoch.
        (&[after("Thu, 01 Jan 1970 00:00:09 GMT")], 9000),
        (
            &[("date", "soon"), after("Thu, 01 Jan 1970 00:00:09 GMT")],
            9000,
        ),
        (&[("retry-after-ms", "750.5")], 750),
        (&[("x-ms-retry-after-ms", "800")], 800),
        (&[("x-amz-retry-after", "900")], 900),
        (&[("retry-after-ms", "900"), after("1")], 1000),
        (&[("x-should-retry", "true")], 200),
        (&[DATE, after("Sun, 06 Nov 1994 08:49:29 GMT")], 200),
        (&[after("0")], 200),
        (&[after("-5")], 200),
        (&[after("1e3")], 200),
        (&[after("inf")], 200),
        (&[after("1.2.3")], 200),
        (&[after("")], 200),
        (&[after("später")], 200),
    ];
    for (headers, millis) in cases {
        let add = |step: tower_reprise::testing::Step, (k, v): &(&str, &str)| step.header(*k, *v);
        let clock = MockClock::auto();
        let script = Script::new(
            clock.clone(),
            [headers.iter().fold(status(429), add), status(200)],
        );
        send(
            &layer(exact().cap(secs(5))).with_clock(clock),
            &script,
            get(),
        )
        .await
        .0
        .unwrap();
        assert_eq!(
            script.times()[1].as_millis(),
            u128::from(*millis),
            "{headers:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_past_the_deadline_returns_the_response_at_once() {
    let endless = "9".repeat(400);
    for (value, hint) in [
        ("3600", secs(3600)),
        ("30", secs(30)),
        (&endless, Duration::MAX),
    ] {
        let start = Instant::now();
        let steps = [status(429).header("retry-after", value)];
        let (outcome, report, _) = play(Policy::builder(), steps, get()).await;
        assert_eq!(
            (outcome.unwrap().status().as_u16(), start.elapsed()),
            (429, Duration::ZERO)
        );
        assert_eq!(
            (report.stop_reason(), report.hint()),
            (StopReason::HintTooLong, Some(hint))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn jitter_only_lengthens_a_hint_and_never_past_the_deadline() {
    for (hint, draw, waited) in [
        ("10", 0.0, 10_000),
        ("10", 1.0, 12_000),
        ("29", 1.0, 29_500),
    ] {
        let layer = layer(Policy::builder()).with_random(move || draw);
        let script = script([status(503).header("retry-after", hint), status(200)]);
        assert_eq!(send(&layer, &script, get()).await.1.delays(), [ms(waited)]);
    }
}

#[tokio::test(start_paused = true)]
async fn zero_hints_make_no_hot_loop_and_an_old_hint_does_not_linger() {
    let hinted = |value| status(503).header("retry-after", value);
    let (_, report, _) = play(exact(), [hinted("3"), hinted("0")], get()).await;
    assert_eq!(report.delays(), [3000, 400, 800, 1600].map(ms));
}

#[tokio::test(start_paused = true)]
async fn a_server_can_refuse_retries() {
    for (code, value, reason, outcome) in [
        (503, "False", StopReason::ServerRefused, Outcome::Exhausted),
        (200, "false", StopReason::Succeeded, Outcome::Success),
    ] {
        for name in ["x-should-retry", "stripe-should-retry"] {
            let (_, report, _) = play(exact(), [status(code).header(name, value)], get()).await;
            assert_eq!(
                (report.attempts(), report.stop_reason(), report.outcome()),
                (1, reason, outcome)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cooldown_holds_new_requests_to_that_destination_within_their_deadline() {
    let layer = layer(exact().cooldown(true).max_attempts(1));
    let script = script([status(429).header("retry-after", "5"), status(200)]);
    send(&layer, &script, get()).await.0.unwrap();
    send(&layer, &script, request("GET", "http://other.test/", ""))
        .await
        .0
        .unwrap();
    let mut hurried = get();
    hurried
        .extensions_mut()
        .insert(tower_reprise::Override::new().deadline(secs(2)));
    send(&layer, &script, hurried).await.0.unwrap();

    let held = request("POST", "http://HOST.test/", stream([data("pay 5")]));
    let (_, report) = send(&layer, &script, held).await;
    assert_eq!(script.times(), [0, 0, 0, 5].map(secs));
    assert_eq!((report.attempts(), report.total_wait()), (1, secs(5)));
    assert_eq!(script.seen()[3].body, Some("pay 5".into()));
}

#[tokio::test(start_paused = true)]
async fn a_cooldown_holds_retries_too_and_no_readiness() {
    use tower::{Layer, ServiceExt};
    let script = script([
        status(503),
        status(429).header("retry-after", "5"),
        status(200),
    ]);
    let limited = tower::limit::ConcurrencyLimit::new(script.clone(), 1);
    let mut client = layer(exact().cooldown(true)).layer(limited);
    let others = [(); 2].map(|()| tokio::spawn(client.clone().oneshot(get())));
    tokio::time::sleep(secs(1)).await;
    let held = tower::Service::call(
        ServiceExt::<http::Request<tower_reprise::Body>>::ready(&mut client)
            .await
            .unwrap(),
        get(),
    );
    client
        .clone()
        .oneshot(request("GET", "http://other.test/", ""))
        .await
        .unwrap();
    held.await.unwrap();
    futures_util::future::join_all(others).await;
    let seconds = Vec::from_iter(script.times().iter().map(Duration::as_secs));
    assert_eq!(seconds, [0, 0, 1, 5, 5, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_hint_that_no_request_could_wait_out_starts_no_cooldown() {
    let layer = layer(exact().cooldown(true));
    let script = script([status(429).header("retry-after", "31"), status(200)]);
    send(&layer, &script, get()).await.0.unwrap();
    tokio::time::sleep(secs(20)).await;
    assert_eq!(
        send(&layer, &script, get()).await.1.total_wait(),
        Duration::ZERO
    );
}

#[tokio::test(start_paused = true)]
async fn a_hint_holds_while_a_classifier_waits_for_the_body() {
    use tower::{Layer, Service};
    let slow_page = tower::service_fn(|_| async {
        let frame = futures_util::FutureExt::map(tokio::time::sleep(secs(2)), |()| data("x"));
        let body = http_body_util::StreamBody::new(futures_util::stream::once(frame));
        let response = http::Response::builder().status(429);
        response.header("retry-after", "20").body(body)
    });
    let reads = || exact().classify_body(100, |_, _, _| None);
    let hedged = reads().hedge(tower_reprise::Hedge::After(ms(50)));
    for policy in [reads().attempt_timeout(secs(1)), hedged] {
        let (_, report) = layer(policy)
            .layer(slow_page)
            .call(get())
            .with_report()
            .await;
        assert_eq!((report.attempts(), report.delays()), (2, vec![secs(20)]));
    }
}
