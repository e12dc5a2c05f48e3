//! Downloads to stdout with hyper, follows redirects, and resumes when the connection breaks:
//!
//! `cargo run --example hyper_download -- http://localhost:8080/latest > app`

use std::io::Write;

use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_reprise::{Body, BoxError, Policy, RetryLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("usage: hyper_download URL")?;
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new(Policy::default()).resuming())
        .layer(FollowRedirectLayer::new())
        .service(Client::builder(TokioExecutor::new()).build_http());
    let response = client
        .oneshot(http::Request::get(url).body(Body::empty())?)
        .await?;
    if !response.status().is_success() {
        return Err(format!("the server answered {}", response.status()).into());
    }
    let (mut body, mut stdout) = (response.into_body(), std::io::stdout().lock());
    while let Some(frame) = body.frame().await {
        let frame = frame.inspect_err(|error| eprintln!("{}", error.report()))?;
        stdout.write_all(&frame.into_data().unwrap_or_default())?;
    }
    Ok(stdout.flush()?)
}
