//! A request that needs more than its first attempt: what its attempts come to.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::flight::{Flight, Landing, Stage};
use super::launch::{Hold, Next};
use super::nesting::{Inside, Retrying};
use super::{Answer, Attempt, BoxError, Call, Error, ErrorKind, EventKind, Exchange, Glance, Halt};
use super::{Judgement, Reply, Report, Role, Route, Target, Transport, causes, nesting};
use crate::budget::Destination;
use crate::clock::{Sleep, Timer, after};
use crate::schedule::{Decision, Limit, Progress, StopReason, Verdict};

/// Attempts fly in rounds: one attempt and its hedges. A success ends the request. Failures are
/// weighed against each other until the round is over, and then the schedule decides.
pub struct Run<F, X: Exchange> {
    pub(super) route: Arc<Route<X::Rules>>,
    pub(super) destination: Destination,
    pub(super) started: Instant,
    pub(super) limit: Option<Limit>,
    pub(super) history: Vec<Attempt>,
    pub(super) flights: Vec<Flight<F, X::Held>>,
    /// The result that the caller gets if nothing better follows.
    pub(super) best: Option<Best<X::Held>>,
    /// What the round's failures said against a retry.
    pub(super) veto: Option<StopReason>,
    /// Boxed, because few servers give hints and a request may back off for long.
    pub(super) hints: Option<Box<Hints>>,
    pub(super) next: Next<X>,
    pub(super) timer: Timer,
    pub(super) hold: Hold,
    pub(super) retrying: Option<Retrying>,
    /// Whether the last attempt to end failed on a connection that the next may get too.
    failed_on_connection: bool,
    /// Whether the first attempt's start is known.
    timed: bool,
    finished: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Hints {
    /// The earliest retry that the round's hints allow.
    pub not_before: Option<Instant>,
    last: Option<Duration>,
    /// The wait before the first attempt.
    pub cooldown: Duration,
    /// Where the hook has sent the request. Its budget stays where it began.
    pub moved_to: Option<Destination>,
}

pub(super) struct Best<H> {
    pub number: u32,
    pub reply: Reply<H>,
    judgement: Judgement,
    /// Ends the reading of its body.
    pub drain_limit: Option<Sleep>,
}

impl<F, X: Exchange> Run<F, X> {
    pub(super) fn new(call: &Call<X>, started: Option<Instant>) -> Box<Self> {
        let schedule = &call.route.timing.schedule;
        Box::new(Self {
            route: call.route.clone(),
            destination: call.destination,
            started: started.unwrap_or_else(|| call.route.now()),
            limit: schedule.limit(call.exchange.deadline(schedule.deadline)),
            history: Vec::new(),
            flights: Vec::new(),
            best: None,
            veto: None,
            hints: None,
            next: Next::Nothing,
            timer: Timer::default(),
            hold: Hold::Nothing,
            retrying: None,
            failed_on_connection: false,
            timed: started.is_some(),
            finished: false,
        })
    }

    /// Takes over a first attempt, running or ended.
    #[cold]
    #[inline(never)]
    pub(super) fn adopt(
        call: &Call<X>,
        stage: Stage<F, X::Held>,
        started: Option<Instant>,
        inside: Inside,
    ) -> Box<Self> {
        let mut run = Self::new(call, started);
        run.history = vec![Attempt::begun(1, Role::First)];
        run.flights = vec![Flight {
            inside,
            ..Flight::new(1, run.started, stage)
        }];
        run.plan_hedge(&call.exchange, run.started);
        run
    }

    /// Ready when no further attempt will be made, with the reason.
    #[inline(never)]
    pub(super) fn poll<T, E>(
        &mut self,
        mut first: Pin<&mut Option<F>>,
        transport: &mut Option<T>,
        exchange: &mut X,
        cx: &mut Context<'_>,
    ) -> Poll<Halt>
    where
        T: Transport<X::Request, Future = F, Error = E>,
        F: Future<Output = Result<X::Response, E>>,
        X: Glance<E>,
        E: Into<BoxError>,
    {
        loop {
            let mut index = 0;
            while let Some(flight) = self.flights.get_mut(index) {
                let polled = flight.poll(first.as_mut(), exchange, &self.route, self.started, cx);
                let Poll::Ready(landing) = polled else {
                    index += 1;
                    continue;
                };
                let now = self.route.now();
                if self.land(index, landing, exchange, now) == Verdict::Success {
                    return Poll::Ready(StopReason::Succeeded.into());
                }
                if self.flights.is_empty() || !self.is_worth_hedging() {
                    self.call_off(transport, exchange);
                }
                if self.flights.is_empty()
                    && let Err(reason) = self.decide(exchange, now)
                {
                    return Poll::Ready(reason.into());
                }
            }
            match std::task::ready!(self.poll_launch(transport, exchange, cx)) {
                Ok(()) => {}
                Err(halt) if self.flights.is_empty() => return Poll::Ready(halt),
                // Only a hedge is off; what is in flight goes on.
                Err(halt) => {
                    self.call_off(transport, exchange);
                    if halt.reason == StopReason::NotReady {
                        *transport = None;
                    }
                }
            }
        }
    }

