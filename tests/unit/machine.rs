//! Tables of what the machine says. A plain loop plays the driver, and time is a number.

use std::time::{Duration, Instant};

use super::{Action, Classified, Facts, Machine, Shortfall};
use crate::destination::{Admission, Candidate, Key, Place};
use crate::policy::{Jitter, Policy, PolicyBuilder};
use crate::report::{Answer, ErrorKind, StopReason, Verdict};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// An attempt that gets `status` after this many milliseconds.
fn after(millis: u64, status: u16) -> (u64, Classified) {
    let verdict = Policy::default().classify(status);
    let mut result = Classified::answered(verdict, Answer::Status(status));
    result.is_response = true;
    (millis, result)
}

fn hinted(hint: u64) -> (u64, Classified) {
    let (hint, (millis, result)) = (ms(hint), after(10, 503));
    (millis, Classified { hint, ..result })
}

#[derive(Clone)]
struct Case {
    policy: PolicyBuilder,
    facts: Facts,
    hedge_after: Option<Duration>,
    /// How long each attempt takes and what it comes to. The last repeats.
    results: Vec<(u64, Classified)>,
    /// What the destination says each time that it is asked. Later asks are granted.
    admissions: Vec<fn(Instant) -> Admission>,
    /// The service of each endpoint, if the route has any.
    services: Vec<u16>,
    /// How the body of each success falls short, and whether it had made progress.
    shortfalls: Vec<(Shortfall, bool)>,
}

fn case(results: impl Into<Vec<(u64, Classified)>>) -> Case {
    let policy = Policy::builder().base(ms(100)).jitter(Jitter::None);
    Case {
        policy: policy.max_attempts(3),
        facts: Facts {
            deadline: Some(ms(30_000)),
            repeatable: true,
            ..Facts::default()
        },
        hedge_after: None,
        results: results.into(),
        admissions: Vec::new(),
        services: Vec::new(),
        shortfalls: Vec::new(),
    }
}

impl Case {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn policy(self, change: impl FnOnce(PolicyBuilder) -> PolicyBuilder) -> Self {
        self.with(|case| case.policy = change(case.policy.clone()))
    }

    /// The steps that the outside can see, each with its time in milliseconds.
    fn play(&self) -> String {
        let (origin, policy) = (Instant::now(), self.policy.clone().build().unwrap());
        let candidate = |(index, service): (u16, &u16)| {
            let place = Place {
                key: Key::default().and(index),
                index: Some(index),
                service: *service,
            };
            Candidate {
                place,
                ..Candidate::default()
            }
        };
        let candidates = || (0..).zip(&self.services).map(candidate);
        let (facts, first) = (&self.facts, candidates().next().unwrap_or_default().place);
        let (mut machine, mut shortfalls) = (
            Machine::new(policy, first, facts, origin),
            self.shortfalls.iter(),
        );
        let result = |n: u32| self.results[(n as usize).min(self.results.len()) - 1];
        let mut running = vec![(origin + ms(result(1).0), 1)];
        let (mut now, mut seen, mut admissions) = (origin, Vec::new(), self.admissions.iter());
        machine.on_first_sent(true, self.hedge_after);
        loop {
            let mut see = |what: &str| seen.push(format!("{} {what}", (now - origin).as_millis()));
            let mut waits = false;
            match machine.poll(now) {
                Action::Stop(StopReason::Succeeded) if shortfalls.len() > 0 => {
                    let (shortfall, progress) = *shortfalls.next().unwrap();
                    machine.on_taken_over();
                    if let Some((number, result)) =
                        machine.on_shortfall(now, shortfall, (ms(0), progress))
                    {
                        machine.on_result(now, number, &result, facts);
                    }
                }
                Action::Stop(reason) => {
                    let decisive = machine.report(reason).decisive().map(|a| a.number);
                    see(&format!("{} #{}", reason.as_str(), decisive.unwrap()));
                    return seen.join(", ");
                }
                Action::Sleep => waits = true,
                Action::Yield => see("yield"),
                Action::CallOff => {}
                Action::TimeOut(number) => {
                    see(&format!("cut #{number}"));
                    running.retain(|(_, other)| *other != number);
                    let mut result = Classified::failed(ErrorKind::Timeout);
                    result.cut_off = true;
                    machine.on_result(now, number, &result, facts);
                }
                Action::Decide => {
                    machine.choose(now, facts, candidates());
                    machine.decide(now, facts, |_| None, 1.0);
                }
                Action::Edit(_) => machine.on_edited(now),
                Action::Admit => {
                    machine.choose(now, facts, candidates());
                    let own = machine.hindrance(now);
                    waits = machine.on_admission(
                        now,
                        own.or_else(|| admissions.next().map(|tell| tell(now)))
                            .unwrap_or(Admission::Granted),
                    );
                }
                Action::Claim(..) | Action::Send => {
                    let attempt = machine.sending(now).unwrap().attempt;
                    let place = machine.place().index.map(|index| format!(" at {index}"));
                    see(&format!(
                        "{}{}",
                        attempt.role.as_str(),
                        place.unwrap_or_default()
                    ));
                    running.push((now + ms(result(attempt.number).0), attempt.number));
                    machine.on_sent(now, self.hedge_after);
                }
            }
            if waits {
                running.sort();
                let wakeup = machine.wakeup().map(|(due, _)| due);
                let ending = running.first().map(|(end, _)| *end);
                now = wakeup.into_iter().chain(ending).min().expect("a hang");
                if ending == Some(now) {
                    let number = running.remove(0).1;
                    machine.on_result(now, number, &result(number).1, facts);
                }
            }
        }
    }
}

