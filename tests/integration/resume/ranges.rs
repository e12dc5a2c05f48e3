//! Bodies that break off or stall, against a scripted service.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::Request;
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service};
use tower_reprise::testing::{Script, Step};
use tower_reprise::{
    Body, Budget, EventKind, Override, Policy, PolicyBuilder, Report, ResponseBody, RetryLayer,
    Role, StopReason, Verdict,
};

use crate::support::rig::*;

pub const TEXT: &str = "0123456789";
pub const NOW: &str = "Sat, 02 Jan 2027 12:01:00 GMT";
pub const A_MINUTE_AGO: &str = "Sat, 02 Jan 2027 12:00:00 GMT";

pub fn file() -> Step {
    Step::file(TEXT)
}

/// A response with these headers and a true length.
pub fn answer(status: u16, headers: &[(&str, &str)], body: &'static str) -> Step {
    let step = Step::status(status).header("content-length", body.len().to_string());
    (headers.iter()).fold(step.body(body), |step, (name, value)| {
        step.header(*name, *value)
    })
}

pub async fn open(
    layer: &RetryLayer,
    script: &Script,
    request: Request<Body>,
) -> ResponseBody<Body> {
    let response = layer.clone().resuming().layer(script.clone()).call(request);
    response.await.unwrap().into_body()
}

/// The bytes, the body's own report, and the script.
pub async fn download(
    policy: PolicyBuilder,
    steps: impl IntoIterator<Item = Step>,
    request: Request<Body>,
) -> (Bytes, Report, Script) {
    let script = script(steps);
    let mut body = open(&layer(policy), &script, request).await;
    let (bytes, error) = read_all(&mut body).await;
    let report = error.map(|error| error.report().clone()).or(body.report());
    (bytes.into(), report.unwrap(), script)
}

fn sent(script: &Script, name: &str) -> Vec<String> {
    let value = |seen: tower_reprise::testing::Seen| {
        Some(seen.head.headers.get(name)?.to_str().ok()?.to_owned())
    };
    script.seen().into_iter().filter_map(value).collect()
}

