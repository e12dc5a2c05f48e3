//! What the head of a resumable response, and of the answer to a resume, must say.

use http::Response;
use http_body::Body as _;
use http_body_util::BodyExt;
use tower::{Layer, Service, service_fn};
use tower_reprise::testing::Step;
use tower_reprise::{Answer, Body, BoxError, ErrorKind, Override, StopReason};

use crate::resume::ranges::*;
use crate::support::rig::*;

const TAG: (&str, &str) = ("etag", "\"a\"");

#[tokio::test(start_paused = true)]
async fn a_response_that_took_a_retry_is_resumed_under_the_same_conditions() {
    let mut declared_unsafe = get();
    declared_unsafe
        .extensions_mut()
        .insert(Override::new().idempotent(false));
    for (request, policy, attempts) in [
        (get(), exact(), 3),
        (post(), exact(), 2),
        (declared_unsafe, exact(), 2),
        (get(), exact().resume(false), 2),
    ] {
        let steps = [Step::refuse(), file().break_after(4), file()];
        assert_eq!(
            download(policy, steps, request).await.2.seen().len(),
            attempts
        );
    }
}

#[tokio::test(start_paused = true)]
async fn headers_are_compared_by_what_they_mean() {
    let (gzip, brotli) = (("content-encoding", "gzip"), ("content-encoding", "br"));
    let range = |range| ("content-range", range);
    let rest = range("bytes 4-9/10");
    for (headers, reason) in [
        (
            &[TAG, rest, ("content-encoding", "identity")][..],
            StopReason::Succeeded,
        ),
        (&[TAG, TAG, rest, rest], StopReason::Succeeded),
        (&[TAG, rest, gzip, brotli], StopReason::BadRange),
        (&[TAG, range("items 4-9/10")], StopReason::BadRange),
        (&[TAG, range("bytes 4-9/9")], StopReason::BadRange),
    ] {
        let steps = [
            answer(200, &[TAG], TEXT).break_after(4),
            answer(206, headers, "456789"),
        ];
        assert_eq!(
            download(exact(), steps, get()).await.1.stop_reason(),
            reason,
            "{headers:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_whole_of_the_same_version_shows_that_a_server_checks_a_date() {
    let dated = |date| [("date", NOW), ("last-modified", date)];
    let undated = answer(206, &[("content-range", "bytes 4-9/10")], "efghij");
    let part = answer(206, &dated(A_MINUTE_AGO), "456789").header("content-range", "bytes 4-9/10");
    for (to_the_wrong_date, expected) in [
        (answer(200, &dated(NOW), "abcdefghij"), "0123"),
        (part, TEXT),
    ] {
        let first = answer(200, &dated(A_MINUTE_AGO), TEXT).break_after(4);
        let steps = [first, undated.clone(), to_the_wrong_date, undated.clone()];
        assert_eq!(download(exact(), steps, get()).await.0, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_knows_how_much_of_the_callers_range_is_left_and_why_it_was_resumed() {
    let script = script([file().stall_after(2), file()]);
    let mut body = open(
        &layer(exact()),
        &script,
        with_header(get(), "range", "bytes=2-7"),
    )
    .await;
    for left in [6, 4] {
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(left), false)
        );
        assert!(body.frame().await.unwrap().is_ok());
    }
    assert_eq!(
        (body.size_hint().exact(), body.is_end_stream()),
        (Some(0), true)
    );
    assert_eq!(
        body.report().unwrap().history()[0].answer,
        Answer::Error(ErrorKind::Timeout)
    );
}

/// Reads a response whose head states a length of 4.
async fn read_with_stated_length(body: Body) -> Vec<u8> {
    let body = std::sync::Arc::new(std::sync::Mutex::new(Some(body)));
    let server = service_fn(move |_| {
        let head = Response::builder()
            .header(TAG.0, TAG.1)
            .header("content-length", 4);
        let body = body
            .lock()
            .unwrap()
            .take()
            .ok_or("there is no second response");
        std::future::ready(
            body.map(|body| head.body(body).unwrap())
                .map_err(BoxError::from),
        )
    });
    let response = layer(exact()).resuming().layer(server).call(get()).await;
    read(response.unwrap().into_body()).await.to_vec()
}

#[tokio::test(start_paused = true)]
async fn a_body_that_an_inner_layer_has_changed_is_handed_over_as_it_is() {
    for text in ["ab", "abcdef"] {
        assert_eq!(read_with_stated_length(text.into()).await, text.as_bytes());
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_goes_on_past_its_stated_length_ends_there() {
    let ((sender, body), began) = (pipe(), tokio::time::Instant::now());
    ["abcd", "more"]
        .into_iter()
        .for_each(|text| sender.send(data(text)).unwrap());
    assert_eq!(read_with_stated_length(body).await, b"abcd");
    assert!(began.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn a_part_that_goes_past_the_callers_range_is_cut_there() {
    let part = |range, body| answer(206, &[TAG, ("content-range", range)], body);
    let steps = [
        part("bytes 2-7/10", "234567").break_after(2),
        part("bytes 4-9/10", "456789"),
    ];
    assert_eq!(download(exact(), steps, get()).await.0, "234567");
}
