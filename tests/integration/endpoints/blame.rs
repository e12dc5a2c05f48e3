//! What counts against a destination or an endpoint, and what is only one request's trouble.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_reprise::testing::Step;
use tower_reprise::{Override, Policy, RetryLayer, StopReason, Verdict};

use crate::support::fleet::*;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn conflicts_take_no_tokens() {
    let policy = exact().base(ms(5)).max_attempts(20).build().unwrap();
    let layer = RetryLayer::plain(policy, |result: &Result<(), &str>| {
        result.map_or(Verdict::Conflict, |()| Verdict::Success)
    });
    let reports =
        join_all((0..100).map(|_| layer.run(|| async { Err("deadlock") }).with_report())).await;
    assert!(
        reports
            .iter()
            .all(|(_, report)| report.attempts() > 10
                && report.stop_reason() == StopReason::Deadline)
    );
}

#[tokio::test(start_paused = true)]
async fn a_revoked_credential_does_not_make_its_host_count_as_down() {
    let layer = layer(exact().not_applied([401]));
    for (outcome, report) in join_all((0..500).map(|_| send(&layer, &script([401]), post()))).await
    {
        assert_eq!(
            (outcome.unwrap().status().as_u16(), report.stop_reason()),
            (401, StopReason::AttemptsUsed)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn more_keys_than_the_layer_remembers_all_ride_out_a_restart() {
    let (layer, back) = (layer(Policy::builder()), Instant::now() + secs(10));
    let server = tower::service_fn(move |_| async move {
        let status = if Instant::now() < back { 503 } else { 200 };
        http::Response::builder()
            .status(status)
            .body(tower_reprise::Body::empty())
    });
    let tasks = (0..10_000).map(|key| {
        let mut request = get();
        request
            .extensions_mut()
            .insert(Override::new().budget_key(key));
        tokio::spawn(tower::ServiceExt::oneshot(
            tower::Layer::layer(&layer, server),
            request,
        ))
    });
    for response in join_all(tasks).await {
        assert_eq!(response.unwrap().unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_refuses_at_once_gets_little() {
    for code in [400, 404] {
        let fleet = Fleet::default()
            .with("a", [code])
            .with("b", [status(200).after(ms(100))]);
        let layer = routed(exact(), replicas(&["a", "b"]));
        for _ in 0..1000 {
            tokio::spawn(fleet.send(&layer, get()));
            sleep(ms(10)).await;
        }
        assert!(fleet.seen("a").len() < 30, "{}", fleet.seen("a").len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_refusal_moves_on_and_never_hides_the_first_services_failure() {
    for (others, expected) in [([404, 200], 200), ([401, 404], 503)] {
        let fleet = Fleet::default()
            .with("host.test", [503])
            .with("a", [others[0]])
            .with("b", [others[1]]);
        let client = tower::Layer::layer(&routed(exact(), fallbacks(&["a", "b"])), fleet.client());
        assert_eq!(
            tower::ServiceExt::oneshot(client, get())
                .await
                .unwrap()
                .status(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn elsewhere_asks_each_other_endpoint_once_with_no_backoff() {
    for (last, reason) in [(200, StopReason::Succeeded), (404, StopReason::Permanent)] {
        let fleet = Fleet::default()
            .with("a", [404])
            .with("b", [404])
            .with("c", [last]);
        let layer = in_order(exact().elsewhere([404]), replicas(&["a", "b", "c"]));
        let report = fleet.send(&layer, post()).await;
        assert_eq!((&*way(&report), report.stop_reason()), ("a b c", reason));
    }
    let (_, report, _) = play(exact().elsewhere([404]), [404], get()).await;
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (1, StopReason::Permanent)
    );
}

#[tokio::test(start_paused = true)]
async fn when_all_ask_for_a_wait_the_one_that_is_free_soonest_is_tried() {
    let hint = |seconds| status(429).header("retry-after", seconds);
    let fleet = Fleet::default()
        .with("host.test", [hint("20")])
        .with("a", [hint("2"), status(200)]);
    let report = fleet.send(&routed(exact(), fallbacks(&["a"])), get()).await;
    assert_eq!(way(&report), "host.test a 2000 a");
}

#[tokio::test(start_paused = true)]
async fn two_bad_posts_or_two_long_polls_move_nobody_to_a_fallback() {
    for bad in [status(500), Step::hang()] {
        let fleet =
            Fleet::default().with("host.test", [status(200), bad.clone(), bad, status(200)]);
        let layer = routed(exact(), fallbacks(&["a"]));
        for _ in 0..12 {
            tokio::spawn(fleet.send(&layer, post()));
            sleep(secs(5)).await;
        }
        assert_eq!(fleet.counts(["host.test", "a"]), [12, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_default_deadline_leaves_room_for_a_fallback_after_a_long_timeout() {
    let fleet = Fleet::default().with("host.test", [Step::hang()]);
    let layer = routed(exact().attempt_timeout(secs(30)), fallbacks(&["a"]));
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test a");
}

#[tokio::test(start_paused = true)]
async fn a_probe_of_a_replica_that_hangs_is_rare_and_is_hedged_if_that_is_safe() {
    for (request, most) in [(get as fn() -> _, 0), (post, 5)] {
        let (fleet, layer) = (
            Fleet::default(),
            routed(exact(), replicas(&["a", "b", "c"])),
        );
        let mut tasks = Vec::new();
        for index in 0..1200 {
            if index == 100 {
                fleet.set("a", [Step::hang()]);
            }
            tasks.push(tokio::spawn(fleet.send(&layer, request())));
            sleep(secs(1)).await;
        }
        let hung = tasks[200..]
            .iter()
            .filter(|task| !task.is_finished())
            .count();
        assert!(hung <= most, "{hung}");
    }
}
