//! Which endpoints may continue a download.

use tower::{Layer, Service};
use tower_reprise::testing::Step;
use tower_reprise::{Endpoints, Report, StopReason};

use crate::support::fleet::*;
use crate::support::rig::*;

/// Downloads from replica `a`, whose answer is the first to come, and gives the bytes and the report.
async fn download(fleet: &Fleet, others: Endpoints) -> (Vec<u8>, Report) {
    let layer = in_order(exact(), others).resuming();
    let response = layer.layer(fleet.client()).call(get()).await;
    let mut body = response.unwrap().into_body();
    let (bytes, error) = read_all(&mut body).await;
    let report = error.map(|error| error.report().clone());
    (bytes.to_vec(), report.or(body.report()).unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_download_goes_on_at_another_replica_or_returns_to_the_one_that_has_its_version() {
    let bytes = noise(50_000, 1);
    let own = Step::file(bytes.clone());
    for (elsewhere, expected) in [
        (own.clone(), "a b"),
        (Step::file(noise(50_000, 2)), "a b 400 a 200 a"),
        (status(404), "a b 400 a 200 a"),
    ] {
        let fleet = Fleet::default().with("a", [own.clone().break_after(20_000)]);
        let hosts = ["a", "b", "c", "d", "e", "f"];
        hosts[1..]
            .iter()
            .for_each(|host| fleet.set(host, [elsewhere.clone()]));
        let (read, report) = download(&fleet, replicas(&hosts)).await;
        assert_eq!(way(&report), expected);
        assert!(read == bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_download_ends_when_no_replica_has_the_file_any_more() {
    let fleet = Fleet::default()
        .with("a", [Step::file("hello").break_after(2), status(404)])
        .with("b", [404]);
    let (read, report) = download(&fleet, replicas(&["a", "b"])).await;
    assert_eq!(
        (&read[..], report.stop_reason()),
        (&b"he"[..], StopReason::Permanent)
    );
    assert_eq!(fleet.counts(["a", "b"]), [2, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_download_stays_with_its_service_even_if_another_has_the_same_etag() {
    let document = |text| {
        status(200)
            .header("etag", "\"1\"")
            .header("content-length", "4")
            .body(text)
    };
    let breaks = |text| [document(text).break_after(2), document(text)];
    for (own, fallback, expected) in [
        (breaks("AAAA"), [document("BBBB"), document("BBBB")], "AAAA"),
        ([status(503), document("AAAA")], breaks("BBBB"), "BBBB"),
    ] {
        let fleet = Fleet::default().with("host.test", own).with("a", fallback);
        assert_eq!(
            download(&fleet, fallbacks(&["a"])).await.0,
            expected.as_bytes()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_replica_must_show_by_itself_that_it_checks_a_date() {
    let whole = status(200)
        .header("last-modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        .header("date", "Tue, 02 Jan 2024 00:00:00 GMT")
        .header("content-length", "10000")
        .body(vec![b'A'; 10_000]);
    let part = |from: usize, byte| {
        let range = format!("bytes {from}-9999/10000");
        let part = status(206)
            .header("content-range", range)
            .header("content-length", (10_000 - from).to_string());
        part.body(vec![byte; 10_000 - from])
    };
    let careful = [
        part(100, b'A'),
        whole.clone(),
        part(100, b'A').break_after(5000),
        whole.clone(),
        part(5100, b'A'),
    ];
    // The first replica's file has changed by the second resume, and it ignores `If-Range`.
    let fleet = Fleet::default()
        .with("a", [whole.break_after(100), part(5100, b'B')])
        .with("b", careful);
    let (read, report) = download(&fleet, replicas(&["a", "b"])).await;
    assert!(read == [b'A'; 10_000], "{report:#}");
    assert_eq!(fleet.counts(["a", "b"]), [2, 4]);
}
