//! How one endpoint of one route is doing. `docs/endpoints.md` has the rules.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::failures::Failures;
use crate::time::after;

/// The pauses before the first, the second and any later probe of an endpoint that fails.
const PAUSES: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::from_secs(9),
];
/// While an attempt is still out, it is the probe. Another goes only after this long.
const PATIENCE: Duration = Duration::from_secs(10);
/// The longest pause that one caller's hint imposes on the others, unless they share cooldowns.
const LONGEST_HINT: Duration = Duration::from_secs(60);
/// When an answer is overdue at an endpoint that has never given one.
const FIRST_ANSWER: f64 = 8.0;
/// An endpoint hangs once two answers are overdue by this many seconds.
const HANG: f64 = 2.0;
/// What it takes to tell a hang is the oldest of the unanswered attempts.
const MOST_UNANSWERED: usize = 64;
/// A probe that may cost its request dearly goes only once this many others have passed the endpoint by.
const PASSES: u32 = 10;

#[derive(Default)]
pub(super) struct Standing {
    in_flight: u32,
    tickets: u64,
    /// The attempts that began after every one that has had a result, oldest first, each with the
    /// time that it was dropped.
    unanswered: VecDeque<(Visit, Option<Instant>)>,
    /// The mean time of a success and its mean deviation, in seconds.
    latency: Option<(f64, f64)>,
    failures: Failures,
    last_result: Option<Instant>,
    last_sent: Option<Instant>,
    /// How many first attempts have considered it since one was sent to it.
    passes: u32,
    avoided: Option<Avoided>,
}

#[derive(Clone, Copy)]
struct Avoided {
    /// When the next probe may go, and how many have failed.
    probe: Instant,
    probes: usize,
    /// The first of the attempts whose failures began this.
    since: u64,
    harm: Harm,
}

/// One attempt at an endpoint.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    ticket: u64,
    began: Instant,
    is_probe: bool,
    /// Whether the time of its answer is the endpoint's doing, and not that of a long upload.
    is_timed: bool,
}

/// What a failure costs the request that meets it, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Harm {
    /// Nothing much: any request goes on elsewhere.
    None,
    /// A request that is unsafe to repeat is lost.
    Applied,
    /// Any request is held up or lost.
    Hangs,
}

/// What an attempt has shown of its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    Succeeded,
    /// It gave an answer such as a 404, which is no fault of its own but may be quicker than real work.
    Answered,
    /// It may have come with a `hint`, which `cools` the endpoint if it holds for all requests.
    Failed {
        harm: Harm,
        hint: Duration,
        cools: bool,
    },
    /// It had a result that says nothing new of the endpoint.
    Nothing,
    Dropped,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Look {
    Good,
    /// An answer is overdue.
    Late,
    /// It is late or avoided, and may be probed now.
    Due,
    /// It is avoided. It may hang, and may be probed from then on.
    Avoided {
        hangs: bool,
        probe: Instant,
    },
}

/// What a choice between endpoints goes by.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub look: Look,
    /// The attempts in flight, and some more for recent failures.
    load: u32,
    latency: Option<f64>,
    freshness: f64,
}

impl View {
    /// Latency counts only when it differs widely, so that equal replicas get equal shares.
    pub(super) fn is_lighter_than(&self, other: &Self) -> bool {
        let cost = |one: &Self, other: &Self| {
            let times = one
                .latency
                .zip(other.latency)
                .filter(|(own, other)| *own > other + 0.005);
            let ratio = times.map_or(0.0, |(own, other)| own / other.max(0.001) * one.freshness);
            f64::from(one.load + 1) * if ratio > 2.0 { ratio } else { 1.0 }
        };
        cost(self, other) < cost(other, self)
    }
}

impl Standing {
    pub(super) fn is_avoided(&self) -> bool {
        self.avoided.is_some()
    }

    /// How it looks to a request that can shrug off failures of this `harm`. It begins to be avoided if
    /// it hangs.
    pub(super) fn view(&mut self, bearable: Harm, now: Instant) -> View {
        let pause = if self.in_flight > 0 {
            PATIENCE
        } else {
            PAUSES[0]
        };
        let silent_since = self.last_sent.unwrap_or(now);
        let is_late = self.overdue(0, now) > 0.0;
        if is_late && !self.is_avoided() && self.hangs(now) {
            self.avoided = Some(Avoided::new(after(silent_since, pause), 0, Harm::Hangs));
        }
        let is_due = |probe, harm| probe <= now && (harm <= bearable || self.passes >= PASSES);
        let look = match self.avoided {
            Some(Avoided { probe, harm, .. }) if is_due(probe, harm) => Look::Due,
            Some(Avoided { probe, harm, .. }) => Look::Avoided {
                hangs: harm == Harm::Hangs,
                probe,
            },
            None if !is_late => Look::Good,
            None if is_due(after(silent_since, pause), Harm::Hangs) => Look::Due,
            None => Look::Late,
        };
        let freshness = self.freshness(now);
        View {
            look,
            load: self.in_flight + (self.failures.recent() * freshness * 16.0) as u32,
            latency: self.latency.map(|(mean, _)| mean),
            freshness,
        }
    }

    /// Notes that a first attempt has considered it. If that will be a probe, no other may be.
    pub(super) fn note_considered(&mut self, is_probe: bool, now: Instant) {
        self.passes = self.passes.saturating_add(1);
        if is_probe {
            self.note_sent(now);
        }
    }

    /// Makes a probe due, if it is avoided and does not hang.
    pub(super) fn hasten(&mut self, now: Instant) {
        if let Some(avoided) = self
            .avoided
            .as_mut()
            .filter(|avoided| avoided.harm != Harm::Hangs)
        {
            (avoided.probe, avoided.probes) = (now, 0);
        }
    }

