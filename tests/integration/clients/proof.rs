//! A request counts as never sent only with proof.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::Full;
use hyper_util::client::legacy::{Client, connect::capture_connection};
use hyper_util::rt::TokioExecutor;
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_http::follow_redirect::FollowRedirect;
use tower_reprise::testing::Step;
use tower_reprise::{Body, BoxError, PolicyBuilder, Report, RequestBuilderExt, StopReason};

use crate::support::rig::*;
use crate::support::server::*;

type Boxed = BoxCloneService<Request<Body>, Response<String>, BoxError>;

/// Hides the type of `service`, as any stack of layers does.
fn boxed<S, B>(service: S) -> Boxed
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Into<BoxError> + 'static,
    B: 'static,
{
    let emptied = service.map_response(|response| response.map(|_| String::new()));
    BoxCloneService::new(emptied.map_err(Into::into))
}

async fn post_through(policy: PolicyBuilder, inner: Boxed, url: &str) -> Report {
    let mut client = instant(policy).layer(inner);
    let client = client.ready().await.unwrap();
    (client
        .call(request("POST", url, "pay 5"))
        .with_report()
        .await)
        .1
}

/// Clients that follow redirects with the request's extensions in sight of hyper, by name.
fn followers(link: Link) -> Vec<(&'static str, Boxed)> {
    let follow = || FollowRedirect::new(link.client());
    let hyper = link.client();
    let by_hand = service_fn(move |request| {
        let hyper = hyper.clone();
        async move {
            let response = hyper.request(request).await?;
            let location = response.headers()["location"].to_str().unwrap();
            hyper.get(location.parse().unwrap()).await
        }
    });
    let inner_layer = instant(exact().max_attempts(1)).layer(link.client());
    vec![
        ("tower-http", boxed(follow())),
        ("no extensions", boxed(follow().preserve_extensions(false))),
        ("by hand", boxed(by_hand)),
        ("over a layer", boxed(FollowRedirect::new(inner_layer))),
    ]
}

/// reqwest clients, which follow redirects, behind each kind of error.
fn adapters() -> Vec<(&'static str, Boxed)> {
    fn adapter<E: Into<BoxError> + 'static>(wrap: fn(reqwest::Error) -> E) -> Boxed {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        boxed(service_fn(move |request: Request<Body>| {
            let sent = client.post(request.uri().to_string()).body("pay 5").send();
            async move { sent.await.map(Response::from).map_err(wrap) }
        }))
    }
    let old = reqwest_012::Client::builder().no_proxy().build().unwrap();
    let old = service_fn(move |request: Request<Body>| {
        let sent = old.execute(request.map(|_| "pay 5").try_into().unwrap());
        async { sent.await.map(Response::from) }
    });
    vec![
        ("reqwest", adapter(std::convert::identity)),
        ("reqwest 0.12", boxed(old)),
        ("anyhow", adapter(anyhow::Error::from)),
        ("context", adapter(|e| anyhow::Error::from(e).context("x"))),
        ("middleware", adapter(reqwest_middleware::Error::from)),
        ("io", adapter(std::io::Error::other)),
    ]
}

#[tokio::test]
async fn a_post_that_was_redirected_to_a_closed_port_runs_once() {
    let (_port, closed) = closed_port();
    for (name, inner) in [followers(Link::Http1), unseen_followers(), adapters()].concat() {
        let server = Server::start(Link::Http1, [Act::SeeOther(Link::Http1.url(closed))]);
        let report = post_through(exact(), inner, &server.url).await;
        let found = (server.applied().len(), report.stop_reason());
        assert_eq!(found, (1, StopReason::Unsafe), "{name}");
    }
}

/// Clients whose first send shows nothing in the request's extensions.
fn unseen_followers() -> Vec<(&'static str, Boxed)> {
    let by_connection = service_fn(|request: Request<Body>| async move {
        let socket = tokio::net::TcpStream::connect(request.uri().authority().unwrap().as_str());
        let socket = hyper_util::rt::TokioIo::new(socket.await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);
        Ok::<_, BoxError>(sender.send_request(request).await?)
    });
    let by_connection = FollowRedirect::new(by_connection).preserve_extensions(false);
    let rebuilt =
        FollowRedirect::new(Link::Http1.client()).map_request(|mut request: Request<_>| {
            request.extensions_mut().clear();
            request
        });
    vec![
        ("connection", boxed(by_connection)),
        ("rebuilt", boxed(rebuilt)),
    ]
}

