use std::collections::HashSet;
use std::time::Duration;

use serde_json::Value;
use tower_reprise::testing::Script;
use tower_reprise::{Budget, Decision, Hedge, Jitter, MockClock, Policy, PolicyBuilder};
use tower_reprise::{SimulateError, StopReason, Verdict, due_jobs};

use crate::support::rig::*;

fn after(policy: &Policy, attempt: u32, elapsed: Duration, draw: f64) -> Decision {
    policy.decide(attempt, Verdict::Transient, elapsed, draw)
}

fn delay(policy: &Policy, attempt: u32, draw: f64) -> Duration {
    match after(policy, attempt, Duration::ZERO, draw) {
        Decision::Retry(delay) => delay,
        stop => panic!("{stop:?}"),
    }
}

fn endless(policy: PolicyBuilder) -> Policy {
    policy
        .max_attempts(u32::MAX)
        .deadline(None)
        .build()
        .unwrap()
}

#[tokio::test]
async fn recorded_cases_hold_in_simulate_and_in_the_layer() {
    let cases = include_str!("../../data/schedule-cases.jsonl").lines();
    assert_eq!(cases.clone().count(), 31);
    for line in cases {
        let case: Value = serde_json::from_str(line).unwrap();
        let (input, expected) = (&case["input"], &case["expected"]);
        let time = |key: &str| input[key].as_f64().map(Duration::from_secs_f64);
        let statuses: Vec<u16> = serde_json::from_value(input["statuses"].clone()).unwrap();
        let delays: Vec<f64> = serde_json::from_value(expected["delays"].clone()).unwrap();
        let policy = exact()
            .max_attempts(input["max_attempts"].as_u64().unwrap() as u32)
            .base(time("base").unwrap())
            .factor(input["factor"].as_f64().unwrap())
            .cap(time("max_delay").unwrap())
            .deadline(time("deadline"));

        let run = policy.clone().build().unwrap().simulate(&statuses).unwrap();
        assert_eq!(expected["attempts"], run.attempts, "{line}");
        assert_eq!(delays, run.delays, "{line}");
        assert_eq!(
            expected["total_wait"].as_f64(),
            Some(run.total_wait),
            "{line}"
        );
        assert_eq!(expected["outcome"], run.outcome.as_str(), "{line}");

        let clock = MockClock::auto();
        let script = Script::new(clock.clone(), statuses);
        let (_, report) = send(&layer(policy).with_clock(clock), &script, get()).await;
        let times = script.times();
        let waits: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let round = |wait: &Duration| format!("{:.3}", wait.as_secs_f64()).parse().unwrap();
        assert_eq!(
            waits.iter().map(round).collect::<Vec<f64>>(),
            delays,
            "{line}"
        );
        assert_eq!(
            (report.delays(), report.outcome()),
            (waits, run.outcome),
            "{line}"
        );
    }
}

#[test]
fn simulate_rounds_the_float_as_python_does() {
    // round(0.25 * 1.1 ** 2, 3), round(0.0625, 3), round(1.0005, 3), round(2.0015, 3)
    for (base, factor, third) in [
        (0.25, 1.1, 0.303),
        (0.0625, 1.0, 0.062),
        (1.0005, 1.0, 1.0),
        (2.0015, 1.0, 2.002),
        (2_000_000.000_5, 1.0, 2_000_000.001),
    ] {
        let policy = exact()
            .base(Duration::from_secs_f64(base))
            .factor(factor)
            .deadline(None);
        let run = policy.build().unwrap().simulate(&[503]).unwrap();
        assert_eq!(run.delays[2], third, "{base} x {factor}");
    }
}

#[test]
fn simulate_refuses_what_it_cannot_run() {
    let policy = Policy::default();
    assert_eq!(policy.simulate(&[]), Err(SimulateError::Empty));
    assert_eq!(
        policy.simulate(&[200, 600]),
        Err(SimulateError::Status(600))
    );
    assert_eq!(
        endless(exact()).simulate(&[503]),
        Err(SimulateError::TooLong)
    );
}

