use tokio::time::Instant;
use tower::{Layer, ServiceExt};
use tower_reprise::testing::Step;
use tower_reprise::{Answer, Hedge, Override, PolicyBuilder, Role, StopReason};

use crate::budget::tokens::still;
use crate::support::rig::*;

fn hedged() -> PolicyBuilder {
    exact().hedge(Hedge::After(ms(50)))
}

fn slow(code: u16, millis: u64) -> Step {
    status(code).after(ms(millis))
}

#[tokio::test(start_paused = true)]
async fn the_first_success_wins_and_the_losers_are_dropped() {
    let start = Instant::now();
    let steps = [
        Step::hang(),
        slow(200, 70).body("second"),
        slow(200, 30).body("third"),
    ];
    let (outcome, report, script) =
        play(hedged(), steps, put(stream([data("a"), data("b")]))).await;
    assert_eq!(
        (read(outcome.unwrap()).await, start.elapsed()),
        ("second".into(), ms(120))
    );
    let history: Vec<_> = report
        .history()
        .iter()
        .map(|a| (a.role, a.answer))
        .collect();
    let lost = Answer::Unanswered;
    assert_eq!(
        history,
        [
            (Role::First, lost),
            (Role::Hedge, Answer::Status(200)),
            (Role::Hedge, lost)
        ]
    );
    assert!(report.decisive().unwrap().number == 2 && report.earlier_possibly_applied());
    assert!(
        script
            .seen()
            .iter()
            .all(|seen| seen.body == Some("ab".into()))
    );
}

