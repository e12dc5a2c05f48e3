use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::policy::Budget;

/// One token. Whole units keep sums exact: a hundred gains of 0.6 are sixty tokens.
const TOKEN: u64 = 1_000_000_000;

/// The attempt that asks to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ask {
    First,
    Retry,
    /// A retry that the server's hint has asked for.
    Invited,
    Hedge,
}

/// What an attempt holds of a bucket.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Held {
    #[default]
    Nothing,
    /// A place in the queue. No two tickets are equal, even in a bucket that was made anew.
    Place(u64),
    RetryToken,
    HedgeToken,
    /// A retry's token that has been spent, and comes back if the retry gets a healthy answer.
    Refund,
}

/// Which retries a bucket would grant or queue now. It would refuse the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Any,
    Invited,
    None,
}

impl Room {
    pub(crate) fn admits(self, ask: Ask) -> bool {
        self == Self::Any || (self, ask) == (Self::Invited, Ask::Invited)
    }
}

/// One destination's state, kept as a debt so that a healthy destination needs no bucket at all.
///
/// Tokens are handed to waiters as they appear, so a ticket that is missing from the queue has been
/// granted one, and after [`serve`](Self::serve) nobody waits while a token is free. Only the first
/// waiter sets a timer for the refill, and it is woken when it becomes the first.
pub(super) struct Bucket {
    pub(super) budget: Budget,
    debt: u64,
    updated: Instant,
    dry_since: Option<Instant>,
    queue: BTreeMap<u64, Waker>,
    /// The waiter that knows it is the first.
    first: Option<u64>,
    pub(super) cool_until: Option<Instant>,
    /// Recent uses, halved at each sweep of the table.
    pub(super) uses: u32,
    /// The wakers to call once the table's lock is released.
    pub(super) wake: Vec<Waker>,
}

impl Bucket {
    pub(super) fn new(budget: Budget, now: Instant) -> Self {
        Self {
            budget,
            debt: 0,
            updated: now,
            dry_since: None,
            queue: BTreeMap::new(),
            first: None,
            cool_until: None,
            uses: 0,
            wake: Vec::new(),
        }
    }

    /// Adds what time has earned, and serves the queue.
    pub(super) fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.updated);
        self.updated = self.updated.max(now);
        self.gain(elapsed.as_secs_f64() * self.budget.per_second);
        self.serve();
    }

    pub(super) fn serve(&mut self) {
        while self.free() >= TOKEN
            && let Some((_, waker)) = self.queue.pop_first()
        {
            self.debt += TOKEN;
            self.wake.push(waker);
        }
        match self.queue.first_key_value() {
            Some((first, waker)) if self.first != Some(*first) => {
                self.first = Some(*first);
                self.wake.push(waker.clone());
            }
            None if self.free() * 2 >= self.capacity() => self.dry_since = None,
            _ => {}
        }
        self.cool_until.take_if(|until| *until <= self.updated);
    }

    pub(super) fn gain(&mut self, tokens: f64) {
        let gained = (tokens * TOKEN as f64).round() as u64;
        self.debt = self.debt.saturating_sub(gained);
    }

    /// Gives a token or a place in the queue to an attempt that holds `held` so far. With a place
    /// comes the longest that it should wait before it asks again.
    pub(super) fn take(
        &mut self,
        ask: Ask,
        held: Option<Held>,
        waker: &Waker,
    ) -> (Held, Option<Duration>) {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let ticket = match held {
            Some(Held::Place(ticket)) if !self.queue.contains_key(&ticket) => {
                return (Held::RetryToken, None);
            }
            Some(place @ Held::Place(_)) if self.patience_left(ask) == Some(Duration::ZERO) => {
                self.give_back(place);
                return (Held::Nothing, None);
            }
            Some(Held::Place(ticket)) => ticket,
            _ if ask == Ask::Hedge
                && (self.free() < TOKEN || self.free() * 2 <= self.capacity()) =>
            {
                return (Held::Nothing, None);
            }
            _ if self.free() >= TOKEN => {
                self.debt += TOKEN;
                match ask {
                    Ask::Hedge => return (Held::HedgeToken, None),
                    _ => return (Held::RetryToken, None),
                }
            }
            _ => {
                self.dry_since.get_or_insert(self.updated);
                if !self.room().admits(ask) {
                    return (Held::Nothing, None);
                }
                TICKETS.fetch_add(1, Ordering::Relaxed)
            }
        };
        if self.queue.is_empty() {
            self.first = Some(ticket);
        }
        if !(self.queue.get(&ticket)).is_some_and(|known| known.will_wake(waker)) {
            self.wake.extend(self.queue.insert(ticket, waker.clone()));
        }
        let missing = (self.debt + TOKEN).saturating_sub(self.capacity()) as f64 / TOKEN as f64;
        let refill = Duration::try_from_secs_f64(missing / self.budget.per_second)
            .ok()
            .filter(|_| self.first == Some(ticket))
            .map(|refill| refill.max(Duration::from_nanos(1)));
        let most = refill.into_iter().chain(self.patience_left(ask)).min();
        (Held::Place(ticket), most)
    }

    /// Takes back a token, or a place in the queue with the token that it may have been granted.
    pub(super) fn give_back(&mut self, held: Held) {
        match held {
            Held::Place(ticket) if self.queue.contains_key(&ticket) => {
                self.wake.extend(self.queue.remove(&ticket))
            }
            _ => self.gain(1.0),
        }
    }

    pub(super) fn room(&self) -> Room {
        if self.free() >= TOKEN {
            Room::Any
        } else if self.queue.len() >= self.budget.max_waiters {
            Room::None
        } else if self.patience_left(Ask::Retry) == Some(Duration::ZERO) {
            Room::Invited
        } else {
            Room::Any
        }
    }

    /// Whether it holds nothing that a new bucket would not.
    pub(super) fn is_blank(&self) -> bool {
        self.debt == 0 && self.queue.is_empty() && self.cool_until.is_none()
    }

    /// How much would be lost with it. Buckets with waiters must be kept, and have no rank.
    pub(super) fn rank(&self) -> Option<(bool, u64)> {
        let weight = self.debt / TOKEN + u64::from(self.uses);
        let rank = (self.dry_since.is_some(), weight);
        self.queue.is_empty().then_some(rank)
    }

    /// A retry that the server invited waits as long as its own deadline allows.
    fn patience_left(&self, ask: Ask) -> Option<Duration> {
        let dry_for = self.updated - self.dry_since.filter(|_| ask != Ask::Invited)?;
        Some(self.budget.patience.saturating_sub(dry_for))
    }

    fn capacity(&self) -> u64 {
        u64::from(self.budget.tokens) * TOKEN
    }

    fn free(&self) -> u64 {
        self.capacity().saturating_sub(self.debt)
    }
}
