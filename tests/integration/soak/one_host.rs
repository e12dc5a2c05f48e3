//! Many requests through a server that misbehaves in every way, with a ledger on the server.
//!
//! `SOAK_REQUESTS` and `SOAK_CONCURRENCY` set its size. Run alone, with `SOAK_ALONE=1`, it also
//! checks that the process's memory and descriptors stay flat.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use http::request::Parts;
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use tower_reprise::{Budget, Hedge, Policy};

use crate::support::rig::*;
use crate::support::server::*;

struct Chaos {
    /// How often each request was applied.
    applied: Vec<AtomicU8>,
    altered: AtomicU64,
    arrivals: AtomicU64,
}

fn id(head: &Parts) -> u64 {
    head.uri.path()[1..].parse().unwrap()
}

fn upload(id: u64) -> Bytes {
    noise([0, 40, 3000, 40_000][(id % 23).min(id % 4) as usize], id)
}

fn download(id: u64) -> Bytes {
    noise(24, !id)
}

impl Behaviour for Chaos {
    fn act(&self, head: &Parts) -> Act {
        let body = download(id(head));
        match fastrand::Rng::with_seed(self.arrivals.fetch_add(1, Relaxed)).u32(..2000) {
            0..2 => Act::Reset,
            2..4 => Act::Stall,
            4..12 => Act::Last(200, body),
            12..24 => Act::Truncate(body),
            24..36 => Act::Refuse,
            36..56 => Act::Early(503),
            56..76 => Act::Drip(200, body),
            76..96 => Act::Drip(503, body),
            96..196 => Act::Answer(503, noise(9000, 0)),
            _ => Act::Answer(200, body),
        }
    }

    fn apply(&self, applied: Applied) {
        let id = id(&applied.head);
        let trailers = applied.head.headers.contains_key("trailer").then(checksum);
        if applied.body != upload(id) || applied.trailers != trailers {
            self.altered.fetch_add(1, Relaxed);
        }
        self.applied[id as usize].fetch_add(1, Relaxed);
    }
}

fn is_unsafe(id: u64) -> bool {
    id.is_multiple_of(3)
}

fn soak_request(url: &str, id: u64) -> http::Request<tower_reprise::Body> {
    let (method, url) = (
        if is_unsafe(id) { "POST" } else { "PUT" },
        format!("{url}{id}"),
    );
    if id % 5 < 3 {
        return request(method, &url, upload(id));
    }
    let mut pieces = chunked(&upload(id), 1500);
    pieces.push(Ok(Frame::trailers(checksum())));
    with_header(request(method, &url, stream(pieces)), "trailer", "checksum")
}

/// Resident kibibytes, and open descriptors.
pub fn footprint() -> Option<(u64, u64)> {
    let pages = std::fs::read_to_string("/proc/self/statm").ok()?;
    let resident: u64 = pages.split(' ').nth(1)?.parse().ok()?;
    Some((
        resident * 4,
        std::fs::read_dir("/proc/self/fd").ok()?.count() as u64,
    ))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_request_is_duplicated_altered_or_left_hanging() {
    let (total, concurrency) = (
        setting("SOAK_REQUESTS", 4000),
        setting("SOAK_CONCURRENCY", 64),
    );
    let chaos = Arc::new(Chaos {
        applied: (0..total).map(|_| AtomicU8::new(0)).collect(),
        altered: 0.into(),
        arrivals: 0.into(),
    });
    // Only timeouts get a request past a stall, so they run on real time. One that fires early on a
    // slow machine is just another fault.
    let policy = || {
        Policy::builder()
            .base(ms(1))
            .attempt_timeout(ms(500))
            .buffer_responses(1000)
    };
    let roomy = Budget::default().tokens(200);
    let layers = [
        layer(policy()),
        layer(policy().budget(roomy).hedge(Hedge::Percentile(95.0))),
    ];
    let mut lanes = Vec::new();
    for link in Link::ALL {
        let url = Server::serve(open_port().0, link, chaos.clone()).url;
        lanes.extend(
            layers
                .iter()
                .map(|layer| (url.clone(), layer.layer(link.client()))),
        );
    }

    let (mut failed, mut footprints) = (0, Vec::new());
    for tenth in 0..10 {
        let next = Arc::new(AtomicU64::new(total * tenth / 10));
        let worker = |_| {
            let (next, lanes, chaos) = (next.clone(), lanes.clone(), chaos.clone());
            tokio::spawn(async move {
                let mut failed = 0;
                let ids = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                for id in ids.take_while(|id| *id < total * (tenth + 1) / 10) {
                    let (url, client) = &lanes[(id / 7) as usize % lanes.len()];
                    let sent = client.clone().oneshot(soak_request(url, id));
                    let result = tokio::time::timeout(secs(60), sent)
                        .await
                        .expect("a request hung");
                    match result.ok().filter(|response| response.status() == 200) {
                        Some(response) => {
                            assert!(chaos.applied[id as usize].load(Relaxed) > 0);
                            let body = response.collect().await.map(|body| body.to_bytes());
                            failed += u64::from(body.is_err() && !is_unsafe(id));
                            assert!(body.ok().is_none_or(|body| body == download(id)));
                        }
                        None => failed += u64::from(!is_unsafe(id)),
                    }
                }
                failed
            })
        };
        for worker in (0..concurrency).map(worker).collect::<Vec<_>>() {
            failed += worker.await.unwrap();
        }
        footprints.extend(footprint());
    }

    let twice = |id: &u64| is_unsafe(*id) && chaos.applied[*id as usize].load(Relaxed) > 1;
    let (duplicated, altered) = (
        (0..total).filter(twice).count(),
        chaos.altered.load(Relaxed),
    );
    let attempts = chaos.arrivals.load(Relaxed);
    println!("{total} requests, {attempts} attempts, {failed} safe requests failed");
    println!("{duplicated} duplicated, {altered} altered; (KiB, descriptors): {footprints:?}");
    assert_eq!((duplicated, altered), (0, 0));
    assert!(attempts > total && failed < total / 20);
    if setting("SOAK_ALONE", 0) == 1 {
        let (early, late) = (footprints[3], footprints[9]);
        assert!(late.0 < early.0 * 5 / 4 + 8192 && late.1 < early.1 + concurrency * 2);
    }
}