    /// Books the end of the flight at `index`, and keeps its result if it is the best so far.
    fn land(
        &mut self,
        index: usize,
        landing: Landing<X::Held>,
        exchange: &mut X,
        now: Instant,
    ) -> Verdict {
        let Landing {
            reply,
            mut judgement,
            mut veto,
        } = landing;
        if judgement.verdict == Verdict::Success {
            let earliest = self.flights.first().map_or(now, |flight| flight.started);
            (self.route).record_latency(now.saturating_duration_since(earliest));
        }
        let flight = self.flights.remove(index);
        if judgement.healthy {
            let ledger = &self.route.shared.ledger;
            if flight.refundable || ledger.may_track(self.bucket()) {
                ledger.credit(self.bucket(), flight.refundable, now);
            }
        }
        if judgement.verdict != Verdict::Success {
            exchange.failed(flight.number, judgement.verdict);
            self.check_connection(exchange, flight.number, judgement, veto, now);
            if flight.inside.gave_up() || inner_report::<X>(&reply).is_some_and(Report::is_final) {
                veto = Some(StopReason::InnerLayer);
            } else if exchange.obstacle() == Some(StopReason::BodyFailed) {
                veto = Some(StopReason::BodyFailed);
                judgement.verdict = Verdict::Permanent;
                if let Answer::Error(kind) = &mut judgement.answer {
                    *kind = ErrorKind::Request;
                }
            }
            self.veto = self.veto.or(veto);
            if let Reply::Response(held) = &reply {
                self.heed(exchange, held, now);
            }
        }
        self.end(&flight, Some(judgement), exchange.target(), now);
        let best = Best {
            number: flight.number,
            reply,
            judgement,
            drain_limit: None,
        };
        if self.best.as_ref().is_none_or(|b| b.rank() <= best.rank()) {
            self.best = Some(best);
        }
        judgement.verdict
    }

    /// Retires a connection that has gone silent, or that fails twice in a row.
    fn check_connection(
        &mut self,
        exchange: &X,
        number: u32,
        judgement: Judgement,
        veto: Option<StopReason>,
        now: Instant,
    ) {
        let failed = judgement.verdict.is_transient()
            && match judgement.answer {
                // These are about the caller, and would be the same on any connection.
                Answer::Status(401 | 409 | 429) => false,
                Answer::Error(kind) => kind == ErrorKind::Refused || !kind.is_unsent(),
                _ => true,
            };
        let again = std::mem::replace(&mut self.failed_on_connection, failed) && failed;
        // A connection cannot time out more often than once in each timeout.
        let silent = judgement.answer == Answer::Error(ErrorKind::Timeout)
            && veto != Some(StopReason::TotalTimeout);
        let ledger = &self.route.shared.ledger;
        exchange.retire_connection(number, || {
            silent || (again && ledger.may_retire(self.host(), now))
        });
    }

    /// Takes in what a failed response says about trying again.
    fn heed(&mut self, exchange: &X, held: &X::Held, now: Instant) {
        let route = &*self.route;
        let advice = exchange.advice(held, route.shared.clock.wall());
        if advice.refused {
            self.veto.get_or_insert(StopReason::ServerRefused);
        }
        if advice.wait.is_zero() {
            return;
        }
        let until = after(now, advice.wait);
        let hints = self.hints.get_or_insert_default();
        (hints.last, hints.not_before) = (Some(advice.wait), hints.not_before.max(Some(until)));
        // No request could sit out a hint beyond the deadline, and it would mask shorter ones.
        let limit = route.timing.schedule.limit(route.timing.schedule.deadline);
        if route.timing.cooldown && limit.is_none_or(|limit| advice.wait < limit.at) {
            (route.shared.ledger).cool(self.host(), until, now);
        }
    }

    /// Completes the record of `flight`.
    fn end(
        &mut self,
        flight: &Flight<F, X::Held>,
        judgement: Option<Judgement>,
        target: Target<'_>,
        now: Instant,
    ) {
        let Some(attempt) = self.history.get_mut(flight.number as usize - 1) else {
            return;
        };
        attempt.verdict = judgement.map(|judgement| judgement.verdict);
        attempt.answer = judgement.map_or(Answer::Unanswered, |judgement| judgement.answer);
        attempt.duration = (self.timed || flight.number > 1)
            .then(|| now.saturating_duration_since(flight.started));
        flight.scope.as_ref().inspect(|scope| scope.end(attempt));
        self.route.emit(target, EventKind::AttemptEnded(attempt));
    }

    /// Whether the failures of this round leave a further hedge any point.
    fn is_worth_hedging(&self) -> bool {
        let transient = |best: &Best<_>| best.judgement.verdict.is_transient();
        self.veto.is_none() && self.not_before().is_none() && self.best.iter().all(transient)
    }

