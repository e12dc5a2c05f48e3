//! A reverse proxy that retries, resumes downloads, and streams both ways:
//!
//! `cargo run --example proxy -- --listen 127.0.0.1:8080 --upstream http://127.0.0.1:3000`
//!
//! Routes match the request as it goes upstream. SIGHUP rereads the config. SIGTERM ends the retries,
//! finishes the requests in flight, and exits.

mod setup;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use clap::Parser;
use http::header::{CONNECTION, COOKIE, HOST, TE, TRANSFER_ENCODING, VIA};
use http::{HeaderMap, HeaderValue, StatusCode, Version};
use percent_encoding::percent_decode_str;
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_reprise::{BoxError, RetryLayer, RoutesHandle};

/// Forwards requests to one upstream, with retries.
#[derive(Parser)]
struct Args {
    #[arg(long, value_name = "ADDR")]
    listen: String,
    #[arg(long, value_name = "URL")]
    upstream: String,
    /// A TOML file of policies and routes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use these addresses for a host, in place of DNS
    #[arg(long, value_name = "HOST:PORT:ADDR[,ADDR]")]
    resolve: Vec<setup::Resolve>,
    /// Serve /status here, and Prometheus metrics if built with `--features metrics`
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
}

#[derive(Clone)]
struct Upstream {
    client: setup::HttpsClient<Body>,
    base: std::sync::Arc<str>,
    /// If so, a `..` in a request could lead out of that path.
    has_path: bool,
}

async fn forward(State(upstream): State<Upstream>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let target = head
        .uri
        .path_and_query()
        .filter(|t| t.path().starts_with('/'))
        .filter(|t| {
            !upstream.has_path
                || !percent_decode_str(t.path())
                    .decode_utf8_lossy()
                    .split(['/', '\\', ';'])
                    .any(|s| s == "..")
        });
    let Some(Ok(uri)) = target.map(|target| format!("{}{target}", upstream.base).parse()) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    let via = HeaderValue::from_static(match head.version {
        Version::HTTP_10 => "1.0 reprise",
        Version::HTTP_2 => "2 reprise",
        _ => "1.1 reprise",
    });
    (head.uri, head.version) = (uri, Version::HTTP_11);
    head.extensions.clear();
    head.headers.remove(HOST);
    let wants_trailers = head.headers.get(TE).is_some_and(|te| te == "trailers");
    remove_hop_headers(&mut head.headers);
    join_cookies(&mut head.headers);
    head.headers.append(VIA, via);
    if wants_trailers {
        head.headers
            .insert(TE, HeaderValue::from_static("trailers"));
    }
    // Without this, hyper leaves out a GET's body of unknown length.
    if body.size_hint().exact().is_none() {
        (head.headers).insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    match upstream
        .client
        .oneshot(Request::from_parts(head, body))
        .await
    {
        Ok(mut response) => {
            *response.version_mut() = Version::HTTP_11;
            remove_hop_headers(response.headers_mut());
            response.into_response()
        }
        Err(error) => error.into_response(),
    }
}

/// HTTP/2 may split cookies over several lines, and HTTP/1.1 allows one (RFC 9113 §8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let lines: Vec<_> = headers
        .get_all(COOKIE)
        .iter()
        .map(|c| c.as_bytes())
        .collect();
    if lines.len() > 1
        && let Ok(mut joined) = HeaderValue::from_bytes(&lines.join(&b"; "[..]))
    {
        joined.set_sensitive(true);
        headers.insert(COOKIE, joined);
    }
}

/// Removes the headers that concern one connection only.
fn remove_hop_headers(headers: &mut HeaderMap) {
    const ALWAYS: &str = "connection,keep-alive,proxy-authenticate,proxy-authorization,\
                          proxy-connection,te,transfer-encoding,upgrade";
    let listed: Vec<_> = headers.get_all(CONNECTION).iter().cloned().collect();
    let lists = listed.iter().filter_map(|list| list.to_str().ok());
    for name in lists.chain([ALWAYS]).flat_map(|list| list.split(',')) {
        headers.remove(name.trim());
    }
}

#[cfg(unix)]
fn reload_on_sighup(routes: RoutesHandle, config: Option<PathBuf>) -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            match setup::routes(config.as_deref()) {
                Ok(new) => {
                    routes.replace(new);
                    eprintln!("reloaded the config");
                }
                Err(error) => eprintln!("keeping the old routes: {error}"),
            }
        }
    });
    Ok(())
}

#[cfg(not(unix))]
fn reload_on_sighup(_: RoutesHandle, _: Option<PathBuf>) -> std::io::Result<()> {
    Ok(())
}

async fn serve_metrics(address: SocketAddr, handle: RoutesHandle) -> Result<(), BoxError> {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new()
        .with_recommended_naming(true)
        .set_buckets(&[0.01, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0])?
        .install_recorder()?;
    let upkeep = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    let listener = TcpListener::bind(address).await?;
    eprintln!("metrics on {}", listener.local_addr()?);
    let metrics = match cfg!(feature = "metrics") {
        true => get(async move || recorder.render()),
        false => get((
            StatusCode::NOT_FOUND,
            "build this example with `--features metrics`",
        )),
    };
    let status = get(async move || axum::Json(handle.snapshot()));
    let page = Router::new()
        .route("/status", status)
        .fallback_service(metrics);
    tokio::spawn(axum::serve(listener, page).into_future());
    Ok(())
}

async fn run(args: Args) -> Result<(), BoxError> {
    let base = setup::url(&args.upstream)?;
    if base.query().is_some() {
        return Err("--upstream: the URL cannot have a query".into());
    }
    let layer = RetryLayer::new(setup::routes(args.config.as_deref())?)
        .resuming()
        .distrust_keys()
        .mark_exhausted();
    setup::resolve(&layer.handle(), &args.resolve, &base);
    let (handle, terminated) = (layer.handle(), setup::terminated());
    reload_on_sighup(layer.handle(), args.config)?;
    if let Some(address) = args.metrics {
        serve_metrics(address, layer.handle()).await?;
    }
    let app = Router::new().fallback(forward).with_state(Upstream {
        client: setup::client(&layer),
        has_path: base.path() != "/",
        base: base.to_string().trim_end_matches('/').into(),
    });
    let listener = TcpListener::bind(&args.listen).await;
    let listener = listener.map_err(|error| format!("--listen {}: {error}", args.listen))?;
    eprintln!("listening on {}", listener.local_addr()?);
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    let shutdown = async move {
        terminated.await;
        handle.pause();
    };
    Ok(axum::serve(listener, app)
        .with_graceful_shutdown(shutdown)
        .await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    setup::log();
    if let Err(error) = run(Args::parse()).await {
        eprintln!("error: {error}");
        return ExitCode::from(2);
    }
    ExitCode::SUCCESS
}
