//! A small curl with retries: `cargo run --example fetch -- http://localhost:8080/`
//!
//! The body goes to stdout. Logs (`RUST_LOG`) go to stderr, then the report as one line of JSON.
//! It exits with 0 for a status below 400, 1 for any other failure, and 2 for bad usage or config.

mod setup;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use futures_util::TryStreamExt;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Method, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;
use tower::{Layer, Service, ServiceExt};
use tower_reprise::{Body, BoxError, ResponseBody, RetryLayer};

/// Sends one request with retries, and prints the response's body.
#[derive(Parser)]
struct Args {
    /// A TOML file of policies and routes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// [default: GET, or POST with a body]
    #[arg(short = 'X', value_parser = |s: &str| s.to_ascii_uppercase().parse::<Method>())]
    method: Option<Method>,
    /// 'Name: value'
    #[arg(short = 'H', value_name = "HEADER")]
    headers: Vec<String>,
    /// The request's body
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    data: Option<String>,
    /// Stream the request's body from standard input
    #[arg(long, conflicts_with = "data")]
    stdin: bool,
    url: String,
}

fn request(args: Args) -> Result<Request<Body>, String> {
    let has_body = args.stdin || args.data.is_some();
    let mut request = Request::new(args.data.map(Body::from).unwrap_or_default());
    *request.uri_mut() = setup::url(&args.url)?;
    *request.method_mut() =
        (args.method).unwrap_or(if has_body { Method::POST } else { Method::GET });
    for (index, line) in args.headers.iter().enumerate() {
        // The message leaves the text out, since it may be a credential.
        let bad = || {
            format!(
                "-H number {}: expected 'Name: value' on one line",
                index + 1
            )
        };
        let (name, value) = line.split_once(':').ok_or_else(bad)?;
        let name = HeaderName::try_from(name.trim()).map_err(|_| bad())?;
        let value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| bad())?;
        request.headers_mut().append(name, value);
    }
    if args.stdin {
        let chunks = ReaderStream::with_capacity(tokio::io::stdin(), 64 * 1024);
        let frames = chunks.map_ok(Frame::data);
        *request.body_mut() = Body::wrap(StreamBody::new(frames));
        // Without this, hyper leaves out a GET's body of unknown length.
        if !request.headers().contains_key(CONTENT_LENGTH) {
            let chunked = HeaderValue::from_static("chunked");
            request.headers_mut().insert(TRANSFER_ENCODING, chunked);
        }
    }
    Ok(request)
}

/// Streams the body to stdout, and says whether the status was a success.
async fn print(response: Response<ResponseBody<Incoming>>) -> Result<bool, BoxError> {
    let success = response.status().as_u16() < 400;
    let (mut chunks, mut stdout) = (response.into_data_stream(), tokio::io::stdout());
    while let Some(chunk) = chunks.try_next().await? {
        stdout.write_all(&chunk).await?;
        stdout.flush().await?;
    }
    Ok(success)
}

/// Whether it succeeded, and the report as JSON.
async fn fetch(args: Args) -> Result<(bool, String), BoxError> {
    let layer = RetryLayer::new(setup::routes(args.config.as_deref())?);
    let request = request(args)?;
    let mut client = layer.layer(setup::client());
    let (result, report) = client.ready().await?.call(request).with_report().await;
    let printed = match result {
        Ok(response) => print(response).await,
        Err(error) => Err(error.into()),
    };
    if let Err(error) = &printed {
        eprintln!("error: {error}");
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            eprintln!("  caused by: {}", cause.to_string().escape_debug());
        }
    }
    Ok((printed.unwrap_or(false), serde_json::to_string(&report)?))
}

fn main() -> std::io::Result<ExitCode> {
    setup::log();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(fetch(Args::parse()));
    // A read of stdin cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    Ok(match result {
        // Last, after whatever the closing connections log.
        Ok((succeeded, report)) => {
            eprintln!("{report}");
            ExitCode::from(u8::from(!succeeded))
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    })
}
