use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Budget;

/// One token. Whole units keep sums exact: a hundred gains of 0.6 are sixty tokens.
const TOKEN: u64 = 1_000_000_000;

/// A waiter's place in line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(super) u64);

/// The answer to a retry that asks for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Take {
    Granted,
    Refused,
    /// In line. Ask again when woken, or after this long at the latest.
    Wait(Ticket, Option<Duration>),
}

/// One destination's state, kept as a debt so that a healthy destination needs no bucket at all.
///
/// Tokens are handed to waiters as they appear: a ticket that has left the line without its owner's
/// doing has been granted one. So after [`serve`](Self::serve), nobody waits while a token is free.
/// Only the first waiter watches the time for the refill, and is woken when it becomes the first.
pub struct Bucket {
    pub budget: Budget,
    debt: u64,
    updated: Instant,
    dry_since: Option<Instant>,
    line: BTreeMap<Ticket, Waker>,
    /// The waiter that knows it is the first.
    watcher: Option<Ticket>,
    pub cool_until: Option<Instant>,
    /// Until then, no further connection is retired for failing.
    pub keep_connections_until: Option<Instant>,
    /// Recent uses, halved at each sweep of the ledger.
    pub uses: u32,
}

impl Bucket {
    pub fn new(budget: Budget, now: Instant) -> Self {
        Self {
            budget,
            debt: 0,
            updated: now,
            dry_since: None,
            line: BTreeMap::new(),
            watcher: None,
            cool_until: None,
            keep_connections_until: None,
            uses: 0,
        }
    }

    /// Adds what time has earned, and serves the line. `wake` gets the wakers to call.
    pub fn serve(&mut self, now: Instant, wake: &mut Vec<Waker>) {
        let elapsed = now.saturating_duration_since(self.updated);
        self.updated = self.updated.max(now);
        self.gain(elapsed.as_secs_f64() * self.budget.per_second);
        while self.free() >= TOKEN
            && let Some((_, waker)) = self.line.pop_first()
        {
            self.debt += TOKEN;
            wake.push(waker);
        }
        match self.line.first_key_value() {
            Some((first, waker)) if self.watcher != Some(*first) => {
                self.watcher = Some(*first);
                wake.push(waker.clone());
            }
            None if self.free() * 2 >= self.capacity() => self.dry_since = None,
            _ => {}
        }
        self.cool_until.take_if(|until| *until <= now);
        self.keep_connections_until.take_if(|until| *until <= now);
    }

    pub fn gain(&mut self, tokens: f64) {
        let gained = (tokens * TOKEN as f64).round() as u64;
        self.debt = self.debt.saturating_sub(gained);
    }

    /// Takes a token for a retry that is not in line yet, or puts it there as `ticket`.
    pub fn take(&mut self, ticket: Ticket, invited: bool, waker: &Waker) -> Take {
        if self.free() >= TOKEN {
            self.debt += TOKEN;
            return Take::Granted;
        }
        self.dry_since.get_or_insert(self.updated);
        if self.turns_away(invited) {
            return Take::Refused;
        }
        if self.line.is_empty() {
            self.watcher = Some(ticket);
        }
        self.line.insert(ticket, waker.clone());
        self.wait(ticket, invited)
    }

    /// Asks again for a retry that is in line. Wakers that it lets go are added to `wake`.
    pub fn retake(
        &mut self,
        ticket: Ticket,
        invited: bool,
        waker: &Waker,
        wake: &mut Vec<Waker>,
    ) -> Take {
        let gives_up = self.is_out_of_patience(invited);
        let Some(known) = self.line.get_mut(&ticket) else {
            return Take::Granted;
        };
        if gives_up {
            self.leave(ticket, wake);
            return Take::Refused;
        }
        if !known.will_wake(waker) {
            wake.push(std::mem::replace(known, waker.clone()));
        }
        self.wait(ticket, invited)
    }

    /// Takes `ticket` out of the line, or gives back the token that it was granted.
    pub fn leave(&mut self, ticket: Ticket, wake: &mut Vec<Waker>) {
        match self.line.remove(&ticket) {
            Some(waker) => wake.push(waker),
            None => self.gain(1.0),
        }
    }

    /// Takes a token for a hedge, if the bucket is over half full.
    pub fn take_spare(&mut self) -> bool {
        let spare = self.free() * 2 > self.capacity() && self.free() >= TOKEN;
        if spare {
            self.debt += TOKEN;
        }
        spare
    }

    /// Whether a retry that came now would be refused without a wait.
    pub fn turns_away(&self, invited: bool) -> bool {
        self.free() < TOKEN
            && (self.is_out_of_patience(invited) || self.line.len() >= self.budget.max_waiters)
    }

    /// Whether it holds nothing that a new bucket would not.
    pub fn is_blank(&self) -> bool {
        self.debt == 0
            && self.line.is_empty()
            && self.cool_until.or(self.keep_connections_until).is_none()
    }

    /// How much would be lost with it. Buckets with waiters must be kept, and have no rank.
    pub fn rank(&self) -> Option<(bool, u64)> {
        let weight = self.debt / TOKEN + u64::from(self.uses);
        let rank = (self.dry_since.is_some(), weight);
        self.line.is_empty().then_some(rank)
    }

    fn wait(&self, ticket: Ticket, invited: bool) -> Take {
        let missing = (self.debt + TOKEN).saturating_sub(self.capacity()) as f64 / TOKEN as f64;
        let refill = Duration::try_from_secs_f64(missing / self.budget.per_second)
            .ok()
            .filter(|_| self.watcher == Some(ticket))
            .map(|refill| refill.max(Duration::from_nanos(1)));
        let limits = [refill, self.patience_left(invited)];
        Take::Wait(ticket, limits.into_iter().flatten().min())
    }

    /// A retry that the server invited waits as long as its own deadline allows.
    fn patience_left(&self, invited: bool) -> Option<Duration> {
        let dry_for = self.updated - self.dry_since.filter(|_| !invited)?;
        Some(self.budget.patience.saturating_sub(dry_for))
    }

    fn is_out_of_patience(&self, invited: bool) -> bool {
        self.patience_left(invited) == Some(Duration::ZERO)
    }

    fn capacity(&self) -> u64 {
        u64::from(self.budget.tokens) * TOKEN
    }

    fn free(&self) -> u64 {
        self.capacity().saturating_sub(self.debt)
    }
}
