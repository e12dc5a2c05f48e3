//! Counters through the `metrics` facade. Every label comes from a bounded set.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use metrics::{Key, Label, Level, Metadata, SharedString, counter, gauge, histogram};

use crate::report::{
    Event, EventKind, Interest, Observer, Report, Role, Scoped, StopReason, Verdict,
};
use crate::sync::lock;

const ATTEMPTS: &str = "tower_reprise.attempts";
const RETRIES: &str = "tower_reprise.retries";
const STOPS: &str = "tower_reprise.stops";
const WAIT: &str = "tower_reprise.wait_seconds";
const WAITERS: &str = "tower_reprise.waiters";
const RESUMES: &str = "tower_reprise.resumes";
const BODY_FAILURES: &str = "tower_reprise.body_failures";
const ENDPOINT_ATTEMPTS: &str = "tower_reprise.endpoint_attempts";
const ENDPOINT_CHANGES: &str = "tower_reprise.endpoint_changes";
const DOWN: &str = "tower_reprise.destinations_down";
const DESTINATION_CHANGES: &str = "tower_reprise.destination_changes";
const HEDGES_STARTED: &str = "tower_reprise.hedges_started";
const HEDGES_WON: &str = "tower_reprise.hedges_won";

/// Requests and DNS choose the names of hosts, so only the first ones that a process meets become labels.
struct HostLabels(Mutex<BTreeSet<Arc<str>>>);

static ENDPOINTS: HostLabels = HostLabels(Mutex::new(BTreeSet::new()));
static DESTINATIONS: HostLabels = HostLabels(Mutex::new(BTreeSet::new()));

impl HostLabels {
    const MOST: usize = 1000;

    fn label(&self, name: &str) -> SharedString {
        let mut known = lock(&self.0);
        if known.len() < Self::MOST && !known.contains(name) {
            known.insert(name.into());
        }
        known
            .get(name)
            .map_or("other".into(), |name| name.clone().into())
    }
}

pub(crate) struct Metrics {
    route: SharedString,
    /// The keys of a success, made beforehand so that counting one allocates nothing. Handles are
    /// not kept, because the recorder may be installed later, or be local to a thread.
    attempts: Key,
    successes: Key,
}

impl Metrics {
    pub(crate) fn new(route: &Arc<str>) -> Self {
        let route = SharedString::from(route.clone());
        let by_route = Label::new("route", route.clone());
        let succeeded = Label::new("reason", StopReason::Succeeded.as_str());
        Self {
            attempts: Key::from_parts(ATTEMPTS, vec![by_route.clone()]),
            successes: Key::from_parts(STOPS, vec![by_route, succeeded]),
            route,
        }
    }

    /// Counts `event` by its endpoint and one more label, if it has an endpoint.
    fn count_at(
        &self,
        event: &Event<'_>,
        name: &'static str,
        label: &'static str,
        value: &'static str,
    ) {
        if let Some(endpoint) = event.endpoint().map(|name| ENDPOINTS.label(name)) {
            counter!(name, "route" => self.route.clone(), "endpoint" => endpoint, label => value)
                .increment(1);
        }
    }

    fn finished(&self, report: &Report) {
        let route = || self.route.clone();
        match report.stop_reason() {
            StopReason::Succeeded => {
                increment(&self.successes);
                if report.decisive().is_some_and(|won| won.role == Role::Hedge) {
                    counter!(HEDGES_WON, "route" => route()).increment(1);
                }
            }
            reason => counter!(STOPS, "route" => route(), "reason" => reason.as_str()).increment(1),
        }
        if !report.total_wait().is_zero() {
            histogram!(WAIT, "route" => route()).record(report.total_wait());
        }
    }
}

impl Observer for Metrics {
    fn interest(&self) -> Interest {
        Interest::always(false)
    }

    fn observe(&self, event: &Event<'_>) -> Option<Scoped> {
        let route = || self.route.clone();
        match event.kind {
            EventKind::AttemptEnded(attempt) => {
                increment(&self.attempts);
                let verdict = attempt.verdict.map_or("dropped", Verdict::as_str);
                self.count_at(event, ENDPOINT_ATTEMPTS, "verdict", verdict);
            }
            EventKind::EndpointAvoided(_) => {
                self.count_at(event, ENDPOINT_CHANGES, "state", "avoided")
            }
            EventKind::EndpointBack(_) => self.count_at(event, ENDPOINT_CHANGES, "state", "back"),
            EventKind::DestinationDown(name) => count_change(name, "down", 1.0),
            EventKind::DestinationUp(name) => count_change(name, "up", -1.0),
            EventKind::Finished(report) => self.finished(report),
            EventKind::Resent { attempt, .. } if attempt.role == Role::Hedge => {
                counter!(HEDGES_STARTED, "route" => route()).increment(1);
            }
            EventKind::Resent { cause, .. } => {
                counter!(RETRIES, "route" => route(), "cause" => cause.to_string()).increment(1);
            }
            EventKind::Queued => gauge!(WAITERS, "route" => route()).increment(1),
            EventKind::Dequeued => gauge!(WAITERS, "route" => route()).decrement(1),
            EventKind::Cancelled => {
                counter!(STOPS, "route" => route(), "reason" => "cancelled").increment(1);
            }
            EventKind::Resumed { .. } => counter!(RESUMES, "route" => route()).increment(1),
            EventKind::BodyFailed(report) => {
                let reason = report.stop_reason().as_str();
                counter!(BODY_FAILURES, "route" => route(), "reason" => reason).increment(1);
            }
            EventKind::Retrying { .. } | EventKind::EndpointSkipped { .. } => {}
        }
        None
    }
}

fn increment(key: &Key) {
    static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, None);
    metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(1);
}

/// Routes share their destinations, so these have no route's label.
fn count_change(name: &str, state: &'static str, step: f64) {
    let name = DESTINATIONS.label(name);
    gauge!(DOWN, "destination" => name.clone()).increment(step);
    counter!(DESTINATION_CHANGES, "destination" => name, "state" => state).increment(1);
}
