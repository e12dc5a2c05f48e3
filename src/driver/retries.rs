//! What a request holds once it needs more than its first attempt.

use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::exchange::{Exchange, Received};
use super::nesting::{Inside, Retrying};
use super::route::Route;
use crate::destination::{Account, Ending, Permit, Place, Sign};
use crate::machine::{Classified, Machine};
use crate::report::{BoxError, EventKind, Report, Scoped, StopReason, Target};
use crate::time::{Sleep, Timer};

/// `F` is the future of an attempt, and `T` is a response.
pub(super) struct Retries<F, T> {
    pub route: Arc<Route>,
    pub account: Account,
    pub machine: Machine,
    pub running: Vec<Running<F, T>>,
    /// What the caller gets if nothing better follows. `None` after a timeout.
    pub kept: Option<Result<T, BoxError>>,
    /// What the next attempt holds of its destination's budget.
    pub permit: Permit,
    pub timer: Timer,
    /// Ends the time that failed attempts get to finish with their connections.
    pub drain_timer: Option<Box<Sleep>>,
    pub retrying: Option<Retrying>,
    pause_key: Option<NonZeroU32>,
    /// Whether observers have been told that the request is queued, and that it has finished.
    told_queued: bool,
    pub told_finished: bool,
}

/// An attempt that has been sent and has no verdict yet.
pub(super) struct Running<F, T> {
    pub number: u32,
    pub stage: Stage<F, T>,
    pub inside: Inside,
    pub permit: Permit,
    pub scope: Option<Scoped>,
}

pub(super) enum Stage<F, T> {
    /// Its future is the one that is pinned inside the `ResponseFuture`.
    First,
    Sent(Pin<Box<F>>),
    Received(Received<T>),
}

impl<F, T> Running<F, T> {
    /// A hedge would make an inner layer start its retries over, or go against a hint in a head.
    pub(super) fn rules_out_hedge(&self, route: &Route) -> bool {
        let has_hint = |head: &Classified| head.refused || !head.hint.is_zero();
        (self.inside.is_retrying() && route.settings().inner_layer_decides)
            || matches!(&self.stage, Stage::Received(r) if has_hint(&r.classified))
    }
}

impl<F, T> Retries<F, T> {
    pub(super) fn new<Res, E>(
        exchange: &impl Exchange<Res, E>,
        (account, place): (Account, Place),
        began: Instant,
    ) -> Box<Self> {
        let route = exchange.route();
        let mut own = Box::new(Self {
            route: route.clone(),
            account,
            machine: Machine::new(route.policy.clone(), place, &exchange.facts(), began),
            running: Vec::new(),
            kept: None,
            permit: Permit::default(),
            timer: Timer::default(),
            drain_timer: None,
            retrying: None,
            pause_key: None,
            told_queued: false,
            told_finished: false,
        });
        own.rule_out(exchange.unfit());
        own
    }

    /// Keeps the request from the services of the endpoints that are `unfit`.
    pub(super) fn rule_out(&mut self, unfit: &[(usize, String)]) {
        for (pool, (index, _)) in self.route.gate.pool.iter().cycle().zip(unfit) {
            self.machine
                .rule_out(pool.place(*index).service, StopReason::Unsendable);
        }
    }

    /// Has the machine choose the next attempt's endpoint, and gives that attempt's destination.
    pub(super) fn choose<Res, E>(
        &mut self,
        exchange: &mut impl Exchange<Res, E>,
        now: Instant,
    ) -> (Account, Place) {
        if let Some(change) = exchange.follow(&|index| self.machine.has_tried(index)) {
            self.route = exchange.route().clone();
            self.rule_out(exchange.unfit());
            self.machine.on_changed();
            let first_service = Place {
                service: 0,
                ..self.machine.place()
            };
            (self.route.gate).note_change((self.account, first_service), change, now);
        }
        if let (Some(pool), Some(_)) = (&self.route.gate.pool, self.machine.place().index) {
            let (draw, tell) = ((self.route.shared.random)(), self.route.teller());
            (self.machine).choose(
                now,
                &exchange.facts(),
                pool.candidates(self.account.origin, draw, now, &tell),
            );
        }
        (self.account, self.machine.place())
    }

    /// Has a pause wake the request.
    pub(super) fn watch_pauses(&mut self, waker: &Waker) {
        (self.route.shared.pauses).watch(&mut self.pause_key, waker);
    }

    /// Whether retries are paused at `place`. The default place stands for the whole request.
    pub(super) fn is_paused<Res, E>(&self, exchange: &impl Exchange<Res, E>, place: Place) -> bool {
        let name = || self.route.destination_name(place, &|| exchange.origin());
        self.route.shared.pauses.holds(name)
    }

    /// Makes the next attempt a running one.
    pub(super) fn begin(&mut self, stage: Stage<F, T>, inside: Inside, scope: Option<Scoped>) {
        self.running.reserve_exact(1);
        self.running.push(Running {
            number: self.machine.next_number(),
            stage,
            inside,
            permit: std::mem::take(&mut self.permit),
            scope,
        });
    }

    /// Drops the next attempt and the running ones.
    pub(super) fn drop_attempts(&mut self, target: Target<'_>) {
        self.permit = Permit::default();
        self.tell_queued(false, target);
        for running in std::mem::take(&mut self.running) {
            let (now, at) = (
                self.route.now(),
                (self.account, self.machine.place_of(running.number)),
            );
            if self.machine.on_dropped(now, running.number) {
                let ended = (running.permit, Ending::new(Sign::Overtaken, None));
                self.route.record(at, ended, &|| None, now);
            }
            self.tell_ended(running.number, running.scope, target);
        }
    }

    /// The report of a request that has stopped for this `reason`.
    pub(super) fn report(&self, reason: StopReason) -> Report {
        let mut report = self.machine.report(reason);
        report.endpoints = self.route.names.clone();
        report
    }

    pub(super) fn tell_queued(&mut self, queued: bool, target: Target<'_>) {
        if std::mem::replace(&mut self.told_queued, queued) != queued {
            let kind = [EventKind::Dequeued, EventKind::Queued][usize::from(queued)];
            self.route.emit(target, kind);
        }
    }

    pub(super) fn tell_ended(&self, number: u32, scope: Option<Scoped>, target: Target<'_>) {
        if let Some(attempt) = self.machine.attempt(number) {
            scope.inspect(|scope| scope.end(attempt));
            self.route.emit(target, EventKind::AttemptEnded(attempt));
        }
    }
}

impl<F, T> Drop for Retries<F, T> {
    fn drop(&mut self) {
        self.pause_key
            .inspect(|key| self.route.shared.pauses.unwatch(*key));
        self.drop_attempts(Target::default());
        if !self.told_finished {
            self.route.emit(Target::default(), EventKind::Cancelled);
        }
    }
}
