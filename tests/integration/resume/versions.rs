//! How far a validator is trusted, and the downloads that must finish.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::response::{IntoResponse, Redirect};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_http::follow_redirect::FollowRedirect;
use tower_reprise::testing::{Script, Step};
use tower_reprise::{Body, BoxError, Policy, Report, RequestBuilderExt, StopReason};

use crate::resume::clients::{behind_a_bad_link, reqwest};
use crate::resume::ranges::*;
use crate::support::rig::*;

const NGINX: &str = "\"5f5e1000-186a0\"";
const HASH: &str = "\"9e107d9d372bb6826bd81d3542a419d6\"";

/// Serves `bytes` with ranges and under this `tag`, and ignores `If-Range`.
async fn file_server(
    bytes: Bytes,
    tag: &'static str,
    mut request: axum::extract::Request,
) -> Response<Body> {
    request.headers_mut().remove("if-range");
    let mut response = script([Step::file(bytes)]).call(request).await.unwrap();
    response.headers_mut().insert("etag", tag.parse().unwrap());
    response
}

/// Two versions that differ only in their first and last bytes.
fn version(number: u8) -> Bytes {
    let mut bytes = noise(100_000, 1).to_vec();
    (bytes[0], bytes[99_999]) = (number, number);
    bytes.into()
}

async fn whole<B>(mut body: B) -> Result<Bytes, StopReason>
where
    B: http_body::Body<Data = Bytes, Error: std::error::Error + 'static> + Unpin,
{
    let (bytes, error) = read_all(&mut body).await;
    error.map_or(Ok(bytes.into()), |error| {
        Err(Report::find(&error).map_or(StopReason::Unreported, Report::stop_reason))
    })
}

