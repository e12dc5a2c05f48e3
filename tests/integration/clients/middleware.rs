//! The layer in `reqwest-middleware`, and around tonic's generated clients and servers.

use http::Extensions;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::Layer;
use tower_reprise::testing::{Script, Step};
use tower_reprise::{MockClock, Override, Policy, Report, Reported, RetryLayer, StopReason};

use crate::support::rig::*;

async fn serve(script: &Script) -> String {
    crate::support::rig::serve(axum::Router::new().fallback_service(infallible(script.clone())))
        .await
        + "/"
}

/// Counts the attempts in an extension.
fn count<'a>(
    request: reqwest::Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
    *extensions.get_or_insert_default::<u8>() += 1;
    next.run(request, extensions)
}

fn client(layer: RetryLayer) -> ClientWithMiddleware {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    ClientBuilder::new(client).with(layer).with(count).build()
}

#[tokio::test(flavor = "multi_thread")]
async fn it_retries_what_is_safe_or_declared_so_with_an_extension() {
    let script = script([503, 200, 503, 503, 200]);
    let (url, client) = (serve(&script).await, client(instant(exact())));
    let (request, mut extensions) = (client.get(&url).build().unwrap(), Extensions::new());
    let response = client
        .execute_with_extensions(request, &mut extensions)
        .await
        .unwrap();
    assert_eq!(
        (
            response.report().attempts(),
            response.url().as_str(),
            extensions.get::<u8>()
        ),
        (2, &*url, Some(&2))
    );

    let post = || {
        client
            .post(&url)
            .body(reqwest::Body::wrap(stream([data("pay")])))
    };
    assert_eq!(
        post().send().await.unwrap().report().stop_reason(),
        StopReason::Unsafe
    );
    let declared = tokio::spawn(
        post()
            .with_extension(Override::new().idempotent(true))
            .send(),
    );
    assert_eq!(declared.await.unwrap().unwrap().report().attempts(), 2);
    assert_eq!(script.seen()[4].body, Some("pay".into()));
}

#[tokio::test]
async fn its_errors_answer_is_connect_and_is_timeout() {
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client_once = client(instant(exact().sends_once(true)));
    let request = client_once
        .post(format!("http://{}/", closed.local_addr().unwrap()))
        .build()
        .unwrap();
    let mut extensions = Extensions::new();
    let error = client_once
        .execute_with_extensions(request, &mut extensions)
        .await
        .unwrap_err();
    assert!(error.is_connect() && !error.is_timeout() && error.url().is_some());
    assert_eq!(extensions.get::<Report>().unwrap().attempts(), 5);

    let (url, clock) = (serve(&script([Step::hang()])).await, MockClock::new());
    let client = client(layer(exact().total_timeout(secs(1))).with_clock(clock.clone()));
    let sent = tokio::spawn(client.get(url).send());
    clock.until_sleeping().await;
    clock.advance_to_next();
    let error = sent.await.unwrap().unwrap_err();
    assert!(error.is_timeout() && !error.is_connect());
    assert_eq!(
        Report::find(&error).unwrap().stop_reason(),
        StopReason::TotalTimeout
    );
}

#[tokio::test(start_paused = true)]
async fn a_status_that_ended_retries_says_so_and_keeps_all_that_the_server_sent() {
    let reply = |code| {
        status(200)
            .header("grpc-status", code)
            .header("grpc-message", "try%20later")
            .header("x-own", "1")
    };
    for (step, details, attempts) in [
        (
            reply("14").header("grpc-status-details-bin", "YQ"),
            "a",
            Some(5),
        ),
        (
            reply("14").header("grpc-status-details-bin", "not base64"),
            "",
            Some(5),
        ),
        (reply("5"), "", None),
    ] {
        let mut client =
            HealthClient::new(layer(exact().grpc_codes([Code::Unavailable])).layer(script([step])));
        let status = client
            .check(HealthCheckRequest::default())
            .await
            .unwrap_err();
        assert_eq!(
            (status.message(), status.details()),
            ("try later", details.as_bytes())
        );
        assert_eq!(status.metadata().get("x-own").unwrap(), "1");
        assert_eq!(Report::find(&status).map(Report::attempts), attempts);
        assert_eq!(
            status.to_string().contains("exhausted after 5 attempts"),
            status.code() == Code::Unavailable
        );
    }
}

#[tokio::test]
async fn tonics_server_takes_a_service_with_retries() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let service =
        RetryLayer::server(Policy::default()).layer(tonic_health::server::health_reporter().1);
    let server = tonic::transport::Server::builder().add_service(service);
    tokio::spawn(server.serve_with_incoming(tonic::transport::server::TcpIncoming::from(listener)));
    let channel = tonic::transport::Channel::from_shared(url)
        .unwrap()
        .connect_lazy();
    HealthClient::new(channel)
        .check(HealthCheckRequest::default())
        .await
        .unwrap();
}

#[tokio::test]
async fn a_url_that_cannot_be_kept_is_sent_once_and_the_report_says_why() {
    fn unavailable<'a>(
        _: reqwest::Request,
        _: &'a mut Extensions,
        _: Next<'a>,
    ) -> futures_util::future::BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        Box::pin(async {
            Ok(http::Response::builder()
                .status(503)
                .body("busy")
                .unwrap()
                .into())
        })
    }
    let client = ClientBuilder::new(reqwest::Client::new())
        .with(instant(exact()))
        .with(unavailable)
        .build();
    let url = format!("http://host.test/{}", "x".repeat(70_000));
    let response = client
        .execute(reqwest::Request::new(
            http::Method::GET,
            url.parse().unwrap(),
        ))
        .await
        .unwrap();
    assert_eq!(response.report().stop_reason(), StopReason::Unsendable);
    assert_eq!(response.text().await.unwrap(), "busy");
}
