//! How one endpoint of one route is doing. `docs/endpoints.md` has the rules.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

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

#[derive(Default)]
pub(super) struct Standing {
    in_flight: u32,
    tickets: u64,
    /// The attempts that began after every one that has had a result, oldest first.
    unanswered: VecDeque<Visit>,
    /// The mean time of an answer and its mean deviation, in seconds.
    latency: Option<(f64, f64)>,
    /// The share of recent attempts that failed.
    failures: f64,
    last_result: Option<Instant>,
    last_sent: Option<Instant>,
    /// The ticket that began the current run of failures, and how many more that may have.
    run: Option<(u64, u32)>,
    /// While it is avoided: when the next probe may go, and how many have failed.
    avoided: Option<(Instant, usize)>,
}

/// One attempt at an endpoint.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    ticket: u64,
    began: Instant,
    is_probe: bool,
}

/// What an attempt has shown of its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    Answered,
    /// It may have come with a `hint`, which `cools` the endpoint if it holds for all requests.
    Failed {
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
    /// It is avoided, and may be probed then.
    Avoided(Instant),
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

    /// Begins to avoid the endpoint if it hangs.
    pub(super) fn view(&mut self, now: Instant) -> View {
        let is_overdue = |index, by| {
            (self.unanswered.get(index)).is_some_and(|visit| self.overdue(visit, now) > by)
        };
        let pause = if self.in_flight > 0 {
            PATIENCE
        } else {
            PAUSES[0]
        };
        let next_probe = || after(self.last_sent.unwrap_or(now), pause);
        let look = match self.avoided {
            Some((probe, _)) => Look::Avoided(probe),
            None if !is_overdue(0, 0.0) => Look::Good,
            None if is_overdue(1, HANG) => Look::Avoided(self.avoided.insert((next_probe(), 0)).0),
            None if next_probe() <= now => Look::Due,
            None => Look::Late,
        };
        let freshness = self.freshness(now);
        View {
            look: if matches!(look, Look::Avoided(probe) if probe <= now) {
                Look::Due
            } else {
                look
            },
            load: self.in_flight + (self.failures * freshness * 16.0) as u32,
            latency: self.latency.map(|(mean, _)| mean),
            freshness,
        }
    }

    /// Keeps others from probing while the attempt that is about to be sent is out.
    pub(super) fn reserve_probe(&mut self, now: Instant) {
        self.last_sent = Some(now);
        if let Some((probe, _)) = &mut self.avoided {
            *probe = after(now, PATIENCE).max(*probe);
        }
    }

    /// Makes a probe due, if it is avoided.
    pub(super) fn hasten(&mut self, now: Instant) {
        self.avoided = self.avoided.map(|_| (now, 0));
    }

    pub(super) fn begin(&mut self, now: Instant) -> Visit {
        self.reserve_probe(now);
        (self.in_flight, self.tickets) = (self.in_flight + 1, self.tickets + 1);
        let visit = Visit {
            ticket: self.tickets,
            began: now,
            is_probe: self.is_avoided(),
        };
        if self.unanswered.len() < MOST_UNANSWERED {
            self.unanswered.push_back(visit);
        }
        visit
    }

    pub(super) fn end(&mut self, visit: Visit, sign: Sign, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(1);
        if sign != Sign::Dropped {
            let passed = (self.unanswered).partition_point(|older| older.ticket <= visit.ticket);
            self.unanswered.drain(..passed);
        } else if self.overdue(&visit, now) <= 0.0 {
            self.unanswered.retain(|other| other.ticket != visit.ticket);
        }
        // A further failure of an older attempt says as much as the first probe would.
        let confirms = matches!((sign, self.avoided), (Sign::Failed { .. }, Some((_, 0))));
        let hint = match sign {
            Sign::Answered => return self.note_answer(visit, now),
            Sign::Failed { hint, cools } => self.note_failure(visit, (hint, cools), now),
            Sign::Nothing | Sign::Dropped => Duration::ZERO,
        };
        if let Some((probe, failed)) = self.avoided.as_mut().filter(|_| visit.is_probe || confirms)
        {
            *failed = (*failed + 1).min(PAUSES.len() - 1);
            *probe = after(now, PAUSES[*failed].max(hint));
        }
    }

    fn note_answer(&mut self, visit: Visit, now: Instant) {
        let took = now.saturating_duration_since(visit.began).as_secs_f64();
        // After a long gap, the new sample is most of what is known.
        let weight = (1.0 - self.freshness(now)).max(0.125);
        self.latency = Some(self.latency.map_or((took, took / 2.0), |(mean, spread)| {
            (
                mean + (took - mean) * weight,
                spread + ((took - mean).abs() - spread) / 4.0,
            )
        }));
        self.note_result(0.0, now);
        // A server that is failing may still finish the work that it took before.
        if self.run.is_none_or(|(first, _)| visit.ticket > first) {
            (self.run, self.avoided) = (None, None);
        }
    }

    /// Returns how long the failure's hint keeps probes away.
    fn note_failure(
        &mut self,
        visit: Visit,
        (hint, cools): (Duration, bool),
        now: Instant,
    ) -> Duration {
        let hint = if cools { hint } else { hint.min(LONGEST_HINT) };
        // Where failures are common, it takes a longer run to show that something has changed.
        let (_, left) = (self.run).get_or_insert((visit.ticket, 2 + (self.failures * 24.0) as u32));
        *left = left.saturating_sub(1);
        let avoids = *left == 0 || cools;
        if !self.is_avoided() {
            self.note_result(1.0, now);
            self.avoided = avoids.then(|| (after(now, PAUSES[0].max(hint)), 0));
        }
        hint
    }

    fn note_result(&mut self, failed: f64, now: Instant) {
        self.failures += (failed - self.failures) / 32.0;
        self.last_result = Some(now);
    }

    /// By how many seconds the answer to `visit` is later than this endpoint's answers are.
    fn overdue(&self, visit: &Visit, now: Instant) -> f64 {
        let usual = |(mean, spread): (f64, f64)| mean + (spread * 4.0).max(mean / 8.0) + 0.01;
        let waited = now.saturating_duration_since(visit.began).as_secs_f64();
        waited - self.latency.map_or(FIRST_ANSWER, usual)
    }

    /// From 1 down to 0 as the last result ages, so that an endpoint which gets no traffic for being
    /// slow or flaky is tried again.
    fn freshness(&self, now: Instant) -> f64 {
        let age =
            (self.last_result).map_or(0.0, |at| now.saturating_duration_since(at).as_secs_f64());
        4.0 / (4.0 + age * age)
    }
}