#[tokio::test]
async fn after_a_redirect_that_has_or_may_have_moved_only_a_unique_tag_is_trusted() {
    // Where `/latest` leads on each visit, the tag, and whether reqwest, `FollowRedirect` and a boxed one finish.
    for (targets, tag, finishes) in [
        (["/v1/app", "/v2/app"], NGINX, [false; 3]),
        (["/get?v=1", "/get?v=2"], NGINX, [false; 3]),
        (["/v1/app", "OTHER/v1/app"], NGINX, [false; 3]),
        (["/v1/app", "/v2/app"], "\"1\"", [false; 3]),
        (["/v1/app", ""], NGINX, [false; 3]),
        (["/v1/app", "/v1/app"], NGINX, [true, false, false]),
        (["", ""], NGINX, [true, true, false]),
        (["/token-a/v1", "/token-b/v1"], HASH, [true; 3]),
        (
            ["/v1?sig=a", "/v1?sig=b"],
            "\"0x8DC2F0A1B2C3D4E\"",
            [true; 3],
        ),
    ] {
        let visits = Arc::new(AtomicUsize::new(0));
        let other = serve(
            axum::Router::new().fallback(move |request| file_server(version(2), tag, request)),
        )
        .await;
        let counted = visits.clone();
        let app = axum::Router::new().fallback(async move |request: axum::extract::Request| {
            let is_latest = request.uri() == "/latest";
            let visit = counted.fetch_add(is_latest.into(), Relaxed).min(1);
            let is_second = request.uri().to_string().contains('2')
                || (is_latest && visit == 1 && targets[0] != targets[1]);
            match targets[visit] {
                target if is_latest && !target.is_empty() => {
                    Redirect::temporary(&target.replace("OTHER", &other)).into_response()
                }
                _ => file_server(version(1 + u8::from(is_second)), tag, request)
                    .await
                    .into_response(),
            }
        });
        let url = behind_a_bad_link(app, 60_000).await + "latest";
        for (client, finishes) in finishes.into_iter().enumerate() {
            visits.store(0, Relaxed);
            let (layer, get) = (instant(exact()), request("GET", &url, ""));
            let follows = FollowRedirect::new(Client::builder(TokioExecutor::new()).build_http());
            let read = match client {
                0 => {
                    whole(reqwest::Body::from(
                        reqwest()
                            .build()
                            .unwrap()
                            .get(&url)
                            .send_with(&layer)
                            .await
                            .unwrap(),
                    ))
                    .await
                }
                1 => {
                    whole(
                        layer
                            .resuming()
                            .layer(follows)
                            .oneshot(get)
                            .await
                            .unwrap()
                            .into_body(),
                    )
                    .await
                }
                _ => {
                    whole(
                        layer
                            .resuming()
                            .layer(BoxCloneSyncService::new(follows))
                            .oneshot(get)
                            .await
                            .unwrap()
                            .into_body(),
                    )
                    .await
                }
            };
            let expected = if finishes {
                Ok(true)
            } else {
                Err(StopReason::Changed)
            };
            assert_eq!(
                read.map(|bytes| bytes == version(1)),
                expected,
                "{targets:?} {tag} {client}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_tag_made_of_the_time_proves_nothing_about_a_file_that_was_just_written() {
    let written = |second| format!("Sat, 02 Jan 2027 12:00:{second} GMT");
    let now = httpdate::parse_http_date(NOW)
        .unwrap()
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap();
    let timed = format!("\"{:x}-a\"", now.as_secs());
    for (tag, modified, reason) in [
        (NGINX, Some(NOW.to_owned()), StopReason::NotResumable),
        (NGINX, Some(written(59)), StopReason::NotResumable),
        (&timed, None, StopReason::NotResumable),
        (NGINX, Some(written(58)), StopReason::Succeeded),
        (NGINX, None, StopReason::Succeeded),
        (HASH, Some(NOW.to_owned()), StopReason::Succeeded),
    ] {
        let step = answer(200, &[("etag", tag), ("date", NOW)], TEXT);
        let step = modified
            .into_iter()
            .fold(step, |step, date| step.header("last-modified", date));
        let (_, report, _) = download(exact(), [step.clone().break_after(4), step], get()).await;
        assert_eq!(report.stop_reason(), reason, "{tag}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_bytes_and_every_header_that_both_answers_have_must_agree() {
    use StopReason::{BadRange, Changed, Succeeded};
    let gzip = ("content-encoding", "gzip");
    for (first, second, text, reason) in [
        (None, None, "012x456789", Changed),
        (
            Some(("last-modified", A_MINUTE_AGO)),
            Some(("last-modified", NOW)),
            TEXT,
            Changed,
        ),
        (
            Some(("content-language", "en")),
            Some(("content-language", "de")),
            TEXT,
            Changed,
        ),
        (
            Some(("content-type", "text/csv")),
            Some(("content-type", "text/html")),
            TEXT,
            Changed,
        ),
        (Some(("content-language", "en")), None, TEXT, Succeeded),
        (Some(gzip), None, TEXT, Succeeded),
        (Some(gzip), None, "abcdefghij", Changed),
        (None, Some(gzip), TEXT, BadRange),
    ] {
        let head = |own| {
            Vec::from_iter(
                [("etag", "0x8D1234ABCD"), ("date", NOW)]
                    .into_iter()
                    .chain(own),
            )
        };
        let steps = [
            answer(200, &head(first), TEXT).break_after(4),
            answer(206, &head(second), text).header("content-range", "bytes 0-9/10"),
        ];
        let (bytes, report, script) = download(exact(), steps, get()).await;
        assert_eq!(script.seen()[1].head.headers["range"], "bytes=0-9");
        let expected = if reason == Succeeded { TEXT } else { "0123" };
        assert_eq!(
            (bytes, report.stop_reason()),
            (expected.into(), reason),
            "{first:?} {second:?}"
        );
    }
}

#[tokio::test]
async fn a_body_with_no_length_is_resumed_if_nothing_can_have_decoded_it() {
    let app = axum::Router::new().fallback(async |request| {
        let (mut head, body) = file_server(version(1), HASH, request).await.into_parts();
        head.headers.remove("content-length");
        Response::from_parts(head, stream(chunked(&read(body).await, 7000)))
    });
    let (url, layer) = (behind_a_bad_link(app, 30_000).await, instant(exact()));
    let hyper = layer
        .clone()
        .resuming()
        .layer(Client::builder(TokioExecutor::new()).build_http());
    let response = hyper.oneshot(request("GET", &url, "")).await.unwrap();
    assert!(whole(response.into_body()).await == Ok(version(1)));
    for (gzip, expected) in [(false, Ok(true)), (true, Err(StopReason::Unreported))] {
        let response = reqwest()
            .gzip(gzip)
            .build()
            .unwrap()
            .get(&url)
            .send_with(&layer)
            .await;
        let read = whole(reqwest::Body::from(response.unwrap())).await;
        assert_eq!(read.map(|bytes| bytes == version(1)), expected);
    }
}

/// Downloads `version(1)`. The first answer gives 10,000 bytes, and then `step` more after each `pause`.
/// Gives the seconds that it took, and the number of resumes that were sent and that worked.
async fn with_pauses(pause: u64, step: usize, later: Script) -> (u64, usize, u32) {
    let (began, is_first, resumes) = (Instant::now(), Arc::new(Mutex::new(true)), later.clone());
    let server = service_fn(move |request: Request<Body>| {
        let (is_first, mut later) = (
            std::mem::take(&mut *is_first.lock().unwrap()),
            later.clone(),
        );
        async move {
            if !is_first {
                return later.call(request).await;
            }
            let (head, _) = script([Step::file(version(1))])
                .call(request)
                .await?
                .into_parts();
            let rest = futures_util::stream::iter(chunked(&version(1).slice(10_000..), step));
            let rest = rest.then(move |piece| async move { (sleep(secs(pause)).await, piece).1 });
            let frames = futures_util::stream::iter([data(version(1).slice(..10_000))]).chain(rest);
            Ok::<_, BoxError>(Response::from_parts(
                head,
                Body::wrap(StreamBody::new(frames)),
            ))
        }
    });
    let response = layer(Policy::builder())
        .resuming()
        .layer(server)
        .call(get())
        .await;
    let mut body = response.unwrap().into_body();
    let (bytes, error) = read_all(&mut body).await;
    assert!(bytes == version(1) && error.is_none(), "{error:?}");
    let report = body.report().unwrap();
    assert_eq!(
        report.decisive().unwrap().verdict,
        Some(tower_reprise::Verdict::Success),
        "{report:#}"
    );
    (
        began.elapsed().as_secs(),
        resumes.seen().len(),
        report.resumes(),
    )
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_pauses_or_crawls_is_kept_until_a_resume_has_proved_good() {
    let good = Step::file(version(1));
    for (pause, step, later, expected) in [
        (33, 90_000, status(403), (33, 1, 0)),
        (33, 90_000, Step::hang(), (33, 1, 0)),
        (33, 90_000, good.clone().stall_after(1000), (33, 1, 0)),
        (33, 90_000, Step::file("changed"), (33, 1, 0)),
        (33, 90_000, good.clone(), (30, 1, 1)),
        // After each round that fails, the wait for the next is twice as long.
        (3600, 90_000, status(403), (3600, 6, 0)),
        (1, 10, good, (30, 1, 1)),
    ] {
        assert_eq!(with_pauses(pause, step, script([later])).await, expected);
    }
    let back_at_last = [vec![Step::refuse(); 4], vec![Step::file(version(1))]].concat();
    assert_eq!(
        with_pauses(86_400, 90_000, script(back_at_last)).await,
        (90, 5, 1)
    );
}

#[test]
fn a_body_that_is_read_where_there_is_no_timer_gives_its_bytes_or_an_error() {
    let no_timer = || {
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
    };
    for (shuts_down, breaks) in [(false, false), (true, false), (false, true), (true, true)] {
        let ((feed, body), home) = (pipe(), tokio::runtime::Runtime::new().unwrap());
        let body = Arc::new(Mutex::new(Some(body)));
        let server = service_fn(move |_| {
            let head = Response::builder()
                .header("etag", HASH)
                .header("content-length", 4);
            std::future::ready(head.body(body.lock().unwrap().take().unwrap_or_default()))
        });
        let call = home.block_on(layer(exact()).resuming().layer(server).call(get()));
        let (mut body, other) = (call.unwrap().into_body(), no_timer());
        let mut read = std::pin::pin!(read_all(&mut body));
        let _entered = (!shuts_down).then(|| other.enter());
        assert!(poll_once(read.as_mut()).is_pending());
        drop(shuts_down.then_some(home));
        assert!(poll_once(read.as_mut()).is_pending());
        feed.send(if breaks {
            Err("cut".into())
        } else {
            data("text")
        })
        .unwrap();
        drop(feed);
        let std::task::Poll::Ready((bytes, error)) = poll_once(read) else {
            panic!("it hangs")
        };
        assert_eq!(
            (bytes.len(), error.is_some()),
            (if breaks { 0 } else { 4 }, breaks)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_broke_each_time_that_it_was_buffered_reports_its_attempts() {
    let policy = exact().buffer_responses(100).idempotent(true);
    let (response, ..) = play(policy, [file().break_after(3)], post()).await;
    let error = read_all(response.unwrap().body_mut()).await.1.unwrap();
    assert_eq!(
        (error.report().attempts(), error.report().stop_reason()),
        (5, StopReason::AttemptsUsed)
    );
}
