//! Retries do not multiply.

use std::cell::Cell;

use tower::{Layer, ServiceExt};
use tower_reprise::testing::Step;
use tower_reprise::{BoxError, Policy, Reported, RetryLayer, StopReason, Verdict};

use crate::budget::tokens::still;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn of_two_stacked_layers_the_inner_one_decides() {
    let three = || exact().max_attempts(3);
    let hinted = status(429).header("retry-after", "9");
    for (inner, step, request, calls, reason) in [
        (
            three(),
            status(503),
            get as fn() -> _,
            3,
            StopReason::AttemptsUsed,
        ),
        (three(), Step::refuse(), post, 3, StopReason::AttemptsUsed),
        (three(), status(503), post, 1, StopReason::Unsafe),
        (
            three().deadline(secs(1)),
            hinted,
            get,
            1,
            StopReason::HintTooLong,
        ),
        (
            three().budget(still(1)),
            status(503),
            get,
            2,
            StopReason::BudgetEmpty,
        ),
        // An inner layer that does not retry leaves it to the outer.
        (
            exact().max_attempts(1),
            status(503),
            get,
            3,
            StopReason::AttemptsUsed,
        ),
        (
            exact().max_attempts(1),
            Step::refuse(),
            post,
            3,
            StopReason::AttemptsUsed,
        ),
    ] {
        // On another task, only the report on the result can tell the outer layer.
        for spawned in [false, true] {
            let script = script([step.clone()]);
            let inner = layer(inner.clone()).layer(script.clone());
            let inner = tower::service_fn(move |request| {
                let sent = inner.clone().oneshot(request);
                async move {
                    if spawned {
                        tokio::spawn(sent).await.unwrap()
                    } else {
                        sent.await
                    }
                }
            });
            let report = match layer(three().idempotent(true))
                .layer(inner)
                .oneshot(request())
                .await
            {
                Ok(response) => response.report(),
                Err(error) => error.report().clone(),
            };
            assert_eq!(
                (script.seen().len(), report.attempts()),
                (calls, calls as u32)
            );
            assert_eq!(report.stop_reason(), reason);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_loses_the_inner_report_still_does_not_start_over() {
    let (layer, script) = (layer(exact()), script([503]));
    let work = || async {
        let status = send(&layer, &script, get()).await.0?.status();
        Err::<(), BoxError>(format!("got {status}").into())
    };
    let (_, report) = layer.run_idempotent(work).with_report().await;
    assert_eq!(
        (script.seen().len(), report.stop_reason()),
        (5, StopReason::InnerLayer)
    );
}

#[tokio::test(start_paused = true)]
async fn stacked_plain_layers_make_the_attempts_of_one() {
    let calls = Cell::new(0);
    let inner = tower::service_fn(|()| async { Ok::<_, BoxError>(calls.replace(calls.get() + 1)) });
    let layer = || RetryLayer::plain(Policy::default(), |_: &Result<u32, _>| Verdict::Transient);
    let outer = RetryLayer::plain(Policy::default(), |_: &Result<u32, _>| Verdict::Transient);
    assert_eq!(
        outer.layer(layer().layer(inner)).oneshot(()).await.unwrap(),
        4
    );
}

#[tokio::test(start_paused = true)]
async fn the_marker_is_opt_in_for_used_up_attempts_and_never_beside_a_hint() {
    let hinted = |name| status(503).header(name, "1");
    for (marks, step, request, marked) in [
        (true, status(503), get(), true),
        (true, Step::refuse(), get(), true),
        (false, status(503), get(), false),
        (false, Step::refuse(), get(), false),
        (true, hinted("retry-after"), get(), false),
        (true, hinted("retry-after-ms"), get(), false),
        (true, status(503), post(), false),
        (true, status(404), get(), false),
    ] {
        let layer = if marks {
            layer(exact()).mark_exhausted()
        } else {
            layer(exact())
        };
        let (outcome, _) = send(&layer, &script([step]), request).await;
        let response = outcome.unwrap_or_else(Into::into);
        assert_eq!(
            response
                .headers()
                .get("x-should-retry")
                .is_some_and(|v| v == "false"),
            marked
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_outer_timeout_or_hedge_does_not_start_the_inner_retries_over() {
    let hedge = tower_reprise::Hedge::After(secs(1));
    for (outer, inner, step, calls) in [
        (exact().attempt_timeout(secs(2)), exact(), status(503), 4),
        (exact().hedge(hedge), exact(), status(503), 5),
        (
            exact().attempt_timeout(ms(2500)),
            exact().hedge(hedge),
            Step::hang(),
            3,
        ),
        // Here the inner layer has done nothing yet.
        (exact().attempt_timeout(secs(2)), exact(), Step::hang(), 5),
    ] {
        let script = script([step]);
        drop(
            layer(outer)
                .layer(layer(inner).layer(script.clone()))
                .oneshot(get())
                .await,
        );
        assert_eq!(script.seen().len(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_is_retried_after_an_inner_call_that_recovered_and_not_after_one_that_gave_up() {
    for (request, attempts) in [(get as fn() -> _, 5), (post, 1)] {
        let layer = layer(exact());
        let work = || async {
            send(&layer, &script([503, 200]), request()).await.0?;
            Err::<(), BoxError>("the next step failed".into())
        };
        assert_eq!(
            layer.run_idempotent(work).with_report().await.1.attempts(),
            attempts
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_call_that_is_over_and_did_not_give_up_leaves_the_outer_its_retries() {
    for (last, then_hangs) in [(404, false), (404, true), (200, true)] {
        let (inner, outer) = (layer(exact()), layer(exact().attempt_timeout(secs(1))));
        let work = || async {
            send(&inner, &script([503, last]), get()).await.0?;
            if then_hangs {
                std::future::pending::<()>().await;
            }
            Err::<(), BoxError>("the next step failed".into())
        };
        let (_, report) = outer.run_idempotent(work).with_report().await;
        assert_eq!(report.attempts(), 5, "{last} {then_hangs}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_permanent_failure_keeps_the_inner_layers_report() {
    let client = layer(exact()).layer(layer(exact()).layer(script([503, 404])));
    let report = client.oneshot(get()).await.unwrap().report();
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (2, StopReason::Permanent)
    );
}
