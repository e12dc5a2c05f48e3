//! The order in which a request tries endpoints, and when it comes back to one.

use tokio::time::sleep;
use tower::{Layer, Service};
use tower_reprise::Hedge;
use tower_reprise::testing::Step;

use crate::support::fleet::*;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn replicas_share_one_backoff_and_a_hint_binds_only_the_one_that_gave_it() {
    for (hint, expected) in [
        ("0.1", "a b 400 a 800 b 1600 a"),
        ("10", "a b 400 b 9300 a 1600 a"),
        ("60", "a b 400 b 800 b 1600 b"),
    ] {
        let hinted = status(503).header("retry-after", hint);
        let fleet = Fleet::default()
            .with("a", [hinted, status(500)])
            .with("b", [status(500).after(ms(150))]);
        let report = fleet
            .send(&in_order(exact(), replicas(&["a", "b"])), get())
            .await;
        assert_eq!(way(&report), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_last_but_one_of_four_or_more_attempts_skips_untried_replicas_for_a_fallback() {
    let hosts = ["a", "b", "c", "d", "e", "f"];
    for (attempts, expected) in [
        (3, "a b 400 c"),
        (4, "a b spare 400 c"),
        (6, "a b 400 c 800 d spare 1600 e"),
    ] {
        let fleet = Fleet::default();
        hosts
            .iter()
            .chain(&["spare"])
            .for_each(|host| fleet.set(host, [503]));
        let layer = in_order(
            exact().max_attempts(attempts),
            replicas(&hosts).and_fallbacks(["http://spare"]),
        );
        assert_eq!(way(&fleet.send(&layer, get()).await), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_the_backoff_of_a_healthy_endpoint_while_the_other_is_avoided_or_due() {
    for pause in [0, 2] {
        let fleet = Fleet::default().with("host.test", [500]);
        let layer = in_order(exact().max_attempts(3), fallbacks(&["a"]));
        for _ in 0..3 {
            assert_eq!(way(&fleet.send(&layer, get()).await), "host.test a");
        }
        fleet.set("a", [status(500).after(secs(pause))]);
        assert_eq!(way(&fleet.send(&layer, get()).await), "a 200 a 400 a");
    }
}

#[tokio::test(start_paused = true)]
async fn no_further_hedge_follows_a_firm_answer() {
    let fleet = Fleet::default()
        .with("a", [status(200).after(secs(2))])
        .with("b", [404]);
    let layer = in_order(
        exact().hedge(Hedge::After(ms(50))),
        replicas(&["a", "b", "c"]),
    );
    fleet.send(&layer, get()).await;
    assert_eq!(fleet.counts(["a", "b", "c"]), [1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn an_avoided_fallback_gets_no_probe_while_its_own_host_is_only_slow() {
    let fleet = Fleet::default()
        .with("host.test", [500, 500, 200])
        .with("a", [500]);
    let layer = in_order(exact().max_attempts(2), fallbacks(&["a"]));
    for _ in 0..2 {
        fleet.send(&layer, get()).await;
    }
    sleep(secs(20)).await;
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test");
    fleet.set("host.test", [status(200).after(secs(1))]);
    for _ in 0..20 {
        tokio::spawn(fleet.send(&layer, get()));
        sleep(ms(50)).await;
    }
    assert_eq!(fleet.counts(["host.test", "a"]), [20, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_was_slow_gets_its_share_again() {
    let fleet = Fleet::default()
        .with("a", [status(200).after(ms(500))])
        .with("b", [status(200).after(ms(10))]);
    let layer = routed(exact(), replicas(&["a", "b"]));
    for (latency, requests, share) in [(500, 100, 1..5), (10, 6000, 1..3000), (10, 200, 70..130)] {
        fleet.set("a", [status(200).after(ms(latency))]);
        for _ in 0..requests {
            fleet.send(&layer, get()).await;
        }
        assert!(
            share.contains(&fleet.seen("a").len()),
            "{}",
            fleet.seen("a").len()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_own_host_is_left_once_three_bodies_in_a_row_broke() {
    let breaks = status(200).body("text").break_after(1);
    let fleet = Fleet::default()
        .with("host.test", [breaks])
        .with("a", [Step::status(200)]);
    let mut client = in_order(exact(), fallbacks(&["a"])).layer(fleet.client());
    for _ in 0..10 {
        read_all(&mut client.call(get()).await.unwrap().into_body()).await;
    }
    assert_eq!(fleet.counts(["host.test", "a"]), [3, 7]);
}

#[tokio::test(start_paused = true)]
async fn callers_that_give_up_before_an_answer_is_due_do_not_make_a_host_look_hung() {
    let fleet = Fleet::default().with("host.test", [status(200).after(ms(100))]);
    let layer = in_order(exact(), fallbacks(&["a"]));
    fleet.send(&layer, get()).await;
    let impatient = tokio::time::timeout(ms(10), fleet.send(&layer, get()));
    let also = tokio::time::timeout(ms(10), fleet.send(&layer, get()));
    assert!(matches!(tokio::join!(impatient, also), (Err(_), Err(_))));
    sleep(secs(5)).await;
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test");
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_gives_up_early_does_not_hide_a_hang() {
    let fleet = Fleet::default().with("host.test", [status(200).after(ms(100)), Step::hang()]);
    let layer = in_order(exact(), fallbacks(&["a"]));
    fleet.send(&layer, get()).await;
    let _hung = [get(), get(), get()].map(|request| tokio::spawn(fleet.send(&layer, request)));
    assert!(
        tokio::time::timeout(ms(10), fleet.send(&layer, get()))
            .await
            .is_err()
    );
    sleep(secs(5)).await;
    let report = tokio::time::timeout(secs(1), fleet.send(&layer, get())).await;
    assert_eq!(way(&report.unwrap()), "a");
}

#[tokio::test(start_paused = true)]
async fn when_one_of_replicas_that_were_all_down_is_back_the_others_are_probed_within_a_second() {
    let (hosts, fleet) = (["a", "b", "c"], Fleet::default());
    let layer = routed(exact().max_attempts(1), replicas(&hosts));
    for (code, requests) in [(503, 100), (200, 100)] {
        hosts.iter().for_each(|host| fleet.set(host, [code]));
        for _ in 0..requests {
            fleet.send(&layer, get()).await;
            sleep(ms(10)).await;
        }
    }
    assert!(
        !fleet.counts(hosts).contains(&0),
        "{:?}",
        fleet.counts(hosts)
    );
}
