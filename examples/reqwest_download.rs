//! Downloads to stdout with reqwest, and resumes when the connection breaks or stalls:
//!
//! `cargo run --example reqwest_download -- http://localhost:8080/large.iso > large.iso`

use std::io::Write;
use std::time::Duration;

use tower_reprise::{BoxError, Policy, Report, RequestBuilderExt, RetryLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args()
        .nth(1)
        .ok_or("usage: reqwest_download URL")?;
    let retry = RetryLayer::new(
        Policy::builder()
            .idle_timeout(Duration::from_secs(1))
            .build()?,
    );
    // Without pings, each resume would go to the same silent HTTP/2 connection.
    let client = reqwest::Client::builder()
        .http2_keep_alive_interval(Duration::from_secs(1))
        .http2_keep_alive_timeout(Duration::from_secs(1));
    let response = client.build()?.get(url).send_with(&retry).await?;
    let (mut response, mut stdout) = (response.error_for_status()?, std::io::stdout().lock());
    let explain = |error: &reqwest::Error| {
        Report::find(error)
            .into_iter()
            .for_each(|report| eprintln!("{report}"))
    };
    while let Some(chunk) = response.chunk().await.inspect_err(explain)? {
        stdout.write_all(&chunk)?;
    }
    Ok(stdout.flush()?)
}
