//! The one way in to what a layer knows of its destinations.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::balance::{Pool, Slot, Tell};
use super::key::{Account, Key};
use super::message::{Admission, Ask, AskKind, Ending, Label, Place, Sign};
use super::outage::Outage;
use super::state::{Claim, Destination};
use super::table::Destinations;
use super::tokens::Flight;
use crate::policy::Budget;
use crate::report::StopReason;

/// A layer's destinations, under the budget, the cooldown and the endpoints of one route.
pub(crate) struct Gate {
    table: Arc<Destinations>,
    budget: Option<Budget>,
    cooldown: bool,
    /// With `fail_fast`, how long a destination is down before first attempts are refused.
    pub fails_after: Option<Duration>,
    pub pool: Option<Arc<Pool>>,
    /// Sets the destinations of this budget apart, since two budgets cannot share their tokens.
    variant: Key,
}

/// Who hears what an ending changes.
pub(crate) struct Witness<'a> {
    /// Gives the name of the attempt's destination.
    pub name: &'a dyn Fn() -> String,
    pub of_endpoint: Tell<'a>,
    /// Is told that the destination of this name is now down, or no longer is.
    pub of_destination: &'a dyn Fn(&str, bool),
}

/// What one attempt holds of a destination, if anything. Dropping it gives back what has not been spent.
#[derive(Default)]
pub(crate) struct Permit(Option<Box<Holding>>);

struct Holding {
    table: Arc<Destinations>,
    key: Key,
    claim: Claim,
    /// The endpoint that it has been sent to.
    visit: Option<(Arc<Slot>, Key, Option<Flight>)>,
}

impl Gate {
    pub(crate) fn new(table: &Arc<Destinations>, budget: Option<Budget>, cooldown: bool) -> Self {
        let settings = |b: Budget| {
            (
                b.tokens,
                [b.per_answer, b.per_second].map(f64::to_bits),
                b.patience,
                b.max_waiters,
            )
        };
        let variant = Key::default().and(budget.map(settings));
        Self {
            table: table.clone(),
            budget,
            cooldown,
            fails_after: None,
            pool: None,
            variant,
        }
    }

    /// False if a first attempt needs neither [`admit`](Self::admit) nor [`send`](Self::send). Takes no lock.
    #[inline]
    pub(crate) fn watches(&self, account: Account, place: Place) -> bool {
        self.table.may_watch(self.key(account, place))
    }

    /// Counts a success that has no permit and `began` then, with no lock. False if that needs [`record`](Self::record).
    #[inline]
    pub(crate) fn note_success(&self, account: Account, began: Option<Instant>) -> bool {
        let key = self.key(account, Place::default());
        let is_new = !self.table.may_know(key);
        if let (true, Some(began)) = (is_new, began) {
            self.table.recent.note(key, began);
        }
        is_new
    }

    /// Asks whether an attempt may start now. `permit` receives its turn or its place in the line,
    /// and an attempt that is queued passes the same one when it asks again.
    pub(crate) fn admit(
        &self,
        (account, place): (Account, Place),
        ask: Ask,
        permit: &mut Permit,
        waker: &Waker,
        now: Instant,
    ) -> Admission {
        let key = self.key(account, place);
        permit.0.take_if(|holding| holding.key != key);
        let Some(ask) = self.shared(ask) else {
            // Every request then counts as alone.
            let saved = ask.saved_until.filter(|until| *until > now);
            return saved.map_or(Admission::Granted, |until| {
                Admission::Queued(StopReason::DestinationDown, until)
            });
        };
        let mut claim = permit
            .0
            .as_ref()
            .map_or(Claim::Nothing, |holding| holding.claim);
        let new = self.budget.filter(|_| !ask.kind.is_free());
        let admission = self
            .table
            .visit(key, new, now, |to| to.ask(ask, &mut claim, waker));
        if claim != Claim::Nothing || permit.0.is_some() {
            self.holding(permit, key).claim = claim;
        }
        admission.unwrap_or(Admission::Granted)
    }

    /// Why `ask` would be refused if it asked now, so that it need not back off first.
    pub(crate) fn refusal(
        &self,
        (account, place): (Account, Place),
        ask: Ask,
        now: Instant,
    ) -> Option<StopReason> {
        let ask = self.shared(ask)?;
        self.table
            .visit(self.key(account, place), None, now, |to| to.refusal(&ask))?
    }

    /// Notes that the attempt with this `permit` is sent now. It `is_timed` unless it is a long upload.
    pub(crate) fn send(
        &self,
        (account, place): (Account, Place),
        permit: &mut Permit,
        is_timed: bool,
        now: Instant,
    ) {
        let (key, claim) = (
            self.key(account, place),
            permit.0.as_ref().map(|holding| holding.claim),
        );
        if claim.is_some() || self.table.may_watch(key) {
            let sent = self
                .table
                .visit(key, None, now, |to| to.note_sent(claim.unwrap_or_default()));
            self.holding(permit, key).claim = sent.unwrap_or_default();
        }
        if let (Some(pool), Some(index)) = (&self.pool, place.index) {
            let (slot, origin) = pool.slot(index.into(), account.origin);
            let flight = slot.with(origin, |endpoint| endpoint.begin(is_timed, now));
            self.holding(permit, key).visit = Some((slot.clone(), origin, flight));
        }
    }

