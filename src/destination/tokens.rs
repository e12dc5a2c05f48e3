//! One destination's tokens, and the retries that hold some.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::policy::Budget;
use crate::time::after;

/// One token. Whole units keep sums exact: a hundred gains of 0.6 are sixty tokens.
const TOKEN: i64 = 1_000_000_000;
/// Answers can fill a default bucket to this many times its size.
const EARNABLE: i64 = 4;
/// A retry that has run this long, and several times as long as the failures, counts as working.
const SHORTEST_PROOF: Duration = Duration::from_millis(100);

/// A retry in flight: when it was sent, and its ticket.
pub(super) type Flight = (Instant, u64);

pub(super) struct Tokens {
    budget: Budget,
    /// Below zero while more retries are out than there were tokens for.
    level: i64,
    /// How many retries hold a token, and those of them that have been sent.
    held: u32,
    flights: BTreeSet<Flight>,
    /// How long the slower of the recent failures took.
    failure_time: Duration,
}

impl Tokens {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            budget,
            level: i64::from(budget.tokens) * TOKEN,
            held: 0,
            flights: BTreeSet::new(),
            failure_time: Duration::ZERO,
        }
    }

    pub(super) fn gain(&mut self, tokens: f64) {
        let level = self
            .level
            .saturating_add((tokens * TOKEN as f64).round() as i64);
        let earnable = if self.budget.tokens_is_set {
            1
        } else {
            EARNABLE
        };
        self.level = level.min(self.capacity() * earnable);
    }

    /// Time fills the bucket no further than it starts, since a fleet multiplies what time gives.
    pub(super) fn refill(&mut self, elapsed: Duration) {
        let most = self.level.max(self.capacity());
        self.gain(elapsed.as_secs_f64() * self.budget.per_second);
        self.level = self.level.min(most);
    }

    pub(super) fn has(&self, tokens: u32) -> bool {
        self.level >= i64::from(tokens) * TOKEN
    }

    /// Whether it would have that many if all the retries that hold one worked.
    pub(super) fn may_have(&self, tokens: u32) -> bool {
        self.level >= (i64::from(tokens) - i64::from(self.held)) * TOKEN
    }

    /// How long time alone needs to bring it to that many, if it ever does.
    pub(super) fn time_until(&self, tokens: u32) -> Option<Duration> {
        let missing = (i64::from(tokens) * TOKEN - self.level) as f64 / TOKEN as f64;
        let time = Duration::try_from_secs_f64(missing / self.budget.per_second).ok()?;
        Some(time.max(Duration::from_nanos(1)))
    }

    pub(super) fn raise_to(&mut self, tokens: u32) {
        self.level = self
            .level
            .max(self.capacity().min(i64::from(tokens) * TOKEN));
    }

    pub(super) fn compare_with_half(&self) -> std::cmp::Ordering {
        self.level.cmp(&(self.capacity() / 2))
    }

    pub(super) fn missing(&self) -> u64 {
        (self.capacity().abs_diff(self.level.min(self.capacity()))).div_ceil(TOKEN.unsigned_abs())
    }

    /// Gives a retry a token, even one that it does not have.
    pub(super) fn lend(&mut self) {
        self.level -= TOKEN;
        self.held += 1;
    }

    /// Ends a loan. A token that is not `returned` is spent.
    pub(super) fn settle(&mut self, returned: bool) {
        self.held = self.held.saturating_sub(1);
        self.gain(f64::from(u8::from(returned)));
        if self.flights.is_empty() {
            // An emptied set keeps its last node.
            self.flights.clear();
        }
        let deepest = self.capacity().saturating_add(i64::from(self.held) * TOKEN);
        self.level = self.level.max(-deepest);
    }

    /// Notes that a retry was sent, and says whether it is the only one whose token is out.
    pub(super) fn note_sent(&mut self, flight: Flight) -> bool {
        self.flights.insert(flight) && self.flights.len() == 1
    }

    /// Settles a retry that has ended, and says whether it still held its token.
    pub(super) fn land(&mut self, flight: Flight, worked: bool) -> bool {
        let was_held = self.flights.remove(&flight);
        if !was_held {
            self.lend();
        }
        self.settle(worked);
        was_held
    }

    pub(super) fn note_failure_time(&mut self, took: Duration) {
        self.failure_time = took.max(self.failure_time - self.failure_time / 16);
    }

    /// When the oldest retry in flight will have outlived the failures.
    pub(super) fn next_proof(&self) -> Option<Instant> {
        let proof = SHORTEST_PROOF.max(self.failure_time.saturating_mul(4));
        Some(after(self.flights.first()?.0, proof))
    }

    /// Takes back the token of a retry that has outlived the failures by `now`, and says when that
    /// was sent. If it fails after all, it pays then.
    pub(super) fn release_proven(&mut self, now: Instant) -> Option<Instant> {
        self.next_proof().filter(|proof| *proof <= now)?;
        let (sent, _) = self.flights.pop_first()?;
        self.settle(true);
        Some(sent)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.held == 0
    }

    fn capacity(&self) -> i64 {
        i64::from(self.budget.tokens) * TOKEN
    }
}