#[tokio::test]
async fn a_post_whose_second_hop_was_refused_or_shed_runs_once() {
    for (name, inner) in followers(Link::Http2) {
        let refuses = Server::start(Link::Http2, [Act::Refuse]);
        let server = Server::start(Link::Http2, [Act::SeeOther(refuses.url)]);
        post_through(exact(), inner, &server.url).await;
        assert_eq!(server.applied().len(), 1, "{name}");
    }
    let shed = Step::error(std::io::ErrorKind::ConnectionRefused);
    let script = script([status(303).header("location", "/next"), shed]);
    let inner = boxed(FollowRedirect::new(script.clone()));
    let report = post_through(exact(), inner, "http://host.test/").await;
    assert_eq!((script.seen().len(), report.attempts()), (2, 1));
}

#[tokio::test]
async fn a_post_that_was_refused_on_its_first_hop_is_retried() {
    let (_port, closed) = closed_port();
    let hyper = || Link::Http1.client();
    let stack = ServiceBuilder::new().timeout(secs(60)).concurrency_limit(1);
    let stacks = [
        ("boxed", boxed(hyper())),
        ("limits", boxed(stack.service(hyper()))),
        ("nested", boxed(instant(exact()).layer(boxed(hyper())))),
    ];
    for (name, inner) in followers(Link::Http1).into_iter().take(3).chain(stacks) {
        let mut client = instant(exact()).layer(inner);
        let request = request("POST", &Link::Http1.url(closed), "pay 5");
        let error = client.ready().await.unwrap().call(request).await;
        assert_eq!(error.unwrap_err().report().attempts(), 5, "{name}");
    }
}

#[tokio::test]
async fn what_the_policy_says_of_sends_counts_both_ways() {
    let (_port, closed) = closed_port();
    let url = Link::Http1.url(closed);
    for (name, inner) in adapters() {
        let report = post_through(exact().sends_once(true), inner, &url).await;
        assert_eq!(report.attempts(), 5, "{name}");
    }
    let denies = || instant(exact().sends_once(false));
    let bare = denies().layer(Link::Http1.client());
    let error = bare.oneshot(request("POST", &url, "")).await.unwrap_err();
    assert_eq!(error.report().stop_reason(), StopReason::Unsafe);
    let (_, report) = send(&denies(), &script([Step::refuse()]), post()).await;
    assert_eq!(report.stop_reason(), StopReason::Unsafe);
}

#[tokio::test]
async fn the_report_of_a_safe_request_does_not_deny_a_redirected_send() {
    let (_port, closed) = closed_port();
    let server = Server::start(Link::Http1, [Act::SeeOther(Link::Http1.url(closed))]);
    let client = instant(exact().max_attempts(2)).layer(FollowRedirect::new(Link::Http1.client()));
    let error = client.oneshot(request("DELETE", &server.url, "")).await;
    assert!(error.unwrap_err().report().earlier_possibly_applied());
}

#[tokio::test]
async fn the_callers_own_capture_still_sees_the_connection_and_proves_nothing_to_us() {
    let (_port, closed) = closed_port();
    let server = Server::start(Link::Http1, [Act::SeeOther(Link::Http1.url(closed))]);
    let mut post = request("POST", &server.url, "pay 5");
    let capture = capture_connection(&mut post);
    let follower = FollowRedirect::new(Link::Http1.client()).preserve_extensions(false);
    let sent = instant(exact()).layer(follower).oneshot(post);
    assert_eq!(sent.await.unwrap_err().report().attempts(), 1);
    assert!(capture.connection_metadata().is_some());

    let mut post = request("POST", &Link::Http1.url(closed), "pay 5");
    let _capture = capture_connection(&mut post);
    let bare = instant(exact()).layer(Link::Http1.client()).oneshot(post);
    assert_eq!(bare.await.unwrap_err().report().attempts(), 5);
}

#[tokio::test]
async fn a_goaway_proves_a_refusal_only_if_the_bare_client_polled_the_body() {
    async fn attempts<B, S>(client: S, method: &str, body: B, code: u8) -> u32
    where
        B: tower_reprise::RequestBody,
        S: Service<Request<B>, Error: Into<BoxError>> + Clone,
        tower_reprise::Retry<S>: Service<Request<B>, Error = tower_reprise::Error>,
    {
        let request = Request::builder().method(method).uri(goes_away(0, code));
        let client = instant(exact().max_attempts(2)).layer(client);
        let error = client.oneshot(request.body(body).unwrap()).await.err();
        error.unwrap().report().attempts()
    }
    let bare = || Link::Http2.client();
    let of_full = || {
        let mut client = Client::builder(TokioExecutor::new());
        client.http2_only(true).build_http()
    };
    // As a signer does, this polls the body, and sends another.
    let signer = || {
        of_full().map_request(|request: Request<Body>| {
            request.map(|body| Full::new(read(body).now_or_never().unwrap()))
        })
    };
    // NO_ERROR, INTERNAL_ERROR and ENHANCE_YOUR_CALM.
    for code in [0, 2, 11] {
        let found = [
            attempts(bare(), "POST", Body::from("x"), code).await,
            attempts(bare(), "POST", stream([data("x")]), code).await,
            attempts(bare(), "GET", Body::empty(), code).await,
            attempts(bare(), "POST", Body::empty(), code).await,
            attempts(of_full(), "POST", Full::<Bytes>::from("x"), code).await,
            attempts(boxed(bare()), "POST", Body::from("x"), code).await,
            attempts(signer(), "POST", Body::from("x"), code).await,
        ];
        assert_eq!(found, [2, 2, 2, 1, 1, 1, 1], "{code}");
    }
}