#[tokio::test(start_paused = true)]
async fn a_fast_failure_never_beats_a_slow_success() {
    let roomy = tower_reprise::Budget::default().tokens(20);
    for (failure, attempts) in [
        (status(503), 5),
        (Step::refuse(), 5),
        // Neither of these leaves a further hedge any point.
        (status(404), 2),
        (status(503).header("retry-after", "9"), 2),
        (status(503).header("x-should-retry", "false"), 2),
    ] {
        let (outcome, report, _) =
            play(hedged().budget(roomy), [slow(200, 1000), failure], get()).await;
        assert_eq!(
            (outcome.unwrap().status().as_u16(), report.attempts()),
            (200, attempts)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn when_all_fail_the_most_telling_result_counts() {
    let reset = |millis| Step::error(std::io::ErrorKind::ConnectionReset).after(ms(millis));
    for (steps, code, reason) in [
        ([slow(503, 90), status(404)], 404, StopReason::Permanent),
        ([reset(90), status(503)], 503, StopReason::AttemptsUsed),
        ([slow(502, 90), status(503)], 502, StopReason::AttemptsUsed),
    ] {
        let (outcome, report, _) = play(hedged().max_attempts(2), steps, get()).await;
        assert_eq!(
            (outcome.unwrap().status().as_u16(), report.stop_reason()),
            (code, reason)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_follows_a_failed_round_obeys_its_hints_and_is_hedged_in_turn() {
    let hinted = status(503).header("retry-after", "2");
    let steps = [slow(503, 90), hinted, Step::hang(), status(200)];
    let (_, report, script) = play(hedged(), steps, get()).await;
    assert_eq!(script.times(), [0, 50, 2050, 2100].map(ms));
    assert_eq!(report.history()[2].role, Role::Retry);
}

#[tokio::test(start_paused = true)]
async fn unsafe_requests_are_not_hedged_and_no_hedge_starts_at_the_deadline() {
    for (policy, request, attempts) in [
        (hedged(), post(), 1),
        (hedged().attempt_timeout(secs(9)), post(), 1),
        (hedged().deadline(ms(100)), get(), 2),
        (hedged().max_attempts(1), get(), 1),
    ] {
        assert_eq!(
            play(policy, [slow(200, 1000)], request).await.1.attempts(),
            attempts
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_needs_a_bucket_over_half_full_and_is_never_refunded() {
    let layer = layer(hedged().max_attempts(2).budget(still(6).per_answer(0.0)));
    let mut attempts = Vec::new();
    for _ in 0..5 {
        let script = script([slow(200, 1000), status(200)]);
        attempts.push(send(&layer, &script, get()).await.1.attempts());
    }
    assert_eq!(attempts, [2, 2, 2, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_never_became_ready_holds_no_slot_through_the_backoff() {
    let script = script([slow(503, 100), status(200)]);
    let limited = tower::limit::ConcurrencyLimit::new(script.clone(), 1);
    let client = layer(hedged()).layer(limited);
    let first = tokio::spawn(client.clone().oneshot(get()));
    tokio::time::sleep(ms(150)).await;
    client.oneshot(get()).await.unwrap();
    first.await.unwrap().unwrap();
    assert_eq!(script.times(), [0, 150, 300].map(ms));
}

#[tokio::test(start_paused = true)]
async fn a_percentile_is_learned_first_on_a_route_or_in_an_override() {
    let hedged = || exact().hedge(Hedge::Percentile(90.0));
    for (route, overrides_all) in [(hedged(), false), (exact(), true)] {
        let layer = layer(route);
        let request = |overridden: bool| {
            let (mut request, own) = (get(), Override::new().policy(hedged().build().unwrap()));
            overridden.then(|| request.extensions_mut().insert(own));
            request
        };
        for millis in [1000].into_iter().chain([10; 31]) {
            let sent = send(&layer, &script([slow(200, millis)]), request(overrides_all));
            assert_eq!(sent.await.1.attempts(), 1);
        }
        let script = script([Step::hang(), status(200)]);
        send(&layer, &script, request(true)).await.0.unwrap();
        assert_eq!(script.times(), [0, 11].map(ms));
    }
}

#[tokio::test(start_paused = true)]
async fn a_percentile_rises_with_the_successes_that_were_hedged_and_ignores_failures() {
    let layer = layer(
        exact()
            .hedge(Hedge::Percentile(50.0))
            .max_attempts(2)
            .budget(None),
    );
    let mut attempts = Vec::new();
    for (count, step) in [
        (32, slow(200, 10)),
        (200, status(404)),
        (65, slow(200, 100)),
    ] {
        for _ in 0..count {
            attempts.push(
                send(&layer, &script([step.clone()]), get())
                    .await
                    .1
                    .attempts(),
            );
        }
    }
    assert_eq!((attempts[232], attempts[296]), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_firm_answer_stays_whole_while_another_attempt_runs() {
    let page = noise(200_000, 0);
    let steps = [slow(503, 5000), status(404).body(page.clone())];
    let (outcome, ..) = play(hedged(), steps, get()).await;
    assert_eq!(read(outcome.unwrap()).await, page);
}

#[tokio::test(start_paused = true)]
async fn answers_add_to_the_tokens_that_time_gave_before_them() {
    let layer = layer(
        exact()
            .max_attempts(2)
            .hedge(Hedge::After(ms(50)))
            .budget(tower_reprise::Budget::default().per_second(0.5)),
    );
    let hedges_of = async |requests| {
        let slow = script([status(200).after(ms(100))]);
        futures_util::future::join_all((0..requests).map(|_| send(&layer, &slow, get()))).await;
        slow.seen().len() - requests
    };
    assert_eq!(hedges_of(3).await, 3);
    tokio::time::sleep(secs(10)).await;
    for _ in 0..15 {
        send(&layer, &script([200]), get()).await.0.unwrap();
    }
    // Time has refilled 5 tokens and the answers have added 3. A hedge needs more than 2.5.
    assert_eq!(hedges_of(20).await, 6);
}

#[tokio::test(start_paused = true)]
async fn of_the_hints_in_one_round_the_strictest_holds() {
    let hint = |seconds| status(503).header("retry-after", seconds);
    let refusal = status(503).header("x-should-retry", "false");
    for (hedge, first, starts) in [
        (hint("9"), hint("1"), &[0, 50, 9050][..]),
        (hint("1"), hint("9"), &[0, 50, 9080]),
        (refusal, hint("1"), &[0, 50]),
    ] {
        let steps = [first.after(ms(80)), hedge, status(200)];
        let (_, _, script) = play(exact().hedge(Hedge::After(ms(50))), steps, get()).await;
        assert_eq!(
            script.times(),
            Vec::from_iter(starts.iter().copied().map(ms))
        );
    }
}
