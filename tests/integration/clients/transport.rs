//! Real errors from real connections.

use std::io;
use std::sync::{Arc, Mutex};

use http::Request;
use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_reprise::Verdict::{NotApplied, Permanent, Transient};
use tower_reprise::{Answer, Body, BoxError, ErrorKind, EventKind, Reported, Verdict};

use crate::support::rig::*;
use crate::support::server::*;

/// What the layer makes of one POST that ends in an error.
async fn diagnosis<S, B>(client: S, url: &str) -> (ErrorKind, Verdict)
where
    S: Service<Request<Body>, Response = http::Response<B>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Data = bytes::Bytes>,
{
    let sent = instant(exact().max_attempts(1))
        .layer(client)
        .oneshot(request("POST", url, "x"));
    let error = sent.await.unwrap_err();
    match error.report().history() {
        [
            tower_reprise::Attempt {
                answer: Answer::Error(kind),
                verdict,
                ..
            },
        ] => (*kind, verdict.unwrap()),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_post_that_was_refused_a_connection_is_retried_and_arrives_once() {
    for link in Link::ALL {
        let (socket, address) = closed_port();
        let (socket, server) = (Mutex::new(Some(socket)), Arc::new(Mutex::new(None)));
        let started = server.clone();
        let layer = instant(exact()).with_observer(move |event| {
            if let EventKind::Retrying { .. } = event.kind {
                let listener = socket.lock().unwrap().take().unwrap().listen(8).unwrap();
                *started.lock().unwrap() = Some(Server::on(listener, link, [200]));
            }
        });
        let request = request("POST", &link.url(address), stream([data("pay 5")]));
        let report = layer
            .layer(link.client())
            .oneshot(request)
            .await
            .unwrap()
            .report();
        assert_eq!(
            report.history()[0].answer,
            Answer::Error(ErrorKind::Connect)
        );
        assert!(!report.earlier_possibly_applied());
        assert_eq!(server.lock().unwrap().as_ref().unwrap().bodies(), ["pay 5"]);
    }
}

#[tokio::test]
async fn a_post_whose_stream_was_refused_is_retried() {
    let server = Server::start(Link::Http2, [Act::Refuse, 200.into()]);
    let client = instant(exact()).layer(Link::Http2.client());
    let response = client
        .oneshot(request("POST", &server.url, "pay 5"))
        .await
        .unwrap();
    assert_eq!(
        response.report().history()[0].answer,
        Answer::Error(ErrorKind::Refused)
    );
    assert_eq!(server.bodies(), ["pay 5"]);
}

#[tokio::test]
async fn after_a_reset_a_post_is_not_repeated_and_a_put_is() {
    for link in Link::ALL {
        let server = Server::start(link, [Act::Reset, Act::Reset, 200.into()]);
        assert_eq!(
            diagnosis(link.client(), &server.url).await,
            (ErrorKind::Reset, Transient)
        );
        let client = instant(exact()).layer(link.client());
        client
            .oneshot(request("PUT", &server.url, "put"))
            .await
            .unwrap();
        assert_eq!(server.bodies(), ["x", "put", "put"], "{link:?}");
    }
}

#[tokio::test]
async fn a_goaway_clears_only_the_streams_that_it_did_not_process() {
    for (last_stream, code, expected) in [
        (0, 0, (ErrorKind::Refused, NotApplied)),
        (0, 11, (ErrorKind::Refused, NotApplied)),
        (1, 0, (ErrorKind::Reset, Transient)),
        (1, 2, (ErrorKind::Reset, Transient)),
    ] {
        let found = diagnosis(Link::Http2.client(), &goes_away(last_stream, code)).await;
        assert_eq!(found, expected, "{last_stream} {code}");
    }
}

#[tokio::test]
async fn a_reply_that_is_not_http_is_possibly_applied() {
    let address = raw_server(b"\x00\x01 what\r\n\r\n".to_vec(), |bytes| {
        bytes.ends_with(b"\nx")
    });
    let found = diagnosis(Link::Http1.client(), &Link::Http1.url(address)).await;
    assert_eq!(found, (ErrorKind::Reset, Transient));
}

#[tokio::test]
async fn a_handshake_that_is_cut_short_is_retried_and_one_that_cannot_work_is_not() {
    let tls = Link::Tls1;
    let alert = |description| vec![21, 3, 3, 0, 2, 2, description];
    for (reply, expected) in [
        (vec![], (ErrorKind::Connect, NotApplied)),
        (alert(80), (ErrorKind::Tls, NotApplied)),
        (alert(40), (ErrorKind::Tls, Permanent)),
        (
            b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(),
            (ErrorKind::Tls, Permanent),
        ),
    ] {
        let url = tls.url(raw_server(reply, |bytes| !bytes.is_empty()));
        assert_eq!(diagnosis(tls.client(), &url).await, expected);
    }
    let distrustful = tls.client_trusting(rustls::RootCertStore::empty());
    let server = Server::start(tls, [200]);
    assert_eq!(
        diagnosis(distrustful, &server.url).await,
        (ErrorKind::Tls, Permanent)
    );
}

#[tokio::test]
async fn a_corrupt_tls_record_in_mid_stream_is_transient_however_it_is_wrapped() {
    #[derive(Debug, thiserror::Error)]
    #[error("outer")]
    struct Outer(#[source] io::Error);

    let (listener, address) = open_port();
    tokio::spawn(async move {
        let mut tls = acceptor().accept(listener.accept().await?.0).await?;
        tls.read_u8().await?;
        let record = [[23, 3, 3, 0, 32].as_slice(), &[7; 32]].concat();
        tls.get_mut().0.write_all(&record).await?;
        tls.get_mut().0.read_to_end(&mut Vec::new()).await
    });
    let wrapped = Link::Tls1
        .client()
        .map_err(|error| Outer(io::Error::other(error)));
    let found = diagnosis(wrapped, &Link::Tls1.url(address)).await;
    assert_eq!(found, (ErrorKind::Reset, Transient));
}

#[tokio::test]
async fn a_url_that_the_client_cannot_use_is_permanent() {
    let (_port, address) = closed_port();
    let plain = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http();
    let expected = (ErrorKind::Request, Permanent);
    assert_eq!(
        diagnosis(plain.clone(), &format!("https://{address}/")).await,
        expected
    );
    assert_eq!(diagnosis(plain, "/relative").await, expected);
    assert_eq!(
        diagnosis(Link::Tls1.client(), &format!("ftp://{address}/")).await,
        expected
    );
}

#[tokio::test]
async fn a_failed_lookup_was_never_sent() {
    let resolver = tower::service_fn(|_: Name| {
        std::future::ready(Err::<std::iter::Empty<_>, _>(io::Error::other(
            "no such name",
        )))
    });
    let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let client = client.build(HttpConnector::new_with_resolver(resolver));
    assert_eq!(
        diagnosis(client, "http://host.test/").await,
        (ErrorKind::Dns, NotApplied)
    );
}

#[tokio::test]
async fn a_connection_that_was_not_ready_sent_nothing() {
    let (near, _far) = tokio::io::duplex(64);
    let (sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(near))
        .await
        .unwrap();
    drop(connection);
    let sender = Arc::new(Mutex::new(sender));
    let client = tower::service_fn(move |request: Request<Body>| {
        sender.lock().unwrap().send_request(request)
    });
    assert_eq!(
        diagnosis(client, "/").await,
        (ErrorKind::Refused, NotApplied)
    );
}

#[tokio::test(start_paused = true)]
async fn towers_own_errors_are_recognised() {
    let hangs = script([tower_reprise::testing::Step::hang()]);
    let timed = ServiceBuilder::new()
        .timeout(secs(1))
        .service(hangs.clone());
    assert_eq!(diagnosis(timed, "/").await, (ErrorKind::Timeout, Transient));
    let shed = ServiceBuilder::new()
        .load_shed()
        .concurrency_limit(0)
        .service(hangs);
    assert_eq!(
        diagnosis(shed, "/").await,
        (ErrorKind::Overloaded, NotApplied)
    );
}

#[test]
fn a_connection_whose_runtime_ended_counts_as_reset() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    for link in [Link::Http1, Link::Http2] {
        let (lasting, ending) = (runtime(), runtime());
        let server = lasting.block_on(async { Server::start(link, [200.into(), Act::Stall]) });
        let client = link.client();
        // The connection's task runs on `ending`, until the second request has arrived.
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let (first, url) = (client.clone(), server.url.parse().unwrap());
        let (connected, is_connected) = tokio::sync::oneshot::channel();
        let thread = std::thread::spawn(move || {
            ending.block_on(async {
                read(first.get(url).await.unwrap()).await;
                tokio::task::yield_now().await;
                connected.send(()).unwrap();
                drop(stopped.await);
            });
        });
        let (found, ()) = lasting.block_on(async {
            is_connected.await.unwrap();
            let end_runtime = async {
                while server.applied().len() < 2 {
                    tokio::task::yield_now().await;
                }
                drop(stop);
            };
            tokio::join!(diagnosis(client, &server.url), end_runtime)
        });
        thread.join().unwrap();
        assert_eq!(found, (ErrorKind::Reset, Transient), "{link:?}");
    }
}

#[tokio::test]
async fn a_refused_client_certificate_is_permanent() {
    let (listener, address) = open_port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let refused = demanding_acceptor().accept(socket).into_fallible().await;
            // Closing with unread bytes would reset the connection under the alert.
            drop(refused.unwrap_err().1.read_to_end(&mut Vec::new()).await);
        }
    });
    for link in [Link::Tls1, Link::Tls2] {
        let found = diagnosis(link.client(), &link.url(address)).await;
        assert_eq!(found, (ErrorKind::Tls, Permanent), "{link:?}");
    }
}