fn check<const N: usize>(table: [(Case, &str); N]) {
    for (row, (case, expected)) in table.into_iter().enumerate() {
        assert_eq!(case.play(), expected, "row {row}");
    }
}

#[test]
fn retries_and_the_reasons_to_stop() {
    let failing = || case([after(10, 503)]);
    let flagged = |flag: fn(&mut Classified)| failing().with(|case| flag(&mut case.results[0].1));
    let unsent = Classified::error(Verdict::NotApplied, ErrorKind::Connect);
    let as_post = |case: Case| case.with(|case| case.facts.repeatable = false);
    let lost = Some(StopReason::BodyTooLarge);
    #[rustfmt::skip]
    check([
        (case([after(10, 200)]), "10 succeeded #1"),
        (case([after(10, 404)]), "10 permanent #1"),
        (case([after(10, 503), after(10, 200)]), "110 retry, 120 succeeded #2"),
        (failing(), "110 retry, 320 retry, 330 attempts_used #3"),
        (failing().policy(|p| p.base(ms(0)).max_attempts(2)), "10 yield, 10 retry, 20 attempts_used #2"),
        (as_post(failing()), "10 unsafe #1"),
        (as_post(case([(10, unsent), after(10, 503)])), "110 retry, 120 unsafe #2"),
        (flagged(|result| result.refused = true), "10 server_refused #1"),
        (flagged(|result| result.inner_decided = true), "10 inner_layer #1"),
        (failing().with(|case| case.facts.cannot_resend = lost), "10 body_too_large #1"),
    ]);
}

#[test]
fn time_limits_and_hints() {
    let hangs = || case([after(9_000, 200)]);
    let deadline = |case: Case, at| case.with(|case| case.facts.deadline = Some(ms(at)));
    #[rustfmt::skip]
    check([
        (deadline(case([after(10, 503)]), 320), "110 retry, 120 deadline #2"),
        (deadline(hangs(), 100), "9000 succeeded #1"),
        (hangs().policy(|p| p.total_timeout(ms(500))), "500 cut #1, 500 total_timeout #1"),
        (
            hangs().policy(|p| p.attempt_timeout(ms(300)).total_timeout(ms(500))),
            "300 cut #1, 400 retry, 500 cut #2, 500 total_timeout #2",
        ),
        (case([hinted(2_000), after(10, 200)]), "2010 retry, 2020 succeeded #2"),
        (case([hinted(20), after(10, 200)]), "110 retry, 120 succeeded #2"),
        (case([hinted(30_000)]), "10 hint_too_long #1"),
    ]);
}

