//! The two ways in to what a layer knows of its destinations.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::bucket::{Ask, Bucket, Held, Room};
use super::key::Destination;
use super::table::Table;
use crate::policy::Budget;

/// A layer's table of destinations, under the budget and cooldown of one policy.
pub(crate) struct Ledger {
    table: Arc<Table>,
    budget: Option<Budget>,
    cooldown: bool,
    /// Sets the buckets of this budget apart, since one debt cannot be measured against two sizes.
    variant: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Granted,
    /// It waits for a token. Ask again when woken, or after this long at the latest.
    Queued(Option<Duration>),
    /// The destination has asked all requests to wait until then.
    Cooling(Instant),
    Refused,
}

/// How an attempt ended, as far as its destination is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ending {
    /// Whether it got an answer that is not a transient failure.
    pub healthy: bool,
    /// The end of the wait that the answer asks of all requests.
    pub cool_until: Option<Instant>,
}

/// What one attempt holds of a budget, if anything. Dropping it gives back what has not been spent.
#[derive(Default)]
pub(crate) struct Permit(Option<Box<(Arc<Table>, Destination, Held)>>);

impl Ledger {
    pub(crate) fn new(table: &Arc<Table>, budget: Option<Budget>, cooldown: bool) -> Self {
        Self {
            table: table.clone(),
            budget,
            cooldown,
            variant: Destination::variant(budget.unwrap_or_default()),
        }
    }

    /// Asks whether an attempt may start now. `permit` receives its token or its place in the queue,
    /// and a queued attempt passes the same one when it asks again.
    pub(crate) fn admit(
        &self,
        to: Destination,
        ask: Ask,
        permit: &mut Permit,
        waker: &Waker,
        now: Instant,
    ) -> Admission {
        let before = permit.0.as_ref().map(|permit| permit.2);
        if self.cooldown
            && before.is_none()
            && let Some(Some(until)) = self.table.visit(to, None, Some(now), |b| b.cool_until)
        {
            return Admission::Cooling(until);
        }
        let Some(budget) = self.budget.filter(|_| ask != Ask::First) else {
            return Admission::Granted;
        };
        let (key, new) = (to.under(self.variant), Some(Bucket::new(budget, now)));
        let take = |bucket: &mut Bucket| bucket.take(ask, before, waker);
        let (held, most) = (self.table.visit(key, new, Some(now), take)).unwrap_or_default();
        let new = || Box::new((self.table.clone(), key, held));
        permit.0.get_or_insert_with(new).2 = held;
        match held {
            Held::Place(_) => Admission::Queued(most),
            Held::Nothing => Admission::Refused,
            _ => Admission::Granted,
        }
    }

    /// False if [`record`](Self::record) would do nothing for a healthy first attempt. Takes no lock.
    #[inline]
    pub(crate) fn may_track(&self, to: Destination) -> bool {
        self.table.may_hold(to.under(self.variant))
    }

    /// Counts an attempt that has ended, and returns which retries the budget has room for.
    pub(crate) fn record(
        &self,
        to: Destination,
        permit: Permit,
        ending: Ending,
        now: Instant,
    ) -> Room {
        if let Some(until) = ending.cool_until {
            let cool = |b: &mut Bucket| b.cool_until = b.cool_until.max(Some(until));
            let new = Bucket::new(Budget::default(), now);
            self.table.visit(to, Some(new), Some(now), cool);
        }
        let refund = permit.0.as_ref().is_some_and(|p| p.2 == Held::Refund);
        let count = |bucket: &mut Bucket| {
            if ending.healthy {
                bucket.gain(bucket.budget.per_answer + f64::from(u8::from(refund)));
            }
            bucket.room()
        };
        let room = (self.table).visit(to.under(self.variant), None, Some(now), count);
        self.budget.and(room).unwrap_or(Room::Any)
    }
}

impl Permit {
    /// The permit of an attempt that has started.
    pub(crate) fn spent(mut self) -> Self {
        if let Some((_, _, held)) = self.0.as_deref_mut() {
            *held = match held {
                Held::RetryToken => Held::Refund,
                _ => Held::Nothing,
            };
        }
        self
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if let Some((table, key, held)) = self.0.as_deref()
            && !matches!(held, Held::Nothing | Held::Refund)
        {
            table.visit(*key, None, None, |bucket| bucket.give_back(*held));
        }
    }
}
