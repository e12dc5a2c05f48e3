//! What a request knows of each destination, and what it asks of the next one.

use std::time::Instant;

use super::hosts::{Hint, Host};
use super::message::Place;
use super::state::Machine;
use crate::destination::{Ask, Destination, Retry, Waits};
use crate::report::{Role, StopReason};
use crate::time::after;

impl Machine {
    /// How much the request holds against an endpoint, where one try of it counts 2.
    pub(crate) fn objection(&self, to: Destination, now: Instant) -> u64 {
        let latest = self.limit().map(|limit| after(self.began, limit.at));
        (self.notes.as_ref()).map_or(0, |notes| notes.hosts.objection(to, now, latest))
    }

    /// Whether no hint keeps the request from going `to` an endpoint now.
    pub(crate) fn is_open(&self, to: Destination, now: Instant) -> bool {
        (self.host(to).hint)
            .is_none_or(|hint| matches!(hint, Hint::NotBefore(until) if until <= now))
    }

    /// Notes the endpoint of the next attempt. One that `is_promising` and untried needs no backoff.
    pub(crate) fn on_located(&mut self, place: Place, is_promising: bool) {
        self.destination = place.destination;
        let notes = self.notes();
        (notes.endpoint, notes.is_promising) = (Some(place.endpoint), is_promising);
    }

    /// Where the next attempt goes.
    pub(crate) fn destination(&self) -> Destination {
        self.destination
    }

    /// Where the running attempt `number` went, and when the oldest that is running began.
    pub(crate) fn origin_of(&self, number: u32) -> (Destination, Instant) {
        let running = &self.attempts.running;
        let own = running.iter().find(|running| running.0 == number);
        let began = running.first().map_or(self.began, |oldest| oldest.1);
        (own.map_or(self.destination, |own| own.2), began)
    }

    /// The next attempt, as its destination is asked about it.
    pub(crate) fn ask(&self) -> Ask {
        match self.attempts.next_role() {
            Role::First => Ask::First,
            Role::Retry | Role::Resume => Ask::Retry(self.retry()),
            Role::Hedge => Ask::Hedge,
        }
    }

    /// The next attempt as its destination sees it.
    pub(super) fn retry(&self) -> Retry {
        let settings = self.policy.settings();
        let cooldown = self.notes.as_ref().map(|notes| notes.sums.cooldown);
        let first = [
            cooldown,
            self.attempts.get(1).and_then(|first| first.duration),
        ];
        let first_took = first
            .into_iter()
            .flatten()
            .filter(|_| !self.attempts.resuming)
            .sum();
        // An invited retry may wait for as long as it takes, provided that the wait has an end.
        let ends = self.limit().is_some() || settings.budget.is_some_and(|b| b.per_second > 0.0);
        Retry {
            attempts: self.tries().max(1),
            failing_since: (self.host(self.destination).failing_since)
                .unwrap_or(after(self.began, first_took)),
            ride_out: settings.ride_out,
            saw_restart: settings.saw_restart(self.attempts.telling_answer()),
            saved_until: self.notes.as_ref().and_then(|notes| notes.saved_until),
            latest: self.limit().map(|limit| after(self.began, limit.latest())),
            has_own_schedule: settings.schedule_is_set,
            waits: match self.hint() {
                _ if settings.is_endless(self.limit()) => Waits::Forever,
                Some(_) if ends => Waits::UntilDeadline,
                _ => Waits::AsBudgeted,
            },
        }
    }

    /// The hint of the next attempt's destination.
    pub(super) fn hint(&self) -> Option<Hint> {
        self.host(self.destination).hint
    }

    pub(super) fn is_barred(&self) -> bool {
        matches!(self.hint(), Some(Hint::Never(_)))
    }

    /// Rules out further attempts at a destination.
    pub(super) fn bar(&mut self, at: Destination, reason: StopReason) {
        (self.notes().hosts).change(at, |host| host.add_hint(Hint::Never(reason)));
    }

    pub(super) fn host(&self, at: Destination) -> Host {
        (self.notes.as_ref()).map_or(Host::new(at), |notes| notes.hosts.get(at))
    }

    /// Changes what is noted of a destination, if it is an endpoint.
    pub(super) fn note_at(&mut self, at: Destination, change: impl FnOnce(&mut Host)) {
        if self.endpoint().is_some() {
            self.notes().hosts.change(at, change);
        }
    }

    pub(super) fn endpoint(&self) -> Option<usize> {
        self.notes.as_ref()?.endpoint
    }

    /// How many attempts count at the next one's destination.
    pub(super) fn tries(&self) -> u32 {
        (self.endpoint()).map_or(self.counted(), |_| self.host(self.destination).tries)
    }
}
