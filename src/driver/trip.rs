//! One request's way through the endpoints of its route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::route::{Endpoints, Route};
use crate::destination::{Destination, Ending, Harm, Look, Pool, Sign, Visit};
use crate::machine::{Classified, Machine, Place};
use crate::report::{Answer, ErrorKind, Report, Verdict};

/// What the choice of an endpoint needs to know of a request.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub repeatable: bool,
    /// Whether only its `Idempotency-Key` makes it so.
    pub is_keyed: bool,
    /// Whether its upload may take so long that the time of its answer says nothing of the endpoint.
    pub uploads: bool,
}

pub(crate) struct Trip {
    route: Arc<Route>,
    endpoints: Arc<Endpoints>,
    /// The hash of the request's own budget key.
    budget_key: Option<u64>,
    traits: Traits,
    /// The service that may have applied it, and so knows that key.
    applied_by: Option<usize>,
    /// The service whose response is being resumed. Another's validators say nothing of that response.
    resumed_at: Option<usize>,
    /// The endpoints that cannot take it, each with the cause. One replica stands for all.
    pub unfit: Vec<(usize, String)>,
    /// Where the next attempt goes.
    pub next: usize,
    /// The number and the endpoint of each running attempt.
    running: Vec<(u32, usize, Visit)>,
}

impl Trip {
    /// Chooses the endpoint of a request's first attempt, if its route has any.
    pub(crate) fn new(
        route: &Arc<Route>,
        budget_key: Option<u64>,
        traits: Traits,
        unfit: Vec<(usize, String)>,
    ) -> Option<Self> {
        let mut trip = Self {
            endpoints: route.endpoints.clone()?,
            route: route.clone(),
            budget_key,
            traits,
            applied_by: None,
            resumed_at: None,
            unfit,
            next: 0,
            running: Vec::new(),
        };
        let harm = if traits.repeatable {
            Harm::Applied
        } else {
            Harm::None
        };
        let draw = (route.shared.random)();
        if trip.fits(0) {
            let first = (trip.pool()).choose_first(
                harm,
                |index| trip.fits(index),
                draw,
                route.now(),
                &trip.tell(),
            );
            trip.next = first;
        }
        Some(trip)
    }

    pub(crate) fn fits(&self, index: usize) -> bool {
        let service = |index| self.pool().service(index);
        self.unfit
            .iter()
            .all(|(other, _)| service(*other) != service(index))
    }

    /// Adds the endpoints that cannot take the request as the hook has edited it.
    pub(crate) fn note_unfit(&mut self, unfit: &[(usize, String)]) {
        let new: Vec<_> = unfit
            .iter()
            .filter(|(index, _)| self.fits(*index))
            .cloned()
            .collect();
        self.unfit.extend(new);
    }

    /// Where the next attempt goes.
    pub(crate) fn place(&self) -> Place {
        Place {
            destination: self.destination(self.next),
            endpoint: self.next,
        }
    }

    /// Chooses where a retry or a hedge goes.
    pub(super) fn choose(&mut self, machine: &mut Machine, now: Instant) {
        if let Some((index, look)) = self.best(machine, now) {
            self.next = index;
            machine.on_located(self.place(), !matches!(look, Look::Avoided { .. }));
        }
    }

    /// Moves a retry from an endpoint in trouble to one that is well, even if it has tried that one.
    pub(super) fn reconsider(&mut self, machine: &mut Machine, now: Instant) -> bool {
        let is_well = |index| self.pool().look(index, now, &self.tell()) == Look::Good;
        let is_open = |index| is_well(index) && machine.is_open(self.destination(index), now);
        let better = (!is_well(self.next)).then(|| self.best_of(is_open, machine, now));
        let Some((index, _)) = better.flatten() else {
            return false;
        };
        self.next = index;
        machine.on_located(self.place(), true);
        true
    }

    /// Notes that attempt `number` goes out now.
    pub(crate) fn begin(&mut self, number: u32, now: Instant) {
        let visit = self.pool().begin(self.next, !self.traits.uploads, now);
        self.running.reserve_exact(1);
        self.running.push((number, self.next, visit));
    }

    /// Keeps the later attempts with the service that gave the latest success.
    pub(crate) fn begin_resuming(&mut self) {
        self.resumed_at = Some(self.pool().service(self.next));
    }

    /// Marks the `result` of attempt `number` if it is a refusal that another endpoint may not repeat.
    pub(super) fn qualify(&self, number: u32, result: &mut Classified) {
        let at = self.running.iter().find(|(of, ..)| *of == number);
        let is_fallback = at.is_some_and(|(_, index, _)| self.pool().service(*index) > 0);
        // A fallback is not sent the caller's credentials, and a replica may lack a file.
        let wants_login = matches!(
            result.answer,
            Answer::Status(401 | 403) | Answer::Grpc(7 | 16)
        );
        if (result.verdict == Verdict::Permanent && result.is_response && self.traits.repeatable)
            && (self.resumed_at.is_some() || (is_fallback && wants_login))
        {
            result.elsewhere = Some(Verdict::Transient);
        }
    }

