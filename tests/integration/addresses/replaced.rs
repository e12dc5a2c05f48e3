//! Retries that wait while their route's replicas are replaced.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_reprise::testing::Step;
use tower_reprise::{Endpoint, Endpoints, Outcome, Policy};

use crate::support::fleet::*;
use crate::support::rig::*;

#[tokio::test(start_paused = true)]
async fn retries_that_wait_use_the_new_replicas_within_a_second() {
    for count in [1, 600] {
        let fleet = Fleet::default()
            .with("a", [Step::refuse()])
            .with("b", [503]);
        let layer = routed(Policy::builder(), replicas(&["a", "b"]));
        let waiting = tokio::spawn(join_all((0..count).map(|_| fleet.send(&layer, get()))));
        sleep(secs(7)).await;
        layer
            .handle()
            .replace(routes(Policy::builder(), replicas(&["c", "d", "e"])));
        let before = fleet.counts(["a", "b"]);
        sleep(secs(1)).await;
        assert!(
            waiting.is_finished() && fleet.counts(["a", "b"]) == before,
            "{count}"
        );
        for report in waiting.await.unwrap() {
            let way = way(&report);
            assert_eq!(report.outcome(), Outcome::Success);
            assert!(
                way.starts_with(['a', 'b']) && way.ends_with(['c', 'd', 'e']),
                "{way}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_keeps_the_fallbacks_that_it_began_with() {
    let fleet = Fleet::default()
        .with("a", [Step::refuse()])
        .with("b", [Step::refuse()]);
    fleet.set("old", [503, 200]);
    let endpoints = |replica, fallback: &str| {
        replicas(&[replica]).and_fallbacks([format!("http://{fallback}")])
    };
    let layer = in_order(exact().max_attempts(9), endpoints("a", "old"));
    let waiting = tokio::spawn(fleet.send(&layer, get()));
    sleep(ms(50)).await;
    layer
        .handle()
        .replace(routes(exact(), endpoints("b", "new")));
    assert_eq!(waiting.await.unwrap().outcome(), Outcome::Success);
    assert_eq!(fleet.counts(["a", "b", "old", "new"]), [1, 2, 2, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_request_does_not_go_to_a_new_replica_that_cannot_take_it() {
    let fleet = Fleet::default().with("a", [503]);
    let layer = routed(exact(), replicas(&["a"]));
    let waiting = tokio::spawn(fleet.send(&layer, request("GET", "http://host.test/../other", "")));
    sleep(ms(50)).await;
    layer.handle().replace(routes(
        exact(),
        Endpoints::replicas([Endpoint::new("http://b/tenant")]),
    ));
    assert_eq!(waiting.await.unwrap().skipped().count(), 1);
    assert_eq!(fleet.counts(["a", "b"]), [1, 0]);
}
