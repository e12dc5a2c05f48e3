//! One table of behaviour over real sockets, through hyper, axum and reqwest.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::routing::get as get_route;
use bytes::Bytes;
use http::{Request, StatusCode};
use tower::{Layer, Service, ServiceExt};
use tower_reprise::StopReason::{self, *};
use tower_reprise::testing::{Script, Step};
use tower_reprise::{Body, EventKind, MockClock, Override, PolicyBuilder, Report, Reported};
use tower_reprise::{Policy, RequestBuilderExt, RetryLayer};

use crate::support::rig::*;
use crate::support::server::*;

const TEXT: &str = "the request's body";

struct Case {
    method: &'static str,
    header: Option<(&'static str, &'static str)>,
    streamed: bool,
    policy: PolicyBuilder,
    first: Step,
    /// The status that the caller gets, why, and after which waits.
    expected: (u16, StopReason, Vec<Duration>),
}

fn table() -> Vec<Case> {
    let key = Some(("idempotency-key", "k"));
    let hint = |value| status(429).header("retry-after", value);
    let refusal = status(503).header("x-should-retry", "false");
    let rows = [
        ("PUT", None, exact(), status(200), 200, Succeeded, None),
        ("PUT", None, exact(), status(503), 200, Succeeded, Some(200)),
        ("PUT", None, exact(), status(404), 404, Permanent, None),
        (
            "PUT",
            None,
            exact().max_attempts(1),
            status(500),
            500,
            AttemptsUsed,
            None,
        ),
        ("POST", None, exact(), status(502), 502, Unsafe, None),
        ("POST", None, exact(), hint("1"), 429, Unsafe, None),
        (
            "POST",
            None,
            exact().idempotent(true),
            status(502),
            200,
            Succeeded,
            Some(200),
        ),
        (
            "POST",
            None,
            exact().generate_key(true),
            status(502),
            200,
            Succeeded,
            Some(200),
        ),
        (
            "POST",
            key,
            exact().trust_keys(true),
            status(502),
            200,
            Succeeded,
            Some(200),
        ),
        (
            "POST",
            key,
            exact().trust_keys(false),
            status(502),
            502,
            Unsafe,
            None,
        ),
        (
            "PUT",
            Some(("if-match", "\"1\"")),
            exact(),
            status(503),
            503,
            Unsafe,
            None,
        ),
        (
            "PUT",
            None,
            exact().cap(secs(5)),
            hint("20"),
            200,
            Succeeded,
            Some(20_000),
        ),
        (
            "PUT",
            None,
            exact(),
            hint("1.5"),
            200,
            Succeeded,
            Some(1500),
        ),
        ("PUT", None, exact(), hint("0"), 200, Succeeded, Some(200)),
        ("PUT", None, exact(), hint("3600"), 429, HintTooLong, None),
        ("PUT", None, exact(), refusal, 503, ServerRefused, None),
        (
            "PUT",
            None,
            exact().deadline(secs(1)).base(secs(5)),
            status(503),
            503,
            Deadline,
            None,
        ),
        (
            "PUT",
            None,
            exact().buffer_responses(3),
            status(200),
            200,
            Succeeded,
            None,
        ),
    ];
    let case =
        |(method, header, policy, first, code, reason, wait): (_, _, _, Step, _, _, Option<_>),
         streamed| Case {
            method,
            header,
            streamed,
            policy,
            first: first.body("first"),
            expected: (code, reason, wait.map(ms).into_iter().collect()),
        };
    let too_large = (
        "PUT",
        None,
        exact().replay_limit(8),
        status(503),
        503,
        BodyTooLarge,
        None,
    );
    let both = rows
        .into_iter()
        .flat_map(|row| [case(row.clone(), false), case(row, true)]);
    both.chain([case(too_large, true)]).collect()
}

fn serve(app: Router) -> String {
    let (listener, address) = open_port();
    tokio::spawn(axum::serve(listener, app).into_future());
    Link::Http1.url(address)
}

fn app(script: &Script) -> Router {
    let script = script.clone();
    Router::new().fallback(async move |request: axum::extract::Request| {
        script
            .oneshot(request)
            .await
            .map_err(|_| StatusCode::IM_A_TEAPOT)
    })
}

fn reqwest_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

type Got = (StatusCode, Bytes, Report);

