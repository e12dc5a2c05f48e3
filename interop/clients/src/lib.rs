//! Real SDKs with the layer in them, as in the recipes. Each talks only to a flaky server on loopback.
#![cfg(test)]

mod addresses;
#[allow(dead_code)]
#[path = "../../../tests/integration/support/pods.rs"]
mod pods;
mod s3;

use std::sync::{Arc, Mutex};

use http::{Method, StatusCode};
use tower::{Layer, ServiceBuilder};
use tower_reprise::{BoxError, MockClock, Policy, Reported, RetryLayer};

type Log = Arc<Mutex<Vec<(Method, String)>>>;

/// A server that answers two requests in three with a 503, and the third with `json`.
async fn flaky(json: &'static str) -> (String, Log) {
    install_tls();
    let (listener, log) = (
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
        Log::default(),
    );
    let (url, seen) = (
        format!("http://{}", listener.local_addr().unwrap()),
        log.clone(),
    );
    let answer = async move |method: Method, body: String| {
        let mut seen = seen.lock().unwrap();
        seen.push((method, body));
        match seen.len() % 3 {
            0 => (StatusCode::OK, json),
            _ => (StatusCode::SERVICE_UNAVAILABLE, r#"{"message": "busy"}"#),
        }
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (url, log)
}

/// reqwest builds no client until the process has chosen its cryptography.
fn install_tls() {
    drop(pods::provider().as_ref().clone().install_default());
}

fn layer() -> RetryLayer {
    RetryLayer::new(Policy::default()).with_clock(MockClock::auto())
}

/// Checks that each run of requests had this method and length, and one body.
fn assert_runs(log: &Log, expected: &[(&str, usize)]) {
    let log = log.lock().unwrap();
    let runs = log
        .chunk_by(|a, b| a == b)
        .map(|run| (run[0].0.as_str(), run.len()));
    assert_eq!(runs.collect::<Vec<_>>(), expected);
    assert!(
        log.iter()
            .all(|(method, body)| body.is_empty() == (method == Method::GET))
    );
}

#[tokio::test]
async fn kube() -> Result<(), BoxError> {
    use k8s_openapi::api::core::v1::ConfigMap;

    let (url, log) = flaky(r#"{"metadata": {"name": "found"}}"#).await;
    let mut config = kube::Config::new(url.parse()?);
    config.default_retry = false;
    let retry = ServiceBuilder::new()
        .layer(layer().clone_body(kube::client::Body::try_clone))
        .buffer(1024);
    let client = kube::client::ClientBuilder::try_from(config)?
        .with_layer(&retry)
        .build();

    let maps = kube::Api::<ConfigMap>::default_namespaced(client);
    let found = maps.get("found").await?;
    maps.replace("found", &Default::default(), &found).await?;
    assert!(maps.create(&Default::default(), &found).await.is_err());
    assert_runs(&log, &[("GET", 3), ("PUT", 3), ("POST", 1)]);
    Ok(())
}

#[tokio::test]
async fn octocrab() -> Result<(), BoxError> {
    use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    use octocrab::service::middleware::base_uri::BaseUriLayer;
    use octocrab::{AuthState, OctoBody, OctocrabBuilder};

    let (url, log) = flaky(r#"{"ok": true}"#).await;
    let github = OctocrabBuilder::new_empty()
        .with_service(Client::builder(TokioExecutor::new()).build_http())
        .with_layer(&layer().rebuild_body(OctoBody::new))
        .with_layer(&BaseUriLayer::new(url.parse()?))
        .with_auth(AuthState::None)
        .build()?;

    let found: serde_json::Value = github.get("/meta", None::<&()>).await?;
    let _: serde_json::Value = github.put("/meta", Some(&found)).await?;
    assert!(
        github
            .post::<_, serde_json::Value>("/meta", Some(&found))
            .await
            .is_err()
    );
    assert_runs(&log, &[("GET", 3), ("PUT", 3), ("POST", 1)]);
    Ok(())
}

#[tokio::test]
async fn async_openai() -> Result<(), BoxError> {
    use async_openai::config::OpenAIConfig;
    use async_openai::middleware::HttpRequestFactory;
    use tower::filter::AsyncFilter;

    let (url, log) = flaky(r#"{"object": "list", "data": []}"#).await;
    let config = OpenAIConfig::new().with_api_base(url).with_api_key("none");
    let retry = layer().layer(reqwest::Client::builder().no_proxy().build()?);
    let service = AsyncFilter::new(retry, async |request: HttpRequestFactory| {
        request.build().await
    });
    let client = async_openai::Client::with_config(config).with_http_service(service);

    assert!(client.models().list().await?.data.is_empty());
    assert_runs(&log, &[("GET", 3)]);
    Ok(())
}

#[tokio::test]
async fn reqwest_middleware() -> Result<(), BoxError> {
    let (url, log) = flaky("{}").await;
    let client =
        reqwest_middleware::ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?)
            .with(layer())
            .build();

    assert_eq!(client.get(&url).send().await?.report().attempts(), 3);
    assert_eq!(client.post(&url).body("pay").send().await?.status(), 503);
    assert_runs(&log, &[("GET", 3), ("POST", 1)]);
    Ok(())
}
