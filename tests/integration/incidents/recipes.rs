//! The manual's recipes, under concurrency.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::future::join_all;
use http::HeaderValue;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, service_fn};
use tower_reprise::{Answer, Body, BoxError, Policy, PolicyBuilder, Verdict};

use crate::support::rig::*;

/// The recipe "Refreshing a token". The `refreshes` also number the tokens.
fn refreshing(token: Arc<Mutex<HeaderValue>>, refreshes: Arc<AtomicU32>) -> PolicyBuilder {
    #[derive(Clone)]
    struct Refreshed;

    Policy::builder()
        .classify_response(|status, _| (status == 401).then_some(Verdict::Conflict))
        .before_retry(move |mut head, previous| {
            let (token, refreshes) = (token.clone(), refreshes.clone());
            async move {
                if previous.answer == Answer::Status(401) {
                    if head.extensions.insert(Refreshed).is_some() {
                        return Err("a fresh token was refused".into());
                    }
                    let mut token = token.lock().await;
                    if head.headers.get("authorization") == Some(&*token) {
                        sleep(ms(300)).await;
                        *token = (refreshes.fetch_add(1, SeqCst) + 1).into();
                    }
                    head.headers.insert("authorization", token.clone());
                }
                Ok(head)
            }
        })
}

#[tokio::test(start_paused = true)]
async fn five_hundred_401s_make_one_refresh_and_a_revoked_credential_costs_one_retry() {
    for accepted in ["1", "none"] {
        let (token, refreshes) = (Arc::new(Mutex::new(0.into())), Arc::new(AtomicU32::new(0)));
        let api = service_fn(move |request: http::Request<Body>| async move {
            sleep(ms(20)).await;
            let status = if request.headers()["authorization"] == accepted {
                200
            } else {
                401
            };
            Ok::<_, BoxError>(
                http::Response::builder()
                    .status(status)
                    .body(Body::empty())?,
            )
        });
        let mut client = layer(refreshing(token, refreshes.clone())).layer(api);
        let calls = (0..500).map(|_| {
            client
                .call(with_header(post(), "authorization", "0"))
                .with_report()
        });
        for (result, report) in join_all(calls).await {
            assert_eq!(
                (result.is_ok(), report.attempts()),
                (accepted == "1", 2),
                "{report}"
            );
        }
        assert_eq!(refreshes.load(SeqCst), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn consumers_reconnect_for_ever_and_soon_after_each_healthy_stretch() {
    let retry = layer(Policy::builder().max_attempts(u32::MAX).deadline(None));
    // The broker drops its consumers each minute. It is then away for 150 ms, and once for ten minutes.
    let start = Instant::now();
    let connect = || async move {
        let now = start.elapsed().as_millis() as u64;
        match now % 60_000 < 150 || (1_800_000..2_400_000).contains(&now) {
            true => Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused)),
            false => Ok(sleep(ms(60_000 - now % 60_000))),
        }
    };
    let consumer = |_| async {
        let mut waits = Vec::new();
        while start.elapsed() < secs(3600) {
            let left = Instant::now();
            let stream = retry.run_idempotent(connect).await.unwrap();
            waits.push(left.elapsed());
            stream.await;
            sleep(ms(100)).await;
        }
        waits
    };
    for mut waits in join_all((0..50).map(consumer)).await {
        waits.sort();
        assert!(
            waits.pop().unwrap() < secs(620) && waits.len() == 49,
            "{waits:?}"
        );
        assert!(waits.pop().unwrap() < secs(1), "{waits:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_gateways_streams_that_stall_end_in_an_error() {
    let manual = include_str!("../../../docs/recipes.md");
    let recipe = manual
        .split("\n## ")
        .find(|part| part.starts_with("An LLM gateway"))
        .unwrap();
    assert!(recipe.contains(".idle_timeout(Duration::from_secs(60))"));
    let policy = Policy::builder()
        .idempotent(true)
        .attempt_timeout(secs(20))
        .idle_timeout(secs(60));
    let (layer, start) = (layer(policy), Instant::now());
    let script = script([status(200).body("data: Hi\n\n").stall_after(999)]);
    let stream =
        |_| async { read_all(send(&layer, &script, post()).await.0.unwrap().body_mut()).await };
    for (bytes, error) in join_all((0..200).map(stream)).await {
        assert!(bytes == b"data: Hi\n\n" && error.is_some());
    }
    assert_eq!(start.elapsed(), secs(60));
}