    pub(super) fn begin(&mut self, is_timed: bool, now: Instant) -> Visit {
        self.note_sent(now);
        (self.in_flight, self.tickets) = (self.in_flight + 1, self.tickets + 1);
        let visit = Visit {
            ticket: self.tickets,
            began: now,
            is_probe: self.is_avoided(),
            is_timed,
        };
        if is_timed && self.unanswered.len() < MOST_UNANSWERED {
            self.unanswered.push_back((visit, None));
        }
        visit
    }

    pub(super) fn end(&mut self, visit: Visit, sign: Sign, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(1);
        let at = (self.unanswered).partition_point(|(older, _)| older.ticket < visit.ticket);
        let is_listed = self
            .unanswered
            .get(at)
            .is_some_and(|(own, _)| own.ticket == visit.ticket);
        match sign {
            Sign::Dropped if is_listed && self.overdue(at, now) > 0.0 => {
                self.unanswered[at].1 = Some(now)
            }
            Sign::Dropped => drop(is_listed.then(|| self.unanswered.remove(at))),
            _ => drop(self.unanswered.drain(..at + usize::from(is_listed))),
        }
        match (sign, &mut self.avoided) {
            (Sign::Succeeded | Sign::Answered, _) => self.note_answer(visit, sign, now),
            (_, Some(avoided)) => avoided.note_other(visit, sign, now),
            (Sign::Failed { harm, hint, cools }, None) => {
                let run = self.failures.note_other(visit.ticket, true);
                let probe = after(now, PAUSES[0].max(capped(hint, cools)));
                self.avoided = (run.or(cools.then_some(visit.ticket)))
                    .map(|since| Avoided::new(probe, since, harm));
                self.last_result = Some(now);
            }
            (Sign::Nothing | Sign::Dropped, None) => {
                _ = self.failures.note_other(visit.ticket, false)
            }
        }
    }

    /// Notes that the body of one of its answers broke or stalled.
    pub(super) fn note_break(&mut self, now: Instant) {
        self.last_result = Some(now);
        if self.failures.note_break() && !self.is_avoided() {
            self.avoided = Some(Avoided::new(
                after(now, PAUSES[1]),
                self.tickets,
                Harm::Hangs,
            ));
        }
    }

    fn note_sent(&mut self, now: Instant) {
        (self.last_sent, self.passes) = (Some(now), 0);
        if let Some(avoided) = &mut self.avoided {
            avoided.probe = after(now, PATIENCE).max(avoided.probe);
        }
    }

    fn note_answer(&mut self, visit: Visit, sign: Sign, now: Instant) {
        if visit.is_timed && sign == Sign::Succeeded {
            let took = now.saturating_duration_since(visit.began).as_secs_f64();
            // After a long gap, the new sample is most of what is known.
            let weight = (1.0 - self.freshness(now)).max(0.125);
            self.latency = Some(self.latency.map_or((took, took / 2.0), |(mean, spread)| {
                (
                    mean + (took - mean) * weight,
                    spread + ((took - mean).abs() - spread) / 4.0,
                )
            }));
        }
        self.failures.note_answer(visit.ticket);
        self.last_result = Some(now);
        // A server that is failing may still finish the work that it took before.
        self.avoided.take_if(|avoided| visit.ticket > avoided.since);
    }

    /// Callers may give up before an answer is long overdue, so many in a row show a hang too.
    fn hangs(&self, now: Instant) -> bool {
        let has_lasted = |(oldest, _): &(Visit, _)| {
            now.saturating_duration_since(oldest.began).as_secs_f64() > HANG
        };
        let all_gave_up = self
            .unanswered
            .iter()
            .take(8)
            .all(|(_, dropped)| dropped.is_some());
        self.overdue(1, now) > HANG
            || (all_gave_up
                && self.unanswered.len() >= 8
                && self.unanswered.front().is_some_and(has_lasted))
    }

    /// By how many seconds the unanswered attempt with this index is later than the endpoint's answers are.
    fn overdue(&self, index: usize, now: Instant) -> f64 {
        let usual = |(mean, spread): (f64, f64)| mean + (spread * 4.0).max(mean / 8.0) + 0.01;
        self.unanswered.get(index).map_or(0.0, |(visit, dropped)| {
            let waited = dropped
                .unwrap_or(now)
                .saturating_duration_since(visit.began);
            waited.as_secs_f64() - self.latency.map_or(FIRST_ANSWER, usual)
        })
    }

    /// From 1 down to 0 as the last result ages, so that an endpoint which gets no traffic for being
    /// slow or flaky is tried again.
    fn freshness(&self, now: Instant) -> f64 {
        let age =
            (self.last_result).map_or(0.0, |at| now.saturating_duration_since(at).as_secs_f64());
        4.0 / (4.0 + age * age)
    }
}

impl Avoided {
    fn new(probe: Instant, since: u64, harm: Harm) -> Self {
        Self {
            probe,
            probes: 0,
            since,
            harm,
        }
    }

    /// Notes an attempt that got no answer.
    fn note_other(&mut self, visit: Visit, sign: Sign, now: Instant) {
        let mut pause = Duration::ZERO;
        if let Sign::Failed { harm, hint, cools } = sign {
            (self.harm, pause) = (harm, capped(hint, cools));
        }
        // A further failure of an older attempt says as much as the first probe would.
        if visit.is_probe || (self.probes == 0 && matches!(sign, Sign::Failed { .. })) {
            self.probes = (self.probes + 1).min(PAUSES.len() - 1);
            self.probe = after(now, PAUSES[self.probes].max(pause));
        }
    }
}

fn capped(hint: Duration, cools: bool) -> Duration {
    if cools { hint } else { hint.min(LONGEST_HINT) }
}
