//! The ways in to what a layer knows of its destinations.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::bucket::{Bucket, Held};
use super::key::Destination;
use super::message::{Admission, Ask, Ending, Retry};
use super::table::Table;
use crate::policy::Budget;
use crate::report::StopReason;
use crate::time::after;

/// A layer's table of destinations, under the budget and cooldown of one policy.
pub(crate) struct Ledger {
    table: Arc<Table>,
    budget: Option<Budget>,
    pub cooldown: bool,
    /// Sets the buckets of this budget apart, since two budgets cannot share their tokens.
    variant: u64,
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
        let mut held = permit.0.as_ref().map_or(Held::Nothing, |permit| permit.2);
        if self.cooldown
            && let Some(Some(until)) = self.table.visit(to, None, Some(now), |b| b.cool_until)
        {
            *permit = Permit::default();
            return Admission::Cooling(until);
        }
        let Some(budget) = self.budget.filter(|_| ask != Ask::First) else {
            // With no budget nothing is shared, so every request counts as alone.
            return match ask {
                Ask::Retry(Retry {
                    saved_until: Some(until),
                    ..
                }) if until > now => Admission::Queued(StopReason::DestinationDown, until - now),
                _ => Admission::Granted,
            };
        };
        let take = |bucket: &mut Bucket| match ask {
            Ask::Retry(retry) => bucket.ask(retry, &mut held, waker),
            _ if bucket.take_for_hedge() => {
                held = Held::HedgeToken;
                Admission::Granted
            }
            _ => Admission::Refused(StopReason::BudgetEmpty),
        };
        let key = to.under(self.variant);
        let admission = self.table.visit(key, Some(budget), Some(now), take);
        let new = || Box::new((self.table.clone(), key, held));
        permit.0.get_or_insert_with(new).2 = held;
        admission.unwrap_or(Admission::Granted)
    }

    /// Why `retry` would be refused if it asked now, so that it need not back off first.
    pub(crate) fn refusal(
        &self,
        to: Destination,
        retry: Retry,
        now: Instant,
    ) -> Option<StopReason> {
        let key = self.budget.map(|_| to.under(self.variant))?;
        (self.table).visit(key, None, Some(now), |bucket| bucket.refusal(&retry))?
    }

    /// False if [`record`](Self::record) would do nothing for a healthy first attempt. Takes no lock.
    #[inline]
    pub(crate) fn may_track(&self, to: Destination) -> bool {
        self.table.may_hold(to.under(self.variant))
    }

    /// Counts a healthy first attempt if that needs no lock. If not, it must be given to [`record`](Self::record).
    #[inline]
    pub(crate) fn try_count_answer(&self, to: Destination) -> bool {
        !self.may_track(to) || self.table.tally.count(to.under(self.variant))
    }

    /// Counts an attempt that has ended.
    pub(crate) fn record(&self, to: Destination, mut permit: Permit, ending: Ending, now: Instant) {
        if ending.cools {
            let until = Some(after(now, ending.hint));
            let cool = |bucket: &mut Bucket| bucket.cool_until = bucket.cool_until.max(until);
            self.table
                .visit(to, Some(Budget::default()), Some(now), cool);
        }
        let flight = match permit.0.take().map(|permit| permit.2) {
            Some(Held::Flight(flight)) => Some(flight),
            _ => None,
        };
        // An answer counts even for a route that has no budget, and a failure only for one that has.
        let failed = ending.failed.filter(|_| self.budget.is_some());
        let record = |bucket: &mut Bucket| bucket.record(Ending { failed, ..ending }, flight);
        (self.table).visit(
            to.under(self.variant),
            failed.and(self.budget),
            Some(now),
            record,
        );
    }
}

impl Permit {
    /// The permit of an attempt that starts `now`.
    pub(crate) fn spent(mut self, now: Instant) -> Self {
        if let Some((table, key, held)) = self.0.as_deref_mut() {
            *held = match *held {
                Held::Token(ticket) => {
                    table.visit(*key, None, Some(now), |b| b.note_sent((now, ticket)));
                    Held::Flight((now, ticket))
                }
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
            && *held != Held::Nothing
        {
            table.visit(*key, None, None, |bucket| bucket.give_back(*held));
        }
    }
}
