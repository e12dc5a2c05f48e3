//! How one endpoint is doing: its health, and what it is compared with its peers by.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::health::{FAILURES, Health, pause};
use super::line::next_number;
use super::message::{Ending, Harm, Sign};
use super::tokens::Flight;
use crate::time::after;

/// The weight of a new result in an average, as in TCP's estimate of the round trip (RFC 6298).
const WEIGHT: f64 = 0.125;
/// An answer is late after the mean time and this many mean deviations, as in the same RFC.
const DEVIATIONS: f64 = 4.0;
/// Differences in time below this many seconds are noise.
const JITTER: f64 = 0.01;
/// One endpoint is worse than another if its share of failures is higher by this much, which takes two
/// in a row, or if it is this many times as slow. Chance seldom makes such a difference.
const FAR_MORE: f64 = 0.2;
const FAR_SLOWER: f64 = 2.0;
/// When an answer is late at an endpoint that has never given one.
const FIRST_ANSWER: Duration = Duration::from_secs(10);
/// An attempt counts as failed once it has been late for this long.
const HANG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct EndpointHealth {
    health: Health,
    /// What its last failure did to the request.
    harm: Harm,
    in_flight: u32,
    /// The attempts in flight that were sent after every one that has had a result, oldest first.
    unanswered: VecDeque<Flight>,
    /// The mean time of a success and its mean deviation, in seconds.
    latency: Option<(f64, f64)>,
    /// The share of its last results that were no success, and whether the very last was a refusal.
    failures: f64,
    has_refused: bool,
    /// A body that breaks adds two, and each success, such as that body's head, takes one away.
    breaks: u32,
    cool_until: Option<Instant>,
    last_sent: Option<Instant>,
    /// How many first attempts have passed it by since one was sent, and how many probes have failed.
    passes: u32,
    probes: u32,
    /// When observers were told that it is down, unless they have been told that it is back.
    pub told_down: Option<Instant>,
}

/// What a choice between endpoints goes by.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Look {
    pub is_down: bool,
    pub has_just_failed: bool,
    /// Whether an answer is late, or the last failure was a hang.
    pub is_late: bool,
    pub has_refused: bool,
    /// Under a cooldown, until when it has asked all requests to wait.
    pub cool_until: Option<Instant>,
    pub(super) harm: Harm,
    pub(super) failures: f64,
    pub(super) in_flight: u32,
    pub(super) latency: Option<f64>,
}

impl EndpointHealth {
    pub(super) fn look(&mut self, now: Instant) -> Look {
        let usual = self.usual();
        while let Some((sent, _)) = self.unanswered.front().copied()
            && after(sent, usual + HANG) <= now
        {
            self.unanswered.pop_front();
            self.note_failure(Harm::Hangs, sent, after(sent, usual + HANG));
        }
        let is_overdue =
            (self.unanswered.front()).is_some_and(|(sent, _)| after(*sent, usual) < now);
        Look {
            is_down: self.health.is_confirmed()
                || (self.harm == Harm::Hangs && self.health.is_suspect())
                || self.breaks > FAILURES,
            has_just_failed: self.health.run.is_some(),
            is_late: is_overdue || (self.harm == Harm::Hangs && self.health.run.is_some()),
            has_refused: self.has_refused,
            cool_until: self.cool_until.filter(|until| *until > now),
            harm: self.harm,
            failures: self.failures,
            in_flight: self.in_flight,
            latency: self.latency.map(|(mean, _)| mean),
        }
    }

    /// How long its answers take at the most, as a rule.
    pub(super) fn usual(&self) -> Duration {
        let most =
            |(mean, spread): (f64, f64)| mean + (spread * DEVIATIONS).max(mean * WEIGHT) + JITTER;
        (self
            .latency
            .and_then(|latency| Duration::try_from_secs_f64(most(latency)).ok()))
        .unwrap_or(FIRST_ANSWER)
    }

    /// Notes that a first attempt has preferred another endpoint, and says whether it should probe
    /// this one instead. That needs a pause, and this many such `passes`.
    pub(super) fn takes_probe(&mut self, passes: u32, now: Instant) -> bool {
        self.passes = self.passes.saturating_add(1);
        let rested = self
            .last_sent
            .map(|sent| after(sent, pause(self.probes + 1)))
            .max(self.cool_until);
        let is_due = self.passes >= passes && rested.is_none_or(|at| at <= now);
        if is_due {
            (self.last_sent, self.passes, self.probes) = (
                Some(now),
                0,
                self.probes.saturating_add(1).min(u8::MAX.into()),
            );
        }
        is_due
    }

