//! What `fetch` and `proxy` need beside the layer: a client, a config file and logs.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower_reprise::{BoxError, Config, Policy, Routes};

pub type HttpsClient<B> = Client<TimeoutConnector<HttpsConnector<HttpConnector>>, B>;

/// A hyper client for HTTP and HTTPS, which trusts the system's certificates.
pub fn client<B: http_body::Body<Data: Send> + Send>() -> HttpsClient<B> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let tls = tls().with_root_certificates(roots);
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls.with_no_client_auth())
        .https_or_http()
        .enable_all_versions()
        .wrap_connector(tcp);
    // It covers the handshake. A request that times out here was never sent, so even a POST is retried.
    let mut connector = TimeoutConnector::new(connector);
    connector.set_connect_timeout(Some(Duration::from_secs(5)));
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .timer(TokioTimer::new())
        // Pings end an HTTP/2 connection that has gone silent.
        .http2_keep_alive_interval(Duration::from_secs(30))
        .http2_keep_alive_timeout(Duration::from_secs(10))
        .build(connector)
}

fn tls() -> rustls::ConfigBuilder<rustls::ClientConfig, rustls::WantsVerifier> {
    // ring lacks post-quantum key exchange, and builds in a fraction of aws-lc's time.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    rustls::ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
}

/// The routes in a TOML file, or the default policy without one.
pub fn routes(file: Option<&Path>) -> Result<Routes, String> {
    let Some(file) = file else {
        return Ok(Policy::default().into());
    };
    let read = || -> Result<Routes, BoxError> {
        let text = std::fs::read_to_string(file)?;
        // toml's own message quotes the line, which may hold an endpoint's key.
        let config: Config = toml::from_str(&text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            format!("line {line}: {}", error.message())
        })?;
        Ok(config.build()?)
    };
    read().map_err(|error| format!("{}: {error}", file.display()))
}

/// Logs to stderr, as `RUST_LOG` says.
pub fn log() {
    tracing_subscriber::fmt()
        .with_env_filter(tracing_subscriber::EnvFilter::from_default_env())
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
}

/// Checks that `url` is one that the client can reach.
pub fn url(url: &str) -> Result<http::Uri, String> {
    let uri = url
        .parse::<http::Uri>()
        .map_err(|error| format!("URL: {error}"))?;
    let port = uri
        .authority()
        .and_then(|a| a.as_str().rsplit_once(uri.host()?));
    match (uri.scheme_str(), port) {
        (_, Some((login, _))) if !login.is_empty() => {
            Err("URL: a login is not sent from here; use an Authorization header".into())
        }
        (_, Some((_, port))) if port.len() > 1 && uri.port().is_none() => {
            Err("URL: the port must be a number up to 65535".into())
        }
        (Some("http" | "https"), Some(_)) => Ok(uri),
        _ => Err("URL: must start with http:// or https://".into()),
    }
}