#[tokio::test(start_paused = true)]
async fn a_broken_body_goes_on_from_a_kibibyte_before_the_first_byte_not_delivered() {
    let file = || Step::file(noise(9000, 1));
    let steps = [
        status(503),
        file().break_after(3),
        status(503),
        file().break_after(4000),
        file(),
    ];
    let (bytes, report, script) = download(exact(), steps, get()).await;
    assert!(bytes == noise(9000, 1));
    assert_eq!(
        sent(&script, "range"),
        ["bytes=0-8999", "bytes=0-8999", "bytes=2976-8999"]
    );
    assert_eq!(sent(&script, "if-range").len(), 3);
    assert_eq!(
        report.to_string(),
        "success after 5 attempts (206) with 2 resumes and 3.0s of waiting"
    );
    let history = report
        .history()
        .iter()
        .map(|a| (a.role, a.answer.to_string()));
    let expected = [
        (Role::First, "503"),
        (Role::Retry, "response_body"),
        (Role::Resume, "503"),
        (Role::Resume, "response_body"),
        (Role::Resume, "206"),
    ];
    assert!(
        history.eq(expected.map(|(role, answer)| (role, answer.to_owned()))),
        "{report:#}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_resume_keeps_the_end_of_the_callers_own_range() {
    let request = with_header(get(), "range", "bytes=2-7");
    let (bytes, _, script) = download(exact(), [file().break_after(2), file()], request).await;
    assert_eq!(
        (bytes, sent(&script, "range")),
        (
            "234567".into(),
            vec!["bytes=2-7".into(), "bytes=2-7".into()]
        )
    );

    let tag = ("etag", "\"a\"");
    let steps = [
        answer(206, &[tag, ("content-range", "bytes 2-7/*")], "234567").break_after(2),
        answer(200, &[tag], TEXT),
    ];
    assert_eq!(download(exact(), steps, get()).await.0, "234567");
}

#[tokio::test(start_paused = true)]
async fn only_a_repeatable_get_with_a_length_and_a_strong_validator_is_resumed() {
    let dated = |modified| answer(200, &[("date", NOW), ("last-modified", modified)], TEXT);
    let tagged = |tag| answer(200, &[("etag", tag)], TEXT);
    let mut declared_unsafe = get();
    declared_unsafe
        .extensions_mut()
        .insert(Override::new().idempotent(false));
    for (step, request, policy, resumes) in [
        (tagged("\"a\""), get(), exact(), true),
        (dated(A_MINUTE_AGO), get(), exact(), true),
        (
            dated("Sat, 02 Jan 2027 12:00:01 GMT"),
            get(),
            exact(),
            false,
        ),
        (
            dated(A_MINUTE_AGO).header("etag", "W/\"a\""),
            get(),
            exact(),
            false,
        ),
        (tagged("a"), get(), exact(), true),
        (
            tagged("\"a\"").header("etag", "\"b\""),
            get(),
            exact(),
            false,
        ),
        (
            tagged("\"a\"").header("transfer-encoding", "chunked"),
            get(),
            exact(),
            false,
        ),
        (
            status(200).header("etag", "\"a\"").body(TEXT),
            get(),
            exact(),
            false,
        ),
        (
            answer(206, &[("etag", "\"a\"")], TEXT),
            get(),
            exact(),
            false,
        ),
        (
            answer(404, &[("etag", "\"a\"")], TEXT),
            get(),
            exact(),
            false,
        ),
        (tagged("\"a\""), put(""), exact(), false),
        (
            tagged("\"a\""),
            request("GET", "/", stream([data("query")])),
            exact(),
            false,
        ),
        (tagged("\"a\""), declared_unsafe, exact(), false),
        (tagged("\"a\""), get(), exact().resume(false), false),
        (tagged("\"a\""), get(), exact().max_attempts(1), false),
    ] {
        let (bytes, report, script) =
            download(policy, [step.clone().break_after(4), step], request).await;
        let expected = match resumes {
            true => (TEXT, StopReason::Succeeded, 2),
            false => ("0123", StopReason::NotResumable, 1),
        };
        assert_eq!(
            (&bytes[..], report.stop_reason(), script.seen().len()),
            (expected.0.as_bytes(), expected.1, expected.2)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_does_not_fit_ends_the_body_after_a_correct_prefix() {
    let tag = ("etag", "\"a\"");
    let part = |range, body| answer(206, &[tag, ("content-range", range)], body);
    for (step, reason) in [
        (
            answer(200, &[("etag", "\"b\"")], "abcdefghij"),
            StopReason::Changed,
        ),
        (
            answer(206, &[("content-range", "bytes 4-9/10")], "efghij"),
            StopReason::Changed,
        ),
        (answer(200, &[tag], "abcdefghijk"), StopReason::Changed),
        (part("bytes 4-9/11", "efghij"), StopReason::Changed),
        (part("bytes 5-9/10", "56789"), StopReason::BadRange),
        (part("bytes 0-3/10", "0123"), StopReason::BadRange),
        (part("bytes 4-10/*", "efghijk"), StopReason::BadRange),
        (part("bytes 4-9/10", TEXT), StopReason::BadRange),
        (part("bytes +4-9/10", "456789"), StopReason::BadRange),
        (
            part("bytes 4-9/10", "efghij").header("content-encoding", "gzip"),
            StopReason::BadRange,
        ),
        (
            status(206)
                .header(tag.0, tag.1)
                .header("content-range", "bytes 4-9/10")
                .body("efghij"),
            StopReason::BadRange,
        ),
        (status(416), StopReason::BadRange),
        (status(302), StopReason::BadRange),
        (status(404), StopReason::Permanent),
        (
            status(503).header("x-should-retry", "false"),
            StopReason::ServerRefused,
        ),
    ] {
        let steps = [answer(200, &[tag], TEXT).break_after(4), step];
        let (bytes, report, script) = download(exact(), steps, get()).await;
        assert_eq!(
            (bytes, report.stop_reason(), script.seen().len()),
            ("0123".into(), reason, 2)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_date_a_part_that_leaves_it_out_counts_only_if_the_server_checks_if_range() {
    let whole = answer(200, &[("date", NOW), ("last-modified", A_MINUTE_AGO)], TEXT);
    let (first, rest) = (
        whole.clone().break_after(4),
        answer(206, &[("content-range", "bytes 4-9/10")], "456789"),
    );
    let (bytes, _, script) = download(
        exact(),
        [first.clone(), rest.clone(), whole, rest.clone()],
        get(),
    )
    .await;
    let matched: Vec<_> = sent(&script, "if-range")
        .iter()
        .map(|date| date == A_MINUTE_AGO)
        .collect();
    assert_eq!((bytes, matched), (TEXT.into(), vec![true, false, true]));
    for (other, reason) in [
        (
            rest.clone().header("last-modified", A_MINUTE_AGO),
            StopReason::Succeeded,
        ),
        (rest.clone(), StopReason::BadRange),
        (rest.header("last-modified", NOW), StopReason::Changed),
        (answer(200, &[], TEXT), StopReason::Changed),
    ] {
        let (_, report, _) = download(exact(), [first.clone(), other], get()).await;
        assert_eq!(report.stop_reason(), reason);
    }
}

#[tokio::test(start_paused = true)]
async fn short_parts_follow_one_another_without_a_wait_and_overlaps_are_skipped() {
    let part = |range, body| answer(206, &[("etag", "\"a\""), ("content-range", range)], body);
    let first = answer(200, &[("etag", "\"a\"")], TEXT).break_after(3);
    let steps = [
        first,
        part("bytes 1-4/10", "1234"),
        part("bytes 5-6/10", "56"),
        part("bytes 6-9/*", "6789"),
    ];
    let (bytes, _, script) = download(exact(), steps, get()).await;
    assert_eq!(
        (bytes, script.times()),
        (TEXT.into(), [0, 200, 200, 200].map(ms).to_vec())
    );
}

#[tokio::test(start_paused = true)]
async fn progress_of_four_kibibytes_renews_the_attempts_and_the_deadline() {
    let bytes = noise(1500 * 4096 + 1024, 1);
    let steps = [Step::file(bytes.clone()).break_after(4096 + 1024)];
    let (read, report, _) = download(Policy::builder(), steps, get()).await;
    assert!(read == bytes);
    assert_eq!((report.attempts(), report.resumes()), (1500, 1499));
    assert!(report.history().len() <= 1000 && report.total_wait() > ms(1499 * 100));

    let steps = [Step::file(bytes.clone()).break_after(1024 + 600)];
    let (read, report, _) = download(exact(), steps, get()).await;
    assert_eq!(
        (read, report.stop_reason()),
        (bytes.slice(..4024), StopReason::AttemptsUsed)
    );
}

#[tokio::test(start_paused = true)]
async fn a_resume_waits_for_a_restart_and_obeys_a_hint() {
    let steps = [
        file().break_after(3),
        Step::refuse(),
        Step::refuse(),
        Step::refuse(),
        file(),
    ];
    let (bytes, report, _) = download(Policy::builder(), steps, get()).await;
    assert!(
        bytes == TEXT && report.total_wait() > secs(14),
        "{report:#}"
    );

    let steps = [
        file().break_after(3),
        status(429).header("retry-after", "7"),
        file(),
    ];
    assert_eq!(
        download(exact(), steps, get()).await.2.times(),
        [0, 200, 7200].map(ms)
    );
}

#[tokio::test(start_paused = true)]
async fn the_hook_sees_the_range_and_classifiers_see_only_failures() {
    let policy = exact()
        .classify_response(|status, _| (status != 200).then_some(Verdict::NotApplied))
        .before_retry(async |mut head: http::request::Parts, _| {
            head.headers.insert("signed", head.headers["range"].clone());
            Ok(head)
        });
    let (bytes, _, script) =
        download(policy, [file().break_after(3), status(401), file()], get()).await;
    assert_eq!(
        (bytes, sent(&script, "signed")),
        (TEXT.into(), vec!["bytes=0-9".into(); 2])
    );
}

#[tokio::test(start_paused = true)]
async fn by_default_a_stall_ends_after_thirty_seconds_and_uses_up_no_deadline() {
    let steps = [
        file().stall_after(3),
        Step::hang(),
        file().stall_after(0),
        file(),
    ];
    let (bytes, _, script) = download(exact(), steps, get()).await;
    assert_eq!(
        (bytes, script.times()),
        (TEXT.into(), [0, 30_200, 60_600, 91_400].map(ms).to_vec())
    );

    let script = crate::support::rig::script([file().stall_after(3)]);
    let mut body = open(&layer(exact().idle_timeout(None)), &script, get()).await;
    assert!(
        tokio::time::timeout(secs(3600), read_all(&mut body))
            .await
            .is_err()
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_and_a_server_that_is_slow_to_answer_are_no_stall() {
    let script = script(
        [file().break_after(3), file().break_after(6), file()].map(|step| step.after(secs(5))),
    );
    let mut body = open(&layer(exact().idle_timeout(secs(1))), &script, get()).await;
    while let Some(frame) = body.frame().await {
        frame.unwrap();
        sleep(secs(600)).await;
    }
    assert_eq!(body.report().unwrap().attempts(), 3);
}

#[tokio::test(start_paused = true)]
async fn resumes_that_make_no_progress_are_paid_for() {
    let (layer, script) = (layer(Policy::builder()), script([file().break_after(0)]));
    let began = Instant::now();
    let one = async |index| {
        sleep(ms(10) * index).await;
        assert!(
            read_all(&mut open(&layer, &script, get()).await)
                .await
                .1
                .is_some()
        );
    };
    futures_util::future::join_all((0..1000).map(one)).await;
    // Each first answer earns a fifth of a token.
    assert!(
        script.seen().len() < 1250 && began.elapsed() < secs(30),
        "{}",
        script.seen().len()
    );
}

#[tokio::test(start_paused = true)]
async fn resumes_that_work_are_free_even_if_their_reader_leaves() {
    let budget = Budget::default().tokens(1).per_answer(0.0).per_second(0.0);
    let layer = layer(exact().budget(budget));
    for _ in 0..5 {
        let script = script([file().break_after(3), file().stall_after(6)]);
        let mut body = open(&layer, &script, get()).await;
        for expected in ["012", "345"] {
            assert_eq!(
                body.frame().await.unwrap().unwrap().into_data().unwrap(),
                expected
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_downloads_that_break_together_all_finish() {
    let bytes = noise(40_000, 2);
    let (layer, script) = (
        layer(Policy::builder()),
        script([Step::file(bytes.clone()).break_after(10_000).after(ms(50))]),
    );
    let one = async |_| {
        let (read, error) = read_all(&mut open(&layer, &script, get()).await).await;
        assert!(read == bytes, "{error:?}");
    };
    futures_util::future::join_all((0..1000).map(one)).await;
}

#[tokio::test(start_paused = true)]
async fn observers_hear_of_resumes_and_of_bodies_that_fail_and_each_request_finishes_once() {
    let events = Arc::new(Mutex::new(Vec::new()));
    let heard = events.clone();
    let layer = layer(exact()).with_observer(move |event| {
        heard.lock().unwrap().push(match event.kind {
            EventKind::Finished(_) => "finished".to_owned(),
            EventKind::Resumed { attempt, delivered } => {
                format!("{} from {delivered}", attempt.number)
            }
            EventKind::BodyFailed(report) => report.stop_reason().as_str().to_owned(),
            EventKind::Cancelled => "cancelled".to_owned(),
            _ => return,
        });
    });
    let changing = script([
        file().break_after(3),
        file().break_after(5),
        Step::file("other"),
    ]);
    read_all(&mut open(&layer, &changing, get()).await).await;
    for steps in [
        vec![file().break_after(3)],
        vec![status(503), file().break_after(3)],
    ] {
        let attempts = steps.len() as u32;
        let (response, _) = send(&layer, &script(steps), get()).await;
        let error = read_all(response.unwrap().body_mut()).await.1.unwrap();
        assert_eq!(Report::find(&error).unwrap().attempts(), attempts);
    }
    let expected = "finished, 2 from 3, changed, finished, not_resumable, finished, not_resumable";
    assert_eq!(events.lock().unwrap().join(", "), expected);
}

#[tokio::test(start_paused = true)]
async fn two_resuming_layers_do_not_multiply() {
    let script = script([file().break_after(0)]);
    let resuming = || layer(exact()).resuming();
    let response = resuming()
        .layer(resuming().layer(script.clone()))
        .call(get());
    let error = read_all(response.await.unwrap().body_mut())
        .await
        .1
        .unwrap();
    assert_eq!(
        (error.report().stop_reason(), script.seen().len()),
        (StopReason::InnerLayer, 5)
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_was_partly_read_by_the_layer_resumes_and_keeps_its_length() {
    let script = script([file().break_after(6), file()]);
    let mut body = open(
        &layer(exact().buffer_responses(3).idle_timeout(secs(1))),
        &script,
        get(),
    )
    .await;
    assert_eq!(body.size_hint().exact(), Some(10));
    assert_eq!(read_all(&mut body).await.0, TEXT.as_bytes());
    assert!(body.is_end_stream());
}

#[tokio::test(start_paused = true)]
async fn progress_makes_good_the_resumes_that_failed_before_it() {
    let bytes = noise(500_000, 1);
    let round = [
        Step::file(bytes.clone()).break_after(6024),
        Step::error(std::io::ErrorKind::ConnectionReset),
        status(500),
    ];
    let (read, report, _) = download(
        Policy::builder(),
        round.into_iter().cycle().take(300),
        get(),
    )
    .await;
    assert!(read == bytes && report.total_wait() < secs(600), "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_pauses_during_a_backoff_uses_up_no_deadline() {
    let script = script([file().break_after(0), file()]);
    let mut body = open(&layer(exact().deadline(secs(2))), &script, get()).await;
    assert!(tokio::time::timeout(ms(50), body.frame()).await.is_err());
    sleep(secs(60)).await;
    assert_eq!(read(body).await, TEXT);
}

#[tokio::test(start_paused = true)]
async fn a_closure_may_start_a_changed_download_over() {
    let (layer, script) = (
        layer(exact()),
        script([file().break_after(3), Step::file("other")]),
    );
    let whole =
        layer.run_idempotent(|| async { open(&layer, &script, get()).await.collect().await });
    assert_eq!(whole.await.unwrap().to_bytes(), "other");
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_brings_no_new_byte_is_not_counted_as_a_resume() {
    let ignores_range = answer(200, &[("etag", "\"a\"")], TEXT).break_after(4);
    let (_, report, _) = download(exact(), [ignores_range], get()).await;
    assert_eq!((report.attempts(), report.resumes()), (5, 0));
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_pauses_while_its_resume_is_queued_keeps_nobody_else_waiting() {
    let layer = layer(Policy::builder());
    let script = script([Step::file("hello, world").break_after(5), status(503)]);
    let response = layer.clone().resuming().layer(script.clone()).call(get());
    let mut body = response.await.unwrap().into_body();
    assert!(body.frame().await.unwrap().is_ok());
    (0..6).for_each(|_| drop(tokio::spawn(send(&layer, &script, get()))));
    tokio::time::sleep(ms(1)).await;
    assert!(tokio::time::timeout(ms(205), body.frame()).await.is_err());
    // The resume is given a probe's token and never sends it, while the outage outlasts `ride_out`.
    for _ in 0..50 {
        tokio::time::sleep(ms(500)).await;
        tokio::spawn(send(&layer, &script, get()));
    }
    let (_, report) = send(&layer, &script, get()).await;
    assert_eq!(
        (report.stop_reason(), report.total_wait()),
        (StopReason::DestinationDown, ms(0))
    );
}
