//! Rate limits: what counts as one, and the pace that follows.

use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_reprise::{Body, BoxError, Override, Policy, RetryLayer, StopReason, Verdict};

use crate::support::model::batch::{self, Batch};
use crate::support::model::contender::Contender;
use crate::support::model::limit::{Limit, Limiter, Rule};
use crate::support::rig::*;

fn finishes(batch: Batch) {
    let world = batch.world(1);
    let paced = world.run(&world.ours(&batch::policy()));
    let slowest = if batch.name == "20 at once" {
        1.17
    } else {
        1.15
    };
    let is_met = batch.later_refusals(&paced) <= 5.0 && paced.took <= slowest * batch.best_time();
    assert!(paced.failed == 0.0 && is_met, "{}: {paced:?}", batch.name);
    // This one's hints pass the default deadline.
    if batch.name != "600/min, hints" {
        let default = world.run(&world.ours(&Policy::default()));
        assert!(
            default.failed <= world.run(&Contender::Backon).failed,
            "{}: {default:?}",
            batch.name
        );
    }
}

#[test]
fn small_batches_finish_near_the_limit_with_few_refusals() {
    Batch::all()
        .into_iter()
        .filter(|batch| batch.jobs <= 5000)
        .for_each(finishes);
}

#[test]
#[ignore = "takes a while"]
fn large_batches_finish_near_the_limit_with_few_refusals() {
    Batch::all()
        .into_iter()
        .filter(|batch| batch.jobs > 5000)
        .for_each(finishes);
}

/// The bounds are those that `docs/rate-limits.md` gives for limits of one process.
fn generated_batches_finish(seeds: std::ops::Range<u64>) {
    let batches = seeds.map(|seed| (seed, Batch::draw(seed)));
    for (seed, batch) in batches.filter(|(_, batch)| batch.processes == 1) {
        let world = batch.world(seed);
        let paced = world.run(&world.ours(&batch::policy()));
        let most_failed = if batch.limit.rate < 0.25 { 0.5 } else { 0.0 };
        let slowest = if batch.name == "noisy" { 5.0 } else { 2.0 };
        assert!(paced.failed <= most_failed, "{seed}: {paced:?}");
        assert!(batch.later_refusals(&paced) <= 10.0, "{seed}: {paced:?}");
        assert!(
            paced.took <= slowest * batch.best_time(),
            "{seed}: {paced:?}"
        );
    }
}

#[test]
fn a_few_generated_batches_finish() {
    generated_batches_finish(0..8);
}

#[test]
#[ignore = "takes a while"]
fn many_generated_batches_finish() {
    generated_batches_finish(8..120);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_call_that_is_told_resource_exhausted_is_paced() {
    let (start, refusals) = (Instant::now(), Arc::new(Mutex::new(0)));
    let limiter = Limiter::new(Limit::new(Rule::Bucket(20.0), 20.0, false));
    let (limiter, counted) = (Arc::new(Mutex::new(limiter)), refusals.clone());
    let server = service_fn(move |_: http::Request<Body>| {
        let taken = limiter.lock().unwrap().take(start.elapsed().as_secs_f64());
        *counted.lock().unwrap() += u32::from(taken.is_err());
        let head =
            http::Response::builder().header("grpc-status", if taken.is_ok() { 0 } else { 8 });
        async move {
            sleep(ms(10)).await;
            Ok::<_, BoxError>(head.body(Body::empty())?)
        }
    });
    let client = layer(batch::policy().to_builder().grpc_codes([8])).layer(server);
    let call =
        |_| (client.clone()).oneshot(with_header(post(), "content-type", "application/grpc"));
    let calls = futures_util::stream::iter(0..2000).map(call);
    let replies: Vec<_> = calls.buffer_unordered(16).collect().await;
    assert!((replies.into_iter()).all(|reply| reply.unwrap().headers()["grpc-status"] == "0"));
    assert!(*refusals.lock().unwrap() <= 116 && start.elapsed() < secs(115));
}

#[tokio::test(start_paused = true)]
async fn the_recipe_for_an_llm_batch_loses_nothing() {
    let policy = Policy::builder()
        .not_applied([429, 529])
        .cooldown(true)
        .deadline(secs(600));
    let bucket = |rate: f64| Limiter::new(Limit::new(Rule::Bucket(rate * 60.0), rate, true));
    let state = Arc::new(Mutex::new((
        bucket(8.0),
        bucket(30.0),
        fastrand::Rng::with_seed(1),
        0,
    )));
    let (start, served) = (Instant::now(), state.clone());
    // A request costs one of 8 a second, and one to nine of 30 blocks of tokens a second.
    let api = service_fn(move |_: http::Request<Body>| {
        let (requests, tokens, rng, done) = &mut *state.lock().unwrap();
        let now = start.elapsed().as_secs_f64();
        let taken = (requests.take(now))
            .and_then(|()| (0..rng.u8(1..10)).try_for_each(|_| tokens.take(now)));
        let (head, takes) = match taken {
            Err(wait) => (
                http::Response::builder()
                    .status(429)
                    .header("retry-after", wait.ceil() as u64),
                20,
            ),
            Ok(()) if rng.f64() < 0.02 => (http::Response::builder().status(529), 20),
            Ok(()) => {
                *done += 1;
                (http::Response::builder(), rng.u64(1000..8000))
            }
        };
        async move {
            sleep(ms(takes)).await;
            Ok::<_, BoxError>(head.body(Body::empty())?)
        }
    });
    let client = layer(policy).layer(api);
    let calls = futures_util::stream::iter(0..2000).map(|_| client.clone().oneshot(post()));
    let answers: Vec<_> = calls.buffer_unordered(200).collect().await;
    assert!(
        answers
            .iter()
            .all(|answer| answer.as_ref().unwrap().status() == 200)
    );
    assert_eq!(served.lock().unwrap().3, 2000);
}

#[tokio::test(start_paused = true)]
async fn a_post_is_retried_after_a_429_only_with_not_applied_which_the_message_names() {
    let (_, report, _) = play(exact(), [429, 200], post()).await;
    assert_eq!(report.stop_reason(), StopReason::Unsafe);
    assert!(report.to_string().contains("`not_applied`"), "{report}");
    let (_, report, _) = play(exact().not_applied([429]), [429, 503, 200], post()).await;
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (2, StopReason::Unsafe)
    );
}

