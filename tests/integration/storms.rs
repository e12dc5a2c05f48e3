//! The outage targets, on the `outage` example's own model.

#[allow(dead_code)]
#[path = "../../examples/outage/contender.rs"]
mod contender;
#[path = "../../examples/outage/scenario.rs"]
mod scenario;
#[path = "../../examples/outage/trial.rs"]
mod trial;

use tower_reprise::{Budget, Hedge, Policy, PolicyBuilder};

use self::contender::Contender;
use self::scenario::{Fault, Scenario};
use self::trial::score;
use crate::rig::ms;

fn ours(policy: PolicyBuilder) -> Contender {
    Contender::Reprise(policy.build().unwrap().into())
}

fn named(name: &str) -> Scenario {
    Scenario::all()
        .into_iter()
        .find(|scenario| scenario.name == name)
        .unwrap()
}

macro_rules! targets {
    ($($test:ident: $name:literal, $failed:literal, $load:literal;)*) => {$(
        #[test]
        fn $test() {
            let score = score(&named($name), &ours(Policy::builder()), 1);
            assert!(score.failed <= $failed && (1.0..=$load).contains(&score.load), "{score:?}");
            assert!($name != "outage" || score.time_to_fail <= 0.5, "{score:?}");
        }
    )*};
}

targets! {
    flakiness_is_hidden: "flaky", 0.01, 1.06;
    a_brownout_is_ridden_out: "brownout", 0.4, 1.44;
    a_restart_loses_nothing: "restart", 0.1, 1.10;
    an_outage_fails_fast_and_adds_no_load: "outage", 100.1, 1.01;
    an_overload_is_not_fed: "overload", 13.5, 1.035;
    a_quiet_client_keeps_its_retries: "quiet", 0.0, 1.15;
    a_dead_host_costs_the_others_nothing: "dead host", 0.01, 1.07;
    a_batch_gets_through_a_rate_limit: "batch", 0.5, 2.2;
}

/// As few failures as the better peer, near enough, and clearly fewer or less load than each.
fn leads(name: &'static str, fault: Fault, rate: f64, seconds: f64) {
    let scenario = Scenario::new(name, fault, rate, seconds);
    let [ours, tower, backon] = [ours(Policy::builder()), Contender::Tower, Contender::Backon]
        .map(|c| score(&scenario, &c, 1));
    let context = format!("{name} at {rate}: {ours:?} {tower:?} {backon:?}");
    for peer in [tower, backon] {
        let no_worse = ours.failed <= peer.failed + 0.1;
        assert!(
            no_worse && (ours.failed < peer.failed || ours.load < peer.load),
            "{context}"
        );
    }
}

#[test]
fn the_lead_holds_at_20_requests_a_second() {
    leads("brownout", Fault::Share(0.3), 20.0, 200.0);
    leads("restart", Fault::Down, 20.0, 4.0);
    leads("overload", Fault::Overload(20.0), 20.0, 60.0);
    leads("dead host", Fault::DeadHost, 20.0, 100.0);
    leads("batch", Fault::Batch, 20.0, 30.0);
}

#[test]
fn the_lead_holds_at_2000_requests_a_second() {
    leads("brownout", Fault::Share(0.3), 2000.0, 8.0);
    leads("restart", Fault::Down, 2000.0, 1.5);
    leads("overload", Fault::Overload(3.0), 2000.0, 8.0);
}

#[test]
fn failed_retries_stay_within_the_stated_bound_at_every_moment() {
    for rate in [20.0, 2000.0] {
        for fault in [
            Fault::Down,
            Fault::Share(0.6),
            Fault::Overload(4.0),
            Fault::Batch,
        ] {
            let rate = if let Fault::Batch = fault {
                rate / 10.0
            } else {
                rate
            };
            let trial = trial::run(
                &Scenario::new("", fault, rate, 8.0),
                &ours(Policy::builder()),
                1,
                4,
            );
            let (mut healthy, mut failed_retries) = (0.0, 0.0);
            for attempt in &trial.attempts {
                healthy += f64::from(attempt.succeeded);
                failed_retries += f64::from(attempt.is_repeat && !attempt.succeeded);
                assert!(
                    failed_retries <= 20.0 + attempt.at + 0.15 * healthy,
                    "{fault:?} at {rate}"
                );
            }
            assert!(failed_retries > 0.0);
        }
    }
}

#[test]
fn a_fleet_stays_safe_and_rides_out_a_restart_with_a_smaller_budget() {
    let small = ours(Policy::builder().budget(Budget::default().tokens(4).per_second(0.2)));
    let [restart, outage, overload] =
        ["restart", "outage", "overload"].map(|name| score(&named(name), &small, 100));
    assert!(
        restart.failed == 0.0 && outage.load < 1.13 && overload.failed < 14.5,
        "{restart:?} {outage:?} {overload:?}"
    );
}

#[test]
fn hedging_at_p95_cuts_the_tail_twenty_times_for_six_percent_more_load() {
    let slow_tail = Scenario::new("", Fault::SlowTail, 200.0, 60.0);
    let score = score(
        &slow_tail,
        &ours(Policy::builder().hedge(Hedge::Percentile(95.0))),
        1,
    );
    assert!(score.tail <= 1.0 / 20.0 && score.load <= 1.06, "{score:?}");
}

#[test]
fn hedges_stop_when_everything_is_slow() {
    let all_slow = Scenario::new("", Fault::Share(0.0), 200.0, 10.0);
    let score = score(
        &all_slow,
        &ours(Policy::builder().hedge(Hedge::After(ms(1)))),
        1,
    );
    assert!(score.failed == 0.0 && score.load <= 1.16, "{score:?}");
    let overload = self::score(
        &named("overload"),
        &ours(Policy::builder().hedge(Hedge::After(ms(1)))),
        1,
    );
    assert!(overload.failed <= 15.0, "{overload:?}");
}

#[test]
fn a_shared_cooldown_gets_a_limited_batch_through_with_little_load() {
    let cooled = Policy::builder().cooldown(true).build().unwrap();
    let score = score(&named("batch"), &Contender::Limited(cooled.into(), 50), 1);
    assert!(score.failed == 0.0 && score.load <= 1.5, "{score:?}");
}
