//! Whatever a link and a server do, a reader gets one version of a file, or its start and an error.
//! And a download that would finish without the layer finishes with it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::StreamBody;
use proptest::prelude::*;
use tokio::time::sleep;
use tower::util::Either;
use tower::{Layer, Service, service_fn};
use tower_http::follow_redirect::FollowRedirect;
use tower_reprise::{Body, BoxError, Hedge, Policy};

use crate::resume::ranges::{A_MINUTE_AGO, NOW};
use crate::support::fleet::{replicas, routed};
use crate::support::rig::*;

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
    ChangedUnderTheSameTag,
    /// These have a version that differs only in its last byte, and has the same time and size. The
    /// first can happen only to a fresh file, and the second only if the client follows redirects.
    RewrittenInTheSameSecond,
    RedirectsToAnotherVersion,
    RedirectsToAFreshLink,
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
    /// Gives this many bytes, and the rest after this many seconds.
    Pauses(usize, u64),
}

/// What holds for all the answers of one run.
#[derive(Clone, Copy, Debug)]
struct World {
    len: usize,
    /// If not, a tag is a hash.
    tags_are_times: bool,
    is_fresh: bool,
    /// Without a length, the body keeps its encoding, which shows that nothing has decoded it.
    has_length: bool,
    follows_redirects: bool,
    hedges: bool,
    has_endpoints: bool,
}

fn world(most: usize) -> impl Strategy<Value = World> {
    let seldom = || prop::bool::weighted(0.25);
    (1..most, any::<[bool; 4]>(), seldom(), seldom()).prop_map(
        |(len, flags, is_fresh, is_chunked)| {
            let [tags_are_times, follows_redirects, hedges, has_endpoints] = flags;
            World {
                len,
                tags_are_times,
                is_fresh,
                has_length: !is_chunked,
                follows_redirects,
                hedges,
                has_endpoints,
            }
        },
    )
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
        ChangedUnderTheSameTag,
    ];
    let server = prop_oneof![
        12 => Just(Honest),
        4 => proptest::sample::select(vec![IgnoresRange, HidesTotal, Refuses, Hangs, Status(503)]),
        2 => (-50_isize..3).prop_map(Shifts),
        2 => prop_oneof![1..3_usize, 1..9000_usize].prop_map(Caps),
        2 => proptest::sample::select(liars.to_vec()),
        4 => proptest::sample::select(vec![RewrittenInTheSameSecond, RedirectsToAnotherVersion, RedirectsToAFreshLink]),
        1 => proptest::sample::select(vec![Status(416), Status(404), Status(304)]),
    ];
    let at = || prop_oneof![0..3_usize, 0..12_000_usize];
    let link = prop_oneof![
        Just(Link::Whole),
        at().prop_map(Link::Breaks),
        at().prop_map(Link::Stalls),
        at().prop_map(Link::Ends),
        (at(), 1..5000_u64).prop_map(|(at, seconds)| Link::Pauses(at, seconds))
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
    let end = last.parse().map_or(len, |last: usize| last + 1);
    Some(first.parse().unwrap()..end.min(len))
}

