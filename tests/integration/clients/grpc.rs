//! tonic clients against a real tonic server.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::uri::PathAndQuery;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, server::TcpIncoming};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;
use tower::{Layer, Service};
use tower_reprise::{Hedge, Match, MockClock, Policy, PolicyBuilder, Retry, RetryLayer, Routes};
use tower_reprise::{StopReason, testing::Step};

use crate::support::rig::*;
use crate::support::server::{Act, Link, Server, closed_port, open_port};

#[derive(Clone, Copy)]
enum Reply {
    Echo,
    /// Trailers only, with these extra trailers.
    Fail(Code, &'static [(&'static str, &'static str)]),
    /// Headers and a message, then this code.
    FailLate(Code),
    Hang,
}

const UNAVAILABLE: Reply = Reply::Fail(Code::Unavailable, &[]);

type Calls = Arc<Mutex<Vec<(MetadataMap, Vec<String>)>>>;
type Replies = BoxStream<'static, Result<String, Status>>;

/// Serves every method as a stream of strings each way, which is also how a unary call looks.
fn serve(listener: tokio::net::TcpListener, replies: Vec<Reply>) -> Calls {
    let calls = Calls::default();
    let log = calls.clone();
    let method = tower::service_fn(move |request: Request<Streaming<String>>| {
        let (log, replies) = (log.clone(), replies.clone());
        async move {
            let (metadata, _, messages) = request.into_parts();
            let messages: Vec<_> = messages.try_collect().await?;
            let reply = {
                let mut log = log.lock().unwrap();
                log.push((metadata, messages.clone()));
                replies[(log.len() - 1).min(replies.len() - 1)]
            };
            let echo = stream::iter(messages).map(Ok);
            match reply {
                Reply::Echo => Ok(Response::<Replies>::new(echo.boxed())),
                Reply::FailLate(code) => {
                    let late = async move {
                        (tokio::task::yield_now().await, Err(Status::new(code, ""))).1
                    };
                    Ok(Response::new(echo.chain(stream::once(late)).boxed()))
                }
                Reply::Fail(code, trailers) => {
                    let mut status = Status::new(code, "no");
                    for (name, value) in trailers {
                        status.metadata_mut().insert(*name, value.parse().unwrap());
                    }
                    Err(status)
                }
                Reply::Hang => std::future::pending().await,
            }
        }
    });
    let service = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let (method, mut grpc) = (
            method.clone(),
            tonic::server::Grpc::new(ProstCodec::default()),
        );
        async move { Ok::<_, Infallible>(grpc.streaming(method, request).await) }
    });
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    calls
}

fn channel(address: std::net::SocketAddr) -> Channel {
    Channel::from_shared(Link::Http2.url(address))
        .unwrap()
        .connect_lazy()
}

fn start(layer: &RetryLayer, replies: &[Reply]) -> (Retry<Channel>, Calls) {
    let (listener, address) = open_port();
    (
        layer.layer(channel(address)),
        serve(listener, replies.to_vec()),
    )
}

fn safe() -> PolicyBuilder {
    exact().grpc_codes([Code::Unavailable, Code::Aborted])
}

fn grpc_call<B>(body: B) -> http::Request<B> {
    let call = http::Request::post("/test.Echo/Say").body(body).unwrap();
    with_header(call, "content-type", "application/grpc+proto")
}

async fn unary(
    client: Retry<Channel>,
    path: &'static str,
    request: Request<String>,
) -> Result<String, Code> {
    let mut grpc = tonic::client::Grpc::new(client);
    grpc.ready().await.unwrap();
    let reply = grpc
        .unary(
            request,
            PathAndQuery::from_static(path),
            ProstCodec::default(),
        )
        .await;
    reply
        .map(Response::into_inner)
        .map_err(|status| status.code())
}

async fn hello(client: Retry<Channel>) -> Result<String, Code> {
    unary(client, "/test.Echo/Say", Request::new("hello".into())).await
}

async fn streaming(client: Retry<Channel>, path: &'static str) -> Vec<String> {
    let mut grpc = tonic::client::Grpc::new(client);
    grpc.ready().await.unwrap();
    let request = Request::new(stream::iter(["a", "b", "c"].map(String::from)));
    let replies = grpc.streaming(
        request,
        PathAndQuery::from_static(path),
        ProstCodec::default(),
    );
    replies
        .await
        .unwrap()
        .into_inner()
        .try_collect()
        .await
        .unwrap()
}

