//! How fast a destination's line moves after a rate limit. It is a congestion controller: a slow
//! start, a cut at each refusal, and growth along CUBIC's curve (RFC 9438). The curve is counted in
//! sends and not in seconds, so that it suits any rate.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::health::LONGEST_PAUSE;
use crate::time::after;

/// Sends a second, until a refusal shows more.
const FIRST_RATE: f64 = 10.0;
/// The rate doubles in this many seconds at the fastest, so that refusals come back before it is far too high.
const DOUBLING: f64 = 0.5;
/// A refusal measures the rate over this many accepted attempts, and the line goes on at this share of it.
const WINDOW: usize = 512;
const CUT: f64 = 0.8;
/// The measured rate is tried again after this many sends, which bounds the share that is refused.
const SENDS_TO_RECOVER: f64 = 100.0;
/// After a hint, that takes at least this many times as long as the hint, which bounds the time that is lost.
const PAUSES_TO_RECOVER: f64 = 10.0;
/// A refusal with no hint, after more accepted attempts than this, is taken as chance.
const CHANCE: usize = 6;
/// However slow the pace, the first waiter spends at most one such part of its remaining time on its
/// turn. Otherwise a pace that has fallen too low would never be tested.
const TURNS_LEFT: u32 = 3;
/// Timers are this coarse, so sends that are this late are made up for.
pub(super) const TICK: Duration = Duration::from_millis(2);

pub(super) struct Pace {
    pub since: Instant,
    /// Sends a second, and the rate that was measured at the last cut. There is none in the slow start.
    pub rate: f64,
    measured: Option<f64>,
    cut_at: Instant,
    /// The sends since that cut, and after how many the measured rate is tried again.
    sends: u32,
    recovery: f64,
    /// When the last attempt that waited went, when the next may go, and when the longest hint ends.
    moved: Instant,
    next: Instant,
    pub closed_until: Instant,
    /// When the latest attempts that have not been refused were sent.
    accepted: VecDeque<Instant>,
    /// When the last refusal was sent, and the pause that followed it.
    refused: (Instant, Duration),
    /// When it last held anybody back.
    pub used: Instant,
}

impl Pace {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            since: now,
            rate: FIRST_RATE,
            measured: None,
            cut_at: now,
            sends: 0,
            recovery: SENDS_TO_RECOVER,
            next: after(now, interval(FIRST_RATE)),
            moved: now,
            closed_until: now,
            accepted: VecDeque::new(),
            refused: (now, Duration::ZERO),
            used: now,
        }
    }

    /// When a waiter may go that must be sent by the `latest` moment.
    pub(super) fn turn(&self, latest: Option<Instant>) -> Instant {
        let left = latest.map_or(Duration::MAX, |at| at.saturating_duration_since(self.moved));
        let turn = self.next.min(after(self.moved, left / TURNS_LEFT));
        turn.max(self.closed_until)
    }

    /// Notes a send. The rate grows only if it `has_waited` for it, since others do not test it.
    pub(super) fn note_sent(&mut self, has_waited: bool, now: Instant) {
        if has_waited {
            (self.sends, self.used, self.moved) = (self.sends.saturating_add(1), now, now);
            let progress = f64::from(self.sends) / self.recovery - 1.0;
            let curve = (self.measured)
                .map_or(f64::MAX, |old| old * (1.0 + (1.0 - CUT) * progress.powi(3)));
            self.rate = curve.min(self.rate + self.rate.min(std::f64::consts::LN_2 / DOUBLING));
        }
        // An attempt that does not wait takes the next turn, and no later one.
        let turn = self.next.clamp(now.checked_sub(TICK).unwrap_or(now), now);
        self.next = self.next.max(after(turn, interval(self.rate)));
        if self.accepted.len() == WINDOW {
            self.accepted.pop_front();
        }
        self.accepted.push_back(now);
    }

    /// Notes that an attempt which was `sent` then has been refused, perhaps with a `hint`.
    pub(super) fn note_refusal(&mut self, sent: Instant, hint: Duration, now: Instant) {
        (self.closed_until, self.used) = (self.closed_until.max(after(now, hint)), now);
        let own = self.accepted.partition_point(|at| *at <= sent);
        own.checked_sub(1).map(|at| self.accepted.remove(at));
        // Attempts that were in flight at the last cut say nothing new.
        if sent <= self.cut_at {
            return;
        }
        let earlier = self.accepted.iter().take(own.saturating_sub(1));
        let since_last = earlier.filter(|at| **at > self.refused.0).count();
        let pause = match since_last {
            0 => self
                .refused
                .1
                .saturating_mul(2)
                .max(interval(self.rate))
                .min(LONGEST_PAUSE.max(interval(self.rate))),
            _ => Duration::ZERO,
        };
        self.refused = (sent, pause);
        if since_last > CHANCE && hint.is_zero() {
            return;
        }
        if let Some(first) = self.accepted.front() {
            let span = now
                .saturating_duration_since(*first)
                .max(TICK)
                .as_secs_f64();
            // Only attempts that kept to the pace can show that it is too fast.
            let most = match (self.sends, since_last) {
                (0, _) => f64::MAX,
                (_, 0) => self.rate / CUT,
                _ => self.rate,
            };
            let measured = most.min(self.accepted.len() as f64 / span);
            (self.measured, self.rate, self.sends) = (Some(measured), measured * CUT, 0);
            self.recovery = SENDS_TO_RECOVER.max(measured * hint.as_secs_f64() * PAUSES_TO_RECOVER);
        }
        (self.cut_at, self.next) = (now, self.next.max(after(now, pause)));
    }
}

fn interval(rate: f64) -> Duration {
    Duration::try_from_secs_f64(rate.recip()).unwrap_or(Duration::MAX)
}
