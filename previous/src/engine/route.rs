use std::sync::Arc;
use std::time::{Duration, Instant};

use super::latency::Latency;
use super::observe::Interest;
use super::{Answer, Event, EventKind, Observer, Report, Target};
use crate::budget::{Budget, Destination, Ledger, Variant};
use crate::clock::{Clock, Random, TokioClock, after};
use crate::schedule::Schedule;
use crate::sync::{Mutex, lock};

/// When to start a further attempt beside one that is slow.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Hedge {
    /// After this long.
    After(Duration),
    /// After this percentile (between 0 and 100) of the route's recent successes. Nothing is hedged
    /// until 32 of them have been seen.
    Percentile(f64),
}

/// The part of a policy that is the same for every protocol.
#[derive(Clone, Debug)]
pub struct Timing {
    pub schedule: Schedule,
    pub attempt_timeout: Option<Duration>,
    pub hedge: Option<Hedge>,
    pub budget: Option<Budget>,
    pub cooldown: bool,
}

impl Timing {
    /// Whether a request may have to be rebuilt, and so must be kept.
    #[inline]
    pub fn resends(&self) -> bool {
        self.schedule.max_attempts > 1 || self.cooldown
    }
}

/// What all the routes and clones of one layer share.
#[derive(Clone)]
pub struct Shared {
    pub clock: Arc<dyn Clock>,
    pub random: Random,
    pub ledger: Arc<Ledger>,
}

impl Shared {
    /// The most destinations in trouble that a layer remembers.
    const DESTINATIONS: usize = 8192;

    pub fn new(clock: Arc<dyn Clock>, random: Random) -> Self {
        let ledger = Arc::new(Ledger::new(Self::DESTINATIONS));
        Self {
            clock,
            random,
            ledger,
        }
    }
}

impl Default for Shared {
    fn default() -> Self {
        Self::new(Arc::new(TokioClock), Random::default())
    }
}

/// A policy bound to a layer: all that a request needs, behind one pointer.
pub struct Route<R> {
    pub name: Arc<str>,
    /// The bucket for requests that name no authority.
    pub destination: Destination,
    pub timing: Timing,
    pub rules: R,
    pub shared: Shared,
    observers: Arc<[Arc<dyn Observer>]>,
    latency: Option<Arc<Latency>>,
    /// The trackers of the percentiles that requests have brought in their own policies.
    borrowed: Mutex<Vec<(f64, Arc<Latency>)>>,
    variant: Variant,
    interest: Interest,
    /// Whether something may interrupt a first attempt.
    pub(super) has_alarm: bool,
    /// Whether anything depends on when the first attempt started.
    pub(super) is_timed: bool,
}

impl<R> Route<R> {
    pub fn new(
        name: Arc<str>,
        destination: Destination,
        timing: Timing,
        rules: R,
        shared: Shared,
        observers: Arc<[Arc<dyn Observer>]>,
    ) -> Self {
        let schedule = &timing.schedule;
        let timeout = timing.attempt_timeout.or(schedule.total_timeout);
        let has_alarm = timeout.is_some() || timing.hedge.is_some();
        let latency = match timing.hedge {
            Some(Hedge::Percentile(percentile)) => Some(Arc::new(Latency::new(percentile))),
            _ => None,
        };
        let interests = observers.iter().map(|observer| observer.interest());
        let interest = interests
            .chain(latency.as_ref().map(|_| Interest::Timed))
            .max();
        Self {
            latency,
            borrowed: Mutex::default(),
            variant: Variant::of(timing.budget.unwrap_or_default()),
            interest: interest.unwrap_or(Interest::WhenTracing),
            has_alarm,
            is_timed: has_alarm || timing.cooldown || schedule.deadline.is_some(),
            name,
            destination,
            timing,
            rules,
            shared,
            observers,
        }
    }

    /// This route under another policy, for one request.
    pub fn overridden(&self, timing: Timing, rules: R) -> Self {
        let same_hedge = timing.hedge == self.timing.hedge;
        let (name, shared) = (self.name.clone(), self.shared.clone());
        let observers = self.observers.clone();
        let mut route = Self::new(name, self.destination, timing, rules, shared, observers);
        if same_hedge {
            route.latency.clone_from(&self.latency);
        } else if let (Some(Hedge::Percentile(percentile)), Some(latency)) =
            (route.timing.hedge, &mut route.latency)
        {
            let mut borrowed = lock(&self.borrowed);
            match borrowed.iter().find(|(known, _)| *known == percentile) {
                Some((_, known)) => *latency = known.clone(),
                None => borrowed.push((percentile, latency.clone())),
            }
        }
        route
    }

    /// The bucket of `destination` under this route's budget.
    #[inline]
    pub(super) fn bucket(&self, destination: Destination) -> Destination {
        destination.under(self.variant)
    }

    #[inline]
    pub(super) fn now(&self) -> Instant {
        self.shared.clock.now()
    }

    /// When an attempt that started at `start` is cut off, and whether `total_timeout` does it.
    pub(super) fn cutoff(&self, first: Instant, start: Instant) -> Option<(Instant, bool)> {
        let total = self.timing.schedule.total_timeout;
        let total = total.map(|timeout| (after(first, timeout), true));
        let own = self.timing.attempt_timeout;
        let own = own.map(|timeout| (after(start, timeout), false));
        total.into_iter().chain(own).min_by_key(|(due, _)| *due)
    }

    /// When an attempt that started at `start` is hedged.
    pub(super) fn hedge_due(&self, start: Instant) -> Option<Instant> {
        let delay = match self.timing.hedge? {
            Hedge::After(delay) => delay,
            Hedge::Percentile(_) => self.latency.as_ref()?.get()?,
        };
        Some(after(start, delay))
    }

    /// Notes a success `latency` after the earliest attempt still running began. Timing a winning
    /// hedge by itself would hide the slow attempts, and pull the percentile down.
    pub(super) fn record_latency(&self, latency: Duration) {
        if let Some(tracker) = &self.latency {
            tracker.record(latency);
        }
    }

    /// Whether a first-try success is of interest to anything but its caller.
    #[inline]
    pub(super) fn watches_first_tries(&self) -> bool {
        #[cfg(feature = "tracing")]
        if tracing::level_filters::LevelFilter::current() == tracing::Level::TRACE {
            return true;
        }
        self.interest > Interest::WhenTracing
    }

    /// Tells the observers of a first-try success, and puts its report in `out`.
    pub(super) fn report_first_try(
        &self,
        answer: Answer,
        started: Option<Instant>,
        out: Option<&mut Option<Report>>,
    ) {
        let started = started.filter(|_| out.is_some() || self.interest != Interest::Counted);
        let duration = started.map(|at| self.now().saturating_duration_since(at));
        duration.inspect(|latency| self.record_latency(*latency));
        let report = Report::first_try(answer, duration);
        for attempt in report.history() {
            self.emit(None, EventKind::AttemptEnded(attempt));
        }
        self.emit(None, EventKind::Finished(&report));
        if let Some(out) = out {
            *out = Some(report);
        }
    }

    pub(super) fn observers(&self) -> &[Arc<dyn Observer>] {
        &self.observers
    }

    pub(super) fn event<'a>(&'a self, target: Target<'a>, kind: EventKind<'a>) -> Event<'a> {
        Event {
            route: &self.name,
            kind,
            target,
        }
    }

    pub(super) fn emit(&self, target: Target<'_>, kind: EventKind<'_>) {
        let event = self.event(target, kind);
        self.observers.iter().for_each(|o| o.observe(&event));
    }
}