async fn through_hyper(policy: PolicyBuilder, script: &Script, mut request: Request<Body>) -> Got {
    *request.uri_mut() = serve(app(script)).parse().unwrap();
    let response = instant(policy)
        .layer(Link::Http1.client())
        .oneshot(request)
        .await
        .unwrap();
    let (status, report) = (response.status(), response.report());
    (status, read(response).await, report)
}

async fn through_axum(policy: PolicyBuilder, script: &Script, mut request: Request<Body>) -> Got {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let sink = reports.clone();
    let layer = RetryLayer::server(policy.build().unwrap()).with_clock(MockClock::auto());
    let layer = layer.with_observer(move |event| {
        if let EventKind::Finished(report) = event.kind {
            sink.lock().unwrap().push(report.clone());
        }
    });
    *request.uri_mut() = serve(app(script).layer(layer)).parse().unwrap();
    let response = Link::Http1.client().request(request).await.unwrap();
    let report = reports.lock().unwrap().pop().unwrap();
    (response.status(), read(response).await, report)
}

async fn through_reqwest(policy: PolicyBuilder, script: &Script, request: Request<Body>) -> Got {
    let url = format!("{}path?query", serve(app(script)));
    let (head, body) = request.into_parts();
    let body = match http_body::Body::size_hint(&body).exact() {
        Some(_) => read(body).await.into(),
        None => reqwest::Body::wrap_stream(http_body_util::BodyDataStream::new(body)),
    };
    let request = reqwest_client().build().unwrap().request(head.method, &url);
    let response = request
        .headers(head.headers)
        .body(body)
        .send_with(&instant(policy));
    let response = response.await.unwrap();
    assert_eq!(response.url().as_str(), url);
    let (status, report) = (response.status(), response.report());
    (status, response.bytes().await.unwrap(), report)
}

async fn run_table(through: impl AsyncFn(PolicyBuilder, &Script, Request<Body>) -> Got) {
    for (row, case) in table().into_iter().enumerate() {
        let script = script([case.first, status(200).body("second")]);
        let body = if case.streamed {
            stream(chunked(&TEXT.into(), 5))
        } else {
            TEXT.into()
        };
        let mut request = with_header(request(case.method, "/", body), "x-own", "1");
        if let Some((name, value)) = case.header {
            request = with_header(request, name, value);
        }
        let (status, text, report) = through(case.policy, &script, request).await;
        assert_eq!(
            (status.as_u16(), report.stop_reason(), report.delays()),
            case.expected,
            "row {row}"
        );
        let seen = script.seen();
        assert_eq!(
            (seen.len(), report.attempts() as usize),
            (case.expected.2.len() + 1, seen.len())
        );
        assert_eq!(text, ["first", "second"][seen.len() - 1], "row {row}");
        for attempt in &seen {
            assert_eq!(attempt.body, Some(TEXT.into()), "row {row}");
            assert_eq!(
                (&attempt.head.uri, &attempt.head.headers),
                (&seen[0].head.uri, &seen[0].head.headers)
            );
        }
    }
}

#[tokio::test]
async fn the_table_holds_for_hyper() {
    run_table(through_hyper).await;
}

#[tokio::test]
async fn the_table_holds_for_axum() {
    run_table(through_axum).await;
}

#[tokio::test]
async fn the_table_holds_for_reqwest() {
    run_table(through_reqwest).await;
}