async fn answer(
    world: World,
    (server, link, chunk): Turn,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    use Server::*;
    let (len, is_elsewhere) = (world.len, request.uri().path() != "/");
    let (mut file, mut tag, mut range) = (noise(len, 1), 1, asked(&request, len));
    let mut head = Response::builder().header("date", NOW);
    let mut encoding = (!world.has_length).then_some("gzip");
    // A body that ends early looks whole if it has no length, or if the layer leaves it alone.
    let link = match link {
        Link::Ends(at) if !world.has_length || (world.is_fresh && world.tags_are_times) => {
            Link::Breaks(at)
        }
        link => link,
    };
    let rewritten = || {
        let bytes = [&file[..len - 1], &[!file[len - 1]]].concat();
        (Bytes::from(bytes), if world.tags_are_times { 1 } else { 2 })
    };
    match server {
        Status(status) => return Ok(head.status(status).body(Body::empty())?),
        Refuses => return Err(std::io::Error::from(std::io::ErrorKind::ConnectionRefused).into()),
        Hangs => return std::future::pending().await,
        IgnoresRange => range = None,
        Shifts(by) => {
            range = range.map(|r| r.start.saturating_add_signed(by).min(r.end - 1)..r.end)
        }
        Caps(most) => range = range.map(|r| r.start..r.end.min(r.start + most)),
        Changed => (file, tag, range) = (noise(len, 2), 2, None),
        ChangedAndIgnoresIfRange => (file, tag) = (noise(len, 2), 2),
        ChangedLengthUnderTheSameTag => file = noise(len + 1, 1).iter().map(|byte| !byte).collect(),
        OtherEncodingUnderTheSameTag => (file, encoding) = (noise(len, 2), Some("br")),
        ChangedUnderTheSameTag => file = file.iter().map(|byte| !byte).collect(),
        RewrittenInTheSameSecond if world.is_fresh => (file, tag) = rewritten(),
        RedirectsToAnotherVersion | RedirectsToAFreshLink
            if world.follows_redirects && !is_elsewhere =>
        {
            let head = head
                .status(307)
                .header("location", format!("/{server:?}/{chunk}"));
            return Ok(head.body(Body::empty())?);
        }
        RedirectsToAnotherVersion if is_elsewhere => (file, tag) = rewritten(),
        _ => {}
    }
    if let Some(range) = range {
        let total = if server == HidesTotal {
            "*".into()
        } else {
            file.len().to_string()
        };
        let span = format!("bytes {}-{}/{total}", range.start, range.end - 1);
        head = head.status(206).header("content-range", span);
        file = if server == MislabelsWhole && world.has_length {
            file
        } else {
            file.slice(range)
        };
    }
    let (times, hashes) = (format!("\"5f5e100{tag}-a\""), format!("\"{tag:032}\""));
    head = head.header("etag", if world.tags_are_times { times } else { hashes });
    head = head.header(
        "last-modified",
        if world.is_fresh { NOW } else { A_MINUTE_AGO },
    );
    head = encoding
        .into_iter()
        .fold(head, |head, name| head.header("content-encoding", name));
    head = match world.has_length {
        true => head.header("content-length", file.len()),
        false => head.header("transfer-encoding", "chunked"),
    };
    let mut rest = Bytes::new();
    if let Link::Breaks(at) | Link::Stalls(at) | Link::Ends(at) | Link::Pauses(at, _) = link {
        rest = file.split_off(at.min(file.len()));
    }
    let end =
        futures_util::stream::iter([(link, rest)]).filter_map(async |(link, rest)| match link {
            Link::Breaks(_) => Some(Err("cut".into())),
            // At last the system's keep-alive ends a silent connection.
            Link::Stalls(_) => Some((sleep(secs(7200)).await, Err("timed out".into())).1),
            Link::Pauses(_, seconds) => Some((sleep(secs(seconds)).await, data(rest)).1),
            _ => None,
        });
    let frames = futures_util::stream::iter(chunked(&file, chunk)).chain(end);
    Ok(head.body(Body::wrap(StreamBody::new(frames)))?)
}

