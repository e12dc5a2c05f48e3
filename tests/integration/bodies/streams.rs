//! `classify_stream`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::StreamExt;
use http::Response;
use http_body_util::StreamBody;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, service_fn};
use tower_reprise::{Body, BoxError, PolicyBuilder, Scan, Verdict};

use crate::support::rig::*;

fn by_first_event(limit: usize) -> PolicyBuilder {
    exact().classify_stream(limit, |_, _, bytes| {
        let text = String::from_utf8_lossy(bytes);
        match () {
            _ if text.contains("error\n") => Scan::Verdict(Verdict::Transient),
            _ if text.contains("token\n") => Scan::HandOver,
            _ => Scan::NeedMore,
        }
    })
}

/// The milliseconds until the response, and its body. Each attempt sends its pieces 10 ms apart.
async fn events(policy: PolicyBuilder, attempts: &'static [&[&str]]) -> (u128, String) {
    let (calls, began) = (Arc::new(AtomicUsize::new(0)), Instant::now());
    let server = service_fn(move |_| {
        let pieces = futures_util::stream::iter(attempts[calls.fetch_add(1, Relaxed)]);
        let frames = pieces.then(async |piece: &'static &str| {
            sleep(ms(10)).await;
            data(*piece)
        });
        std::future::ready(Ok::<_, BoxError>(Response::new(Body::wrap(
            StreamBody::new(frames),
        ))))
    });
    let response = layer(policy).layer(server).call(get()).await.unwrap();
    (
        began.elapsed().as_millis(),
        String::from_utf8(read(response).await.into()).unwrap(),
    )
}

#[tokio::test(start_paused = true)]
async fn a_response_is_handed_over_as_soon_as_its_start_decides_it() {
    let attempts: &[&[&str]] = &[
        &[": ping\n", "err", "or\n"],
        &[": ping\n", "", "token\n", "more", "error\n"],
    ];
    assert_eq!(
        events(by_first_event(1000), attempts).await,
        (260, ": ping\ntoken\nmoreerror\n".into())
    );

    let at_once = exact().classify_stream(1000, |_, _, _| Scan::HandOver);
    assert_eq!(
        events(at_once, &[&["error\n"]]).await,
        (0, "error\n".into())
    );
}

#[tokio::test(start_paused = true)]
async fn at_the_limit_or_the_end_the_status_stands() {
    let attempts: &[&[&str]] = &[&[": ping\n", "error\n", "more"]];
    assert_eq!(
        events(by_first_event(9), attempts).await,
        (20, ": ping\nerror\nmore".into())
    );
    assert_eq!(
        events(by_first_event(1000), &[&["a", "b"]]).await,
        (20, "ab".into())
    );
}

#[tokio::test(start_paused = true)]
async fn comments_without_end_are_cut_off_by_the_attempt_timeout() {
    let policy = by_first_event(1000).attempt_timeout(ms(35));
    assert_eq!(
        events(policy, &[&[": ping\n"; 50], &["token\n"]]).await,
        (245, "token\n".into())
    );
}
