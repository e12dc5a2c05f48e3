//! Closures with their own error types, borrows and settings, and waits that a classifier asks for.

use std::io;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_reprise::{
    BoxError, Budget, Decision, Hedge, Override, Policy, RetryLayer, StopReason, Verdict,
};

use crate::support::rig::*;

/// Neither an `Error` nor `Clone`.
#[derive(Debug, PartialEq)]
enum DbError {
    Busy(Duration),
    NoSuchTable,
}

struct Connection(Vec<Result<u32, DbError>>);

impl Connection {
    async fn query(&mut self, _text: &str) -> Result<u32, DbError> {
        sleep(ms(10)).await;
        match self.0.pop() {
            Some(result) => result,
            None => std::future::pending().await,
        }
    }
}

fn judge<T>(result: &Result<T, DbError>) -> Verdict {
    match result {
        Ok(_) => Verdict::Success,
        Err(DbError::Busy(wait)) => Verdict::NotApplied.after(*wait),
        Err(DbError::NoSuchTable) => Verdict::Permanent,
    }
}

#[tokio::test(start_paused = true)]
async fn work_borrows_a_connection_across_attempts_in_a_spawned_task() {
    let task = async {
        let (retry, text) = (layer(exact()), String::from("select"));
        let mut connection = Connection(vec![Ok(1), Ok(7), Err(DbError::Busy(secs(2)))]);
        let first = retry
            .run_typed(
                &mut connection,
                async |mut connection| connection.query(&text).await,
                judge,
            )
            .await;
        (first.unwrap(), connection.query("again").await)
    };
    let began = Instant::now();
    assert_eq!(
        (tokio::spawn(task).await.unwrap(), began.elapsed()),
        ((7, Ok(1)), ms(2030))
    );
}

#[tokio::test(start_paused = true)]
async fn the_error_comes_back_with_its_own_type_and_no_advice_that_cannot_apply() {
    for (error, expected, message) in [
        (
            DbError::NoSuchTable,
            DbError::NoSuchTable,
            "failed after 1 attempt (other): another try would not fix this failure",
        ),
        (
            DbError::Busy(secs(60)),
            DbError::Busy(secs(60)),
            "(the server asked for 60s)",
        ),
    ] {
        let mut connection = Connection(vec![Err(error)]);
        let failed = layer(exact())
            .run_typed(
                &mut connection,
                async |mut connection| connection.query("").await,
                judge,
            )
            .await
            .unwrap_err();
        assert!(failed.to_string().ends_with(message), "{failed}");
        assert_eq!(failed.into_error(), Some(expected));
    }

    let failing = service_fn(|()| async move { Err::<(), _>(io::Error::other("mine")) });
    let plain = RetryLayer::plain(Policy::never(), |_: &io::Result<()>| Verdict::Transient);
    let error = plain.layer(failing).oneshot(()).await.unwrap_err();
    let (own, report) = error
        .downcast::<std::fmt::Error>()
        .unwrap_err()
        .downcast::<io::Error>()
        .unwrap();
    assert_eq!((own.to_string(), report.attempts()), ("mine".into(), 1));
}

