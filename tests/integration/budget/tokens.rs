use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_reprise::testing::Step;
use tower_reprise::{Budget, Override, PolicyBuilder, RetryLayer, StopReason};

use crate::support::rig::*;

/// A budget that only answers refill, and that nobody waits for.
pub fn still(tokens: u32) -> Budget {
    Budget::default()
        .tokens(tokens)
        .per_second(0.0)
        .patience(Duration::ZERO)
}

/// A bucket that gains a token each second, and is waited for for 5 s.
fn small(tokens: u32) -> Budget {
    still(tokens).per_second(1.0).patience(secs(5))
}

/// Only the bucket limits these retries: they do not wait for an answer.
fn by_tokens(budget: Budget) -> PolicyBuilder {
    exact().budget(budget).ride_out(Duration::ZERO)
}

fn greedy(budget: Budget) -> PolicyBuilder {
    by_tokens(budget).constant(ms(1)).max_attempts(10_000)
}

/// Spends what `uri`'s bucket holds on failed retries, and counts them.
async fn spend(layer: &RetryLayer, uri: &str) -> u32 {
    send(layer, &script([503]), request("GET", uri, ""))
        .await
        .1
        .attempts()
        - 1
}

const HOST: &str = "http://host.test/";

#[tokio::test(start_paused = true)]
async fn a_ratio_of_six_tenths_gives_sixty_retries_for_a_hundred_answers() {
    for answer in [200, 404] {
        let layer = layer(greedy(still(100).per_answer(0.6)));
        assert_eq!(spend(&layer, HOST).await, 100);
        for _ in 0..100 {
            send(&layer, &script([answer]), get()).await.0.unwrap();
        }
        assert_eq!(spend(&layer, HOST).await, 60);
    }
}

#[tokio::test(start_paused = true)]
async fn failures_earn_nothing_and_the_bucket_holds_no_more_than_its_size() {
    let layer = layer(greedy(still(3).per_answer(1.0).per_second(1.0)));
    assert_eq!(spend(&layer, HOST).await, 3);
    let refusal = status(503).header("x-should-retry", "false");
    for step in [refusal, status(503), Step::error(std::io::ErrorKind::Other)] {
        drop(send(&layer, &script([step]), post()).await);
    }
    assert_eq!(spend(&layer, HOST).await, 0);
    sleep(secs(2)).await;
    assert_eq!(spend(&layer, HOST).await, 2);
    sleep(secs(60)).await;
    assert_eq!(spend(&layer, HOST).await, 3);
}

#[tokio::test(start_paused = true)]
async fn retries_that_work_are_free() {
    let layer = layer(greedy(still(1).per_answer(0.0)));
    for answer in [200, 404, 200] {
        assert_eq!(
            send(&layer, &script([503, answer]), get())
                .await
                .1
                .attempts(),
            2
        );
    }
    assert_eq!(spend(&layer, HOST).await, 1);
}

