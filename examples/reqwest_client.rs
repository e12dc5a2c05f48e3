//! reqwest with retries: `cargo run --example reqwest_client`

use std::sync::atomic::{AtomicU32, Ordering};

use axum::http::StatusCode;
use tower_reprise::{BoxError, Policy, Reported, RetryLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = flaky_server().await?;
    let retry = RetryLayer::new(Policy::default());
    let client = retry.reqwest(|builder| builder.no_proxy())?;

    let response = client.get(&url).send().await?;
    println!("{} came as a {:#}", response.url(), response.report());

    // Sending, reading and parsing, retried as one. The client within needs no retries of its own.
    let client = reqwest::Client::builder().no_proxy().build()?;
    let read = || async {
        client
            .get(&url)
            .send()
            .await?
            .error_for_status()?
            .json()
            .await
    };
    let (numbers, report) = retry.run_idempotent(read).with_report().await;
    let numbers: Vec<u32> = numbers?;
    println!("{numbers:?} came as a {report:#}");
    Ok(())
}

/// Fails every other request.
async fn flaky_server() -> std::io::Result<String> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let app =
        axum::Router::new().fallback(async || match CALLS.fetch_add(1, Ordering::Relaxed) % 2 {
            0 => Err(StatusCode::BAD_GATEWAY),
            _ => Ok("[1, 2, 3]"),
        });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/numbers", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