#[test]
fn delays_grow_by_the_factor_up_to_the_cap() {
    for (policy, expected) in [
        (exact().base(secs(2)).cap(secs(5)), [2000, 4000, 5000, 5000]),
        (exact().base(ms(10)), [10, 20, 40, 80]),
        (exact().base(secs(20)), [20_000; 4]),
        (exact().base(secs(20)).cap(secs(1)), [1000; 4]),
        (exact().base(Duration::ZERO).factor(f64::MAX), [0; 4]),
        (exact().constant(ms(70)), [70; 4]),
        (
            exact().delay_fn(|n| secs(6) * n),
            [6000, 12_000, 18_000, 24_000],
        ),
        (exact().delay_fn(|n| ms(6) * n).cap(ms(13)), [6, 12, 13, 13]),
    ] {
        let policy = endless(policy);
        assert_eq!(
            [1, 2, 3, 4].map(|n| delay(&policy, n, 0.0)),
            expected.map(ms)
        );
    }
}

#[test]
fn late_attempts_stay_at_the_cap() {
    let policy = endless(exact().base(ms(100)).cap(secs(10)));
    for attempt in [32, 64, 1026, u32::MAX - 1] {
        assert_eq!(delay(&policy, attempt, 0.0), secs(10));
    }
    let last = after(&policy, u32::MAX, Duration::ZERO, 0.0);
    assert_eq!(last, Decision::Stop(StopReason::AttemptsUsed));
}

#[tokio::test]
async fn the_longest_durations_saturate() {
    let huge = || Policy::builder().base(Duration::MAX).cap(Duration::MAX);
    assert_eq!(delay(&endless(huge()), 9, 1.0), Duration::MAX);
    let limits = |policy: PolicyBuilder| {
        let policy = policy.deadline(Duration::MAX).total_timeout(Duration::MAX);
        policy
            .attempt_timeout(Duration::MAX)
            .hedge(Hedge::After(Duration::MAX))
    };
    for (policy, attempts) in [
        (huge().deadline(None), 2),
        (limits(exact()), 2),
        (huge(), 1),
    ] {
        let steps = [status(503), status(200).after(ms(1))];
        let (_, report) = send(&instant(policy), &script(steps), get()).await;
        assert_eq!(report.attempts(), attempts);
    }
}

#[test]
fn jitter_covers_its_range_on_the_first_retry_and_at_the_cap() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (jitter, least) in [(Jitter::Equal, 0.5), (Jitter::Full, 0.0)] {
        let policy = endless(Policy::builder().jitter(jitter));
        for (attempt, most) in [(1, 0.2), (40, 10.0)] {
            let mut tenths = [0; 10];
            for _ in 0..10_000 {
                let share = delay(&policy, attempt, rng.f64()).as_secs_f64() / most;
                assert!((least..=1.0).contains(&share));
                tenths[((share - least) / (1.0 - least) * 10.0) as usize] += 1;
            }
            assert!(tenths.iter().all(|n| (850..1150).contains(n)), "{tenths:?}");
        }
    }
}

#[test]
fn a_draw_out_of_range_stays_within_the_jitter() {
    let policy = Policy::default();
    let delays = [-3.0, 7.0, f64::NAN].map(|draw| delay(&policy, 1, draw));
    assert_eq!(delays, [100, 200, 200].map(ms));
}

