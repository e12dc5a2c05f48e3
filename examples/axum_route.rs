//! Retries one axum handler: `cargo run --example axum_route`

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::{Router, body::Body, http::StatusCode, routing::get};
use tower::ServiceExt;
use tower_reprise::{BoxError, Policy, Reported, RetryLayer};

/// Runs again after a 5xx, and is cancelled midway if it takes over a second.
async fn report() -> Result<&'static str, StatusCode> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    match CALLS.fetch_add(1, Ordering::Relaxed) {
        0 => Err(StatusCode::SERVICE_UNAVAILABLE),
        _ => Ok("all is well"),
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let policy = Policy::builder()
        .attempt_timeout(Duration::from_secs(1))
        .build()?;
    let app = Router::new().route("/report", get(report).layer(RetryLayer::server(policy)));

    let response = app
        .oneshot(http::Request::get("/report").body(Body::empty())?)
        .await?;
    println!("{:#}", response.report());
    Ok(())
}