    /// Notes the result of attempt `number`. A success ends the others too.
    pub(super) fn end(&mut self, number: u32, result: &Classified, ending: &Ending, now: Instant) {
        let Some(at) = self.running.iter().position(|(of, ..)| *of == number) else {
            return;
        };
        let (_, index, visit) = self.running.remove(at);
        if result.elsewhere.unwrap_or(result.verdict) != Verdict::NotApplied {
            self.applied_by = Some(self.pool().service(index));
        }
        self.pool()
            .end(index, visit, self.sign(result, ending), now, &self.tell());
        if result.verdict == Verdict::Success {
            self.next = index;
            // An attempt that a later one at another endpoint has overtaken may never have ended.
            let (harm, hint, cools) = (Harm::Hangs, Duration::ZERO, false);
            self.drop_running(now, |of, at| {
                (of < number && at != index).then_some(Sign::Failed { harm, hint, cools })
            });
        }
    }

    /// Notes a first-try success of an attempt that `began` then, and gives its report.
    pub(super) fn succeed_at_once(
        &mut self,
        result: &Classified,
        began: Option<Instant>,
    ) -> Report {
        let now = self.route.now();
        self.end(1, result, &Ending::default(), now);
        let took = began.map(|began| now.saturating_duration_since(began));
        Report::first_try(result.answer, took).at(self.next, &self.endpoints.names)
    }

    /// Notes that the running attempts have been dropped.
    pub(crate) fn end_all(&mut self) {
        if !self.running.is_empty() {
            self.drop_running(self.route.now(), |_, _| None);
        }
    }

    fn drop_running(&mut self, now: Instant, sign: impl Fn(u32, usize) -> Option<Sign>) {
        for (number, index, visit) in std::mem::take(&mut self.running) {
            let sign = sign(number, index).unwrap_or(Sign::Dropped);
            self.pool().end(index, visit, sign, now, &self.tell());
        }
    }

    fn sign(&self, result: &Classified, ending: &Ending) -> Sign {
        let harm = match result.answer {
            Answer::Error(ErrorKind::Timeout) => Harm::Hangs,
            _ if result.elsewhere.unwrap_or(result.verdict) == Verdict::NotApplied => Harm::None,
            _ => Harm::Applied,
        };
        let (hint, cools) = (ending.hint, ending.cools);
        match result.answer {
            _ if result.cut_off && !self.route.has_time() => Sign::Dropped,
            // These are faults of the caller's own, or of one tenant.
            Answer::Error(ErrorKind::Request | ErrorKind::Overloaded) => Sign::Nothing,
            Answer::Status(429) if self.budget_key.is_some() => Sign::Nothing,
            // A request that fails again may be one that fails anywhere.
            _ if ending.failed > Some(1) && !cools => Sign::Nothing,
            _ if result.verdict == Verdict::Success => Sign::Succeeded,
            _ if result.healthy && !result.answer.blames_server() => Sign::Answered,
            _ => Sign::Failed { harm, hint, cools },
        }
    }

    fn best(&self, machine: &Machine, now: Instant) -> Option<(usize, Look)> {
        self.best_of(|_| true, machine, now)
    }

    fn best_of(
        &self,
        is_wanted: impl Fn(usize) -> bool,
        machine: &Machine,
        now: Instant,
    ) -> Option<(usize, Look)> {
        // Services share no key store, so a keyed request stays with the one that may have applied it.
        let running = self
            .running
            .first()
            .map(|(_, index, _)| self.pool().service(*index));
        let service = self.applied_by.or(running).filter(|_| self.traits.is_keyed);
        let service = self.resumed_at.or(service);
        // There may be more dead replicas than attempts, so the last of several goes to a fallback.
        let is_last_resort = machine.is_last_of_several();
        let objection = |index| {
            let may = service.is_none_or(|own| own == self.pool().service(index));
            let least = u64::from(is_last_resort && self.pool().service(index) == 0);
            (may && self.fits(index) && is_wanted(index))
                .then(|| machine.objection(self.destination(index), now).max(least))
        };
        (self.pool()).choose_next(objection, (self.route.shared.random)(), now, &self.tell())
    }

    fn destination(&self, index: usize) -> Destination {
        self.pool().destination(index).keyed(self.budget_key)
    }

    fn pool(&self) -> &Pool {
        &self.endpoints.pool
    }

    fn tell(&self) -> impl Fn(usize, bool) {
        |index, is_avoided| self.route.tell_of_endpoint(index, is_avoided)
    }
}

impl Drop for Trip {
    fn drop(&mut self) {
        self.end_all();
    }
}
