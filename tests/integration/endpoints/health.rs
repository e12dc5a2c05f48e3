//! How traffic moves between endpoints as they fail, hang and come back.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service};
use tower_reprise::testing::Step;
use tower_reprise::{EventKind, Hedge, Override, Policy, Report, RetryLayer, StopReason};

use crate::support::fleet::*;
use crate::support::rig::*;

/// Starts `count` GETs, one in each `gap`.
async fn traffic(
    fleet: &Fleet,
    layer: &RetryLayer,
    count: u32,
    gap: Duration,
) -> Vec<JoinHandle<Report>> {
    let mut sent = Vec::new();
    for _ in 0..count {
        sent.push(tokio::spawn(fleet.send(layer, get())));
        sleep(gap).await;
    }
    sent
}

async fn failures(sent: Vec<JoinHandle<Report>>) -> usize {
    let reports = futures_util::future::try_join_all(sent).await.unwrap();
    reports
        .iter()
        .filter(|report| report.stop_reason() != StopReason::Succeeded)
        .count()
}

#[tokio::test(start_paused = true)]
async fn equal_replicas_get_equal_shares_and_fallbacks_get_none() {
    let hosts = ["a", "b", "c", "d", "e"];
    for (latency, gap) in [(1, 50), (700, 5), (9000, 100)] {
        let fleet = hosts.iter().fold(Fleet::default(), |fleet, host| {
            fleet.with(host, [status(200).after(ms(latency))])
        });
        let layer = routed(exact(), replicas(&hosts).and_fallbacks(["http://spare"]));
        assert_eq!(
            failures(traffic(&fleet, &layer, 2000, ms(gap)).await).await,
            0
        );
        assert!(
            fleet
                .counts(hosts)
                .iter()
                .all(|count| (340..460).contains(count)),
            "{:?}",
            fleet.counts(hosts)
        );
        assert_eq!(fleet.counts(["spare", "host.test"]), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_or_flaky_replica_gets_little_even_when_requests_come_one_at_a_time() {
    for steps in [
        vec![status(200).after(ms(200))],
        [500, 200].repeat(500).into_iter().map(status).collect(),
    ] {
        let fleet = Fleet::default()
            .with("a", steps)
            .with("b", [status(200).after(ms(5))]);
        let layer = routed(exact(), replicas(&["a", "b"]));
        for _ in 0..1000 {
            fleet.send(&layer, get()).await;
        }
        assert!(fleet.seen("a").len() < 50, "{}", fleet.seen("a").len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_endpoint_is_probed_by_one_request_at_a_time_until_it_answers() {
    let (fleet, began, events) = (
        Fleet::default().with("host.test", [503]),
        Instant::now(),
        Arc::new(Mutex::new(Vec::new())),
    );
    let heard = events.clone();
    let layer = routed(exact(), fallbacks(&["a"])).with_observer(move |event| match event.kind {
        EventKind::EndpointAvoided(name) => heard
            .lock()
            .unwrap()
            .push(format!("{} -{name}", began.elapsed().as_secs())),
        EventKind::EndpointBack(name) => heard
            .lock()
            .unwrap()
            .push(format!("{} +{name}", began.elapsed().as_secs())),
        _ => {}
    });
    assert_eq!(
        failures(traffic(&fleet, &layer, 3000, ms(10)).await).await,
        0
    );
    let times: Vec<_> = fleet
        .seen("host.test")
        .iter()
        .map(|seen| seen.at.as_secs())
        .collect();
    assert_eq!(times, [0, 0, 0, 0, 4, 13, 22]);

    // The probe takes two seconds, in which the others stay with the fallback.
    fleet.set("host.test", [status(200).after(secs(2))]);
    traffic(&fleet, &layer, 500, ms(10)).await;
    let times: Vec<_> = fleet
        .seen("host.test")
        .iter()
        .map(|seen| seen.at.as_secs())
        .collect();
    assert_eq!((times[0], times[1]), (1, 3));
    assert_eq!(*events.lock().unwrap(), ["0 -host.test", "33 +host.test"]);
}

#[tokio::test(start_paused = true)]
async fn a_hung_provider_is_left_with_or_without_a_timeout() {
    for (policy, most) in [
        (exact().attempt_timeout(secs(1)), 16),
        (exact().hedge(Hedge::After(ms(300))), 10),
        (exact(), 26),
    ] {
        let (fleet, layer) = (Fleet::default(), routed(policy, fallbacks(&["a"])));
        traffic(&fleet, &layer, 10, ms(100)).await;
        fleet.set("host.test", [Step::hang()]);
        traffic(&fleet, &layer, 200, ms(100)).await;
        assert!(
            fleet.seen("host.test").len() <= most,
            "{}",
            fleet.seen("host.test").len()
        );

        // The attempts that hang never end, and the provider is still found again.
        fleet.set("host.test", [200]);
        traffic(&fleet, &layer, 200, ms(100)).await;
        assert!(fleet.seen("host.test").len() >= 99);
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_whose_answers_vary_widely_keeps_its_traffic() {
    let mut rng = fastrand::Rng::with_seed(1);
    let steps: Vec<_> = (0..2000)
        .map(|_| status(200).after(ms((300.0 * (rng.f64() * 4.6).exp()) as u64)))
        .collect();
    let fleet = Fleet::default().with("host.test", steps);
    traffic(&fleet, &routed(exact(), fallbacks(&["a"])), 2000, secs(2)).await;
    assert!(fleet.seen("a").len() <= 10, "{}", fleet.seen("a").len());
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_sends_first_attempts_elsewhere_only_under_a_cooldown() {
    for (cooldown, sent) in [(false, 190), (true, 1)] {
        let fleet = Fleet::default().with("host.test", [status(429).header("retry-after", "20")]);
        let layer = routed(exact().cooldown(cooldown), fallbacks(&["a"]));
        traffic(&fleet, &layer, 190, ms(100)).await;
        assert_eq!(fleet.counts(["host.test", "a"]), [sent, 190]);
    }
}

#[tokio::test(start_paused = true)]
async fn one_bad_request_or_one_tenants_limit_moves_nobody_else() {
    let (fleet, layer) = (
        Fleet::default().with("host.test", [500]).with("a", [500]),
        routed(exact(), fallbacks(&["a"])),
    );
    fleet.send(&layer, get()).await;
    fleet.set("host.test", [429]);
    for _ in 0..5 {
        let mut request = post();
        request
            .extensions_mut()
            .insert(Override::new().budget_key("tenant"));
        fleet.send(&layer, request).await;
    }
    fleet.set("host.test", [200]);
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test");
}

#[tokio::test(start_paused = true)]
async fn after_all_replicas_were_down_nothing_is_lost_and_all_share_the_load_again() {
    let hosts = ["a", "b", "c"];
    for back in [&hosts[..], &hosts[2..]] {
        let (fleet, layer) = (
            Fleet::default(),
            routed(Policy::builder(), replicas(&hosts)),
        );
        hosts
            .iter()
            .for_each(|host| fleet.set(host, [Step::refuse()]));
        let mut sent = traffic(&fleet, &layer, 2000, ms(5)).await;
        let attempts: usize = fleet.counts(hosts).iter().sum();
        back.iter()
            .for_each(|host| fleet.set(host, [status(200).after(ms(10))]));
        sent.extend(traffic(&fleet, &layer, 200, ms(5)).await);
        assert!(
            back.iter().all(|host| fleet.seen(host).len() > 50),
            "{:?}",
            fleet.counts(hosts)
        );
        assert_eq!(failures(sent).await, 0);
        assert!(attempts < 2040, "{attempts}");
    }
}

#[tokio::test(start_paused = true)]
async fn of_a_hundred_replicas_the_few_that_work_are_found() {
    let names: Vec<_> = (0..100).map(|n| format!("r{n}")).collect();
    let hosts: Vec<_> = names.iter().map(String::as_str).collect();
    let fleet = hosts[3..].iter().fold(Fleet::default(), |fleet, host| {
        fleet.with(host, [Step::refuse()])
    });
    let layer = routed(Policy::builder(), replicas(&hosts));
    traffic(&fleet, &layer, 500, ms(1)).await;
    assert_eq!(
        failures(traffic(&fleet, &layer, 20_000, ms(1)).await).await,
        0
    );
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_the_health_of_the_endpoints_that_stay() {
    let (fleet, layer) = (
        Fleet::default().with("a", [503]),
        routed(exact(), replicas(&["a"]).and_fallbacks(["http://b"])),
    );
    traffic(&fleet, &layer, 5, ms(10)).await;
    layer
        .handle()
        .replace(routes(exact(), replicas(&["c", "a"])));
    traffic(&fleet, &layer, 50, ms(10)).await;
    assert_eq!(fleet.counts(["a", "b", "c"]), [3, 5, 50]);
}

#[tokio::test(start_paused = true)]
async fn a_few_quick_errors_among_slow_answers_move_no_first_attempts() {
    for (gap, latency) in [(50, 10_000), (2, 800)] {
        let mut rng = fastrand::Rng::with_seed(1);
        let step = |_| {
            if rng.f64() < 0.01 {
                status(503)
            } else {
                status(200).after(ms(latency))
            }
        };
        let fleet = Fleet::default().with("host.test", Vec::from_iter((0..10_000).map(step)));
        traffic(&fleet, &routed(exact(), fallbacks(&["a"])), 10_000, ms(gap)).await;
        assert!(
            fleet.seen("host.test").len() > 9700,
            "{:?}",
            fleet.counts(["host.test", "a"])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn rare_requests_are_not_all_spent_on_probes_that_lose_them() {
    for bad in [status(503), Step::hang()] {
        let (fleet, layer) = (
            Fleet::default().with("a", [bad]),
            routed(exact(), replicas(&["a", "b"])),
        );
        for _ in 0..400 {
            tokio::spawn(fleet.send(&layer, post()));
            sleep(secs(60)).await;
        }
        assert!(
            (2..=22).contains(&fleet.seen("a").len()),
            "{}",
            fleet.seen("a").len()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_replica_that_fails_fast_is_avoided() {
    let fleet = Fleet::default()
        .with("a", [status(200).header("grpc-status", "13")])
        .with("b", [status(200).after(ms(50))]);
    let layer = routed(exact(), replicas(&["a", "b"]));
    for _ in 0..200 {
        fleet
            .send(
                &layer,
                with_header(post(), "content-type", "application/grpc"),
            )
            .await;
    }
    assert!(fleet.seen("a").len() <= 6, "{}", fleet.seen("a").len());
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_bodies_break_or_stall_gets_little() {
    let (file, chunked) = (Step::file("text"), status(200).body("text"));
    for (bad, good) in [
        (file.clone().stall_after(2), file),
        (chunked.clone().break_after(2), chunked),
    ] {
        let fleet = Fleet::default()
            .with("a", [bad])
            .with("b", [good.after(ms(20))]);
        let mut client = routed(exact().idle_timeout(secs(1)), replicas(&["a", "b"]))
            .resuming()
            .layer(fleet.client());
        for _ in 0..500 {
            read_all(client.call(get()).await.unwrap().body_mut()).await;
        }
        assert!(fleet.seen("a").len() <= 25, "{}", fleet.seen("a").len());
    }
}

#[tokio::test(start_paused = true)]
async fn slow_uploads_and_a_few_callers_that_gave_up_are_no_hang_but_many_are() {
    let (fleet, layer) = (Fleet::default(), routed(exact(), fallbacks(&["a"])));
    let give_up = async |count| {
        fleet.set("host.test", [Step::hang()]);
        for _ in 0..count {
            let _ = tokio::time::timeout(ms(300), fleet.send(&layer, get())).await;
        }
    };
    traffic(&fleet, &layer, 10, ms(10)).await;
    let uploads =
        [pipe(), pipe()].map(|(feed, body)| (feed, tokio::spawn(fleet.send(&layer, put(body)))));
    give_up(2).await;
    sleep(secs(600)).await;
    fleet.set("host.test", [200]);
    traffic(&fleet, &layer, 50, ms(0)).await;
    assert_eq!(fleet.counts(["host.test", "a"]), [50, 0]);
    drop(uploads);
    give_up(20).await;
    assert!(fleet.seen("a").len() >= 10);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_is_asked_however_many_replicas_are_dead() {
    let hosts = ["a", "b", "c", "d", "e", "f", "g"];
    let fleet = hosts.iter().fold(Fleet::default(), |fleet, host| {
        fleet.with(host, [Step::refuse()])
    });
    let layer = routed(
        Policy::builder(),
        replicas(&hosts).and_fallbacks(["http://spare"]),
    );
    assert_eq!(failures(traffic(&fleet, &layer, 100, ms(5)).await).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_fails_briefly_still_comes_before_a_primary_that_hangs() {
    let (fleet, layer) = (
        Fleet::default(),
        routed(exact().max_attempts(1), fallbacks(&["a"])),
    );
    traffic(&fleet, &layer, 10, ms(100)).await;
    fleet.set("host.test", [Step::hang()]);
    traffic(&fleet, &layer, 50, ms(100)).await;
    fleet.set("host.test", [Step::hang()]);
    fleet.set("a", [500, 500, 200]);
    traffic(&fleet, &layer, 100, ms(100)).await;
    assert!(
        fleet.seen("host.test").len() <= 2,
        "{}",
        fleet.seen("host.test").len()
    );
}
