//! What `fetch` and `proxy` need beside the layer: a client, a config file and logs.

use std::io::IsTerminal;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use tower_reprise::{
    BoxError, Config, HyperClient, Policy, Resolver, Resuming, Retry, RetryLayer, Routes,
    RoutesHandle,
};

pub type HttpsClient<B> = Retry<HyperClient<HttpsConnector<HttpConnector<Resolver>>, B>, Resuming>;

/// A client for HTTP and HTTPS, which trusts the system's certificates.
pub fn client<B>(layer: &RetryLayer<Resuming>) -> HttpsClient<B>
where
    B: http_body::Body<Data: Send> + Send + 'static,
{
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let tls = tls().with_root_certificates(roots).with_no_client_auth();
    layer.hyper(move |_, mut tcp| {
        tcp.enforce_http(false);
        HttpsConnectorBuilder::new()
            .with_tls_config(tls.clone())
            .https_or_http()
            .enable_all_versions()
            .wrap_connector(tcp)
    })
}

/// The value of curl's `--resolve`.
#[derive(Clone)]
pub struct Resolve(String, u16, Vec<IpAddr>);

impl std::str::FromStr for Resolve {
    type Err = BoxError;

    fn from_str(text: &str) -> Result<Self, BoxError> {
        let [host, port, addresses] = text.splitn(3, ':').collect::<Vec<_>>()[..] else {
            return Err("expected HOST:PORT:ADDR[,ADDR]".into());
        };
        let addresses = addresses
            .split(',')
            .map(|ip| ip.trim().trim_matches(['[', ']']).parse());
        Ok(Self(
            host.trim().into(),
            port.trim().parse()?,
            addresses.collect::<Result<_, _>>()?,
        ))
    }
}

/// Gives a layer the addresses in `entries`, apart from those for the host of `url` at another port.
pub fn resolve(handle: &RoutesHandle, entries: &[Resolve], url: &http::Uri) {
    let usual_port = if url.scheme_str() == Some("https") {
        443
    } else {
        80
    };
    for Resolve(host, port, addresses) in entries {
        let is_own = url.host().is_some_and(|own| own.eq_ignore_ascii_case(host));
        if !is_own || *port == url.port_u16().unwrap_or(usual_port) {
            handle.set_addresses(host, addresses.iter().map(|ip| SocketAddr::new(*ip, 0)));
        }
    }
}

/// Ready at a SIGTERM that comes after this call.
pub fn terminated() -> impl Future<Output = Option<()>> {
    #[cfg(unix)]
    {
        let signal = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate());
        async { signal.ok()?.recv().await }
    }
    #[cfg(not(unix))]
    std::future::pending()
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
