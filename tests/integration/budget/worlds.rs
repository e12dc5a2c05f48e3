//! The promise against plain backoff, on generated worlds and at the cliffs that they have shown.

use std::ops::Range;

use tower_reprise::Policy;

use crate::support::model::world::{Family, Fault, Traffic, World, compare};

const FAMILIES: [Family; 3] = [Family::OneHost, Family::Replicas, Family::SomeFaulty];

fn keeps_the_promise(seeds: Range<u64>) {
    for family in FAMILIES {
        let found = compare(seeds.clone(), family, false, &Policy::default());
        let most = (seeds.end - seeds.start).div_ceil(100) as usize;
        assert!(found.losses.len() <= most, "{family:?}: {found:?}");
        // Where only some replicas are faulty, backon fails too seldom for a ratio to mean much.
        if family != Family::SomeFaulty {
            let worst = found.losses.first().map_or(0.0, |(_, points)| *points);
            assert!(
                worst <= 20.0 && found.failures <= 0.2,
                "{family:?}: {found:?}"
            );
        }
    }
}

#[test]
fn a_few_worlds_lose_no_more_than_with_backon() {
    keeps_the_promise(0..25);
}

#[test]
#[ignore = "takes a while"]
fn many_worlds_lose_no_more_than_with_backon() {
    keeps_the_promise(1000..1400);
}

#[test]
fn worlds_that_once_were_cliffs_are_not() {
    for seed in [
        100_124, 100_353, 100_382, 100_760, 100_949, 300_412, 301_980,
    ] {
        for family in [Family::OneHost, Family::Replicas] {
            let found = compare(seed..seed + 1, family, false, &Policy::default());
            assert!(
                found.losses.iter().all(|(_, points)| *points < 5.0),
                "{family:?}: {found:?}"
            );
        }
    }
}

#[test]
fn bursts_and_slow_calls_fail_no_more_than_with_backon() {
    let burst = |requests, success, failure, fault| World {
        seed: 1,
        traffic: Traffic::AtOnce,
        requests,
        clients: 1,
        hosts: (1, 1),
        success,
        failure,
        spread: 0.0,
        fault,
        broken: 0.0,
    };
    let restart_of = |replicas| World {
        hosts: (replicas, replicas),
        ..burst(1, 0.01, 0.001, Fault::Down(0.0..0.1))
    };
    let cliffs = [
        (burst(5000, 0.01, 0.01, Fault::Flaky(0.3, 503)), 0.8),
        // Every answer comes before the first failure. What they earn fades while the retries fail slowly.
        (burst(5000, 0.01, 0.02, Fault::Flaky(0.3, 500)), 0.8),
        (burst(5000, 0.01, 2.0, Fault::Flaky(0.3, 500)), 7.0),
        (burst(200, 20.0, 10.0, Fault::Down(0.0..0.1)), 0.0),
        (burst(2000, 12.0, 6.0, Fault::Down(0.0..9.0)), 0.0),
    ];
    for (world, most) in cliffs
        .into_iter()
        .chain([1, 2, 4, 5, 50].map(|n| (restart_of(n), 0.0)))
    {
        let outcome = world.run(&world.ours(&Policy::default()));
        assert!(outcome.failed <= most, "{world:?}: {outcome:?}");
        assert!(
            world.requests > 1 || outcome.took < 1.0,
            "{world:?}: {outcome:?}"
        );
    }
}