#[tokio::test]
async fn the_table_holds_for_grpc() {
    use Code::*;
    const PUSHBACK: &str = "grpc-retry-pushback-ms";
    for (row, (policy, first, code, waits)) in [
        (safe(), Reply::Echo, None, &[][..]),
        (safe(), UNAVAILABLE, None, &[200]),
        (safe(), Reply::Fail(Aborted, &[]), None, &[200]),
        (safe(), Reply::Fail(NotFound, &[]), Some(NotFound), &[]),
        (
            exact().grpc_codes([Aborted]),
            UNAVAILABLE,
            Some(Unavailable),
            &[],
        ),
        (exact(), UNAVAILABLE, Some(Unavailable), &[]),
        (exact().idempotent(true), UNAVAILABLE, None, &[200]),
        (
            exact().idempotent(true),
            Reply::Fail(Internal, &[]),
            Some(Internal),
            &[],
        ),
        (
            safe().buffer_responses(999),
            Reply::FailLate(Unavailable),
            Some(Unavailable),
            &[],
        ),
        (
            safe(),
            Reply::Fail(Unavailable, &[(PUSHBACK, "1500")]),
            None,
            &[1500],
        ),
        (
            safe(),
            Reply::Fail(Unavailable, &[(PUSHBACK, "0")]),
            None,
            &[200],
        ),
        (
            safe(),
            Reply::Fail(Unavailable, &[(PUSHBACK, "-1")]),
            Some(Unavailable),
            &[],
        ),
        (
            safe(),
            Reply::Fail(Unavailable, &[(PUSHBACK, "soon")]),
            Some(Unavailable),
            &[],
        ),
        (
            safe(),
            Reply::Fail(Unavailable, &[(PUSHBACK, "60000")]),
            Some(Unavailable),
            &[],
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let clock = MockClock::auto();
        let (client, calls) = start(
            &layer(policy).with_clock(clock.clone()),
            &[first, Reply::Echo],
        );
        assert_eq!(
            hello(client).await,
            code.map_or(Result::Ok("hello".into()), Err),
            "row {row}"
        );
        assert_eq!(
            clock.waits(),
            waits.iter().copied().map(ms).collect::<Vec<_>>(),
            "row {row}"
        );
        assert_eq!(calls.lock().unwrap().len(), waits.len() + 1, "row {row}");
    }
}

#[tokio::test]
async fn a_stream_is_replayed_and_each_attempt_is_counted() {
    let (client, calls) = start(&instant(safe()), &[UNAVAILABLE, UNAVAILABLE, Reply::Echo]);
    assert_eq!(streaming(client, "/test.Echo/Chat").await, ["a", "b", "c"]);
    for ((metadata, messages), count) in
        calls
            .lock()
            .unwrap()
            .iter()
            .zip([None, Some("1"), Some("2")])
    {
        let previous = metadata.get("grpc-previous-rpc-attempts");
        assert_eq!(previous.map(|count| count.to_str().unwrap()), count);
        assert_eq!(messages, &["a", "b", "c"]);
    }
}

#[tokio::test]
async fn the_timeout_shrinks_and_bounds_the_retries() {
    let (client, calls) = start(&instant(safe().constant(ms(400))), &[UNAVAILABLE]);
    let mut request = Request::new(String::new());
    request.set_timeout(secs(1));
    assert_eq!(
        unary(client, "/test.Echo/Say", request).await,
        Err(Code::Unavailable)
    );
    let calls = calls.lock().unwrap();
    let timeouts: Vec<_> = calls
        .iter()
        .map(|(sent, _)| sent.get("grpc-timeout").unwrap())
        .collect();
    assert_eq!(timeouts, ["1000000u", "600000u", "200000u"]);
}

#[tokio::test]
async fn each_method_has_its_policy() {
    let routes = Routes::builder(Policy::default())
        .route(
            Match::path("/test.Echo/{method}"),
            safe().max_attempts(2).build().unwrap(),
        )
        .route(
            Match::path("/test.Echo/Get"),
            safe().max_attempts(3).build().unwrap(),
        );
    let layer = RetryLayer::new(routes.build().unwrap()).with_clock(MockClock::auto());
    for (path, attempts) in [
        ("/test.Echo/Get", 3),
        ("/test.Echo/Say", 2),
        ("/test.Bank/Pay", 1),
    ] {
        let (client, calls) = start(&layer, &[UNAVAILABLE]);
        unary(client, path, Request::new(String::new()))
            .await
            .unwrap_err();
        assert_eq!(calls.lock().unwrap().len(), attempts);
    }
}

#[tokio::test]
async fn by_default_a_generated_client_retries_a_call_that_was_never_sent() {
    let (port, address) = closed_port();
    let clock = MockClock::new();
    let mut client = HealthClient::new(
        layer(exact())
            .with_clock(clock.clone())
            .layer(channel(address)),
    );
    let call = tokio::spawn(async move { client.check(HealthCheckRequest::default()).await });
    clock.until_sleeping().await;
    let health = tonic_health::server::health_reporter().1;
    let incoming = TcpIncoming::from(port.listen(8).unwrap());
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(health, incoming));
    clock.advance_to_next();
    let response = call.await.unwrap().unwrap();
    assert_eq!(
        response
            .extensions()
            .get::<tower_reprise::Report>()
            .unwrap()
            .attempts(),
        2
    );
}