#[test]
fn hedges() {
    let hedged = |results: &[_]| case(results).with(|case| case.hedge_after = Some(ms(50)));
    let refused = |case: Case| {
        case.with(|case| case.admissions = vec![|_| Admission::Refused(StopReason::BudgetEmpty)])
    };
    #[rustfmt::skip]
    check([
        (hedged(&[after(40, 200)]), "40 succeeded #1"),
        (hedged(&[after(500, 200), after(10, 200)]), "50 hedge, 60 succeeded #2"),
        (hedged(&[after(500, 200)]), "50 hedge, 100 hedge, 500 succeeded #1"),
        // A firm answer ends the hedging, and waits for a success that may be on its way.
        (hedged(&[after(500, 200), after(10, 404)]), "50 hedge, 500 succeeded #1"),
        (hedged(&[after(500, 503), after(10, 404)]), "50 hedge, 500 permanent #2"),
        (hedged(&[after(80, 503), after(10, 503), after(10, 200)]), "50 hedge, 280 retry, 290 succeeded #3"),
        (refused(hedged(&[after(500, 200)])), "500 succeeded #1"),
    ]);
}

#[test]
fn the_destination() {
    let told = |admission| {
        let case = case([after(10, 503), after(10, 200)]);
        case.with(|case| case.admissions = vec![admission])
    };
    const DOWN: StopReason = StopReason::DestinationDown;
    #[rustfmt::skip]
    check([
        (told(|_| Admission::Refused(StopReason::BudgetEmpty)), "110 budget_empty #1"),
        (told(|now| Admission::Queued(DOWN, now + ms(1_000))), "1110 retry, 1120 succeeded #2"),
        (told(|now| Admission::Queued(DOWN, now + ms(60_000))), "30000 destination_down #1"),
    ]);
}

#[test]
fn endpoints() {
    let at = |services: &[u16], results: &[_]| {
        case(results).with(|case| case.services = services.to_vec())
    };
    let keyed = |case: Case| case.with(|case| case.facts.is_keyed = true);
    let (failure, success) = (after(10, 503), after(10, 200));
    #[rustfmt::skip]
    check([
        // Between replicas only the first retry skips its backoff. A new service is asked at once.
        (at(&[0, 0, 0], &[failure]), "10 yield, 10 retry at 1, 220 retry at 2, 230 attempts_used #3"),
        (at(&[0, 1, 2], &[failure]), "10 yield, 10 retry at 1, 20 yield, 20 retry at 2, 30 attempts_used #3"),
        (at(&[0, 1], &[failure, after(10, 404), success]), "10 yield, 10 retry at 1, 120 retry at 0, 130 succeeded #3"),
        (at(&[0, 1], &[hinted(60_000), failure, success]), "10 yield, 10 retry at 1, 120 retry at 1, 130 succeeded #3"),
        (at(&[0, 1], &[hinted(9_000), hinted(2_000), success]), "10 yield, 10 retry at 1, 2020 retry at 1, 2030 succeeded #3"),
        (keyed(at(&[0, 1], &[failure, success])), "110 retry at 0, 120 succeeded #2"),
    ]);
}

#[test]
fn resuming() {
    let broke = Shortfall::Broke(Classified::failed(ErrorKind::ResponseBody));
    let short = |shortfalls: &[_]| {
        case([after(10, 200)]).with(|case| case.shortfalls = shortfalls.to_vec())
    };
    let among =
        |services: [u16; 2]| short(&[(broke, true)]).with(|case| case.services = services.to_vec());
    #[rustfmt::skip]
    check([
        (short(&[(Shortfall::Part, true)]), "10 yield, 10 resume, 20 succeeded #2"),
        (short(&[(broke, false); 3]), "110 resume, 320 resume, 330 attempts_used #3"),
        // Progress starts the attempts and the backoff anew.
        (short(&[(broke, true); 3]), "110 resume, 220 resume, 330 resume, 340 succeeded #4"),
        (short(&[(Shortfall::Unusable(StopReason::Changed), false)]), "10 changed #1"),
        (among([0, 0]), "10 yield, 10 resume at 1, 20 succeeded #2"),
        (among([0, 1]), "110 resume at 0, 120 succeeded #2"),
    ]);
}
