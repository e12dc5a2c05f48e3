//! What a route tells its destinations and its observers.

use std::time::Instant;

use super::route::Route;
use crate::destination::{Account, Ending, Key, Permit, Place, Witness};
use crate::report::{Answer, Attempt, Event, EventKind, Report, Scoped, Target};

impl Route {
    /// Counts an attempt that has ended. `origin` gives its request's host and port, if it has a host.
    pub(super) fn record(
        &self,
        at: (Account, Place),
        (permit, ending): (Permit, Ending),
        origin: &dyn Fn() -> Option<String>,
        now: Instant,
    ) {
        let of_destination = |name: &str, is_down| {
            let kind = [EventKind::DestinationUp, EventKind::DestinationDown][usize::from(is_down)];
            self.emit(Target::default(), kind(name));
        };
        let witness = Witness {
            name: &|| self.destination_name(at.1, origin),
            of_endpoint: &self.teller(),
            of_destination: &of_destination,
        };
        self.gate.record(at, permit, ending, now, witness);
    }

    /// What snapshots, events and pauses call the destination of `place`.
    pub(super) fn destination_name(
        &self,
        place: Place,
        origin: &dyn Fn() -> Option<String>,
    ) -> String {
        let fallback = place
            .index
            .filter(|_| place.service > 0)
            .and_then(|at| self.name_of(at.into()));
        (fallback.map(str::to_owned).or_else(origin)).unwrap_or_else(|| self.name.to_string())
    }

    /// The replicas that first attempts avoid, each with the time when that began.
    pub(crate) fn avoided_replicas(&self) -> Vec<(String, Instant)> {
        let avoided = self
            .gate
            .pool
            .iter()
            .flat_map(|pool| pool.avoided_replicas());
        let named = |(index, since)| Some((self.name_of(index)?.to_owned(), since));
        avoided.filter_map(named).collect()
    }

    #[inline(always)]
    pub(super) fn is_interested(&self) -> bool {
        self.interest.is_some_and(|interest| (interest.is_on)())
    }

    /// The report of a first-try success at this `endpoint`, which is timed if it `began` at a known moment.
    pub(super) fn first_try(
        &self,
        endpoint: Option<usize>,
        answer: Answer,
        began: Option<Instant>,
    ) -> Report {
        let duration = began.map(|at| self.now().saturating_duration_since(at));
        let report = Report::first_try(answer, duration);
        match endpoint.zip(self.names.as_ref()) {
            Some((index, names)) => report.at(index, names),
            None => report,
        }
    }

    /// Gives the report of a first-try success to the observers, and to `out`.
    pub(super) fn tell_first_try(
        &self,
        endpoint: Option<usize>,
        answer: Answer,
        began: Option<Instant>,
        out: Option<&mut Option<Report>>,
    ) {
        let began = began.filter(|_| out.is_some() || self.interest.is_some_and(|i| i.is_timed));
        let report = self.first_try(endpoint, answer, began);
        for attempt in report.history().iter().filter(|_| self.is_interested()) {
            attempt
                .duration
                .inspect(|latency| self.record_latency(*latency));
            self.emit(Target::default(), EventKind::AttemptEnded(attempt));
            self.emit(Target::default(), EventKind::Finished(&report));
        }
        out.map(|out| out.insert(report));
    }

    /// Tells the observers that the endpoint with some index is now down, or no longer is.
    pub(super) fn teller(&self) -> impl Fn(usize, bool) {
        |index, is_down| {
            let kind = if is_down {
                EventKind::EndpointAvoided
            } else {
                EventKind::EndpointBack
            };
            self.name_of(index)
                .map(|name| self.emit(Target::default(), kind(name)));
        }
    }

    /// Tells the observers that the endpoint with this index cannot take some requests.
    pub(crate) fn tell_skipped(&self, index: usize, cause: &str) {
        (self.name_of(index)).map(|endpoint| {
            self.emit(
                Target::default(),
                EventKind::EndpointSkipped { endpoint, cause },
            )
        });
    }

    /// Holds it against the endpoint of `attempt`, if it has one, that its body broke or stalled.
    pub(crate) fn note_break(&self, attempt: Option<&Attempt>, origin: Key) {
        let index = attempt.and_then(Attempt::endpoint_index);
        if let (Some(pool), Some(index), true) = (&self.gate.pool, index, self.has_time()) {
            pool.note_break(index, origin);
        }
    }

    fn name_of(&self, index: usize) -> Option<&str> {
        Some(self.names.as_ref()?.get(index)?)
    }

    /// Tells the observers. Returns the scope that one of them wants an attempt to run in.
    pub(crate) fn emit(&self, target: Target<'_>, kind: EventKind<'_>) -> Option<Scoped> {
        let event = Event {
            route: &self.name,
            kind,
            target,
            endpoints: self.names.as_ref(),
        };
        let scopes = self.observers.iter().map(|o| o.observe(&event));
        scopes.fold(None, Option::or)
    }
}