#[tokio::test(start_paused = true)]
async fn clones_of_a_layer_count_and_jitter_apart() {
    let (layer, script) = (layer(Policy::builder().budget(None)), script([503]));
    let sends = (0..3).map(|_| send(&layer.clone(), &script, get()));
    let reports = futures_util::future::join_all(sends).await;
    assert!(reports.iter().all(|(_, report)| report.attempts() == 5));
    let delays: HashSet<_> = reports.iter().map(|(_, report)| report.delays()).collect();
    assert_eq!(delays.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_random_source_is_injectable() {
    let fixed = layer(Policy::builder()).with_random(|| 0.5);
    let (_, report) = send(&fixed, &script([503, 200]), get()).await;
    assert_eq!(report.delays(), [ms(150)]);
    let seeded = async |seed| {
        let layer = layer(Policy::builder()).with_seed(seed);
        send(&layer, &script([503]), get()).await.1.delays()
    };
    assert_eq!(seeded(1).await, seeded(1).await);
    assert_ne!(seeded(1).await, seeded(2).await);
}

#[test]
fn retry_due_at_the_deadline_is_refused() {
    let policy = exact()
        .constant(secs(2))
        .deadline(secs(10))
        .build()
        .unwrap();
    assert_eq!(
        after(&policy, 1, secs(8), 0.0),
        Decision::Stop(StopReason::Deadline)
    );
    let just_before = secs(8) - Duration::from_nanos(1);
    assert_eq!(
        after(&policy, 1, just_before, 0.0),
        Decision::Retry(secs(2))
    );
}

#[test]
fn statuses_are_classified_by_the_list() {
    use Verdict::{Permanent, Success, Transient};
    let statuses = [
        101,
        200,
        399,
        400,
        408,
        429,
        499,
        500,
        501,
        599,
        600,
        u16::MAX,
    ];
    let expected = statuses.map(|status| match status {
        ..400 => Success,
        429 | 500..600 => Transient,
        _ => Permanent,
    });
    assert_eq!(statuses.map(|s| Policy::default().classify(s)), expected);
    let own = exact().statuses([202, 408]).build().unwrap();
    assert_eq!(
        [202, 408, 503].map(|s| own.classify(s)),
        [Transient, Transient, Permanent]
    );
}

#[test]
fn bad_settings_name_their_field_and_value() {
    let budget = Budget::default;
    for (policy, start) in [
        (exact().max_attempts(0), "max_attempts = 0: "),
        (exact().factor(0.99), "backoff.factor = 0.99: "),
        (exact().factor(f64::NAN), "backoff.factor = NaN: "),
        (exact().factor(f64::INFINITY), "backoff.factor = inf: "),
        (
            exact().attempt_timeout(Duration::ZERO),
            "attempt_timeout = 0ns: ",
        ),
        (
            exact().total_timeout(Duration::ZERO),
            "total_timeout = 0ns: ",
        ),
        (exact().statuses([503, 99]), "statuses = 99: "),
        (exact().statuses([600]), "statuses = 600: "),
        (exact().grpc_codes([0]), "grpc_codes = 0: "),
        (exact().grpc_codes([14, 40]), "grpc_codes = 40: "),
        (
            exact().hedge(Hedge::Percentile(100.0)),
            "hedge.after = 100.0: ",
        ),
        (exact().budget(budget().tokens(0)), "budget.tokens = 0: "),
        (
            exact().budget(budget().per_answer(-1.0)),
            "budget.per_answer = -1.0: ",
        ),
        (
            exact().budget(budget().per_second(f64::NAN)),
            "budget.per_second = NaN: ",
        ),
    ] {
        let error = policy.build().unwrap_err();
        assert!(error.to_string().starts_with(start), "{error}");
        assert_eq!(start.split(' ').next(), Some(error.field()));
    }
}

#[test]
fn due_jobs_come_earliest_first_with_ties_in_input_order() {
    let jobs = vec![("b", 3), ("late", 4), ("a", 0), ("c", 3)];
    assert_eq!(due_jobs(jobs.iter().copied(), 3).unwrap(), ["a", "b", "c"]);
    assert_eq!(due_jobs(jobs, 2).unwrap(), ["a"]);
}

#[test]
fn a_bad_due_time_is_an_error_wherever_it_stands() {
    assert_eq!(
        due_jobs([((), 1), ((), 9), ((), -1)], 1).unwrap_err().index,
        2
    );
    assert_eq!(due_jobs([((), f64::NAN)], 1.0).unwrap_err().index, 0);
}