/// The bytes that the reader gets, whether they end in an error, and how many requests that took.
fn read(world: World, range: Option<Range<usize>>, turns: Vec<Turn>) -> (Bytes, bool, usize) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let server = service_fn(move |request: Request<Body>| {
        // A redirect's next hop belongs to the same turn. The turns after the first repeat for ever.
        let is_hop = usize::from(request.uri().path() != "/");
        let turn = match (counted.fetch_add(1 - is_hop, Relaxed) - is_hop, turns[0]) {
            (0, first @ (Server::RedirectsToAFreshLink, ..)) => first,
            (0, (_, link, chunk)) => (Server::Honest, link, chunk),
            (call, _) => turns[1 + (call - 1) % (turns.len() - 1)],
        };
        answer(world, turn, request)
    });
    let client = match world.follows_redirects {
        true => Either::Left(FollowRedirect::new(server)),
        false => Either::Right(server),
    };
    let request = match range {
        Some(range) => with_header(
            get(),
            "range",
            &format!("bytes={}-{}", range.start, range.end - 1),
        ),
        None => get(),
    };
    let policy = Policy::builder().hedge(world.hedges.then_some(Hedge::After(secs(1))));
    let layer = match world.has_endpoints {
        true => routed(policy, replicas(&["a", "b"]).and_fallbacks(["http://c"])),
        false => layer(policy),
    };
    let (bytes, error) = paused(async {
        let mut response = layer.resuming().layer(client).call(request).await.unwrap();
        let read = tokio::time::timeout(secs(864_000), read_all(response.body_mut()));
        read.await.expect("it ends")
    });
    (bytes.into(), error.is_some(), calls.load(Relaxed))
}

proptest! {
    #![proptest_config(cases())]

    #[test]
    fn a_reader_gets_one_version_or_its_start_and_an_error_and_never_less_than_without_the_layer(
        world in world(60_000),
        ends in proptest::option::of((0..60_000_usize, 0..60_000_usize)),
        turns in proptest::collection::vec(turn(), 2..12),
    ) {
        let len = world.len;
        let range = ends.map(|(a, b)| (a % len).min(b % len)..(a % len).max(b % len) + 1);
        let wanted = noise(len, 1).slice(range.clone().unwrap_or(0..len));
        let finishes_alone = matches!(turns[0].1, Link::Whole | Link::Pauses(..));
        // Once a resume has brought 4 KiB, it has proved good, and the first connection is let go.
        let paused_at = if let Link::Pauses(at, _) = turns[0].1 { at } else { len };
        let waits = turns.iter().any(|turn| matches!(turn.1, Link::Stalls(_) | Link::Pauses(..)));
        let (bytes, failed, calls) = read(world, range, turns.clone());
        // A tag that lies shows only in bytes that were delivered. With none, the reader gets the other version.
        let is_other = |turn: &Turn| matches!(turn.0, Server::ChangedUnderTheSameTag | Server::ChangedLengthUnderTheSameTag);
        let other = |len| noise(len, 1).into_iter().map(|byte| !byte).skip(ends.map_or(0, |(a, b)| (a % world.len).min(b % world.len)));
        if !bytes.is_empty() && turns.iter().any(is_other) && [len, len + 1].into_iter().any(|len| other(len).take(bytes.len()).eq(bytes.iter().copied())) {
            return Ok(());
        }
        prop_assert!(wanted.starts_with(&bytes));
        prop_assert!(failed || bytes == wanted);
        prop_assert!(!failed || ((!finishes_alone || bytes.len() >= paused_at + 4096) && (bytes != wanted || !world.has_length || world.is_fresh)));
        // While a silent connection is kept, the pause between rounds doubles, so two hours hold eight.
        prop_assert!(calls <= (5 + 4 * (bytes.len() / 4096)) * if waits { 9 } else { 1 }, "{}", calls);
    }

    #[test]
    fn a_download_that_makes_progress_is_always_finished(
        world in world(200_000),
        cuts in proptest::collection::vec((4096..9000_usize, 0..3_usize, 1..5000_usize), 2..8),
    ) {
        // Only a hash holds for a fresh file, and behind a link that is new at each visit.
        let tags_are_times = world.tags_are_times && !world.is_fresh && !world.follows_redirects;
        let turn = |(at, kind, chunk): (_, usize, _)| (Server::RedirectsToAFreshLink, [Link::Breaks, Link::Stalls, Link::Ends][kind](at), chunk);
        let (bytes, failed, _) = read(World { tags_are_times, ..world }, None, cuts.into_iter().map(turn).collect());
        prop_assert!(!failed && bytes == noise(world.len, 1));
    }
}