    /// Counts an attempt that has ended.
    pub(crate) fn record(
        &self,
        (account, place): (Account, Place),
        mut permit: Permit,
        mut ending: Ending,
        now: Instant,
        witness: Witness<'_>,
    ) {
        let taken = permit
            .0
            .as_mut()
            .map(|holding| (std::mem::take(&mut holding.claim), holding.visit.take()));
        let (claim, visit) = taken.unwrap_or_default();
        if let (Some(pool), Some(index), Some((slot, origin, flight))) =
            (&self.pool, place.index, visit)
        {
            // One tenant's rate limit says nothing of the endpoint, and one replica's nothing of the others.
            let is_tenants = account.tenant.is_some() && ending.sign == Sign::Throttled;
            slot.with(origin, |endpoint| {
                endpoint.end(
                    flight,
                    Some(ending).filter(|_| !is_tenants),
                    self.cooldown,
                    now,
                )
            });
            pool.candidate(index.into(), account.origin, now, witness.of_endpoint);
            if pool.destination(place, account.origin).1 && !is_tenants {
                ending.hint = Duration::ZERO;
            }
        }
        let sets_pace = ending.sign == Sign::Throttled || !ending.hint.is_zero();
        let new = match (ending.sign, self.budget) {
            (Sign::Failed { .. } | Sign::Throttled, Some(budget)) => Some(budget),
            (Sign::Failed { .. }, None) if self.fails_after.is_some() => Some(Budget::default()),
            _ if sets_pace && self.cooldown => Some(self.budget.unwrap_or_default()),
            _ => None,
        };
        let (key, sent) = (self.key(account, place), ending.began.unwrap_or(now));
        let change = self.table.visit(key, new, now, |to| {
            if to.label.is_none() {
                to.tokens.earn(self.table.recent.take(key, sent));
            }
            let was_down = to.outage.is_some();
            to.record(claim, ending, self.cooldown);
            if new.is_some() && to.label.is_none() {
                let (name, has_tenant) = ((witness.name)().into(), account.tenant.is_some());
                to.label = Some(Label { name, has_tenant });
            }
            let is_down = to.outage.is_some();
            (is_down != was_down).then(|| Some((to.label.clone()?, is_down)))?
        });
        if change.is_none() && ending.sign == Sign::Succeeded {
            self.table.recent.note(key, sent);
        } else if let Some((label, is_down)) = change.flatten() {
            (witness.of_destination)(&label.name, is_down);
        }
    }

    /// Where a first attempt goes that would go to `place`, or `None` if it fails fast. It does so only
    /// if every service is down, apart from those that are `unfit`, and none is due for a probe.
    pub(crate) fn pass_breaker(
        &self,
        (account, place): (Account, Place),
        unfit: &[u16],
        now: Instant,
    ) -> Option<Place> {
        let Some(limit) = self.fails_after else {
            return Some(place);
        };
        let with_outage = |place: &Place, test: &dyn Fn(&mut Outage) -> bool| {
            let visit = |to: &mut Destination| to.outage.as_mut().is_some_and(test);
            self.table
                .visit(self.key(account, *place), None, now, visit)
                == Some(true)
        };
        let pool = self.pool.iter().filter(|_| place.index.is_some());
        let others = pool.flat_map(|pool| pool.services());
        let others = others
            .filter(|other| other.service != place.service && !unfit.contains(&other.service));
        let mut all = std::iter::once(place).chain(others);
        (all.clone()
            .find(|place| !with_outage(place, &|outage| outage.has_lasted(limit, now))))
        .or_else(|| all.find(|place| with_outage(place, &|outage| outage.takes_probe(now))))
    }

    /// Notes that a destination has new endpoints or addresses, by the `change` with this number.
    pub(crate) fn note_change(
        &self,
        (account, place): (Account, Place),
        change: u64,
        now: Instant,
    ) {
        self.table.visit(self.key(account, place), None, now, |to| {
            to.note_change(change)
        });
    }

    /// `ask`, as far as it concerns what requests share. With no budget that is only a cooldown's pace.
    fn shared(&self, ask: Ask) -> Option<Ask> {
        match (self.budget, ask.kind) {
            (Some(_), kind) if kind.is_free() => Some(ask).filter(|_| self.cooldown),
            (Some(_), _) => Some(ask),
            (None, _) if !self.cooldown || ask.saved_until.is_some() => None,
            (None, _) => Some(Ask {
                kind: if ask.kind.is_free() {
                    ask.kind
                } else {
                    AskKind::Free
                },
                ride_out: Duration::ZERO,
                ..ask
            }),
        }
    }

    #[inline]
    fn key(&self, account: Account, place: Place) -> Key {
        let destination = match (&self.pool, place.index) {
            (Some(pool), Some(_)) => pool.destination(place, account.origin).0,
            _ => account.origin,
        };
        destination.share(account.tenant, self.variant)
    }

    fn holding<'a>(&self, permit: &'a mut Permit, key: Key) -> &'a mut Holding {
        let (claim, visit) = (Claim::Nothing, None);
        (permit.0).get_or_insert_with(|| {
            Box::new(Holding {
                table: self.table.clone(),
                key,
                claim,
                visit,
            })
        })
    }
}

impl Permit {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        if let Some((slot, origin, flight)) = self.visit.take() {
            let now = self.table.clock.now();
            slot.with(origin, |endpoint| endpoint.end(flight, None, false, now));
        }
        if self.claim != Claim::Nothing {
            self.table
                .visit(self.key, None, self.table.clock.now(), |to| {
                    to.give_back(self.claim)
                });
        }
    }
}
