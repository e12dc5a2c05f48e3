use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::latency::Latency;
use crate::destination::{
    Admission, Ask, Destination, Ending, Ledger, Permit, Pool, Standings, Table,
};
use crate::policy::{Hedge, Policy, Settings};
use crate::report::{
    Answer, Attempt, EndpointNames, Event, EventKind, Interest, Observer, Report, Scoped, Target,
};
use crate::sync::{Mutex, lock};
use crate::time::{Clock, Random};

/// What all the routes and clones of one layer share.
#[derive(Clone)]
pub(crate) struct Shared {
    pub clock: Arc<dyn Clock>,
    pub random: Arc<Random>,
    destinations: Arc<Table>,
    pub standings: Arc<Standings>,
}

impl Shared {
    /// The most destinations in trouble that a layer remembers.
    const DESTINATIONS: usize = 8192;

    pub(crate) fn new(clock: impl Clock, random: Arc<Random>) -> Self {
        Self {
            clock: Arc::new(clock),
            random,
            destinations: Arc::new(Table::new(Self::DESTINATIONS)),
            standings: Arc::default(),
        }
    }
}

/// The endpoints of a route.
pub(crate) struct Endpoints {
    pub pool: Pool,
    pub names: EndpointNames,
}

/// A policy in a layer, with everything else that the driver needs.
pub(crate) struct Route {
    name: Arc<str>,
    pub policy: Policy,
    pub shared: Shared,
    pub ledger: Ledger,
    pub endpoints: Option<Arc<Endpoints>>,
    /// The hard limit of the one request that this route was made for.
    pub until: Option<Instant>,
    /// Whether a cooldown or that limit may keep a first attempt from going out.
    holds_back: bool,
    observers: Arc<[Arc<dyn Observer>]>,
    latency: Option<Arc<Latency>>,
    /// The latencies at the percentiles that requests have asked for in policies of their own.
    override_latencies: Mutex<Vec<(f64, Arc<Latency>)>>,
    /// The most that anything here wants to know of a first-try success.
    interest: Option<Interest>,
    /// Whether a request may have to be sent later or again, and so must be kept.
    pub resends: bool,
    /// Whether a timeout, a stall or a hedge may interrupt a first attempt.
    pub interrupts: bool,
    /// Whether anything depends on when the first attempt began.
    pub(super) is_timed: bool,
}

impl Route {
    pub(crate) fn new(
        name: Arc<str>,
        policy: Policy,
        shared: Shared,
        observers: Arc<[Arc<dyn Observer>]>,
    ) -> Self {
        let settings = policy.settings();
        let interrupts = settings.times_out() || settings.hedge.is_some();
        let latency = percentile(&policy).map(|percentile| Arc::new(Latency::new(percentile)));
        let interests = observers.iter().map(|observer| observer.interest());
        let interests = interests.chain(latency.as_ref().map(|_| Interest::TIMED));
        Self {
            ledger: Ledger::new(&shared.destinations, settings.budget, settings.cooldown),
            interest: interests.reduce(Interest::and),
            is_timed: interrupts || settings.cooldown || settings.deadline.is_some(),
            override_latencies: Mutex::default(),
            resends: settings.max_attempts > 1 || settings.cooldown,
            endpoints: None,
            until: None,
            holds_back: settings.cooldown,
            interrupts,
            latency,
            name,
            policy,
            shared,
            observers,
        }
    }

    /// This route under another policy or a hard limit, for one request.
    pub(crate) fn overridden(&self, policy: Policy, until: Option<Instant>) -> Self {
        let (name, shared) = (self.name.clone(), self.shared.clone());
        let mut route = Self::new(name, policy, shared, self.observers.clone());
        route.endpoints.clone_from(&self.endpoints);
        if until.is_some() {
            (route.until, route.holds_back) = (until, true);
            (route.interrupts, route.is_timed) = (true, true);
        }
        match (percentile(&route.policy), &mut route.latency) {
            (wanted, latency) if wanted == percentile(&self.policy) => {
                latency.clone_from(&self.latency)
            }
            (Some(wanted), Some(latency)) => {
                let mut known = lock(&self.override_latencies);
                match known.iter().find(|(percentile, _)| *percentile == wanted) {
                    Some((_, known)) => *latency = known.clone(),
                    None => known.push((wanted, latency.clone())),
                }
            }
            _ => {}
        }
        route
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        self.policy.settings()
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.shared.clock.now()
    }

    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        !self.observers.is_empty()
    }

    /// Whether a first attempt may go out now.
    #[inline]
    pub(crate) fn admits_first(&self, to: Destination) -> bool {
        !self.holds_back || self.asks_for_first(to)
    }

    fn asks_for_first(&self, to: Destination) -> bool {
        let ask =
            |permit: &mut _| (self.ledger).admit(to, Ask::First, permit, Waker::noop(), self.now());
        self.has_time()
            && (!self.ledger.cooldown || ask(&mut Permit::default()) == Admission::Granted)
    }

    /// Whether the hard limit, if there is one, is still to come.
    pub(crate) fn has_time(&self) -> bool {
        self.until.is_none_or(|until| self.now() < until)
    }

    /// How long after an attempt its hedge starts, if the route hedges and the request `may` be.
    pub(super) fn hedge_after(&self, may: impl FnOnce() -> bool) -> Option<Duration> {
        let delay = match self.policy.settings().hedge? {
            Hedge::After(delay) => delay,
            Hedge::Percentile(_) => self.latency.as_ref()?.get()?,
        };
        may().then_some(delay)
    }

    /// Notes a success that came `latency` after its round began. Timing a winning hedge by itself
    /// would hide the slow attempts, and pull the percentile down.
    pub(super) fn record_latency(&self, latency: Duration) {
        self.latency.as_ref().inspect(|known| known.record(latency));
    }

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

fn percentile(policy: &Policy) -> Option<f64> {
    match policy.settings().hedge? {
        Hedge::Percentile(percentile) => Some(percentile),
        Hedge::After(_) => None,
    }
}
