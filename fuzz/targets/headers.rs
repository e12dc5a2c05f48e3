//! Hints, gRPC statuses, pushback and timeouts. Each line of the input is the value of one header.
#![no_main]

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tower::{Layer, Service};
use tower_reprise::testing::{Script, Step};
use tower_reprise::{MockClock, Policy, RetryLayer};

const NAMES: [&str; 9] = [
    "retry-after",
    "date",
    "retry-after-ms",
    "grpc-retry-pushback-ms",
    "grpc-status",
    "x-should-retry",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "ratelimit",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.split('\n');
    let Ok(timeout) = http::HeaderValue::from_str(lines.next().unwrap_or("")) else {
        return;
    };
    let headers = NAMES
        .into_iter()
        .cycle()
        .zip(lines)
        .filter(|(_, v)| !v.is_empty());
    let step = headers.fold(Step::status(503), |step, (name, v)| step.header(name, v));
    let clock = MockClock::auto();
    let script = Script::new(clock.clone(), [step]);
    let policy = Policy::builder()
        .idempotent(true)
        .cooldown(true)
        .build()
        .unwrap();
    let layer = RetryLayer::new(policy).with_clock(clock).with_seed(1);
    let request = http::Request::post("/").header("content-type", "application/grpc");
    let mut request = request.body(String::new()).unwrap();
    request
        .headers_mut()
        .insert("grpc-timeout", timeout.clone());

    let sent = std::pin::pin!(layer.layer(script.clone()).call(request).with_report());
    let Poll::Ready((_, report)) = sent.poll(&mut Context::from_waker(Waker::noop())) else {
        panic!("it waits for something other than time");
    };
    let seen = script.seen();
    assert!(seen.len() <= 5 && seen.iter().all(|seen| seen.at < Duration::from_secs(30)));
    assert!(
        report
            .delays()
            .iter()
            .all(|delay| Some(*delay) >= report.hint())
    );
    let valid = |sent: &http::HeaderValue| sent == timeout || sent.len() <= 9;
    assert!(
        seen.iter()
            .all(|seen| valid(&seen.head.headers["grpc-timeout"]))
    );
});
