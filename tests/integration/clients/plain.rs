//! Plain services and closures.

use std::cell::Cell;
use std::io;

use tower::{Layer, Service, ServiceExt};
use tower_reprise::{Hedge, PolicyBuilder, RetryLayer, StopReason, Verdict};

use crate::budget::tokens::still;
use crate::support::rig::*;

/// Odd numbers are transient failures.
fn parity(result: &io::Result<u32>) -> Verdict {
    match result {
        Ok(number) if number % 2 == 0 => Verdict::Success,
        Ok(_) => Verdict::Transient,
        Err(_) => Verdict::Permanent,
    }
}

type Parity = fn(&io::Result<u32>) -> Verdict;

fn plain(policy: PolicyBuilder) -> RetryLayer<tower_reprise::Plain<Parity>> {
    RetryLayer::plain(policy.build().unwrap(), parity)
}

#[tokio::test(start_paused = true)]
async fn the_classifier_decides_and_the_last_value_comes_back() {
    let inner =
        tower::service_fn(|n: u32| async move { n.checked_sub(1).ok_or(io::Error::other("zero")) });
    for (policy, request, value, attempts, reason) in [
        (exact(), 3, Some(2), 1, StopReason::Succeeded),
        (exact(), 2, Some(1), 5, StopReason::AttemptsUsed),
        (
            exact().deadline(ms(500)),
            2,
            Some(1),
            2,
            StopReason::Deadline,
        ),
        (exact(), 0, None, 1, StopReason::Permanent),
        (exact().idempotent(false), 2, Some(1), 1, StopReason::Unsafe),
        (
            exact().budget(still(2)),
            2,
            Some(1),
            3,
            StopReason::BudgetEmpty,
        ),
    ] {
        let (result, report) = plain(policy).layer(inner).call(request).with_report().await;
        assert_eq!(
            (result.ok(), report.attempts(), report.stop_reason()),
            (value, attempts, reason)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_hook_changes_a_plain_request() {
    let layer =
        plain(exact()).before_retry(|n: u32, previous| async move { Ok(n + previous.number + 1) });
    let echo = tower::service_fn(|n: u32| async move { io::Result::Ok(n) });
    assert_eq!(layer.layer(echo).oneshot(1).await.unwrap(), 6);
}

#[tokio::test(start_paused = true)]
async fn what_the_classifier_never_sees_is_repeated_only_if_idempotent() {
    for cut in [
        exact().attempt_timeout(secs(1)),
        exact().hedge(Hedge::After(secs(1))),
    ] {
        for (policy, attempts) in [(cut.clone(), 1), (cut.idempotent(true), 2)] {
            let mut delays = [9, 0].into_iter();
            let work = || {
                let wait = tokio::time::sleep(secs(delays.next().unwrap()));
                async { Ok((wait.await, 2).1) }
            };
            assert_eq!(
                plain(policy).run(work).with_report().await.1.attempts(),
                attempts
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_runs_again_only_when_that_is_declared_safe() {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset};
    for (policy, kind, attempts) in [
        (exact(), ConnectionRefused, 1),
        (exact().sends_once(true), ConnectionRefused, 5),
        (exact().sends_once(true), ConnectionReset, 1),
        (exact().idempotent(true), ConnectionReset, 5),
    ] {
        let (layer, calls) = (layer(policy.budget(None)), Cell::new(0));
        let work = async || {
            calls.set(calls.get() + 1);
            Err::<(), _>(io::Error::from(kind))
        };
        layer.run(work).await.unwrap_err();
        assert_eq!(calls.replace(0), attempts);
        layer.run_idempotent(work).await.unwrap_err();
        assert_eq!(calls.get(), 5);
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_attempt_is_timed_only_when_something_needs_it() {
    for (policy, first) in [(exact(), Some(ms(5))), (exact().deadline(None), None)] {
        let work = || async { Ok((tokio::time::sleep(ms(5)).await, 1).1) };
        let (_, report) = plain(policy.max_attempts(2)).run(work).with_report().await;
        let durations: Vec<_> = report.history().iter().map(|a| a.duration).collect();
        assert_eq!(durations, [first, Some(ms(5))]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_policys_error_classifier_comes_before_the_layers() {
    let busy = |error: &(dyn std::error::Error + 'static)| {
        (error.to_string() == "busy").then_some(Verdict::Transient)
    };
    for (text, attempts) in [("busy", 5), ("other", 1)] {
        let fails = async || Err(io::Error::other(text));
        let running = plain(exact().classify_error(busy)).run(fails);
        assert_eq!(running.with_report().await.1.attempts(), attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn the_policys_hook_runs_and_an_edit_that_would_be_lost_is_an_error() {
    static RUNS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let counts = exact().before_retry(|head, _| async {
        RUNS.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        Ok(head)
    });
    let layer = plain(counts).before_retry(|n: u32, last| async move { Ok(n + last.number + 1) });
    let echo = tower::service_fn(|n: u32| async move { io::Result::Ok(n) });
    assert_eq!(layer.layer(echo).oneshot(1).await.unwrap(), 6);
    assert_eq!(RUNS.load(std::sync::atomic::Ordering::SeqCst), 2);

    let edits = exact().before_retry(|mut head, _| async {
        head.headers.insert("authorization", "new".parse()?);
        Ok(head)
    });
    let error = plain(edits).layer(echo).oneshot(1).await.unwrap_err();
    assert_eq!(error.report().stop_reason(), StopReason::HookFailed);
    let cause = error.into_source().unwrap().to_string();
    assert!(cause.contains("RetryLayer::before_retry"));
}
