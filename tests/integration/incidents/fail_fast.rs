use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tower_reprise::testing::Step;
use tower_reprise::{Outcome, Override, Policy, PolicyBuilder, Report, RetryLayer, StopReason};

use crate::support::fleet::*;
use crate::support::rig::*;

fn breaker() -> PolicyBuilder {
    Policy::builder().fail_fast(true)
}

/// Starts 20 GETs a second for this long, each with this hard `limit`.
async fn traffic(
    fleet: &Fleet,
    layer: &RetryLayer,
    time: Duration,
    limit: Option<Duration>,
) -> Vec<JoinHandle<Report>> {
    let mut sent = Vec::new();
    for _ in 0..time.as_millis() / 50 {
        let mut request = get();
        limit.map(|limit| {
            request
                .extensions_mut()
                .insert(Override::new().until(Instant::now() + limit))
        });
        sent.push(tokio::spawn(fleet.send(layer, request)));
        sleep(ms(50)).await;
    }
    sent
}

async fn refused(sent: Vec<JoinHandle<Report>>) -> usize {
    let mut count = 0;
    for request in sent {
        let report = request.await.unwrap();
        let is_refused = report.stop_reason() == StopReason::FailedFast;
        assert!(!is_refused || (report.attempts(), report.total_wait()) == (0, ms(0)));
        count += usize::from(is_refused);
    }
    count
}

#[tokio::test(start_paused = true)]
async fn it_lets_only_probes_through_after_ride_out_and_closes_again_by_itself() {
    let timed = || breaker().attempt_timeout(secs(2));
    for (policy, fault, limit) in [
        (breaker(), Step::refuse(), None),
        (breaker(), status(500), None),
        (breaker().max_attempts(1).budget(None), status(503), None),
        (timed(), Step::hang(), None),
        (breaker(), Step::hang(), Some(secs(2))),
    ] {
        let (fleet, layer) = (
            Fleet::default().with("host.test", [fault.clone()]),
            layer(policy),
        );
        let early = traffic(&fleet, &layer, secs(15), limit).await;
        traffic(&fleet, &layer, secs(10), limit).await;
        fleet.set("host.test", [fault]);
        let late = traffic(&fleet, &layer, secs(10), limit).await;
        let sent = fleet.seen("host.test").len();
        fleet.set("host.test", [200]);
        traffic(&fleet, &layer, ms(1050), limit).await;
        let after = traffic(&fleet, &layer, secs(2), limit).await;
        assert_eq!(
            (
                refused(early).await,
                refused(late).await,
                sent,
                refused(after).await
            ),
            (0, 190, 10, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn it_refuses_nothing_by_default_or_while_anybody_is_answered_or_after_a_long_silence() {
    let flaky = (0..9000).map(|at| if at % 10 == 0 { 200 } else { 503 });
    for (policy, steps) in [(Policy::builder(), vec![503]), (breaker(), flaky.collect())] {
        let fleet = Fleet::default().with("host.test", steps);
        assert_eq!(
            refused(traffic(&fleet, &layer(policy), secs(30), None).await).await,
            0
        );
    }
    let (fleet, layer) = (Fleet::default().with("host.test", [503]), layer(breaker()));
    assert!(refused(traffic(&fleet, &layer, secs(20), None).await).await > 0);
    sleep(secs(60)).await;
    fleet.set("host.test", [status(200).after(secs(1))]);
    assert_eq!(
        refused(traffic(&fleet, &layer, secs(2), None).await).await,
        0
    );
}

#[tokio::test(start_paused = true)]
async fn with_endpoints_it_refuses_only_while_all_are_down() {
    for well in ["a", "b", "c"] {
        let fleet = Fleet::default();
        let layer = routed(breaker(), replicas(&["a", "b"]).and_fallbacks(["http://c"]));
        let fail = |hosts: &[&str]| {
            hosts
                .iter()
                .for_each(|host| fleet.set(host, [Step::refuse()]))
        };
        fail(&Vec::from_iter(
            ["a", "b", "c"].into_iter().filter(|host| *host != well),
        ));
        assert_eq!(
            refused(traffic(&fleet, &layer, secs(30), None).await).await,
            0,
            "{well}"
        );
        fail(&[well]);
        // A fallback may get its traffic only once the replicas have been down for `ride_out`.
        traffic(&fleet, &layer, secs(32), None).await;
        assert!(
            refused(traffic(&fleet, &layer, secs(10), None).await).await >= 180,
            "{well}"
        );
        fleet.set(well, [200]);
        traffic(&fleet, &layer, secs(10), None).await;
        for request in traffic(&fleet, &layer, secs(2), None).await {
            assert_eq!(request.await.unwrap().outcome(), Outcome::Success, "{well}");
        }
    }
}
