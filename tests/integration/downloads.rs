//! Whatever a link and a server do, a reader gets one version of a file, or its start and an error.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::StreamBody;
use proptest::prelude::*;
use tower::{Layer, Service, service_fn};
use tower_reprise::{Body, BoxError, Hedge, Policy};

use crate::fleet::{replicas, routed};
use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Server {
    Honest,
    IgnoresRange,
    /// Starts this many bytes before or after what was asked for, and says so.
    Shifts(isize),
    /// Sends at most this many bytes in a part.
    Caps(usize),
    HidesTotal,
    /// These have another version, and differ in how that shows.
    Changed,
    ChangedAndIgnoresIfRange,
    ChangedLengthUnderTheSameTag,
    OtherEncodingUnderTheSameTag,
    /// Sends the whole file under the head of the range.
    MislabelsWhole,
    Status(u16),
    Refuses,
    Hangs,
}

#[derive(Clone, Copy, Debug)]
enum Link {
    Whole,
    Breaks(usize),
    Stalls(usize),
    /// Ends cleanly and too early, as an HTTP/2 stream can.
    Ends(usize),
}

type Turn = (Server, Link, usize);

fn turn() -> impl Strategy<Value = Turn> {
    use Server::*;
    let liars = [
        Changed,
        ChangedAndIgnoresIfRange,
        ChangedLengthUnderTheSameTag,
        OtherEncodingUnderTheSameTag,
        MislabelsWhole,
    ];
    let server = prop_oneof![
        12 => Just(Honest),
        4 => proptest::sample::select(vec![IgnoresRange, HidesTotal, Refuses, Hangs, Status(503)]),
        2 => (-50_isize..3).prop_map(Shifts),
        2 => prop_oneof![1..3_usize, 1..9000_usize].prop_map(Caps),
        2 => proptest::sample::select(liars.to_vec()),
        1 => proptest::sample::select(vec![Status(416), Status(404), Status(304)]),
    ];
    let at = || prop_oneof![0..3_usize, 0..12_000_usize];
    let link = prop_oneof![
        Just(Link::Whole),
        at().prop_map(Link::Breaks),
        at().prop_map(Link::Stalls),
        at().prop_map(Link::Ends)
    ];
    (server, link, 1..5000_usize)
}

fn asked(request: &Request<Body>, len: usize) -> Option<Range<usize>> {
    let range = request.headers().get("range")?.to_str().unwrap();
    let (first, last) = range
        .strip_prefix("bytes=")
        .unwrap()
        .split_once('-')
        .unwrap();
    Some(first.parse().unwrap()..last.parse().map_or(len, |last: usize| last + 1))
}

async fn answer(
    len: usize,
    (server, link, chunk): Turn,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    use Server::*;
    let (mut file, mut tag, mut range) = (noise(len, 1), "\"1\"", asked(&request, len));
    let mut head = Response::builder();
    match server {
        Status(status) => return Ok(head.status(status).body(Body::empty())?),
        Refuses => return Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused).into()),
        Hangs => return std::future::pending().await,
        IgnoresRange => range = None,
        Shifts(by) => {
            range = range.map(|r| r.start.saturating_add_signed(by).min(r.end - 1)..r.end)
        }
        Caps(most) => range = range.map(|r| r.start..r.end.min(r.start + most)),
        Changed => (file, tag, range) = (noise(len, 2), "\"2\"", None),
        ChangedAndIgnoresIfRange => (file, tag) = (noise(len, 2), "\"2\""),
        ChangedLengthUnderTheSameTag => file = noise(len + 1, 2),
        OtherEncodingUnderTheSameTag => {
            (file, head) = (noise(len, 2), head.header("content-encoding", "br"))
        }
        Honest | HidesTotal | MislabelsWhole => {}
    }
    if let Some(range) = range {
        let total = if server == HidesTotal {
            "*".into()
        } else {
            file.len().to_string()
        };
        let span = format!("bytes {}-{}/{total}", range.start, range.end - 1);
        head = head.status(206).header("content-range", span);
        file = if server == MislabelsWhole {
            file
        } else {
            file.slice(range)
        };
    }
    head = head
        .header("etag", tag)
        .header("content-length", file.len());
    if let Link::Breaks(at) | Link::Stalls(at) | Link::Ends(at) = link {
        file.truncate(at);
    }
    let end = futures_util::stream::iter([link]).filter_map(async |link| match link {
        Link::Breaks(_) => Some(Err("cut".into())),
        Link::Stalls(_) => std::future::pending().await,
        _ => None,
    });
    let frames = futures_util::stream::iter(chunked(&file, chunk)).chain(end);
    Ok(head.body(Body::wrap(StreamBody::new(frames)))?)
}

/// The bytes that the reader gets, whether they end in an error, and how many requests that took.
fn read(
    len: usize,
    range: Option<Range<usize>>,
    turns: Vec<Turn>,
    (hedges, has_endpoints): (bool, bool),
) -> (Bytes, bool, usize) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let server = service_fn(move |request| {
        // The turns after the first repeat for ever.
        let turn = match counted.fetch_add(1, Relaxed) {
            0 => (Server::Honest, turns[0].1, turns[0].2),
            call => turns[1 + (call - 1) % (turns.len() - 1)],
        };
        answer(len, turn, request)
    });
    let request = match range {
        Some(range) => with_header(
            get(),
            "range",
            &format!("bytes={}-{}", range.start, range.end - 1),
        ),
        None => get(),
    };
    let policy = Policy::builder().hedge(hedges.then_some(Hedge::After(secs(1))));
    let layer = match has_endpoints {
        true => routed(policy, replicas(&["a", "b"]).and_fallbacks(["http://c"])),
        false => layer(policy),
    };
    let (bytes, error) = paused(async {
        let mut response = layer
            .with_seed(1)
            .resuming()
            .layer(server)
            .call(request)
            .await
            .unwrap();
        let read = tokio::time::timeout(secs(86_400), read_all(response.body_mut()));
        read.await.expect("it ends")
    });
    (bytes.into(), error.is_some(), calls.load(Relaxed))
}

proptest! {
    #![proptest_config(cases())]

    #[test]
    fn a_reader_gets_one_version_or_its_start_and_an_error(
        len in 1..60_000_usize,
        ends in proptest::option::of((0..60_000_usize, 0..60_000_usize)),
        turns in proptest::collection::vec(turn(), 2..12),
        settings: (bool, bool),
    ) {
        let range = ends.map(|(a, b)| (a % len).min(b % len)..(a % len).max(b % len) + 1);
        let wanted = noise(len, 1).slice(range.clone().unwrap_or(0..len));
        let (bytes, failed, calls) = read(len, range, turns, settings);
        prop_assert!(wanted.starts_with(&bytes));
        prop_assert_eq!(failed, bytes.len() < wanted.len());
        prop_assert!(calls <= 5 + 4 * (bytes.len() / 4096), "{}", calls);
    }

    #[test]
    fn a_download_that_makes_progress_is_always_finished(
        len in 1..200_000_usize,
        cuts in proptest::collection::vec((4096..9000_usize, 0..3, 1..5000_usize), 2..8),
    ) {
        let turn = |(at, kind, chunk): (_, i32, _)| (Server::Honest, [Link::Breaks, Link::Stalls, Link::Ends][kind as usize](at), chunk);
        let (bytes, failed, _) = read(len, None, cuts.into_iter().map(turn).collect(), (false, false));
        prop_assert!(!failed && bytes == noise(len, 1));
    }
}
