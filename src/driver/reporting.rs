//! What a route tells its budget, its endpoints and its observers outside the loop.

use std::time::Instant;

use super::route::Route;
use crate::destination::{Destination, Ending, Permit};
use crate::report::{Answer, Attempt, EndpointNames, Event, EventKind, Report, Scoped, Target};

impl Route {
    /// Credits the budget for a first-try success, and tells any observer. `report` receives the
    /// report, if the caller wants it.
    #[inline(always)]
    pub(super) fn succeed_at_once(
        &self,
        destination: Destination,
        answer: Answer,
        began: Option<Instant>,
        report: Option<&mut Option<Report>>,
    ) {
        self.credit(destination, began);
        if report.is_some() || self.is_interested() {
            self.report_first_try(answer, began, report);
        }
    }

    #[inline(always)]
    pub(super) fn credit(&self, destination: Destination, began: Option<Instant>) {
        if !self.ledger.try_count_answer(destination) {
            let ending = Ending {
                healthy: true,
                began,
                ..Ending::default()
            };
            (self.ledger).record(destination, Permit::default(), ending, self.now());
        }
    }

    #[inline(always)]
    fn is_interested(&self) -> bool {
        self.interest.is_some_and(|interest| (interest.is_on)())
    }

    fn report_first_try(
        &self,
        answer: Answer,
        began: Option<Instant>,
        out: Option<&mut Option<Report>>,
    ) {
        let began = began.filter(|_| out.is_some() || self.interest.is_some_and(|i| i.is_timed));
        let duration = began.map(|at| self.now().saturating_duration_since(at));
        self.tell_first_try(&Report::first_try(answer, duration), out);
    }

    /// Gives the `report` of a first-try success to the observers, and to `out`.
    pub(super) fn tell_first_try(&self, report: &Report, out: Option<&mut Option<Report>>) {
        for attempt in report.history().iter().filter(|_| self.is_interested()) {
            attempt
                .duration
                .inspect(|latency| self.record_latency(*latency));
            self.emit(Target::default(), EventKind::AttemptEnded(attempt));
            self.emit(Target::default(), EventKind::Finished(report));
        }
        out.map(|out| out.insert(report.clone()));
    }

    /// Tells the observers that the endpoint with this index is now avoided, or no longer is.
    pub(super) fn tell_of_endpoint(&self, index: usize, is_avoided: bool) {
        if let Some(name) = self.endpoint_names().and_then(|names| names.get(index)) {
            let kind = if is_avoided {
                EventKind::EndpointAvoided(name)
            } else {
                EventKind::EndpointBack(name)
            };
            self.emit(Target::default(), kind);
        }
    }

    /// Tells the observers that the endpoint with this index cannot take some requests.
    pub(crate) fn tell_skipped(&self, index: usize, cause: &str) {
        if let Some(endpoint) = self.endpoint_names().and_then(|names| names.get(index)) {
            self.emit(
                Target::default(),
                EventKind::EndpointSkipped { endpoint, cause },
            );
        }
    }

    /// Holds it against the endpoint of `attempt`, if it has one, that its body broke or stalled.
    pub(crate) fn note_break(&self, attempt: Option<&Attempt>) {
        let index = attempt.and_then(Attempt::endpoint_index);
        if let (Some(endpoints), Some(index), true) = (&self.endpoints, index, self.has_time()) {
            let tell = |index, is_avoided| self.tell_of_endpoint(index, is_avoided);
            endpoints.pool.note_break(index, self.now(), &tell);
        }
    }

    pub(super) fn endpoint_names(&self) -> Option<&EndpointNames> {
        Some(&self.endpoints.as_ref()?.names)
    }

    /// Tells the observers. Returns the scope that one of them wants an attempt to run in.
    pub(crate) fn emit(&self, target: Target<'_>, kind: EventKind<'_>) -> Option<Scoped> {
        let route = &self.name;
        let event = Event {
            route,
            kind,
            target,
            endpoints: self.endpoint_names(),
        };
        let scopes = self.observers.iter().map(|o| o.observe(&event));
        scopes.fold(None, Option::or)
    }
}
