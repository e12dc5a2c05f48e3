//! A small curl with retries: `cargo run --example fetch -- http://localhost:8080/`
//!
//! The body goes to stdout, or with `-o` to a file, and is resumed if it breaks off. Logs (`RUST_LOG`) go to stderr, then the report as one line of JSON.
//! It exits with 0 for a status below 400, 1 for any other failure, and 2 for bad usage or config.

mod output;
#[path = "../setup/mod.rs"]
mod setup;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use clap::Parser;
use futures_util::TryStreamExt;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Method, Request};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use indicatif::{ProgressBar, ProgressStyle};
use output::Output;
use tokio_util::io::ReaderStream;
use tower::{Service, ServiceExt};
use tower_reprise::{Body, BoxError, Event, EventKind, Report, ResponseBody, RetryLayer};

/// Sends one request with retries, and prints the response's body.
#[derive(Parser)]
struct Args {
    /// A TOML file of policies and routes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Save the body here once it is whole. A status other than 2xx then counts as a failure
    #[arg(short = 'o', value_name = "FILE")]
    output: Option<PathBuf>,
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
    /// Use these addresses for a host, in place of DNS
    #[arg(long, value_name = "HOST:PORT:ADDR[,ADDR]")]
    resolve: Vec<setup::Resolve>,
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

/// A progress bar, which is drawn only if stderr is a terminal.
fn progress_bar() -> Result<ProgressBar, BoxError> {
    let template = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} {msg}";
    Ok(ProgressBar::no_length().with_style(ProgressStyle::with_template(template)?))
}

fn show_resumes(bar: ProgressBar) -> impl Fn(&Event<'_>) {
    let resumes = AtomicU32::new(0);
    move |event| match event.kind {
        EventKind::Retrying { attempt, .. } => {
            bar.set_message(format!("retrying after {}", attempt.answer))
        }
        EventKind::Resumed { .. } => {
            bar.set_message(format!("resumes: {}", resumes.fetch_add(1, Relaxed) + 1))
        }
        EventKind::Finished(_) => bar.set_message(""),
        _ => {}
    }
}

/// Streams `body` to `output`. If it is resumed or fails, its own report replaces `report`.
async fn copy(
    mut body: ResponseBody<Incoming>,
    mut output: Output,
    bar: &ProgressBar,
    report: &mut Report,
) -> Result<(), BoxError> {
    body.size_hint().exact().inspect(|len| bar.set_length(*len));
    while let Some(frame) = body.frame().await {
        let frame = frame.inspect_err(|error| report.clone_from(error.report()))?;
        let data = frame.into_data().unwrap_or_default();
        output.write(&data).await?;
        bar.inc(data.len() as u64);
    }
    body.report().inspect(|own| report.clone_from(own));
    Ok(output.finish().await?)
}

/// Whether it succeeded, and the report as JSON.
async fn fetch(args: Args) -> Result<(bool, String), BoxError> {
    let layer = RetryLayer::new(setup::routes(args.config.as_deref())?).resuming();
    let open = |path: &PathBuf| {
        Output::file(path).map_err(|error| format!("-o {}: {error}", path.display()))
    };
    let file = args.output.as_ref().map(open).transpose()?;
    let bar = if file.is_some() {
        progress_bar()?
    } else {
        ProgressBar::hidden()
    };
    setup::resolve(&layer.handle(), &args.resolve, &setup::url(&args.url)?);
    let mut client = setup::client(&layer.with_observer(show_resumes(bar.clone())));
    let request = request(args)?;
    let (result, mut report) = client.ready().await?.call(request).with_report().await;
    let printed = match (result, file) {
        (Ok(response), Some(_)) if !response.status().is_success() => {
            Err(format!("the status is {}, so nothing was saved", response.status()).into())
        }
        (Ok(response), file) => {
            let (success, output) = (
                response.status().as_u16() < 400,
                file.unwrap_or_else(Output::stdout),
            );
            copy(response.into_body(), output, &bar, &mut report)
                .await
                .map(|()| success)
        }
        (Err(error), _) => Err(error.into()),
    };
    bar.finish_and_clear();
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
    let result = runtime.block_on(async {
        // Dropping the download removes its unfinished file.
        tokio::select! {
            result = fetch(Args::parse()) => Some(result),
            Ok(()) = tokio::signal::ctrl_c() => None,
            Some(()) = setup::terminated() => None,
        }
    });
    // A read of stdin cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    Ok(match result {
        // Last, after whatever the closing connections log.
        Some(Ok((succeeded, report))) => {
            eprintln!("{report}");
            ExitCode::from(u8::from(!succeeded))
        }
        Some(Err(error)) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
        None => ExitCode::from(130),
    })
}