#[tokio::test(start_paused = true)]
async fn each_origin_has_a_bucket_that_clones_share() {
    let layer = layer(greedy(still(2)));
    for (uri, retries) in [
        (HOST, 2),
        ("http://HOST.Test:80/other", 0),
        ("https://host.test/", 2),
        ("https://host.test:443/", 0),
        ("http://host.test:8080/", 2),
        ("http://host.test:8081/", 2),
        ("http://most.test:8081/", 2),
        ("http://ab/", 2),
        ("http://AB/", 0),
        ("http://ba/", 2),
        ("/no-authority", 2),
        ("/none-either", 0),
    ] {
        assert_eq!(spend(&layer.clone(), uri).await, retries, "{uri}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dry_bucket_is_waited_for_and_then_a_first_retry_waits_half_a_second() {
    let layer = layer(by_tokens(small(1).per_second(0.0)));
    let start = Instant::now();
    let (outcome, report) = send(&layer, &script([503]), get()).await;
    assert_eq!(
        (report.delays(), start.elapsed()),
        (vec![ms(200), secs(5)], ms(5200))
    );
    assert_eq!(
        (outcome.unwrap().status().as_u16(), report.stop_reason()),
        (503, StopReason::BudgetEmpty)
    );

    let (_, report) = send(&layer, &script([503]), get()).await;
    assert_eq!(
        (report.total_wait(), report.stop_reason()),
        (ms(500), StopReason::BudgetEmpty)
    );
}

#[tokio::test(start_paused = true)]
async fn the_dry_spell_ends_when_the_bucket_is_half_full() {
    for (answers, waits) in [(1, false), (2, true)] {
        let budget = still(4).per_answer(1.0).patience(secs(5));
        let layer = layer(greedy(budget));
        spend(&layer, HOST).await;
        for _ in 0..answers {
            send(&layer, &script([200]), get()).await.0.unwrap();
        }
        let (_, report) = send(&layer, &script([503]), get()).await;
        assert_eq!(
            (report.attempts() - 1, report.total_wait() > secs(5)),
            (answers, waits)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_are_admitted_in_order_by_time_and_then_by_each_success() {
    let layer = layer(by_tokens(small(1).per_answer(0.0)).constant(ms(100)));
    let slow = status(200).after(ms(10));
    let first = [status(503), status(503), slow.clone()];
    let scripts = [&first[..], &first[1..], &first[1..]].map(|steps| script(steps.to_vec()));
    join_all(scripts.iter().map(|script| send(&layer, script, get()))).await;
    let times = scripts.map(|script| *script.times().last().unwrap());
    assert_eq!(times, [1120, 1100, 1110].map(ms));
}

#[tokio::test(start_paused = true)]
async fn an_invited_retry_waits_for_its_token_until_the_deadline() {
    for (per_second, deadline, attempts, end) in [
        (0.1, Some(secs(30)), 3, 11),
        (0.1, None, 3, 11),
        (0.0, Some(secs(30)), 2, 30),
        // No token would ever come, and no deadline.
        (0.0, None, 2, 6),
    ] {
        let budget = small(1).per_second(per_second);
        let hinted = || status(503).header("retry-after", "1");
        let start = Instant::now();
        let policy = by_tokens(budget).deadline(deadline);
        let (outcome, report, _) = play(policy, [hinted(), hinted(), status(200)], get()).await;
        assert_eq!(
            (report.attempts(), start.elapsed().as_secs()),
            (attempts, end)
        );
        assert_eq!(
            report.stop_reason() == StopReason::BudgetEmpty,
            outcome.unwrap().status() == 503
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_so_many_wait() {
    let budget = Budget::default().tokens(1).per_second(0.0).max_waiters(3);
    let (layer, script) = (layer(exact().max_attempts(2).budget(budget)), script([503]));
    let reports = join_all((0..9).map(|_| send(&layer, &script, get()))).await;
    assert_eq!(
        reports
            .iter()
            .filter(|(_, report)| report.total_wait() > secs(5))
            .count(),
        3
    );
}

#[tokio::test(start_paused = true)]
async fn cancelling_returns_a_token_only_if_its_attempt_had_not_started() {
    let budget = || greedy(still(3));
    let hangs_first = std::sync::atomic::AtomicBool::new(true);
    let in_hook = budget().before_retry(move |head, _| {
        let hangs = hangs_first.swap(false, std::sync::atomic::Ordering::SeqCst);
        async move {
            if hangs {
                std::future::pending().await
            } else {
                Ok(head)
            }
        }
    });
    for (policy, left) in [(in_hook, 3), (budget(), 2)] {
        let layer = layer(policy);
        let sent = send(&layer, &script([status(503), Step::hang()]), get());
        tokio::time::timeout(secs(1), sent).await.unwrap_err();
        assert_eq!(spend(&layer, HOST).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_leaves_the_watch_to_the_next() {
    let layer = layer(by_tokens(small(1)).constant(ms(100)));
    let cancelled = tokio::spawn(send(&layer, &script([503]), get()));
    sleep(ms(300)).await;
    let script = script([503, 200]);
    let next = tokio::spawn(send(&layer, &script, get()));
    sleep(ms(300)).await;
    cancelled.abort();
    next.await.unwrap().0.unwrap();
    assert_eq!(script.times(), [0, 800].map(ms));
}

#[tokio::test(start_paused = true)]
async fn other_settings_have_a_bucket_of_their_own() {
    let layer = layer(greedy(still(2)));
    for (budget, retries) in [
        (still(50), 50),
        (still(50), 0),
        (still(50).per_answer(0.3), 50),
    ] {
        let mut bulk = get();
        let policy = greedy(budget).build().unwrap();
        bulk.extensions_mut().insert(Override::new().policy(policy));
        assert_eq!(
            send(&layer, &script([503]), bulk).await.1.attempts() - 1,
            retries
        );
    }
    assert_eq!(spend(&layer, HOST).await, 2);
}

/// One failed retry at each of these hosts.
async fn flood(layer: &RetryLayer, hosts: std::ops::Range<u32>) {
    for host in hosts {
        assert_eq!(spend(layer, &format!("http://{host}.test/")).await, 1);
    }
}

fn once(budget: Budget) -> PolicyBuilder {
    by_tokens(budget)
        .base(Duration::ZERO)
        .max_attempts(2)
        .deadline(None)
}

async fn tokens_left(layer: &RetryLayer, uri: &str) -> u32 {
    let mut left = 0;
    while spend(layer, uri).await == 1 {
        left += 1;
    }
    left
}

#[tokio::test(start_paused = true)]
async fn a_full_ledger_forgets_a_quarter_and_keeps_those_that_are_busy_dry_or_waited_for() {
    let layer = layer(once(still(3).per_answer(0.0).max_waiters(0)));
    let uris = |kind: &'static str| (0..30).map(move |n| format!("http://{kind}-{n}.test/"));
    let mut waiters = Vec::new();
    for ((busy, dry), waited) in uris("busy").zip(uris("dry")).zip(uris("waited")) {
        assert_eq!(
            (spend(&layer, &busy).await, tokens_left(&layer, &dry).await),
            (1, 3)
        );
        for _ in 0..2 {
            let mut request = request("GET", &waited, "");
            let patient = once(still(1).patience(secs(9))).build().unwrap();
            request
                .extensions_mut()
                .insert(Override::new().policy(patient));
            waiters.push(tokio::spawn(send(&layer, &script([503]), request)));
        }
    }

    flood(&layer, 0..8000).await;
    sleep(ms(1)).await;
    for busy in uris("busy") {
        send(&layer, &script([200]), request("GET", &busy, ""))
            .await
            .0
            .unwrap();
    }
    flood(&layer, 8000..8200).await;
    for (busy, dry) in uris("busy").zip(uris("dry")) {
        assert_eq!(
            (
                tokens_left(&layer, &busy).await,
                tokens_left(&layer, &dry).await
            ),
            (2, 0)
        );
    }
    let mut forgotten = 0;
    for host in 0..400 {
        forgotten += tokens_left(&layer, &format!("http://{host}.test/")).await - 2;
    }
    assert!((60..140).contains(&forgotten), "{forgotten}");
    let ended = join_all(waiters).await.into_iter();
    assert_eq!(
        ended
            .map(|ended| ended.unwrap().1.attempts() - 1)
            .sum::<u32>(),
        30
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_ledger_first_forgets_the_buckets_that_have_refilled() {
    let layer = layer(once(still(2).per_second(0.1).max_waiters(0)));
    flood(&layer, 0..3000).await;
    // These have been used more than the later ones.
    flood(&layer, 0..3000).await;
    sleep(secs(30)).await;
    flood(&layer, 3000..10_500).await;
    for host in 3000..3100 {
        assert_eq!(
            tokens_left(&layer, &format!("http://{host}.test/")).await,
            1
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_waiter_sleeps_just_until_the_next_token() {
    let clock = tower_reprise::MockClock::auto();
    let budget = Budget::default().tokens(2).per_second(0.25);
    let layer = layer(exact().constant(secs(1)).max_attempts(4).budget(budget));
    spend(&layer.with_clock(clock.clone()), HOST).await;
    assert_eq!(clock.waits(), [1, 1, 1, 2].map(secs));
}

#[tokio::test(start_paused = true)]
async fn by_default_a_dead_host_or_tenant_leaves_the_others_their_retries() {
    let layer = layer(tower_reprise::Policy::builder().ride_out(secs(0)));
    let attempts = async |uri, key: Option<&str>| {
        let mut request = request("GET", uri, "");
        key.map(|key| {
            request
                .extensions_mut()
                .insert(Override::new().budget_key(key))
        });
        send(&layer, &script([500]), request).await.1.attempts()
    };
    for (uri, key) in [
        (HOST, None),
        ("http://other.test/", None),
        (HOST, Some("a")),
        (HOST, Some("b")),
    ] {
        assert_eq!(attempts(uri, key).await, 5, "{uri} {key:?}");
        assert_eq!(attempts(uri, key).await, 2, "{uri} {key:?}");
        assert_eq!(attempts(uri, key).await, 1, "{uri} {key:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cooldown_is_for_one_budget_key_and_reaches_a_retry_that_waits_for_a_token() {
    let layer = layer(by_tokens(small(1)).max_attempts(2).cooldown(true));
    spend(&layer, HOST).await;
    let (waits, cools) = (script([503, 200]), status(429).header("retry-after", "20"));
    let cools = script([cools.after(ms(300))]);
    let other_tenant = async {
        sleep(secs(1)).await;
        let mut request = get();
        request
            .extensions_mut()
            .insert(Override::new().budget_key(7));
        send(&layer, &script([200]), request).await.1.total_wait()
    };
    let ended = tokio::join!(
        send(&layer, &waits, get()),
        send(&layer, &cools, post()),
        other_tenant
    );
    assert_eq!((waits.times(), ended.2), (vec![ms(0), ms(20_300)], ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_cancelled_just_after_its_turn_came_gives_its_token_back() {
    let budget = Budget::default().tokens(1).per_second(0.0).per_answer(0.0);
    let layer = layer(exact().max_attempts(2).budget(budget));
    let holder = tokio::spawn(send(
        &layer,
        &script([status(500), status(200).after(ms(50))]),
        get(),
    ));
    tokio::time::sleep(ms(10)).await;
    let mut waiter = Box::pin(send(&layer, &script([500, 200]), get()));
    assert!(tokio::time::timeout(ms(220), &mut waiter).await.is_err());
    // The holder's success hands the token to the waiter, which is never polled again.
    assert_eq!(holder.await.unwrap().1.attempts(), 2);
    drop(waiter);
    assert_eq!(
        send(&layer, &script([500, 200]), get()).await.1.delays(),
        [ms(200)]
    );
}

#[tokio::test(start_paused = true)]
async fn the_failures_of_requests_with_no_budget_hold_nobody_else_back() {
    let layer = layer(exact());
    send(&layer, &script([503, 200]), get()).await.0.unwrap();
    let unbudgeted =
        layer.with_override(Override::new().policy(exact().budget(None).build().unwrap()));
    for _ in 0..3 {
        send(&unbudgeted, &script([503]), get()).await.0.unwrap();
    }
    let report = send(&layer, &script([503, 503, 200]), get()).await.1;
    assert_eq!(report.delays(), [200, 400].map(ms));
}

#[tokio::test(start_paused = true)]
async fn later_retries_leave_the_last_token_to_a_first_retry() {
    let layer = layer(exact().max_attempts(20).constant(ms(10)).ride_out(secs(0)));
    let bad_url = script([500]);
    let both = [get(), get()].map(|request| send(&layer, &bad_url, request));
    futures_util::future::join_all(both).await;
    // Two first attempts, and retries for four of the five tokens.
    assert_eq!(bad_url.seen().len(), 6);
    assert_eq!(
        send(&layer, &script([500, 200]), get()).await.1.delays(),
        [ms(10)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_only_as_slow_as_the_failures_does_not_count_as_working() {
    let layer = layer(exact().max_attempts(2).ride_out(secs(0)));
    let slow = script([status(500).after(secs(2))]);
    futures_util::future::join_all((0..200).map(|_| send(&layer, &slow, get()))).await;
    assert_eq!(slow.seen().len(), 205);
}

#[tokio::test(start_paused = true)]
async fn the_end_of_an_outage_brings_two_tokens_unless_time_gives_none() {
    for (budget, retries) in [
        (Budget::default(), 2),
        (Budget::default().per_second(0.0), 0),
    ] {
        let layer = layer(
            exact()
                .max_attempts(2)
                .ride_out(secs(0))
                .budget(budget.patience(secs(0))),
        );
        let (down, flaky) = (script([500]), script([500]));
        for _ in 0..20 {
            send(&layer, &down, get()).await.0.unwrap();
            tokio::time::sleep(ms(50)).await;
        }
        send(&layer, &script([200]), get()).await.0.unwrap();
        futures_util::future::join_all((0..5).map(|_| send(&layer, &flaky, get()))).await;
        assert_eq!(
            [down.seen().len() - 20, flaky.seen().len() - 5],
            [5, retries]
        );
    }
}
