//! Which endpoint the next attempt goes to, and what it asks of that destination.

use std::time::Instant;

use super::attempts::Record;
use super::message::Facts;
use super::state::Machine;
use crate::destination::{Ask, AskKind, Candidate, Place, Waits};
use crate::report::{Role, StopReason};
use crate::time::after;

/// What a request holds against an endpoint. The fields are compared in this order, and less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Objection {
    /// The request must not go there at all, or cannot wait as long as it has asked.
    is_barred: bool,
    is_out_of_reach: bool,
    /// It is not one that the request has yet to try, and that is up and free.
    is_unpromising: bool,
    is_down: bool,
    /// It has failed this request twice.
    keeps_failing: bool,
    free_at: Instant,
    tries: usize,
    service: u16,
    /// Its last result for any request was a failure.
    has_just_failed: bool,
}

impl Machine {
    /// Chooses the endpoint of the next attempt. A route with no endpoints has no `candidates`.
    pub(crate) fn choose(
        &mut self,
        now: Instant,
        facts: &Facts,
        candidates: impl Iterator<Item = Candidate>,
    ) {
        // Services share no key store, and one's `ETag` says nothing of another's.
        let applied = self
            .attempts
            .all()
            .find(|record| !record.is_unapplied)
            .filter(|_| facts.is_keyed);
        let bound_to =
            (self.attempts.delivering.as_deref().or(applied)).map(|record| record.place.service);
        let allowed =
            candidates.filter(|one| bound_to.is_none_or(|service| service == one.place.service));
        let ranked = allowed.map(|one| (self.objection(&one, now), one));
        let best = ranked.reduce(|best, other| {
            let wins = other.0 < best.0
                || (other.0 == best.0 && other.1.look.is_better_than(&best.1.look));
            if wins { other } else { best }
        });
        if let Some((objection, one)) = best {
            (self.place, self.cool_until) = (one.place, one.look.cool_until);
            self.skips_backoff = !objection.is_unpromising && self.may_hurry();
        }
    }

    fn objection(&self, one: &Candidate, now: Instant) -> Objection {
        let own = self
            .attempts
            .counted()
            .filter(|record| record.place == one.place);
        let failures = own
            .clone()
            .filter(|record| record.has_failed() && record.retry == AskKind::Retry);
        let free_at = self
            .not_before(one.place)
            .max(one.look.cool_until)
            .map_or(now, |at| at.max(now));
        // Once a copy has turned out to differ, only the one that the body came from is worth asking.
        let home = self.attempts.delivering.as_ref().map(|record| record.place);
        let may_differ = home.is_some_and(|home| home != one.place)
            && self.attempts.all().any(|record| record.bar.is_some());
        let (tries, left) = (own.count(), self.attempts_left());
        let is_promising =
            tries == 0 && free_at == now && !one.look.is_down && !one.look.is_late && !may_differ;
        // There may be more dead replicas than attempts, so the last but one goes to a fallback. The last
        // goes to the first service, which must have the chance that it would have had alone.
        let gives_way = is_promising && left == 2 && self.counted() >= 2 && one.place.service == 0;
        Objection {
            is_barred: self.bar(one.place).is_some(),
            is_out_of_reach: self.allows(free_at).is_err(),
            is_unpromising: !is_promising,
            is_down: one.look.is_down || may_differ,
            keeps_failing: failures.count() >= 2 && (left > 1 || one.place.service > 0),
            free_at,
            tries: if left == 1 { 0 } else { tries },
            service: if gives_way {
                u16::MAX
            } else {
                one.place.service
            },
            has_just_failed: one.look.has_just_failed,
        }
    }

    /// A new service is asked at once, and so is another endpoint after a refusal. Replicas often fail
    /// together, so between them only the first retry does without its backoff.
    fn may_hurry(&self) -> bool {
        self.tries() <= 1 || self.attempts.best().is_some_and(|best| best.moves_on)
    }

    /// Why the request must not go to `place`, if there is a reason.
    pub(super) fn bar(&self, place: Place) -> Option<StopReason> {
        let refusal = self
            .refusals
            .iter()
            .find(|(service, _)| *service == place.service);
        let mut own = self.attempts.all().filter(|record| record.place == place);
        own.find_map(|record| record.bar)
            .or(refusal.map(|(_, reason)| *reason))
    }

    /// Until when `place` has asked this request to wait.
    pub(super) fn not_before(&self, place: Place) -> Option<Instant> {
        let hinted = self
            .attempts
            .all()
            .filter(|record| record.place == place && !record.hint.is_zero());
        hinted.map(|record| after(record.at, record.hint)).max()
    }

    /// The attempts that count at the next one's service.
    fn at_service(&self) -> impl DoubleEndedIterator<Item = &Record> + Clone {
        self.attempts
            .counted()
            .filter(|record| record.place.service == self.place.service)
    }

    pub(super) fn tries(&self) -> u32 {
        self.tries_at(self.place.service)
    }

    pub(super) fn tries_at(&self, service: u16) -> u32 {
        let others = self
            .attempts
            .counted()
            .filter(|record| record.place.service != service);
        self.counted().saturating_sub(others.count() as u32)
    }

    /// The next attempt, as its destination is asked about it.
    pub(crate) fn ask(&self) -> Ask {
        let (settings, limit) = (self.policy.settings(), self.limit());
        let mut failures = self.at_service().filter(|record| record.has_failed());
        let (first, last) = (failures.clone().next(), failures.next_back());
        let best = self.attempts.best();
        // An invited retry may wait for as long as it takes, provided that the wait has an end.
        let ends = limit.is_some()
            || settings
                .budget
                .is_some_and(|budget| budget.per_second > 0.0);
        let answer = self.attempts.telling_answer(self.place.service);
        Ask {
            kind: match (self.attempts.next_role(), last.or(best)) {
                (Role::Hedge, _) => AskKind::Hedge,
                (_, None) => AskKind::First,
                // A service that the request has not tried has not limited it.
                (_, Some(other)) if last.is_none() && other.retry == AskKind::Throttled => {
                    AskKind::Free
                }
                (_, Some(record)) => record.retry,
            },
            attempts: self.tries().max(1),
            failing_since: first.or(best).map_or(self.began, |record| record.at),
            failed_at: last.or(best).map_or(self.began, |record| record.at),
            ride_out: settings.ride_out,
            saw_restart: settings.saw_restart(answer),
            saved_until: self.saved_until,
            latest: limit.map(|limit| after(self.began, limit.latest())),
            shares_pace: settings.cooldown,
            waits: match last {
                _ if settings.is_endless(limit) => Waits::Forever,
                Some(last) if ends && !last.hint.is_zero() => Waits::UntilDeadline,
                _ => Waits::AsBudgeted,
            },
        }
    }
}