#[tokio::test]
async fn reqwest_is_kept_from_resending_an_unsafe_request_where_that_costs_no_redirect() {
    let client = reqwest::Client::builder().no_proxy();
    let client = client.http2_prior_knowledge().build().unwrap();
    for (body, policy, arrivals) in [
        (None, exact(), 1),
        (Some(""), exact(), 1),
        (Some("x"), exact().sends_once(true), 1),
        // These are reqwest's own two retries.
        (Some("x"), exact(), 3),
    ] {
        let server = Server::start(Link::Http2, [Act::Refuse]);
        let post = (body.into_iter()).fold(client.post(&server.url), |post, text| post.body(text));
        let sent = post.send_with(&instant(policy.max_attempts(1)));
        sent.await.unwrap_err();
        assert_eq!(server.arrivals(), arrivals, "{body:?}");
    }
    for body in ["", "x"] {
        let moved = Server::start(Link::Http2, [200]);
        let server = Server::start(Link::Http2, [Act::Moved(moved.url.clone())]);
        let post = client.post(&server.url).body(body);
        post.send_with(&instant(exact())).await.unwrap();
        assert_eq!(moved.bodies(), [body]);
    }
}

/// A client whose first connection the server has closed before the client could use it.
#[tokio::test]
async fn a_post_that_a_closed_connection_never_took_is_retried() {
    for link in [Link::Http1, Link::Http2] {
        let server = Server::start(link, [200]);
        let (listener, closes) = open_port();
        let first = Arc::new(Mutex::new(Some(listener)));
        let connector = service_fn(move |uri: http::Uri| {
            let first = first.lock().unwrap().take();
            Box::pin(async move {
                let Some(listener) = first else {
                    let socket = tokio::net::TcpStream::connect(uri.authority().unwrap().as_str());
                    return socket.await.map(hyper_util::rt::TokioIo::new);
                };
                let mut socket = tokio::net::TcpStream::connect(closes).await?;
                drop(listener.accept().await?);
                socket.readable().await?;
                tokio::io::AsyncWriteExt::shutdown(&mut socket).await?;
                Ok(hyper_util::rt::TokioIo::new(socket))
            })
        });
        let mut client = Client::builder(TokioExecutor::new());
        let client = client.http2_only(link.is_http2()).build(connector);
        let mut client = instant(exact()).layer(client);
        let sent = client.call(request("POST", &server.url, "pay 5"));
        let (_, report) = sent.with_report().await;
        assert_eq!(server.bodies(), ["pay 5"], "{link:?} {report:#}");
        assert!(report.attempts() == 2 && !report.earlier_possibly_applied());
    }
}

#[tokio::test]
async fn a_layer_around_reqwest_still_sees_the_bytes_of_an_unsafe_request() {
    let server = Server::start(Link::Http1, [200]);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let post = client.post(&server.url).body("x").build().unwrap();
    let signer = client.map_request(|request: reqwest::Request| {
        assert_eq!(request.body().unwrap().as_bytes(), Some(&b"x"[..]));
        request
    });
    let sent = instant(exact().sends_once(true))
        .layer(signer)
        .oneshot(post);
    assert_eq!(sent.await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_post_that_we_time_out_before_it_has_a_connection_is_retried() {
    let never = service_fn(|_: http::Uri| {
        std::future::pending::<std::io::Result<hyper_util::rt::TokioIo<tokio::net::TcpStream>>>()
    });
    let hyper = Client::builder(TokioExecutor::new()).build::<_, Body>(never);
    tokio::time::pause();
    let mut client = layer(exact().attempt_timeout(secs(1))).layer(hyper);
    let (_, report) = client.call(post()).with_report().await;
    assert!(report.attempts() == 5 && !report.earlier_possibly_applied());
}