    /// Asks the schedule what follows a round that failed, and begins the backoff.
    fn decide(&mut self, exchange: &X, now: Instant) -> Result<(), StopReason> {
        // Most requests that get here spend a long time backing off.
        self.flights = Vec::new();
        let best = self.best.as_ref().ok_or(StopReason::Permanent)?;
        let route = &*self.route;
        let judged = !matches!(best.reply, Reply::Nothing);
        let progress = Progress {
            attempts: self.attempts(),
            verdict: best.judgement.verdict,
            elapsed: now.saturating_duration_since(self.started),
            repeatable: exchange.is_repeatable(&route.rules, judged),
            veto: self.veto,
            hint: (self.not_before())
                .map_or(Duration::ZERO, |at| at.saturating_duration_since(now)),
            limit: self.limit,
        };
        let delay = match (route.timing.schedule).decide(&progress, route.shared.random.draw()) {
            Decision::Retry(delay) => delay,
            Decision::Stop(reason) => return Err(reason),
        };
        exchange.obstacle().map_or(Ok(()), Err)?;
        if route.timing.budget.is_some()
            && (route.shared.ledger).turns_away(self.bucket(), self.is_invited(), now)
        {
            return Err(StopReason::BudgetEmpty);
        }
        if let Some(attempt) = self.history.get(best.number as usize - 1) {
            route.emit(exchange.target(), EventKind::Retrying { attempt, delay });
        }
        self.retrying.get_or_insert_with(Retrying::begin);
        self.wait(delay, now);
        Ok(())
    }

    /// Whose cooldown the request sets and obeys.
    pub(super) fn host(&self) -> Destination {
        (self.hints.as_ref().and_then(|hints| hints.moved_to)).unwrap_or(self.destination)
    }

    /// The bucket that it draws on.
    pub(super) fn bucket(&self) -> Destination {
        self.route.bucket(self.destination)
    }

    pub(super) fn not_before(&self) -> Option<Instant> {
        self.hints.as_ref()?.not_before
    }

    pub(super) fn attempts(&self) -> u32 {
        self.history.last().map_or(0, |attempt| attempt.number)
    }

    /// Builds the caller's result and the report.
    #[inline(never)]
    pub(super) fn finish(
        &mut self,
        halt: Halt,
        exchange: &mut X,
    ) -> (Result<X::Ok, X::Err>, Report) {
        (self.finished, self.retrying) = (true, None);
        self.let_go(exchange.target());
        self.drop_flights(exchange.target());
        let (number, mut reply) =
            (self.best.take()).map_or((0, Reply::Nothing), |b| (b.number, b.reply));
        if let Some(cause) = halt.cause {
            reply = Reply::Error(cause);
        }
        let history = std::mem::take(&mut self.history);
        let hints = self
            .hints
            .take()
            .map_or_else(Hints::default, |hints| *hints);
        let report = Report::new(history, number, halt.reason, hints.last, hints.cooldown);
        let route = &*self.route;
        route.emit(exchange.target(), EventKind::Finished(&report));
        if report.is_final() {
            nesting::note_giving_up();
        }
        // A first-try success needs no report attached, and an inner layer's says it all.
        let passes_on = report.attempts() == 1
            && match halt.reason {
                StopReason::Succeeded => hints.cooldown.is_zero(),
                StopReason::InnerLayer | StopReason::Permanent => {
                    inner_report::<X>(&reply).is_some()
                }
                _ => false,
            };
        let output = match reply {
            Reply::Response(held) => {
                let answer = report.decisive().map_or(Answer::Unanswered, |a| a.answer);
                let report = (!passes_on).then_some(&report);
                Ok(exchange.respond(&route.rules, number, held, answer, report))
            }
            Reply::Error(source) => {
                let error = match source.downcast::<Error>() {
                    Ok(inner) if passes_on => *inner,
                    Ok(inner) => Error::new(report.clone(), Some(inner)),
                    Err(source) => Error::new(report.clone(), Some(source)),
                };
                exchange.fail(&route.rules, error)
            }
            Reply::Nothing => exchange.fail(&route.rules, Error::new(report.clone(), None)),
        };
        (output, report)
    }

    fn drop_flights(&mut self, target: Target<'_>) {
        for flight in std::mem::take(&mut self.flights) {
            self.end(&flight, None, target, self.route.now());
        }
    }
}

impl<F, X: Exchange> Drop for Run<F, X> {
    fn drop(&mut self) {
        if !self.finished {
            self.let_go(None);
            self.drop_flights(None);
            self.route.emit(None, EventKind::Cancelled);
        }
    }
}

impl<H> Best<H> {
    /// A success beats a firm answer, which beats any response, which beats an error. A permanent
    /// error comes last: beside other attempts, it is as a rule a hedge that lost the body.
    fn rank(&self) -> (bool, bool, bool, bool) {
        (
            self.judgement.verdict == Verdict::Success,
            self.judgement.healthy,
            matches!(self.reply, Reply::Response(_)),
            self.judgement.verdict.is_transient(),
        )
    }
}

fn inner_report<X: Exchange>(reply: &Reply<X::Held>) -> Option<&Report> {
    match reply {
        Reply::Response(held) => X::inner_report(held),
        Reply::Error(error) => causes(&**error)
            .find_map(|cause| cause.downcast_ref())
            .map(Error::report),
        Reply::Nothing => None,
    }
}
