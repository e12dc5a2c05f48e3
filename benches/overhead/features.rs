//! Each further feature, beside the nearest thing that tower offers.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use tokio::runtime::Runtime;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_reprise::{Hedge, Override, Policy, PolicyBuilder, RetryLayer};

use crate::first_try::{TOWER, inner, tower};
use crate::peers::*;
use crate::race::*;

const SECOND: Duration = Duration::from_secs(1);

fn ours<S: Clone>(policy: PolicyBuilder, inner: S) -> tower_reprise::Retry<S> {
    RetryLayer::new(policy.build().unwrap()).layer(inner)
}

fn versus<'a>(
    make: fn() -> Request,
    ours: impl Service<Request> + 'a,
    peer: impl Service<Request> + 'a,
) -> Vec<(&'static str, Batch<'a>)> {
    let bare = calls(16, make, inner::<_, Response>());
    vec![
        ("bare", bare),
        (OURS, calls(16, make, ours)),
        (TOWER, calls(16, make, peer)),
    ]
}

/// `field`, with each of our batches run by `around`.
fn around_ours<'a>(
    mut field: Vec<(&'static str, Batch<'a>)>,
    around: impl Fn(&mut Batch<'a>) -> f64 + 'a,
) -> Vec<(&'static str, Batch<'a>)> {
    let (name, mut batch) = field.remove(1);
    field.push((name, Box::new(move || around(&mut batch))));
    field
}

#[derive(Clone)]
struct Always;

impl tower::hedge::Policy<Request> for Always {
    fn clone_request(&self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }

    fn can_retry(&self, _: &Request) -> bool {
        true
    }
}

pub fn run(runtime: &Runtime) {
    let table = Table::new("Added with a feature in use", &[OURS, TOWER]);
    let (inner, policy) = (inner::<Request, Response>, Policy::builder);
    let get = || Shape::USUAL.request();

    table.race("attempt timeout (tower: + `Timeout`)", || {
        let peer = tower(tower::timeout::Timeout::new(inner(), SECOND));
        versus(get, ours(policy().attempt_timeout(SECOND), inner()), peer)
    });
    table.race("hedge at p95, not due (tower: `Hedge` alone)", || {
        let peer = tower::hedge::Hedge::new(inner(), Always, 10, 0.95, SECOND / 10);
        let slow = service_fn(|_: Request| async {
            tokio::time::sleep(SECOND / 50).await;
            Ok::<_, Failure>(Response::default())
        });
        let layer = RetryLayer::new(policy().hedge(Hedge::Percentile(95.0)).build().unwrap());
        runtime.block_on(futures_util::future::join_all(
            (0..64).map(|_| layer.layer(slow).oneshot(get())),
        ));
        versus(get, layer.layer(inner()), peer)
    });
    table.race("cooldown on", || {
        versus(get, ours(policy().cooldown(true), inner()), tower(inner()))
    });
    table.race("observer", || {
        let layer = RetryLayer::new(Policy::default())
            .with_observer(|event| _ = std::hint::black_box(event));
        versus(get, layer.layer(inner()), tower(inner()))
    });
    table.race("tracing, with a subscriber at `info`", || {
        let subscriber = tracing_subscriber::fmt()
            .with_writer(std::io::sink)
            .finish();
        let dispatch = tracing::Dispatch::new(subscriber);
        let field = versus(get, ours(policy(), inner()), tower(inner()));
        around_ours(field, move |batch| {
            tracing::dispatcher::with_default(&dispatch, batch)
        })
    });
    #[cfg(feature = "metrics")]
    table.race("metrics, to Prometheus", || {
        let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
        let field = versus(get, ours(policy(), inner()), tower(inner()));
        around_ours(field, move |batch| {
            metrics::with_local_recorder(&recorder, batch)
        })
    });
    table.race("per-request deadline", || {
        let own = || {
            let mut request = Shape::USUAL.request();
            request
                .extensions_mut()
                .insert(Override::new().deadline(SECOND));
            request
        };
        versus(own, ours(policy(), inner()), tower(inner()))
    });
    table.race("hard limit (tower: + `Timeout`)", || {
        let limit = Override::new().until(std::time::Instant::now() + SECOND * 3600);
        let peer = tower(tower::timeout::Timeout::new(inner(), SECOND));
        versus(
            get,
            RetryLayer::new(Policy::default())
                .with_override(limit)
                .layer(inner()),
            peer,
        )
    });
    table.race("idle timeout", || {
        versus(
            get,
            ours(policy().idle_timeout(SECOND), inner()),
            tower(inner()),
        )
    });
    table.race("resuming, with nothing to resume", || {
        versus(
            get,
            RetryLayer::new(Policy::default())
                .resuming()
                .layer(service_fn(|request: Request| {
                    later::<Response>(request, 200)
                })),
            tower(inner()),
        )
    });
    table.race("`clone_body`", || {
        let layer =
            RetryLayer::new(Policy::default()).clone_body(|body: &Full<Bytes>| Some(body.clone()));
        versus(get, layer.layer(inner()), tower(inner()))
    });
    table.race("`classify_stream`, handed over by the head", || {
        let classified = policy().classify_stream(1024, |_, _, _| tower_reprise::Scan::HandOver);
        versus(get, ours(classified, inner()), tower(inner()))
    });
    let post = || {
        let mut request = Shape {
            fresh: true,
            ..Shape::USUAL
        }
        .request();
        (*request.method_mut(), *request.body_mut()) = (http::Method::POST, vec![0; 300].into());
        request
    };
    table.race("POST with a body", || {
        versus(post, ours(policy(), inner()), tower(inner()))
    });
    table.race("POST with a body, and `sends_once`", || {
        versus(
            post,
            ours(policy().sends_once(true), inner()),
            tower(inner()),
        )
    });
    table.race("POST with a generated key", || {
        let keyed = tower(inner()).map_request(|mut request: Request| {
            let key = format!("\"{}\"", uuid::Uuid::new_v4());
            request
                .headers_mut()
                .insert("idempotency-key", key.try_into().unwrap());
            request
        });
        versus(post, ours(policy().generate_key(true), inner()), keyed)
    });
    for (case, len) in [
        ("classify a 200 B body (tower: + collect)", 200),
        ("classify 1 KiB of a 1 MiB body", 1 << 20),
    ] {
        table.race(case, || {
            let body = Bytes::from(vec![0; len]);
            let with_body = inner().map_response(move |response| response.map(|_| Full::new(body)));
            let collected = with_body.clone().and_then(|response: Response| async {
                let (head, body) = response.into_parts();
                let body = std::hint::black_box(body.collect().await.unwrap().to_bytes());
                Ok::<_, Failure>(Response::from_parts(head, Full::new(body)))
            });
            let classified = policy().classify_body(1024, |_, _, prefix| {
                std::hint::black_box(prefix).first().and(None)
            });
            versus(get, ours(classified, with_body), tower(collected))
        });
    }
}
