//! A first attempt's dealings with its destination. Most have none.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::route::Route;
use crate::destination::{Account, Ending, FirstAsk, Key, Permit, Place, Sign};
use crate::machine::Facts;
use crate::rare::Rare;
use crate::report::{Answer, Report};

/// Where a request's first attempt goes, and what it holds there.
pub(crate) struct Start {
    origin: Key,
    more: Rare<More>,
}

#[derive(Default)]
pub(super) struct More {
    tenant: Option<NonZeroU64>,
    pub place: Place,
    pub permit: Permit,
    /// The delay of its hedge, if it is a probe that may hang.
    pub hedge_after: Option<Duration>,
    pub fails_fast: bool,
}

impl Start {
    /// For a request that cannot be sent.
    pub(crate) fn nowhere() -> Self {
        Self {
            origin: Key::default(),
            more: Rare(None),
        }
    }

    #[inline]
    pub(super) fn account(&self) -> Account {
        Account {
            origin: self.origin,
            tenant: self.more.0.as_ref().and_then(|more| more.tenant),
        }
    }

    /// The index of its endpoint, if its route has endpoints.
    pub(crate) fn endpoint(&self) -> Option<usize> {
        self.more.0.as_ref()?.place.index.map(usize::from)
    }

    pub(super) fn hedge_after(&self) -> Option<Duration> {
        self.more.0.as_ref()?.hedge_after
    }

    /// Moves out what the attempt holds.
    pub(super) fn take(&mut self) -> More {
        let take = |more: &mut Box<More>| More {
            permit: std::mem::take(&mut more.permit),
            ..**more
        };
        let more = self.more.0.as_mut().map(take).unwrap_or_default();
        // The request may now wait for long, so it keeps no box that it does not need.
        (self.more.0).take_if(|more| more.tenant.is_none() && more.place.index.is_none());
        more
    }
}

impl Route {
    /// Begins a request that has no endpoints to choose from, and says whether its first attempt goes
    /// out now. If it `can_wait`, a cooldown may hold it back.
    #[inline(always)]
    pub(crate) fn start(&self, account: Account, can_wait: bool) -> (Start, bool) {
        if account.tenant.is_none()
            && self.until.is_none()
            && !self.gate.watches(account, Place::default())
        {
            return (
                Start {
                    origin: account.origin,
                    more: Rare(None),
                },
                true,
            );
        }
        self.start_at((account, &[]), More::default(), can_wait, true)
    }

    /// The same for a request to the route's endpoints, of which those that are `unfit` cannot take it.
    pub(crate) fn start_among(
        &self,
        account: Account,
        facts: &Facts,
        unfit: &[(usize, String)],
    ) -> (Start, bool) {
        let mut more = More::default();
        let service =
            |(index, _): &(usize, _)| Some(self.gate.pool.as_ref()?.place(*index).service);
        let unfit: Vec<_> = unfit.iter().filter_map(service).collect();
        if let Some(pool) = &self.gate.pool {
            let hedgeable = facts.hedgeable && self.settings().max_attempts > 1;
            let (origin, repeatable, draw) =
                (account.origin, facts.repeatable, (self.shared.random)());
            let ask = FirstAsk {
                origin,
                repeatable,
                hedgeable,
                unfit: &unfit,
                draw,
            };
            let (place, hedge_after) = pool.choose_first(&ask, self.now(), &self.teller());
            (more.place, more.hedge_after) = (place, hedge_after.filter(|_| hedgeable));
        }
        self.start_at(
            (account, &unfit),
            more,
            facts.cannot_resend.is_none(),
            !facts.uploads,
        )
    }

    #[inline(never)]
    fn start_at(
        &self,
        (account, unfit): (Account, &[u16]),
        mut more: More,
        can_wait: bool,
        is_timed: bool,
    ) -> (Start, bool) {
        if self.gate.fails_after.is_some() {
            let place = (self.gate).pass_breaker((account, more.place), unfit, self.now());
            (more.place, more.fails_fast) = (place.unwrap_or(more.place), place.is_none());
        }
        let (to, is_watched) = (
            (account, more.place),
            self.gate.watches(account, more.place),
        );
        let waits = self.settings().cooldown && can_wait && is_watched;
        let goes = self.has_time() && !waits && !more.fails_fast;
        if goes && (is_watched || more.place.index.is_some()) {
            self.gate.send(to, &mut more.permit, is_timed, self.now());
        }
        more.tenant = account.tenant;
        let is_needed = more.tenant.is_some()
            || more.place.index.is_some()
            || !more.permit.is_empty()
            || more.fails_fast;
        (
            Start {
                origin: account.origin,
                more: Rare(is_needed.then(|| Box::new(more))),
            },
            goes,
        )
    }

    /// Tells the destination and any observer of a first-try success. `report` receives the report,
    /// if the caller wants it.
    #[inline(always)]
    pub(super) fn succeed_at_once(
        &self,
        start: &mut Start,
        answer: Answer,
        began: Option<Instant>,
        report: Option<&mut Option<Report>>,
    ) {
        if start.more.0.is_some() || !self.gate.note_success(start.account(), began) {
            self.credit(start, began);
        }
        if report.is_some() || self.is_interested() {
            self.tell_first_try(start.endpoint(), answer, began, report);
        }
    }

    #[inline(never)]
    fn credit(&self, start: &mut Start, began: Option<Instant>) {
        let More { place, permit, .. } = start.take();
        self.record(
            (start.account(), place),
            (permit, Ending::new(Sign::Succeeded, began)),
            &|| None,
            self.now(),
        );
    }
}
