//! object_store against MinIO, through a link that cuts its connections.

use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::BodyExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig, WriteMultipart};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower::ServiceExt;
use tower_reprise::{BoxError, MockClock, Policy, ReqwestClient, RetryLayer};

#[derive(Clone, Debug)]
struct S3(ReqwestClient);

#[async_trait::async_trait]
impl HttpService for S3 {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let failed = |error: BoxError| HttpError::new_boxed(HttpErrorKind::Unknown, error);
        let (head, body) = request.into_parts();
        let request = http::Request::from_parts(head, body.collect().await?.to_bytes());
        let request = reqwest::Request::try_from(request).map_err(|e| failed(e.into()))?;
        let response = self
            .0
            .clone()
            .oneshot(request)
            .await
            .map_err(|e| failed(e.into()))?;
        Ok(http::Response::from(response)
            .map(|body| HttpResponseBody::new(body.map_err(move |e| failed(e.into())))))
    }
}

impl HttpConnector for S3 {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

fn store(endpoint: SocketAddr) -> Result<AmazonS3, BoxError> {
    let retry = RetryLayer::new(Policy::builder().idempotent(true).build()?);
    let client = retry
        .with_clock(MockClock::auto())
        .reqwest(|builder| builder.no_proxy())?;
    let store = AmazonS3Builder::new()
        .with_http_connector(S3(client))
        .with_retry(RetryConfig {
            max_retries: 0,
            ..Default::default()
        })
        .with_endpoint(format!("http://{endpoint}"))
        .with_allow_http(true)
        .with_access_key_id(LOGIN)
        .with_secret_access_key(LOGIN)
        .with_bucket_name("bucket");
    Ok(store.build()?)
}

const LOGIN: &str = "dummy-login";
const MIB: usize = 1 << 20;

/// Cuts the first request that has each of the `marks`, and each connection after 1 MiB of answers.
async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    marks: Arc<Mutex<Vec<String>>>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let ((mut asks, mut to_client), (answers, mut to_server)) = (client.split(), server.split());
    let mut answers = answers.take(MIB as u64);
    let forward = async {
        let mut bytes = vec![0; 64 << 10];
        while let length @ 1.. = asks.read(&mut bytes).await? {
            let starts = |mark: &mut String| bytes[..length].starts_with(mark.as_bytes());
            if marks
                .lock()
                .unwrap()
                .extract_if(.., starts)
                .next()
                .is_some()
            {
                break;
            }
            to_server.write_all(&bytes[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = forward => ended,
        ended = tokio::io::copy(&mut answers, &mut to_client) => ended.map(drop),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn uploads_and_downloads_survive_cuts() -> Result<(), BoxError> {
    crate::install_tls();
    let (folder, server) = (
        tempfile::tempdir()?,
        std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?,
    );
    std::fs::create_dir_all(folder.path().join("data/bucket"))?;
    let mut minio = tokio::process::Command::new("minio")
        .args([
            "server",
            "data",
            "--certs-dir",
            "certs",
            "--address",
            &server.to_string(),
        ])
        .envs([
            ("MINIO_ROOT_USER", LOGIN),
            ("MINIO_ROOT_PASSWORD", LOGIN),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ])
        .current_dir(&folder)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let ready = async {
        while store(server)?
            .put(&"ready".into(), "".into())
            .await
            .is_err()
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok::<_, BoxError>(())
    };
    tokio::time::timeout(Duration::from_secs(60), ready).await??;

    let marks = |file| {
        [
            ("POST", "uploads"),
            ("PUT", "partNumber"),
            ("POST", "uploadId"),
        ]
        .map(|(method, query)| format!("{method} /bucket/{file}?{query}"))
    };
    let (marks, link) = (
        Arc::new(Mutex::new(Vec::from_iter((0..4).flat_map(marks)))),
        TcpListener::bind("127.0.0.1:0").await?,
    );
    let (store, left) = (store(link.local_addr()?)?, marks.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = link.accept().await {
            tokio::spawn(relay(client, server, marks.clone()));
        }
    });
    let copy = async |file: u64| {
        let (path, mut bytes) = (file.to_string().into(), vec![0; 16 * MIB]);
        fastrand::Rng::with_seed(file).fill(&mut bytes);
        let mut upload = WriteMultipart::new(store.put_multipart(&path).await?);
        upload.write(&bytes);
        upload.finish().await?;
        assert!(store.get(&path).await?.bytes().await? == bytes);
        Ok::<_, BoxError>(())
    };
    tokio::try_join!(copy(0), copy(1), copy(2), copy(3))?;
    assert_eq!(*left.lock().unwrap(), [""; 0]);
    Ok(minio.kill().await?)
}
