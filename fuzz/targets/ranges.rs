//! The input is the `Content-Range` of the answer to a resume, which holds the last half of the file.
#![no_main]

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use http_body::Body;
use tower::{Layer, Service};
use tower_reprise::testing::{Script, Step};
use tower_reprise::{MockClock, Policy, RetryLayer};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let part = |status, body: &'static str| {
        let step = Step::status(status).header("etag", "\"a\"").body(body);
        step.header("content-length", body.len().to_string())
    };
    // As the first answer, any range is the caller's own.
    let ranged = part(206, "56789").header("content-range", text);
    let whole = part(200, "0123456789").break_after(5);
    let (_, resumed) = read([whole, ranged.clone()]);
    let plain = text.trim_ascii().to_ascii_lowercase();
    // Numbers may have leading zeros.
    let plain: String = plain.chars().filter(|c| *c != '0').collect();
    assert!(
        !resumed || ["bytes 5-9/1", "bytes 5-9/*"].contains(&plain.as_str()),
        "{text:?}"
    );
    let (len, _) = read([ranged.clone().break_after(2), ranged]);
    assert!(len <= 5);
});

/// How many bytes the reader gets, and whether the first resume completes them.
fn read(steps: [Step; 2]) -> (usize, bool) {
    let (clock, mut cx) = (MockClock::auto(), Context::from_waker(Waker::noop()));
    let script = Script::new(clock.clone(), steps);
    let layer = RetryLayer::new(Policy::default()).with_clock(clock);
    let call = layer
        .resuming()
        .layer(script)
        .call(http::Request::new(String::new()));
    let Poll::Ready(Ok(response)) = pin!(call).poll(&mut cx) else {
        return (0, false);
    };
    let (mut body, mut len) = (pin!(response.into_body()), 0);
    for _ in 0..100 {
        match body.as_mut().poll_frame(&mut cx) {
            Poll::Ready(Some(Ok(frame))) => len += frame.data_ref().map_or(0, |data| data.len()),
            Poll::Ready(end) => return (len, end.is_none()),
            Poll::Pending => {}
        }
    }
    panic!("the body does not end");
}
