use std::sync::Arc;
use std::time::{Duration, Instant};

use super::latency::Latency;
use super::pause::Pauses;
use crate::destination::{Destinations, Gate, KnownEndpoints, Pool};
use crate::policy::{Hedge, Policy, Settings};
use crate::report::{EndpointNames, Interest, Observer};
use crate::sync::{Mutex, lock};
use crate::time::{Clock, Random};

/// What all the routes and clones of one layer share.
#[derive(Clone)]
pub(crate) struct Shared {
    pub clock: Arc<dyn Clock>,
    pub random: Arc<Random>,
    pub destinations: Arc<Destinations>,
    pub pauses: Arc<Pauses>,
    pub endpoints: Arc<KnownEndpoints>,
}

impl Shared {
    /// The most destinations in trouble that a layer remembers.
    const DESTINATIONS: usize = 8192;

    pub(crate) fn new(clock: impl Clock, random: Arc<Random>, pauses: Arc<Pauses>) -> Self {
        let clock: Arc<dyn Clock> = Arc::new(clock);
        let destinations = Arc::new(Destinations::new(Self::DESTINATIONS, clock.clone()));
        Self {
            clock,
            random,
            destinations,
            pauses,
            endpoints: Arc::default(),
        }
    }
}

/// A policy in a layer, with everything else that the driver needs.
pub(crate) struct Route {
    pub(super) name: Arc<str>,
    pub policy: Policy,
    pub shared: Shared,
    pub(super) gate: Gate,
    /// The names of its endpoints, if it has any.
    pub(super) names: Option<EndpointNames>,
    /// The hard limit of the one request that this route was made for.
    pub until: Option<Instant>,
    pub(super) observers: Arc<[Arc<dyn Observer>]>,
    latency: Option<Arc<Latency>>,
    /// The latencies at the percentiles that requests have asked for in policies of their own.
    override_latencies: Mutex<Vec<(f64, Arc<Latency>)>>,
    /// The most that anything here wants to know of a first-try success.
    pub(super) interest: Option<Interest>,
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
        let mut gate = Gate::new(&shared.destinations, settings.budget, settings.cooldown);
        gate.fails_after = settings.fail_fast.then_some(settings.ride_out);
        Self {
            gate,
            interest: interests.reduce(Interest::and),
            is_timed: interrupts || settings.cooldown || settings.deadline.is_some(),
            override_latencies: Mutex::default(),
            resends: settings.max_attempts > 1 || settings.cooldown,
            names: None,
            until: None,
            interrupts,
            latency,
            name,
            policy,
            shared,
            observers,
        }
    }

    /// This route with endpoints, any of whose first attempts may be a probe that is hedged.
    pub(crate) fn with_endpoints(mut self, (pool, names): (Arc<Pool>, EndpointNames)) -> Self {
        (self.gate.pool, self.names) = (Some(pool), Some(names));
        (self.interrupts, self.is_timed) = (true, true);
        self
    }

    pub(crate) fn has_endpoints(&self) -> bool {
        self.names.is_some()
    }

    /// This route under another policy or a hard limit, for one request.
    pub(crate) fn overridden(&self, policy: Policy, until: Option<Instant>) -> Self {
        let (name, shared) = (self.name.clone(), self.shared.clone());
        let mut route = Self::new(name, policy, shared, self.observers.clone());
        if let Some(endpoints) = self.gate.pool.clone().zip(self.names.clone()) {
            route = route.with_endpoints(endpoints);
        }
        if until.is_some() {
            (route.until, route.interrupts, route.is_timed) = (until, true, true);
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
}

fn percentile(policy: &Policy) -> Option<f64> {
    match policy.settings().hedge? {
        Hedge::Percentile(percentile) => Some(percentile),
        Hedge::After(_) => None,
    }
}
