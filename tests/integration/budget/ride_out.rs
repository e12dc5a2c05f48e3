//! Waiting for a destination that is away.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::Full;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, service_fn};
use tower_reprise::testing::Step;
use tower_reprise::{Budget, Jitter, Policy, PolicyBuilder, Report, RetryLayer, StopReason};

use crate::support::rig::*;

fn defaults() -> PolicyBuilder {
    Policy::builder().jitter(Jitter::None)
}

/// A GET to a server that gives `failure` until it is `back`, and then takes `takes` to answer.
async fn get_until(layer: &RetryLayer, failure: u16, back: Instant, takes: Duration) -> Report {
    let answer = || {
        if Instant::now() < back {
            (failure, ms(10))
        } else {
            (200, takes)
        }
    };
    get_from(layer, answer).await
}

/// A GET to a server whose `answer` is a status and the time that it takes.
async fn get_from(layer: &RetryLayer, answer: impl Fn() -> (u16, Duration)) -> Report {
    let server = service_fn(|_| async {
        let (status, takes) = answer();
        sleep(takes).await;
        let response = http::Response::builder().status(status);
        Ok::<_, Infallible>(response.body(Full::<Bytes>::default()).unwrap())
    });
    layer.layer(server).call(get()).with_report().await.1
}

#[tokio::test(start_paused = true)]
async fn a_lone_request_spreads_its_attempts_as_simulate_says() {
    let short = &[200, 400, 800, 1600][..];
    for (policy, failure, delays) in [
        (defaults(), 503, &[200, 400, 4800, 9600][..]),
        (defaults().budget(None), 502, &[200, 400, 4800, 9600]),
        (defaults(), 500, short),
        (defaults(), 429, short),
        (defaults().ride_out(ms(0)), 503, short),
        (defaults().spread(false), 503, short),
        (
            defaults().max_attempts(5).base(ms(200)).cap(secs(10)),
            503,
            &[200, 400, 4800, 9600],
        ),
        (defaults().max_attempts(4), 503, &short[..3]),
        (defaults().base(ms(100)), 503, &[100, 200, 400, 800]),
        (defaults().max_attempts(9).constant(ms(50)), 503, &[50; 8]),
        (defaults().max_attempts(2).ride_out(secs(9)), 504, &[9000]),
        (
            defaults().ride_out(ms(90_600)),
            503,
            &[200, 400, 30_000, 60_000],
        ),
        (defaults().deadline(secs(10)), 503, &[200, 400, 2800, 5600]),
        (
            defaults().deadline(secs(10)).ride_out(secs(90)),
            503,
            &[200, 400, 2800, 5600],
        ),
        (
            defaults().budget(Budget::default().patience(secs(9))),
            503,
            &[200, 400, 4800, 9600],
        ),
    ] {
        let simulated = policy.clone().build().unwrap().simulate(&[failure]);
        let seconds: Vec<_> = delays.iter().map(|delay| *delay as f64 / 1e3).collect();
        assert_eq!(simulated.unwrap().delays, seconds, "{policy:?}");
        let (_, report, _) = play(policy.clone(), [failure], get()).await;
        assert_eq!(
            report.delays(),
            Vec::from_iter(delays.iter().copied().map(ms)),
            "{policy:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_request_rides_out_refused_connections_even_with_the_least_jitter() {
    let layer = layer(Policy::builder()).with_random(|| 0.0);
    let (_, report) = send(&layer, &script([Step::refuse()]), get()).await;
    assert!(
        (ms(14_500)..secs(15)).contains(&report.total_wait()),
        "{report:#}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_answer_to_another_request_ends_the_long_wait() {
    let (layer, failing) = (layer(defaults()), script([503]));
    let other = async {
        sleep(secs(2)).await;
        send(&layer, &script([200]), get()).await
    };
    let _ = tokio::join!(send(&layer, &failing, get()), other);
    assert_eq!(failing.times(), [0, 200, 600, 2000, 3600].map(ms));
}

#[tokio::test(start_paused = true)]
async fn a_crowd_with_no_later_traffic_probes_seldom_and_loses_nothing() {
    for (down, takes) in [
        (100, 10),
        (3000, 10),
        (14_500, 10),
        (14_500, 8000),
        (3000, 2000),
    ] {
        let (layer, back) = (layer(Policy::builder()), Instant::now() + ms(down));
        let reports = join_all((0..2000).map(|_| get_until(&layer, 503, back, ms(takes)))).await;
        assert!(
            reports
                .iter()
                .all(|r| r.stop_reason() == StopReason::Succeeded),
            "{down}"
        );
        assert!(reports.iter().map(Report::attempts).sum::<u32>() <= 4005);
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_wait_failures_return_at_once_until_an_answer_and_say_why() {
    for (failure, waits) in [(503, 15), (500, 3)] {
        let (layer, start) = (layer(defaults()), Instant::now());
        let fails = || get_until(&layer, failure, start + secs(999), ms(0));
        for report in join_all((0..50).map(|_| fails())).await {
            assert_eq!(report.stop_reason(), StopReason::DestinationDown);
        }
        assert_eq!(start.elapsed().as_secs(), waits);
        // After a 500, a retry that has a token may still be the next probe.
        let most = if failure == 503 { ms(0) } else { ms(200) };
        assert!(fails().await.total_wait() <= most, "{failure}");
        send(&layer, &script([200]), get()).await.0.unwrap();
        assert_eq!(
            send(&layer, &script([503, 200]), get()).await.1.attempts(),
            2
        );
    }
}

#[tokio::test(start_paused = true)]
async fn old_failures_do_not_count_against_a_new_restart() {
    let layer = layer(defaults());
    join_all((0..9).map(|_| send(&layer, &script([503]), post()))).await;
    sleep(secs(60)).await;
    let report = get_until(&layer, 503, Instant::now() + secs(12), ms(0)).await;
    assert_eq!(report.stop_reason(), StopReason::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_policy_with_no_limits_is_paced_and_never_ended() {
    let strict = Budget::default().tokens(1).per_second(0.0).max_waiters(2);
    for (budget, failure) in [
        (Budget::default(), 503),
        (Budget::default(), 500),
        (strict, 503),
    ] {
        let layer = layer(
            defaults()
                .max_attempts(u32::MAX)
                .deadline(None)
                .budget(budget),
        );
        let back = Instant::now() + secs(3600);
        let reports = join_all((0..100).map(|_| get_until(&layer, failure, back, ms(10)))).await;
        assert!(
            reports
                .iter()
                .all(|r| r.stop_reason() == StopReason::Succeeded)
        );
        let failed_retries: u32 = reports.iter().map(|report| report.attempts() - 2).sum();
        assert!(
            failed_retries <= 3600 / 8 + 5 && back.elapsed() < secs(20),
            "{failed_retries}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_blames_the_budget_only_if_retries_have_failed() {
    let few = Budget::default().max_waiters(10);
    let (layer, back) = (layer(defaults().budget(few)), Instant::now() + ms(50));
    let reports = join_all((0..50).map(|_| get_until(&layer, 503, back, secs(1)))).await;
    let refused = reports
        .iter()
        .filter(|r| r.stop_reason() != StopReason::Succeeded);
    let reasons: Vec<_> = refused.map(Report::stop_reason).collect();
    assert!(reasons.len() >= 39 && reasons.iter().all(|r| *r == StopReason::TooManyWaiting));
}

#[tokio::test(start_paused = true)]
async fn a_plain_layer_waits_for_an_unknown_failure_only_if_ride_out_is_set() {
    for (policy, waits) in [(defaults(), 3), (defaults().ride_out(secs(20)), 20)] {
        let always = |_: &Result<(), &str>| tower_reprise::Verdict::Transient;
        let layer = RetryLayer::plain(policy.build().unwrap(), always);
        let error = layer.run(|| async { Err("down") }).await.unwrap_err();
        assert_eq!(error.report().total_wait(), secs(waits));
    }
}

#[test]
fn extreme_settings_do_not_panic() {
    let most = Budget::default()
        .tokens(u32::MAX)
        .per_answer(f64::MAX)
        .per_second(f64::MAX);
    let least = Budget::default()
        .per_second(f64::MIN_POSITIVE)
        .patience(Duration::MAX);
    for budget in [Budget::default(), most, least] {
        for ride_out in [Duration::from_nanos(1), Duration::MAX] {
            paused(async {
                let layer = layer(
                    defaults()
                        .budget(budget)
                        .ride_out(ride_out)
                        .deadline(secs(999)),
                );
                let back = Instant::now() + secs(5);
                let reports = join_all((0..9).map(|_| get_until(&layer, 503, back, ms(1)))).await;
                let all_succeed = reports
                    .iter()
                    .all(|r| r.stop_reason() == StopReason::Succeeded);
                assert_eq!(all_succeed, ride_out == Duration::MAX);
            });
        }
    }
}

#[tokio::test(start_paused = true)]
async fn crowds_of_any_size_outlast_slow_and_mixed_failures_and_short_deadlines() {
    let slow_hook = defaults().before_retry(|head, _| async {
        sleep(ms(300)).await;
        Ok(head)
    });
    let paid_probes = defaults().budget(Budget::default().per_second(0.05));
    // Each stage lasts until its time, and gives its status after its delay. Then the server is back.
    type Stages = &'static [(u64, u16, u64)];
    let cases: [(_, Stages, _); 9] = [
        (defaults(), &[(10_000, 503, 80)], 300),
        (defaults(), &[(13_000, 504, 2000)], 3000),
        (slow_hook, &[(10_000, 503, 10)], 10),
        (defaults().deadline(secs(7)), &[(3500, 503, 10)], 10),
        (defaults().total_timeout(secs(12)), &[(9000, 503, 10)], 10),
        (defaults(), &[(1, 500, 1000)], 4000),
        (defaults(), &[(100, 500, 10), (10_000, 503, 10)], 10),
        (
            defaults().attempt_timeout(secs(1)),
            &[(500, 503, 10), (10_000, 200, 99_000)],
            10,
        ),
        (paid_probes, &[(12_000, 503, 10)], 10),
    ];
    for (row, (policy, stages, takes)) in cases.into_iter().enumerate() {
        for crowd in [1, 2, 3, 5, 100] {
            let (layer, start) = (layer(policy.clone()), Instant::now());
            let answer = || {
                let stage = stages.iter().find(|stage| start.elapsed() < ms(stage.0));
                stage.map_or((200, ms(takes)), |stage| (stage.1, ms(stage.2)))
            };
            for report in join_all((0..crowd).map(|_| get_from(&layer, answer))).await {
                let succeeded = report.stop_reason() == StopReason::Succeeded;
                assert!(succeeded, "row {row}, crowd of {crowd}: {report:#}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_does_not_make_every_request_a_probe() {
    let (layer, back) = (
        layer(defaults().deadline(secs(2))),
        Instant::now() + secs(99),
    );
    let arrives = async |index: u64| {
        sleep(ms(index * 20)).await;
        get_until(&layer, 503, back, ms(0)).await.attempts() - 1
    };
    assert!(join_all((0..500).map(arrives)).await.iter().sum::<u32>() <= 8);
}

#[tokio::test(start_paused = true)]
async fn a_brief_earlier_failure_takes_nothing_from_a_later_wait() {
    let own = || defaults().max_attempts(14).constant(secs(1));
    for (policy, earlier, idle) in [
        (defaults(), post(), 5),
        (defaults(), get(), 20),
        (own(), post(), 20),
    ] {
        let layer = layer(policy);
        let failure = if earlier.method() == "GET" { 500 } else { 503 };
        send(&layer, &script([failure]), earlier).await.0.unwrap();
        sleep(secs(idle)).await;
        let report = get_until(&layer, 503, Instant::now() + secs(12), ms(0)).await;
        assert_eq!(report.stop_reason(), StopReason::Succeeded, "{report:#}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_url_that_always_gives_503_does_not_hold_its_callers_for_long() {
    let layer = layer(defaults());
    let arrives = async |index: u64| {
        sleep(secs(index * 2)).await;
        let status = if index.is_multiple_of(2) && index < 40 {
            503
        } else {
            200
        };
        get_from(&layer, || (status, ms(10))).await.total_wait()
    };
    let waits = join_all((0..50).map(arrives)).await;
    assert!(waits.iter().all(|wait| *wait <= secs(8)), "{waits:?}");
}
