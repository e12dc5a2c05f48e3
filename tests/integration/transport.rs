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

use crate::rig::*;
use crate::server::*;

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

/// Reads until the request's body, `x`, has arrived; then writes `reply` and closes.
fn raw_server(reply: Vec<u8>, is_complete: fn(&[u8]) -> bool) -> std::net::SocketAddr {
    let (listener, address) = open_port();
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut received = Vec::new();
        while !is_complete(&received) && socket.read_buf(&mut received).await.unwrap() > 0 {}
        socket.write_all(&reply).await.unwrap();
        socket.shutdown().await.unwrap();
        // Closing with unread bytes would reset the connection under the reply.
        drop(socket.read_to_end(&mut received).await);
    });
    address
}

#[tokio::test]
async fn a_goaway_clears_only_the_streams_that_it_did_not_process() {
    const DATA_X: &[u8] = &[0, 0, 1, 0, 1, 0, 0, 0, 1, b'x'];
    for (last_stream, code, expected) in [
        (0, 0, (ErrorKind::Refused, NotApplied)),
        (0, 11, (ErrorKind::Refused, Permanent)),
        (1, 0, (ErrorKind::Reset, Transient)),
        (1, 2, (ErrorKind::Reset, Transient)),
    ] {
        let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let goaway = [
            0,
            0,
            8,
            7,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            last_stream,
            0,
            0,
            0,
            code,
        ];
        let has_body = |bytes: &[u8]| bytes.windows(DATA_X.len()).any(|frame| frame == DATA_X);
        let url = Link::Http2.url(raw_server([&settings[..], &goaway].concat(), has_body));
        assert_eq!(
            diagnosis(Link::Http2.client(), &url).await,
            expected,
            "{last_stream} {code}"
        );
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