#[tokio::test(start_paused = true)]
async fn a_403_is_a_rate_limit_only_if_its_headers_say_so() {
    let spent = || status(403).header("x-ratelimit-remaining", "0");
    for (step, times) in [
        (status(403), &[0][..]),
        (
            status(403)
                .header("x-ratelimit-remaining", "7")
                .header("x-ratelimit-reset", "9"),
            &[0],
        ),
        (status(403).header("retry-after", "2"), &[0, 2000]),
        (spent().header("x-ratelimit-reset", "9"), &[0, 9000]),
        (spent(), &[0, 200]),
    ] {
        let (_, _, script) = play(exact(), [step, status(200)], get()).await;
        assert_eq!(
            script.times(),
            Vec::from_iter(times.iter().copied().map(ms))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_of_any_vendor_gives_its_wait() {
    for (left, reset, value, wait) in [
        (
            "x-ratelimit-remaining-tokens",
            "x-ratelimit-reset-tokens",
            "6s",
            6000,
        ),
        (
            "x-ratelimit-remaining-requests",
            "x-ratelimit-reset-requests",
            "0m1.5s",
            1500,
        ),
        (
            "x-ratelimit-remaining",
            "x-ratelimit-reset-after",
            "2.25",
            2250,
        ),
        (
            "anthropic-ratelimit-tokens-remaining",
            "anthropic-ratelimit-tokens-reset",
            "2024-01-01T00:00:07Z",
            7000,
        ),
    ] {
        let step = status(429)
            .header("date", "Mon, 01 Jan 2024 00:00:00 GMT")
            .header(left, "0")
            .header(reset, value);
        assert_eq!(
            play(exact(), [step, status(200)], get()).await.1.delays(),
            [ms(wait)],
            "{reset}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn should_retry_makes_a_failure_transient_and_no_post_safe() {
    for (request, reason) in [(get(), StopReason::Succeeded), (post(), StopReason::Unsafe)] {
        let steps = [status(400).header("x-should-retry", "true"), status(200)];
        assert_eq!(play(exact(), steps, request).await.1.stop_reason(), reason);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pace_holds_first_attempts_only_under_a_cooldown_and_only_of_its_own_key() {
    for (cooldown, key, is_held) in [(false, "a", false), (true, "b", false), (true, "a", true)] {
        let layer = layer(exact().cooldown(cooldown).max_attempts(1));
        let of = |key: &str| {
            let mut request = get();
            request
                .extensions_mut()
                .insert(Override::new().budget_key(key));
            request
        };
        join_all((0..5).map(|_| send(&layer, &script([429]), of("a")))).await;
        let start = Instant::now();
        join_all((0..20).map(|_| send(&layer, &script([200]), of(key)))).await;
        assert_eq!(!start.elapsed().is_zero(), is_held, "{cooldown} {key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_reports_a_rate_limit_is_paced() {
    let classify = |result: &Result<(), &str>| match result {
        Ok(()) => Verdict::Success,
        Err(_) => Verdict::NotApplied.rate_limited(),
    };
    let (layer, start) = (
        RetryLayer::plain(batch::policy(), classify).with_seed(1),
        Instant::now(),
    );
    let server = Mutex::new((Limiter::new(Limit::new(Rule::Bucket(20.0), 20.0, false)), 0));
    let call = || async {
        sleep(ms(10)).await;
        let (limiter, calls) = &mut *server.lock().unwrap();
        *calls += 1;
        limiter
            .take(start.elapsed().as_secs_f64())
            .map_err(|_| "slow down")
    };
    let jobs = futures_util::stream::iter(0..2000).map(|_| layer.run(call));
    assert!(
        jobs.buffer_unordered(16)
            .all(|result| async move { result.is_ok() })
            .await
    );
    assert!(
        server.lock().unwrap().1 <= 2116 && start.elapsed() < secs(115),
        "{:?}",
        start.elapsed()
    );
}