#[tokio::test]
async fn a_hung_call_is_hedged_or_times_out_with_a_grpc_code() {
    for (policy, expected) in [
        (safe().hedge(Hedge::After(secs(1))), Ok("hello".into())),
        (
            exact().attempt_timeout(secs(1)),
            Err(Code::DeadlineExceeded),
        ),
    ] {
        let clock = MockClock::new();
        let (client, calls) = start(
            &layer(policy).with_clock(clock.clone()),
            &[Reply::Hang, Reply::Echo],
        );
        let call = tokio::spawn(hello(client));
        while calls.lock().unwrap().is_empty() {
            tokio::task::yield_now().await;
        }
        clock.advance(secs(1));
        assert_eq!(call.await.unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_not_grpc_is_mapped_and_a_malformed_one_is_survived() {
    let coded = |code| {
        status(200)
            .header("grpc-status", code)
            .header("grpc-status-details-bin", "!")
    };
    let mapped = [
        (400, 13),
        (401, 16),
        (403, 7),
        (404, 12),
        (429, 14),
        (502, 14),
        (503, 14),
        (504, 14),
        (500, 2),
    ];
    let malformed = [
        ("0", 0),
        ("16", 16),
        ("17", 2),
        ("99", 2),
        ("-1", 2),
        ("x", 2),
    ];
    let mapped = mapped.map(|(http, code)| (status(http), code));
    for (step, code) in mapped
        .into_iter()
        .chain(malformed.map(|(text, code)| (coded(text), code)))
    {
        let mut client = layer(safe()).layer(script([step]));
        let (_, report) = client
            .call(grpc_call(tonic::body::Body::empty()))
            .with_report()
            .await;
        assert_eq!(
            report.history()[0].answer,
            tower_reprise::Answer::Grpc(code)
        );
        assert_eq!(report.attempts(), if code == 14 { 5 } else { 1 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_is_retried_by_the_code_of_its_status() {
    for (code, attempts) in [(Code::Unavailable, 5), (Code::NotFound, 1)] {
        let fails = async || Err::<(), _>(Status::new(code, ""));
        let (_, report) = layer(exact()).run_idempotent(fails).with_report().await;
        assert_eq!(report.attempts(), attempts);
    }
}

#[tokio::test]
async fn a_broken_stream_is_retried_only_if_its_code_is_listed() {
    use h2::Reason;
    let reset = Act::ResetStream;
    for (act, code) in [
        (reset(Reason::INTERNAL_ERROR), Code::Internal),
        (reset(Reason::CANCEL), Code::Cancelled),
        (reset(Reason::ENHANCE_YOUR_CALM), Code::ResourceExhausted),
        (reset(Reason::INADEQUATE_SECURITY), Code::PermissionDenied),
        (Act::Reset, Code::Unavailable),
    ] {
        for listed in [code, Code::Unavailable, Code::Aborted] {
            let server = Server::start(Link::Http2, [act.clone()]);
            let channel = Channel::from_shared(server.url.clone()).unwrap();
            let layer = instant(exact().max_attempts(2).grpc_codes([listed]));
            hello(layer.layer(channel.connect_lazy()))
                .await
                .unwrap_err();
            let expected = if listed == code { 2 } else { 1 };
            assert_eq!(server.arrivals(), expected, "{act:?} {listed:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_content_type_says_what_is_grpc() {
    let script = || script([status(200).header("grpc-status", "14"), status(200)]);
    let mut client = layer(safe()).layer(script());
    let through_a_proxy = client.call(grpc_call(axum::body::Body::empty()));
    assert_eq!(through_a_proxy.with_report().await.1.attempts(), 2);
    let ours = send(&layer(safe()), &script(), grpc_call("".into()));
    assert_eq!(ours.await.1.attempts(), 2);
    let mut client = layer(safe()).layer(script());
    let not_grpc = client.call(http::Request::new(tonic::body::Body::empty()));
    assert_eq!(not_grpc.with_report().await.1.attempts(), 1);
}

#[tokio::test(start_paused = true)]
async fn two_pushbacks_stop_the_retries() {
    let twice = |step: Step, millis| step.header("grpc-retry-pushback-ms", millis);
    let step = ["1", "1"].into_iter().fold(status(503), twice);
    let (_, report, _) = play(safe(), [step], grpc_call("".into())).await;
    assert_eq!(report.stop_reason(), StopReason::ServerRefused);
}

#[tokio::test(start_paused = true)]
async fn a_server_layer_answers_and_marks_in_grpcs_terms() {
    const PUSHBACK: &str = "grpc-retry-pushback-ms";
    let unavailable = || status(200).header("grpc-status", "14");
    for (step, code, pushback) in [
        (Step::hang(), Code::DeadlineExceeded, "-1"),
        (unavailable(), Code::Unavailable, "-1"),
        (unavailable().header(PUSHBACK, "9"), Code::Unavailable, "9"),
    ] {
        let policy = safe().attempt_timeout(secs(1)).build().unwrap();
        let handler = infallible(script([step]));
        let server = RetryLayer::server(policy).mark_exhausted().layer(handler);
        let mut grpc = tonic::client::Grpc::new(server);
        let (request, path) = (Request::new(String::new()), "/a/b".parse().unwrap());
        let reply = grpc.unary::<_, String, _>(request, path, ProstCodec::default());
        let status = reply.await.unwrap_err();
        let values: Vec<_> = status.metadata().get_all(PUSHBACK).iter().collect();
        assert!(status.code() == code && values == [pushback], "{status:?}");
        assert!(!status.metadata().contains_key("x-should-retry"));
    }
}

/// `interop/run` starts the server, and passes its address.
#[tokio::test]
#[ignore = "needs the grpcio server"]
async fn against_grpcio() {
    let address = std::env::var("GRPCIO_ADDRESS").unwrap().parse().unwrap();
    let call = async |policy, path, timeout: Option<Duration>| {
        let (clock, mut request) = (MockClock::auto(), Request::new("hello".to_owned()));
        timeout
            .into_iter()
            .for_each(|timeout| request.set_timeout(timeout));
        let client = layer(policy)
            .with_clock(clock.clone())
            .layer(channel(address));
        (unary(client, path, request).await, clock.waits())
    };
    let echoed = || Ok("hello".to_owned());
    assert_eq!(
        call(safe(), "/Echo/Flaky", None).await,
        (echoed(), vec![ms(200), ms(400)])
    );
    assert_eq!(
        call(exact(), "/Echo/Flaky", None).await,
        (Err(Code::Unavailable), vec![])
    );
    assert_eq!(
        call(safe(), "/Echo/Pushback", None).await,
        (echoed(), vec![ms(1500)])
    );
    assert_eq!(
        call(safe(), "/Echo/Refuse", None).await,
        (Err(Code::Unavailable), vec![])
    );
    assert_eq!(
        call(safe(), "/Echo/Committed", None).await,
        (Err(Code::Unavailable), vec![])
    );
    let hurried = call(safe().base(secs(4)), "/Echo/Hurried", Some(secs(10))).await;
    assert_eq!(hurried, (echoed(), vec![secs(4)]));
    assert_eq!(
        streaming(instant(safe()).layer(channel(address)), "/Echo/Chat").await,
        ["a", "b", "c"]
    );
}