#[tokio::test(start_paused = true)]
async fn on_one_axum_route_a_timeout_is_a_504() {
    let policy = exact()
        .attempt_timeout(secs(1))
        .max_attempts(2)
        .build()
        .unwrap();
    let hangs = get_route(std::future::pending::<()>).layer(RetryLayer::server(policy));
    let response = Router::new()
        .route("/", hangs)
        .oneshot(get())
        .await
        .unwrap();
    assert_eq!(
        (response.status().as_u16(), response.report().attempts()),
        (504, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_believes_neither_the_callers_key_nor_its_authority() {
    let policy = exact()
        .budget(crate::budget::tokens::still(3))
        .build()
        .unwrap();
    let app = app(&script([503])).layer(RetryLayer::server(policy));
    let keyed = with_header(post(), "idempotency-key", "k");
    let elsewhere = request("GET", "http://other.test/", "");
    for (request, attempts) in [(keyed, 1), (get(), 4), (elsewhere, 1)] {
        assert_eq!(
            app.clone()
                .oneshot(request)
                .await
                .unwrap()
                .report()
                .attempts(),
            attempts
        );
    }
}

#[tokio::test]
async fn reqwest_does_not_repeat_a_post_because_a_later_hop_failed() {
    let (_port, closed) = closed_port();
    let script = script([status(303).header("location", Link::Http1.url(closed))]);
    let request = reqwest_client().build().unwrap().post(serve(app(&script)));
    let error = request.send_with(&instant(exact())).await.unwrap_err();
    assert!(error.downcast_ref::<reqwest::Error>().unwrap().is_connect());
    assert_eq!(
        (script.seen().len(), error.report().stop_reason()),
        (1, Unsafe)
    );
}

#[tokio::test]
async fn reqwest_retries_an_unsent_post_once_it_is_known_to_send_once() {
    let (_port, closed) = closed_port();
    let client = reqwest_client()
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap();
    let sent = client
        .post(Link::Http1.url(closed))
        .send_with(&instant(exact().sends_once(true)));
    assert_eq!(
        tokio::spawn(sent)
            .await
            .unwrap()
            .unwrap_err()
            .report()
            .attempts(),
        5
    );
}

#[tokio::test]
async fn reqwest_can_still_follow_a_307_with_a_body_on_a_retry() {
    let script = script([
        status(503),
        status(307).header("location", "/moved"),
        status(200),
    ]);
    let request = reqwest_client()
        .build()
        .unwrap()
        .put(serve(app(&script)))
        .body(TEXT);
    let response = request.send_with(&instant(exact())).await.unwrap();
    assert_eq!(
        (response.url().path(), response.content_length()),
        ("/moved", Some(0))
    );
    assert_eq!(script.seen()[2].body, Some(TEXT.into()));
}

#[tokio::test]
async fn reqwest_sends_the_same_multipart_form_again_under_an_override() {
    let script = script([503, 200]);
    let form = reqwest::multipart::Form::new().text("field", TEXT);
    let request = reqwest_client()
        .build()
        .unwrap()
        .post(serve(app(&script)))
        .multipart(form);
    let own = Override::new().idempotent(true);
    request
        .send_with_override(&instant(exact()), own)
        .await
        .unwrap();
    let [first, second] = &script.seen()[..] else {
        panic!("{script:?}")
    };
    assert_eq!(
        (&first.body, &first.head.headers),
        (&second.body, &second.head.headers)
    );
    assert!(String::from_utf8_lossy(second.body.as_ref().unwrap()).contains(TEXT));
}

#[tokio::test]
async fn reqwest_as_a_service_reads_overrides_and_fails_a_bad_url_at_once() {
    let (script, client) = (script([503]), reqwest_client().build().unwrap());
    let request =
        Request::get(serve(app(&script))).extension(Override::new().policy(Policy::never()));
    let request = reqwest::Request::try_from(request.body("").unwrap()).unwrap();
    instant(exact())
        .layer(client.clone())
        .call(request)
        .await
        .unwrap();
    assert_eq!(script.seen().len(), 1);
    for url in ["not a url", "ftp://127.0.0.1/", "file:///x"] {
        let error = client
            .get(url)
            .send_with(&instant(exact()))
            .await
            .unwrap_err();
        assert_eq!(error.report().stop_reason(), Permanent, "{url}");
    }
}

#[tokio::test]
async fn a_closure_retries_send_read_and_parse_as_one() {
    let json = |text: &'static str| Act::Answer(200, text.into());
    for (acts, attempts, reason) in [
        (
            vec![503.into(), Act::Truncate("[1, 2]".into()), json("[1, 2]")],
            3,
            Succeeded,
        ),
        (vec![404.into()], 1, Permanent),
        (vec![json("not json")], 1, Permanent),
    ] {
        let (server, client) = (
            Server::start(Link::Http1, acts),
            reqwest_client().build().unwrap(),
        );
        let work = async || {
            client
                .get(&server.url)
                .send()
                .await?
                .error_for_status()?
                .json::<[u8; 2]>()
                .await
        };
        let (_, report) = instant(exact()).run_idempotent(work).with_report().await;
        assert_eq!(
            (report.attempts(), report.stop_reason()),
            (attempts, reason)
        );
    }
}
