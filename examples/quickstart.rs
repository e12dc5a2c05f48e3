//! A hyper client that recovers from a flaky server: `cargo run --example quickstart`

use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_reprise::{BoxError, Policy, Reported, RetryLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(flaky_server(listener));

    let client = RetryLayer::new(Policy::default()).hyper(|_, tcp| tcp);

    println!("A GET is safe to repeat:");
    let request = Request::get(&url).body(Full::<Bytes>::default())?;
    let response = client.clone().oneshot(request).await?;
    println!("{:#}", response.report());
    let body = response.into_body().collect().await?.to_bytes();
    println!("  body: {}", String::from_utf8_lossy(&body));

    println!("\nA POST that reached the server is not:");
    let request = Request::post(&url).body(Full::from("pay 5"))?;
    println!("{:#}", client.oneshot(request).await?.report());
    Ok(())
}

/// Answers 503 to two requests in every three.
async fn flaky_server(listener: TcpListener) {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    let answer = hyper::service::service_fn(|_| async {
        let (status, text) = match REQUESTS.fetch_add(1, Ordering::Relaxed) % 3 {
            2 => (http::StatusCode::OK, "hello"),
            _ => (http::StatusCode::SERVICE_UNAVAILABLE, "try later"),
        };
        let mut response = Response::new(Full::<Bytes>::from(text));
        *response.status_mut() = status;
        Ok::<_, Infallible>(response)
    });
    while let Ok((socket, _)) = listener.accept().await {
        let server = hyper::server::conn::http1::Builder::new();
        tokio::spawn(server.serve_connection(TokioIo::new(socket), answer));
    }
}