#[tokio::test(start_paused = true)]
async fn borrowed_work_that_times_out_is_dropped_before_it_runs_again_and_is_never_hedged() {
    let policy = || exact().attempt_timeout(secs(1)).hedge(Hedge::After(ms(1)));
    for (policy, reason, attempts) in [
        (policy(), StopReason::Unsafe, 1),
        (policy().idempotent(true), StopReason::AttemptsUsed, 5),
    ] {
        let (mut connection, mut calls) = (Connection(Vec::new()), 0);
        let work = async |mut lent: tower_reprise::Lent<(&mut Connection, &mut u32)>| {
            *lent.1 += 1;
            lent.0.query("").await
        };
        let failed = layer(policy)
            .run_typed((&mut connection, &mut calls), work, judge)
            .await
            .unwrap_err();
        assert_eq!(
            (
                failed.report().stop_reason(),
                failed.report().attempts(),
                calls
            ),
            (reason, attempts, attempts)
        );
        assert_eq!(failed.error(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn one_budget_serves_results_of_different_types() {
    let budget = Budget::default()
        .tokens(3)
        .per_second(0.0)
        .patience(secs(0));
    let retry = layer(exact().max_attempts(3).budget(budget).ride_out(secs(0)));
    let numbers = retry
        .run_typed((), async |_| Err::<u32, _>(DbError::Busy(ms(1))), judge)
        .await;
    let text = retry.with_classifier(|_: &io::Result<String>| Verdict::Transient);
    let text = text
        .layer(service_fn(
            |()| async move { Err(io::Error::other("busy")) },
        ))
        .oneshot(())
        .await;
    assert_eq!(
        (
            numbers.unwrap_err().report().attempts(),
            text.unwrap_err().report().attempts()
        ),
        (3, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_closure_takes_an_override() {
    let retry = layer(exact().budget(None));
    let attempts = async |own| {
        let work = || async { Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionReset)) };
        retry
            .with_override(own)
            .run(work)
            .await
            .unwrap_err()
            .report()
            .attempts()
    };
    let safe = || Override::new().idempotent(true);
    assert_eq!(attempts(Override::new()).await, 1);
    assert_eq!(attempts(safe()).await, 5);
    assert_eq!(attempts(safe().deadline(ms(500))).await, 2);
    assert_eq!(
        attempts(safe().policy(exact().max_attempts(3).build().unwrap())).await,
        3
    );
    assert_eq!(attempts(safe().until(Instant::now())).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_classifiers_wait_acts_as_a_hint_does() {
    let by_body = exact().classify_body(100, |_, _, body| {
        let millis = std::str::from_utf8(body).ok()?.parse().ok()?;
        Some(Verdict::NotApplied.after(ms(millis)))
    });
    let by_status = exact().classify_response(|status, _| {
        (status == 403).then_some(Verdict::Transient.after(secs(3)))
    });
    let by_error = exact().classify_error(|_| Some(Verdict::Transient.after(secs(4))));
    for (policy, step, request, times) in [
        (
            by_body.clone(),
            status(200).body("1500"),
            post(),
            &[0, 1500][..],
        ),
        (by_body.clone(), status(200).body("1"), post(), &[0, 200]),
        (
            by_body.clone(),
            status(429).header("retry-after", "2").body("1500"),
            post(),
            &[0, 2000],
        ),
        (by_body, status(200).body("60000"), post(), &[0]),
        (by_status.clone(), status(403), get(), &[0, 3000]),
        (by_status, status(403), post(), &[0]),
        (
            by_error,
            tower_reprise::testing::Step::refuse(),
            get(),
            &[0, 4000],
        ),
    ] {
        let (_, report, script) = play(policy, [step, status(200)], request).await;
        assert_eq!(
            script.times(),
            Vec::from_iter(times.iter().copied().map(ms))
        );
        assert!(
            report.hint().is_some()
                && matches!(
                    report.history()[0].verdict,
                    Some(Verdict::Transient | Verdict::NotApplied)
                )
        );
    }
    let decision =
        exact()
            .build()
            .unwrap()
            .decide(1, Verdict::Transient.after(secs(5)), secs(0), 1.0);
    assert_eq!(
        (decision, Verdict::Success.after(secs(1))),
        (Decision::Retry(secs(5)), Verdict::Success)
    );
}

#[tokio::test(start_paused = true)]
async fn a_status_error_from_reqwest_keeps_the_hints() {
    use tower_reprise::ResponseExt;
    for (status, name, value, delays, reason) in [
        (
            429,
            "retry-after",
            "7",
            vec![secs(7)],
            StopReason::AttemptsUsed,
        ),
        (
            503,
            "x-should-retry",
            "false",
            vec![],
            StopReason::ServerRefused,
        ),
        (404, "retry-after", "7", vec![], StopReason::Permanent),
    ] {
        let work = || async {
            let response = http::Response::builder()
                .status(status)
                .header(name, value)
                .body("")?;
            Ok::<_, BoxError>(reqwest::Response::from(response).check_status()?)
        };
        let error = layer(exact().max_attempts(2))
            .run_idempotent(work)
            .await
            .unwrap_err();
        assert_eq!(
            (error.report().delays(), error.report().stop_reason()),
            (delays, reason)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_outer_layer_can_opt_out_of_the_inner_ones_decision() {
    for (decides, sends) in [(true, 2), (false, 6)] {
        let (inner, script) = (layer(exact().max_attempts(2).budget(None)), script([503]));
        let outer = layer(exact().max_attempts(3).inner_layer_decides(decides));
        outer
            .layer(inner.layer(script.clone()))
            .oneshot(get())
            .await
            .unwrap();
        assert_eq!(script.seen().len(), sends);
    }
}

#[tokio::test(start_paused = true)]
async fn endless_retries_keep_a_bounded_history_and_true_totals() {
    let (retry, mut left) = (
        layer(
            exact()
                .max_attempts(u32::MAX)
                .constant(secs(1))
                .deadline(None),
        ),
        5000,
    );
    let work = || {
        left -= 1;
        std::future::ready(if left == 0 { Ok(()) } else { Err("again") })
    };
    let (began, (_, report)) = (
        Instant::now(),
        retry.run_idempotent(work).with_report().await,
    );
    assert_eq!(
        (report.attempts(), report.total_wait()),
        (5000, began.elapsed())
    );
    let numbers = Vec::from_iter(report.history().iter().map(|attempt| attempt.number));
    assert!(numbers.len() <= 1000 && numbers[499] == 500 && numbers[numbers.len() - 250] == 4751);
    assert_eq!(report.decisive().unwrap().number, 5000);
}

#[tokio::test(start_paused = true)]
async fn the_hook_of_a_policy_for_http_does_not_stop_typed_work() {
    let retry = layer(exact().before_retry(async |_, _| Err("only for HTTP".into())));
    let mut connection = Connection(vec![Ok(7), Err(DbError::Busy(ms(1)))]);
    let result = retry.run_typed(
        &mut connection,
        async |mut connection| connection.query("").await,
        judge,
    );
    assert_eq!(result.await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_starts_over_still_obeys_the_hint_that_ended_its_call() {
    let (inner, script) = (layer(exact()), script([429]));
    let calls = inner.with_classifier(|_: &Result<_, BoxError>| Verdict::Transient.after(secs(60)));
    let job = layer(
        exact()
            .max_attempts(2)
            .deadline(secs(600))
            .inner_layer_decides(false),
    );
    let work = || {
        calls.run(|| async {
            tower::Service::call(&mut script.clone(), get())
                .await
                .and(Err::<(), _>("busy".into()))
        })
    };
    job.run_idempotent(work).await.unwrap_err();
    assert_eq!(script.times(), [0, 60].map(secs));
}

#[tokio::test(start_paused = true)]
async fn an_error_that_is_called_a_success_comes_back_with_its_one_attempt() {
    let work = async |_| Err::<u32, _>(DbError::NoSuchTable);
    let failed = layer(exact())
        .run_typed((), work, |_| Verdict::Success)
        .await
        .unwrap_err();
    assert_eq!(
        (failed.report().attempts(), failed.report().stop_reason()),
        (1, StopReason::Succeeded)
    );
    assert_eq!(failed.into_error(), Some(DbError::NoSuchTable));
}

#[test]
fn the_error_of_a_status_does_not_show_the_url() {
    use reqwest::ResponseBuilderExt;
    use tower_reprise::ResponseExt;

    let response = http::Response::builder()
        .status(404)
        .url("http://a/?token=SECRET".parse().unwrap());
    let error = reqwest::Response::from(response.body("").unwrap())
        .check_status()
        .unwrap_err();
    assert_eq!(
        format!("{error:?}"),
        "StatusError { status: 404, hint: None, .. }"
    );
}