    /// An attempt `is_timed` unless it is a long upload, whose time says nothing of the endpoint.
    pub(super) fn begin(&mut self, is_timed: bool, now: Instant) -> Option<Flight> {
        (self.in_flight, self.last_sent, self.passes) = (self.in_flight + 1, Some(now), 0);
        let flight = is_timed.then(|| (now, next_number()));
        self.unanswered.extend(flight);
        flight
    }

    /// Ends an attempt, which has no `ending` if it was dropped. With a `cooldown`, its hint holds for all.
    pub(super) fn end(
        &mut self,
        flight: Option<Flight>,
        ending: Option<Ending>,
        cooldown: bool,
        now: Instant,
    ) {
        self.in_flight = self.in_flight.saturating_sub(1);
        let at = flight.map(|(_, number)| {
            self.unanswered
                .binary_search_by_key(&number, |(_, other)| *other)
        });
        let Some(ending) = ending.filter(|ending| ending.sign != Sign::Nothing) else {
            // A caller that gave up on an answer which was late has seen it hang.
            if let Some(Ok(at)) = at
                && let Some((sent, _)) = self.unanswered.remove(at)
                && after(sent, self.usual()) < now
            {
                self.note_failure(Harm::Hangs, sent, now);
            }
            return;
        };
        self.unanswered
            .drain(..at.map_or(0, |at| at.map_or_else(|at| at, |at| at + 1)));
        if cooldown && !ending.hint.is_zero() {
            self.cool_until = self.cool_until.max(Some(after(now, ending.hint)));
        }
        let sent = flight.map(|(sent, _)| sent).or(ending.began).unwrap_or(now);
        match ending.sign {
            Sign::Succeeded => {
                self.note_success(flight.map(|_| now.saturating_duration_since(sent)))
            }
            Sign::Failed { harm, .. } => return self.note_failure(harm, sent, now),
            Sign::Faulty => return self.note_failure(Harm::Applied, sent, now),
            Sign::Overtaken => return self.note_failure(Harm::Hangs, sent, now),
            _ => self.failures += (1.0 - self.failures) * WEIGHT,
        }
        self.has_refused = ending.sign == Sign::Refused;
        // A few quick errors among slow answers must not move the traffic.
        self.health.note_answer(sent, self.health.is_suspect());
    }

    /// Notes that the body of one of its answers broke or stalled, which undoes that success.
    pub(super) fn note_break(&mut self) {
        (self.breaks, self.probes) = ((self.breaks + 2).min(FAILURES + 1), self.probes.max(1));
    }

    fn note_success(&mut self, took: Option<Duration>) {
        // What a probe shows is most of what is known.
        let weight = if std::mem::take(&mut self.probes) > 0 {
            1.0 - WEIGHT
        } else {
            WEIGHT
        };
        self.failures -= self.failures * weight;
        self.breaks = self.breaks.saturating_sub(1);
        if let Some(took) = took.map(|took| took.as_secs_f64()) {
            let (mean, spread) = self.latency.unwrap_or((took, took / 2.0));
            self.latency = Some((
                mean + (took - mean) * weight,
                spread + ((took - mean).abs() - spread) * 2.0 * WEIGHT,
            ));
        }
    }

    fn note_failure(&mut self, harm: Harm, sent: Instant, now: Instant) {
        self.harm = harm;
        self.failures += (1.0 - self.failures) * WEIGHT;
        self.health.note_failure(1, sent, now);
    }
}

impl Look {
    /// Whether it fails or refuses so often that a peer may do far better.
    pub(super) fn fails_often(&self) -> bool {
        self.fails_far_more_than(&Self::default())
    }

    /// Whether a request should rather go here than to `other`.
    pub(crate) fn is_better_than(&self, other: &Self) -> bool {
        let rank = |one: &Self, other: &Self| {
            // Time counts only when it differs widely, so that equal replicas get equal shares.
            let ratio = one
                .latency
                .zip(other.latency)
                .map_or(1.0, |(own, other)| (own + JITTER) / (other + JITTER));
            let load = f64::from(one.in_flight + 1) * if ratio > FAR_SLOWER { ratio } else { 1.0 };
            (
                one.cool_until,
                one.is_down,
                one.is_late,
                one.fails_far_more_than(other),
                load,
            )
        };
        rank(self, other) < rank(other, self)
    }

    fn fails_far_more_than(&self, other: &Self) -> bool {
        self.failures > other.failures + FAR_MORE
    }
}
