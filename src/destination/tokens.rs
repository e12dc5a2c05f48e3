//! One destination's tokens, and the attempts in flight that will add to them or take from them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::policy::Budget;
use crate::time::after;

/// What answers have earned above this fades, so that a burst pays for its own retries and a quiet
/// hour does not pay for a storm.
const SAVED: f64 = 20.0;
const FADE: Duration = Duration::from_secs(2);
/// An attempt that has run this many times as long as the failures did, and at least this long,
/// counts as an answer. A slow server's real answers come too late to go by.
const OUTLIVES: f64 = 1.25;
const SHORTEST_PROOF: Duration = Duration::from_millis(100);
/// How long a slow failure is remembered, as the share of it that is left after each later failure.
const FAILURE_TIME_KEPT: f64 = 0.94;
/// Makes up for rounding, so that a hundred gains of 0.6 are sixty tokens.
const ROUNDING: f64 = 1e-6;

/// An attempt in flight: when it was sent, and its ticket.
pub(super) type Flight = (Instant, u64);

pub(super) struct Tokens {
    pub budget: Budget,
    /// Only a retry that fails takes from it. It is below zero after more have failed than it could pay for.
    balance: f64,
    /// How many retries hold a token, which they may yet give back.
    lent: u32,
    /// The attempts that have yet to outlive the failures, and whether each holds a token.
    flights: BTreeMap<Flight, bool>,
    /// How many have outlived them, and are still running.
    pub presumed: u32,
    /// How long the slower of the recent failures took.
    failure_time: Duration,
}

impl Tokens {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            budget,
            balance: budget.tokens.into(),
            lent: 0,
            flights: BTreeMap::new(),
            presumed: 0,
            failure_time: Duration::ZERO,
        }
    }

    /// Time fills the bucket no further than it starts, since a fleet multiplies what time gives.
    pub(super) fn advance(&mut self, elapsed: Duration) {
        let (size, seconds) = (f64::from(self.budget.tokens), elapsed.as_secs_f64());
        let saved = SAVED.max(size);
        if self.balance < size {
            self.balance = size.min(self.balance + seconds * self.budget.per_second);
        } else if self.balance > saved {
            // What a burst has earned must last until its retries have failed.
            let fade = FADE.saturating_add(self.failure_time).as_secs_f64();
            self.balance = saved + (self.balance - saved) * (-seconds / fade).exp();
        }
    }

    pub(super) fn gain(&mut self, tokens: f64) {
        self.balance = (self.balance + tokens).min(u32::MAX.into());
    }

    pub(super) fn earn(&mut self, answers: u32) {
        self.gain(self.budget.per_answer * f64::from(answers));
    }

    pub(super) fn raise_to(&mut self, tokens: u32) {
        self.balance = self.balance.max(tokens.min(self.budget.tokens).into());
    }

    /// Whether it has this many, counting those that are lent.
    pub(super) fn has(&self, tokens: u32) -> bool {
        self.balance + ROUNDING >= tokens.into()
    }

    /// How long time alone needs to bring it this many that are not lent, if it ever does.
    pub(super) fn time_until_free(&self, tokens: u32) -> Option<Duration> {
        let needed = tokens.saturating_add(self.lent);
        if self.has(needed) {
            return Some(Duration::ZERO);
        }
        let seconds = (f64::from(needed) - self.balance) / self.budget.per_second;
        Duration::try_from_secs_f64(seconds)
            .ok()
            .filter(|_| needed <= self.budget.tokens)
    }

    /// How many are not lent.
    pub(super) fn free(&self) -> f64 {
        self.balance - f64::from(self.lent)
    }

    /// The share of the bucket's size that is free.
    pub(super) fn fullness(&self) -> f64 {
        (self.free() + ROUNDING) / f64::from(self.budget.tokens)
    }

    /// Whether more than this share of the bucket is free, and not only by rounding.
    pub(super) fn is_above(&self, share: f64) -> bool {
        self.free() - ROUNDING > share * f64::from(self.budget.tokens)
    }

    pub(super) fn lend(&mut self) {
        self.lent += 1;
    }

    /// Takes back a token whose attempt was never sent.
    pub(super) fn take_back(&mut self) {
        self.lent = self.lent.saturating_sub(1);
    }

    pub(super) fn note_sent(&mut self, flight: Flight, has_token: bool) {
        self.flights.insert(flight, has_token);
    }

    /// Notes that an attempt has ended, and says whether it had counted as an answer.
    pub(super) fn land(&mut self, flight: Flight) -> bool {
        let had_token = self.flights.remove(&flight);
        match had_token {
            Some(true) => self.take_back(),
            Some(false) => {}
            None => self.presumed = self.presumed.saturating_sub(1),
        }
        if self.flights.is_empty() {
            // An emptied map keeps its last node.
            self.flights.clear();
        }
        had_token.is_none()
    }

    pub(super) fn note_failure_time(&mut self, took: Duration) {
        self.failure_time = took.max(self.failure_time.mul_f64(FAILURE_TIME_KEPT));
    }

    /// When the oldest attempt in flight will have outlived the failures.
    pub(super) fn next_proof(&self) -> Option<Instant> {
        let ((sent, _), _) = self.flights.first_key_value()?;
        Some(after(
            *sent,
            SHORTEST_PROOF.max(self.failure_time.mul_f64(OUTLIVES)),
        ))
    }

    /// Counts an attempt that has outlived the failures by `now` as an answer, and says when it was sent.
    pub(super) fn presume(&mut self, now: Instant) -> Option<Instant> {
        self.next_proof().filter(|proof| *proof <= now)?;
        let ((sent, _), has_token) = self.flights.pop_first()?;
        self.lent = self.lent.saturating_sub(has_token.into());
        self.presumed += 1;
        self.earn(1);
        Some(sent)
    }

    pub(super) fn is_lending(&self) -> bool {
        self.lent > 0
    }

    pub(super) fn is_idle(&self) -> bool {
        self.lent == 0 && self.presumed == 0 && self.flights.is_empty()
    }
}
