//! A caller's hard limit, and a server that hands its own to a handler.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::response::IntoResponse;
use axum::{Extension, Router};
use http::{Request, Response};
use tokio::time::Instant;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_reprise::testing::Step;
use tower_reprise::{Body, Deadline, Override, Policy, RetryLayer, StopReason};

use crate::support::rig::*;

fn until(mut request: Request<Body>, limit: Instant) -> Request<Body> {
    request
        .extensions_mut()
        .insert(Override::new().until(limit));
    request
}

#[tokio::test(start_paused = true)]
async fn three_calls_share_one_limit_and_the_last_is_not_sent() {
    for policy in [exact(), exact().max_attempts(1), exact().cooldown(true)] {
        let (began, script) = (Instant::now(), script([status(200).after(ms(700))]));
        let (layer, mut ends) = (
            layer(policy).with_override(Override::new().until(began + ms(800))),
            Vec::new(),
        );
        for _ in 0..3 {
            let (result, report) = send(&layer, &script, get()).await;
            ends.push((
                report.attempts(),
                report.stop_reason(),
                result.is_err_and(|error| error.is_timeout()),
            ));
        }
        let late = StopReason::CallerDeadline;
        assert_eq!(
            ends,
            [
                (1, StopReason::Succeeded, false),
                (1, late, true),
                (0, late, true)
            ]
        );
        assert_eq!((began.elapsed(), script.seen().len()), (ms(800), 2));
    }
}

#[tokio::test(start_paused = true)]
async fn the_routes_policy_stands_within_the_limit() {
    let (outcome, report, script) =
        play(exact(), [503], until(get(), Instant::now() + secs(1))).await;
    assert_eq!(
        (outcome.unwrap().status().as_u16(), report.stop_reason()),
        (503, StopReason::CallerDeadline)
    );
    assert_eq!(script.times(), [0, 200, 600].map(ms));

    let policy = exact().max_attempts(2).attempt_timeout(secs(1));
    let (_, report, script) = play(
        policy,
        [Step::hang()],
        until(get(), Instant::now() + secs(60)),
    )
    .await;
    assert_eq!(
        (report.stop_reason(), script.times()),
        (StopReason::AttemptsUsed, vec![ms(0), ms(1200)])
    );
}

#[tokio::test(start_paused = true)]
async fn a_requests_own_override_adds_to_the_layers_and_the_earlier_limit_holds() {
    let began = Instant::now();
    let layer =
        layer(exact()).with_override(Override::new().until(began + ms(500)).idempotent(true));
    let (_, report) = send(&layer, &script([503]), until(post(), began + secs(60))).await;
    assert_eq!(
        (report.attempts(), report.stop_reason()),
        (2, StopReason::CallerDeadline)
    );
}

#[tokio::test(start_paused = true)]
async fn the_limit_ends_a_body_and_is_never_renewed() {
    let file = Step::file(noise(1 << 20, 1));
    for step in [
        status(200).body("text").stall_after(2),
        file.clone().stall_after(5000),
        file.break_after(5000),
    ] {
        let began = Instant::now();
        let response = layer(exact())
            .resuming()
            .layer(script([step]))
            .call(until(get(), began + secs(2)));
        let error = read_all(response.await.unwrap().body_mut())
            .await
            .1
            .unwrap();
        assert_eq!(error.report().stop_reason(), StopReason::CallerDeadline);
        assert!((ms(1800)..=secs(2)).contains(&began.elapsed()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_told_when_each_attempts_time_runs_out() {
    let grpc = || {
        with_header(
            with_header(post(), "content-type", "application/grpc"),
            "grpc-timeout",
            "900m",
        )
    };
    let both = exact().attempt_timeout(ms(500)).total_timeout(ms(800));
    for (policy, request, expected) in [
        (exact().max_attempts(1), get(), vec![None]),
        (both, get(), vec![Some(500), Some(700), Some(800)]),
        (exact().grpc_codes([14]), grpc(), vec![Some(900); 3]),
    ] {
        let (began, told) = (Instant::now().into_std(), Arc::new(Mutex::new(Vec::new())));
        let heard = told.clone();
        let handler = service_fn(move |request: Request<Body>| {
            let limit = request
                .extensions()
                .get::<Deadline>()
                .map(|limit| std::time::Instant::from(*limit));
            heard
                .lock()
                .unwrap()
                .push(limit.map(|limit| (limit - began).as_millis()));
            std::future::ready(Ok::<_, Infallible>(
                Response::builder().status(503).body(Body::empty()).unwrap(),
            ))
        });
        RetryLayer::server(policy.build().unwrap())
            .layer(handler)
            .call(request)
            .await
            .unwrap();
        assert_eq!(*told.lock().unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_axum_handler_passes_its_limit_on_and_turns_an_error_into_its_answer() {
    let upstream = script([Step::refuse()]);
    let client = upstream.clone();
    let handler = async move |Extension(limit): Extension<Deadline>| {
        let retry = layer(exact()).with_override(Override::new().until(limit));
        retry
            .layer(client)
            .call(get())
            .await
            .unwrap_err()
            .into_response()
    };
    let limited = Policy::builder().total_timeout(ms(800)).build().unwrap();
    let app = Router::new()
        .fallback(handler)
        .layer(RetryLayer::server(limited));
    assert_eq!(app.oneshot(get()).await.unwrap().status(), 502);
    assert_eq!(upstream.times(), [0, 200, 600].map(ms));
}

#[tokio::test(start_paused = true)]
async fn the_limit_holds_for_a_future_that_is_awaited_late_and_for_a_body_that_keeps_moving() {
    let (limited, ran) = (
        || layer(exact()).with_override(Override::new().until(Instant::now() + secs(1))),
        Mutex::new(false),
    );
    let work = limited().run_idempotent(|| async {
        *ran.lock().unwrap() = true;
        Ok::<_, Infallible>(())
    });
    let chunks = service_fn(|_| async move {
        Ok::<_, Infallible>(Response::new(stream([data("a"), data("b")])))
    });
    let mut response = limited().layer(chunks).call(get()).await.unwrap();
    tokio::time::sleep(secs(2)).await;
    assert_eq!(
        (
            work.await.unwrap_err().report().stop_reason(),
            *ran.lock().unwrap()
        ),
        (StopReason::CallerDeadline, false)
    );
    assert!(read_all(response.body_mut()).await.1.is_some());
}

#[tokio::test(start_paused = true)]
async fn impatient_callers_do_not_move_other_callers_to_a_fallback() {
    use crate::support::fleet::*;
    let (fleet, layer) = (
        Fleet::default().with("host.test", [status(200).after(ms(50))]),
        routed(exact(), fallbacks(&["a"])),
    );
    for _ in 0..20 {
        fleet
            .send(&layer, until(get(), Instant::now() + ms(5)))
            .await;
    }
    assert_eq!(way(&fleet.send(&layer, get()).await), "host.test");
}

#[tokio::test(start_paused = true)]
async fn a_grpc_call_tells_its_server_of_the_limit_and_a_stream_ends_with_deadline_exceeded() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
    let script = script([status(200)
        .header("content-type", "application/grpc")
        .stall_after(0)]);
    let layer = layer(exact()).with_override(Override::new().until(Instant::now() + secs(1)));
    let reply = HealthClient::new(layer.layer(script.clone()))
        .watch(HealthCheckRequest::default())
        .await;
    let status = reply.unwrap().into_inner().message().await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::DeadlineExceeded);
    assert_eq!(script.seen()[0].head.headers["grpc-timeout"], "1005000u");
}