#[tokio::test]
async fn a_proxy_that_wants_a_login_is_permanent_and_one_that_is_unwell_is_not() {
    use hyper_util::client::legacy::connect::proxy::Tunnel;
    for (status, verdict) in [(407, Permanent), (503, NotApplied)] {
        let reply = format!("HTTP/1.1 {status} No\r\n\r\n").into_bytes();
        let proxy = Link::Http1.url(raw_server(reply, |bytes| bytes.ends_with(b"\r\n\r\n")));
        let tunnel = Tunnel::new(proxy.parse().unwrap(), HttpConnector::new());
        let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
        let found = diagnosis(client.build(tunnel), "http://host.test/").await;
        assert_eq!(found, (ErrorKind::Connect, verdict));
    }
}

#[tokio::test]
async fn a_reqwest_error_is_recognised_where_a_wrapper_hides_its_type() {
    type Wrap = fn(reqwest::Error) -> BoxError;
    let wrappers: [Wrap; 3] = [
        |error| anyhow::Error::from(error).into(),
        |error| anyhow::Error::from(error).context("loading").into(),
        |error| reqwest_middleware::Error::from(error).into(),
    ];
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for wrap in wrappers {
        for (act, attempts) in [
            (404.into(), 1),
            (503.into(), 5),
            (Act::Answer(200, "not json".into()), 1),
            (Act::Truncate("[1, 2]".into()), 5),
        ] {
            let server = Server::start(Link::Http1, [act.clone()]);
            let get = async || {
                let response = client.get(&server.url).send().await?;
                response.error_for_status()?.json::<Vec<u8>>().await
            };
            let work = async || get().await.map_err(wrap);
            let (_, report) = instant(exact()).run_idempotent(work).with_report().await;
            assert_eq!(report.attempts(), attempts, "{act:?}");
        }
    }
}

#[tokio::test]
async fn a_url_that_mentions_a_certificate_is_no_refused_certificate() {
    let (_port, closed) = closed_port();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let url = format!("http://{closed}/alerts/certificate-expiry");
    let send = || async { client.get(&url).send().await.map_err(std::io::Error::other) };
    let error = instant(exact()).run_idempotent(send).await.unwrap_err();
    assert_eq!(error.report().attempts(), 5);
}
