//! The outage targets, on the `outage` example's own model.

use tower_reprise::{Hedge, Policy, PolicyBuilder};

use crate::support::model::contender::Contender;
use crate::support::model::replicas;
use crate::support::model::scenario::{Fault, Scenario};
use crate::support::model::trial::{self, score};
use crate::support::rig::ms;

fn ours(policy: PolicyBuilder) -> Contender {
    Contender::Reprise(policy.build().unwrap().into())
}

fn named(name: &str) -> Scenario {
    Scenario::all()
        .into_iter()
        .find(|scenario| scenario.name == name)
        .unwrap()
}

/// The most that may fail and the most load, for 1 and 10 clients, for 100, and for 1,000.
#[rustfmt::skip]
const TARGETS: [(&str, [(f64, f64); 3]); 15] = [
    ("flaky",            [(0.01, 1.06),   (0.01, 1.06),  (0.01, 1.06)]),
    ("brownout",         [(0.4, 1.44),    (0.6, 1.44),   (0.6, 1.44)]),
    ("restart",          [(0.1, 1.05),    (0.1, 1.6),    (0.1, 2.5)]),
    ("long restart",     [(0.1, 1.05),    (0.1, 1.15),   (0.1, 2.2)]),
    ("slow restart",     [(0.1, 1.25),    (5.0, 1.9),    (5.0, 2.7)]),
    ("busy restart",     [(0.5, 1.3),     (0.5, 1.35),   (2.5, 1.5)]),
    ("restart, bad URL", [(1.0, 1.1),     (3.0, 1.6),    (3.0, 2.5)]),
    ("flaky, bad URL",   [(0.5, 1.25),    (0.5, 1.3),    (0.5, 1.4)]),
    ("slow burst",       [(0.0, 2.01),    (0.0, 2.01),   (0.0, 2.01)]),
    ("outage",           [(100.1, 1.005), (100.1, 1.04), (100.1, 1.5)]),
    ("overload",         [(13.8, 1.05),   (14.0, 1.25),  (25.0, 1.65)]),
    ("quiet",            [(0.0, 1.15),    (0.0, 1.15),   (0.0, 1.15)]),
    ("lone",             [(0.1, 1.45),    (0.1, 1.45),   (0.1, 1.45)]),
    ("dead host",        [(0.01, 1.07),   (0.01, 1.07),  (0.01, 1.4)]),
    ("batch",            [(1.0, 2.3),     (1.0, 2.6),    (20.0, 3.5)]),
];

fn meets_targets(clients: usize, wanted: impl Fn(&str) -> bool) {
    for (name, cells) in TARGETS.into_iter().filter(|(name, _)| wanted(name)) {
        let (failed, load) = cells[clients.ilog10().saturating_sub(1) as usize];
        let score = score(&named(name), &ours(Policy::builder()), clients);
        let is_prompt = match name {
            "outage" => score.time_to_fail <= if clients < 1000 { 2.1 } else { 3.6 },
            "batch" => clients > 1 || score.time_to_succeed < 7.0,
            _ => true,
        };
        let is_met = score.failed <= failed && (1.0..=load).contains(&score.load) && is_prompt;
        assert!(is_met, "{name}, {clients} clients: {score:?}");
    }
}

#[test]
fn one_client_meets_the_targets_of_the_short_scenarios() {
    meets_targets(1, |name| !name.ends_with("bad URL"));
}

#[test]
fn a_thousand_clients_ride_out_a_restart_and_do_not_feed_an_overload() {
    meets_targets(1000, |name| ["long restart", "overload"].contains(&name));
}

#[test]
#[ignore = "takes a while"]
fn every_fleet_meets_every_target() {
    for clients in [1, 10, 100, 1000] {
        meets_targets(clients, |_| true);
    }
}

#[test]
#[ignore = "takes a while"]
fn a_restart_or_a_brownout_loses_almost_nothing_at_any_rate_and_speed() {
    for (rate, seconds) in [(1.0, 2000.0), (30.0, 100.0), (2500.0, 5.0)] {
        for (success_ms, clients) in [
            (10, 1),
            (150, 1),
            (150, 30),
            (1000, 3),
            (8000, 1),
            (8000, 300),
        ] {
            let restart = Scenario::new("", Fault::Down, rate, 5.0);
            let brownout = Scenario::new("", Fault::Share(0.3), rate, seconds);
            // A budget takes a few answers' time to settle after its process starts.
            let brownout = brownout.with_lead(success_ms as f64 / 400.0);
            for (scenario, most) in [(restart, 0.1), (brownout, 1.0)] {
                let scenario = scenario.with_success_ms(success_ms);
                let score = score(&scenario, &ours(Policy::builder()), clients);
                assert!(score.failed <= most, "{clients} {scenario:?} {score:?}");
            }
        }
    }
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
                    failed_retries <= 20.0 + 0.05 * attempt.at + 0.2 * healthy,
                    "{fault:?} at {rate}"
                );
            }
            assert!(failed_retries > 0.0 || matches!(fault, Fault::Down));
        }
    }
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
    assert!(score.failed == 0.0 && score.load <= 1.21, "{score:?}");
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

#[test]
fn with_two_replicas_dialogues_scenarios_meet_their_targets() {
    use replicas::Trouble::*;
    let score = |trouble| replicas::score(trouble, replicas::Balancer::Reprise, &[4, 5, 6]);
    assert!(score(BlackHole).succeeded >= 95.0);
    assert!(score(BlackHoleForGets).succeeded > 99.999);
    assert!(score(Slowdown).mean <= 0.125);
    assert!(
        score(OneRouteDies).succeeded >= 94.6,
        "{:?}",
        score(OneRouteDies)
    );
    assert!(score(Fast400s).succeeded >= 93.6);
    let fast = score(Fast503s);
    assert!(
        fast.succeeded > 99.999 && fast.wasted <= 100.0 && fast.share_after > 45.0,
        "{fast:?}"
    );
}
