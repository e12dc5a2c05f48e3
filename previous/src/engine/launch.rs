//! Gets the next attempt off the ground: wait, token, body, hook, readiness, call.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::flight::{Flight, Stage};
use super::nesting::Retrying;
use super::observe::within;
use super::run::Run;
use super::{
    Answer, Attempt, BoxError, Call, EventKind, Exchange, Halt, HookFuture, Reply, Resend, Role,
};
use super::{Target, Transport};
use crate::budget::{Destination, Take, Ticket};
use crate::clock::{SleepKind, after};
use crate::schedule::StopReason;

/// How far the next attempt has come.
pub enum Next<X: Exchange> {
    Nothing,
    /// The first attempt is held back by a cooldown, and the request has not been polled.
    Unpolled,
    /// A hedge starts then, unless the attempts in flight end first.
    Hedge(Instant),
    /// A backoff or a cooldown ends then.
    Wait(Instant),
    /// A wait of zero: other tasks get a turn, and no timer is used.
    Yield,
    /// The wait is over, and a token is needed.
    Due,
    /// In line for a token since then.
    Queued(Instant),
    /// It has its token and its body, and waits for the hook and then for readiness.
    Staged(Box<Staged<X>>),
}

pub struct Staged<X: Exchange> {
    role: Role,
    /// What the attempt before came to, unless this is the first.
    cause: Option<Answer>,
    claim: X::Claim,
    notice: Option<HookFuture<()>>,
    hook: Option<HookFuture<X::Edit>>,
}

/// What the next attempt holds of the budget. Whatever it is goes back unless the attempt starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    Nothing,
    Place(Ticket),
    Token,
}

impl<F, X: Exchange> Run<F, X> {
    /// A request that must sit out its destination's cooldown, if there is one and it fits.
    #[cold]
    pub(super) fn cooling(call: &Call<X>, now: Instant) -> Option<Box<Self>> {
        call.route.shared.ledger.cooling(call.destination, now)?;
        let mut run = Self::new(call, Some(now));
        run.cooldown_left(now)?.ok();
        run.next = Next::Unpolled;
        Some(run)
    }

    /// Ready when an attempt has been sent, or cannot be.
    pub(super) fn poll_launch<T>(
        &mut self,
        transport: &mut Option<T>,
        exchange: &mut X,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Halt>>
    where
        T: Transport<X::Request, Future = F, Error: Into<BoxError>>,
    {
        self.drain(exchange, cx);
        loop {
            let clock = &*self.route.shared.clock;
            match self.next {
                Next::Nothing => return Poll::Pending,
                Next::Unpolled => (self.started, self.next) = (clock.now(), Next::Due),
                Next::Hedge(due) => {
                    ready!(self.timer.poll(clock, Some(due), SleepKind::Timeout, cx));
                    self.take_hedge_token()?;
                    self.stage(Role::Hedge, exchange)?;
                }
                Next::Wait(due) => {
                    ready!(self.timer.poll(clock, Some(due), SleepKind::Wait, cx));
                    self.next = Next::Due;
                }
                Next::Yield => {
                    self.next = Next::Due;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Next::Due => {
                    let now = clock.now();
                    match self.cooldown_left(now) {
                        Some(Ok(wait)) => self.wait(wait, now),
                        _ if self.history.is_empty() => self.stage(Role::First, exchange)?,
                        Some(Err(reason)) => return Poll::Ready(Err(reason.into())),
                        None => {
                            self.admit(now)?;
                            ready!(self.poll_token(now, exchange, cx))?;
                        }
                    }
                }
                Next::Queued(_) => ready!(self.poll_token(clock.now(), exchange, cx))?,
                Next::Staged(_) => {
                    let transport = transport.as_mut().ok_or(StopReason::NotReady)?;
                    ready!(self.poll_staged(transport, exchange, cx))?;
                    return Poll::Ready(self.send(transport, exchange));
                }
            }
        }
    }

    /// Reads the failed response, so that a request which waits holds no connection or stream.
    fn drain(&mut self, exchange: &mut X, cx: &mut Context<'_>) {
        const LONGEST: Duration = Duration::from_secs(1);
        let Some(best) = &mut self.best else { return };
        exchange.shrink();
        let Reply::Response(held) = &mut best.reply else {
            return;
        };
        if exchange
            .poll_drain(&self.route.rules, held, cx)
            .is_pending()
        {
            let clock = &*self.route.shared.clock;
            let start = || clock.sleep_until(after(clock.now(), LONGEST), SleepKind::Cleanup);
            if (best.drain_limit.get_or_insert_with(start).as_mut().poll(cx)).is_pending() {
                return;
            }
            X::truncate(held);
        }
        best.drain_limit = None;
    }

    /// Begins a wait, and books it.
    pub(super) fn wait(&mut self, wait: Duration, now: Instant) {
        self.book(wait);
        self.next = if wait.is_zero() {
            Next::Yield
        } else {
            Next::Wait(after(now, wait))
        };
    }

    fn book(&mut self, wait: Duration) {
        let booked = match self.history.last_mut() {
            Some(attempt) => attempt.wait.get_or_insert_default(),
            None => &mut self.hints.get_or_insert_default().cooldown,
        };
        *booked = booked.saturating_add(wait);
    }

    /// The wait that the destination's cooldown calls for, or why it cannot be waited out.
    fn cooldown_left(&self, now: Instant) -> Option<Result<Duration, StopReason>> {
        let route = Some(&*self.route).filter(|route| route.timing.cooldown)?;
        let left = route.shared.ledger.cooling(self.host(), now)? - now;
        let (elapsed, draw) = (self.elapsed(now), route.shared.random.draw());
        Some((route.timing.schedule).hinted(left, elapsed, self.limit, draw))
    }

    pub(super) fn plan_hedge(&mut self, exchange: &X, start: Instant) {
        let due = self.route.hedge_due(start);
        self.next = due
            .filter(|due| exchange.is_hedgeable(&self.route.rules) && self.admit(*due).is_ok())
            .map_or(Next::Nothing, Next::Hedge);
    }

    fn take_hedge_token(&mut self) -> Result<(), StopReason> {
        let now = self.route.now();
        self.admit(now)?;
        if self
            .flights
            .iter()
            .any(|flight| flight.inside.is_retrying())
        {
            return Err(StopReason::InnerLayer);
        }
        if self.cooldown_left(now).is_some() {
            return Err(StopReason::HintTooLong);
        }
        if let Some(budget) = self.route.timing.budget {
            if !(self.route.shared.ledger).take_spare(self.bucket(), budget, now) {
                return Err(StopReason::BudgetEmpty);
            }
            self.hold = Hold::Token;
        }
        self.retrying.get_or_insert_with(Retrying::begin);
        Ok(())
    }

    /// Whether the server asked for this retry, so that it may wait for a token until its deadline.
    pub(super) fn is_invited(&self) -> bool {
        let refills = self.route.timing.budget.is_some_and(|b| b.per_second > 0.0);
        self.not_before().is_some() && (refills || self.limit.is_some())
    }

    /// Asks for a retry's token. `Ok` means that the state has moved on.
    fn poll_token(
        &mut self,
        now: Instant,
        exchange: &mut X,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Halt>> {
        let Some(budget) = self.route.timing.budget else {
            return Poll::Ready(self.stage(Role::Retry, exchange));
        };
        let place = match self.hold {
            Hold::Place(ticket) => Some(ticket),
            _ => None,
        };
        self.admit(now).map_err(|_| StopReason::BudgetEmpty)?;
        let (ledger, invited) = (&self.route.shared.ledger, self.is_invited());
        let take = ledger.take(self.bucket(), budget, place, invited, cx.waker(), now);
        if let Take::Wait(ticket, patience) = take {
            self.hold = Hold::Place(ticket);
            if place.is_none() {
                self.next = Next::Queued(now);
                self.route.emit(exchange.target(), EventKind::Queued);
            }
            let ask_again = patience.map(|patience| after(now, patience));
            let deadline = self.last_start().map(|(due, _)| due);
            let due = ask_again.into_iter().chain(deadline).min();
            let clock = &*self.route.shared.clock;
            return self.timer.poll(clock, due, SleepKind::Wait, cx).map(Ok);
        }
        self.leave_line(exchange.target());
        if take == Take::Refused {
            self.hold = Hold::Nothing;
            return Poll::Ready(Err(StopReason::BudgetEmpty.into()));
        }
        self.hold = Hold::Token;
        Poll::Ready(self.stage(Role::Retry, exchange))
    }

    fn leave_line(&mut self, target: Target<'_>) {
        if let Next::Queued(since) = self.next {
            self.book(self.route.now().saturating_duration_since(since));
            self.route.emit(target, EventKind::Dequeued);
        }
        self.next = Next::Nothing;
        self.timer.clear();
    }

    /// Secures the body, lets go of the failed response, and starts the hook.
    fn stage(&mut self, role: Role, exchange: &mut X) -> Result<(), Halt> {
        let claim = exchange.claim(self.attempts().saturating_add(1), role)?;
        let mut previous = self.history.last();
        if let (Role::Retry, Some(best)) = (role, &mut self.best) {
            previous = self.history.get(best.number as usize - 1);
            // It may hold the connection or the permit that the retry needs.
            if let Reply::Response(_) = best.reply {
                best.reply = Reply::Nothing;
            }
        }
        let notice = previous.and_then(|previous| exchange.notice(&self.route.rules, *previous));
        let hook = previous.and_then(|previous| exchange.hook(&self.route.rules, *previous));
        let cause = previous.map(|previous| previous.answer);
        self.next = Next::Staged(Box::new(Staged {
            role,
            cause,
            claim,
            notice,
            hook,
        }));
        Ok(())
    }

    /// Waits for the hook and then for readiness, but not past the deadline.
    fn poll_staged<T>(
        &mut self,
        transport: &mut T,
        exchange: &mut X,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Halt>>
    where
        T: Transport<X::Request, Error: Into<BoxError>>,
    {
        let mut poll_steps = || {
            if let Next::Staged(staged) = &mut self.next
                && let Some(notice) = &mut staged.notice
            {
                let result = ready!(notice.as_mut().poll(cx));
                staged.notice = None;
                result.map_err(|error| Halt::by(StopReason::HookFailed, error))?;
            }
            if let Next::Staged(staged) = &mut self.next
                && let Some(hook) = &mut staged.hook
            {
                let edit = ready!(hook.as_mut().poll(cx));
                staged.hook = None;
                let edit = edit.map_err(|error| Halt::by(StopReason::HookFailed, error))?;
                exchange.apply(&self.route.rules, edit);
                if self.route.timing.cooldown {
                    let moved_to = exchange.authority().map(Destination::authority);
                    self.hints.get_or_insert_default().moved_to = moved_to;
                }
            }
            let ready = transport.poll_ready(cx);
            ready.map_err(|error| Halt::by(StopReason::NotReady, error.into()))
        };
        if let Poll::Ready(result) = poll_steps() {
            return Poll::Ready(result);
        }
        let (due, reason) = self.last_start().unzip();
        let clock = &*self.route.shared.clock;
        ready!(self.timer.poll(clock, due, SleepKind::Timeout, cx));
        Poll::Ready(Err(reason.unwrap_or(StopReason::Deadline).into()))
    }

    fn send<T>(&mut self, transport: &mut T, exchange: &mut X) -> Result<(), Halt>
    where
        T: Transport<X::Request, Future = F>,
    {
        let Next::Staged(staged) = std::mem::replace(&mut self.next, Next::Nothing) else {
            return Ok(());
        };
        self.timer.clear();
        let (role, now) = (staged.role, self.route.now());
        if role != Role::First {
            self.admit(now)?;
        }
        let number = self.attempts() + 1;
        let elapsed = self.elapsed(now);
        let is_final = self.flights.is_empty() && number >= self.route.timing.schedule.max_attempts;
        let resend = Resend {
            number,
            elapsed,
            is_final,
        };
        let request = exchange.build(&self.route.rules, staged.claim, resend);
        let request = request.ok_or(StopReason::HookFailed)?;
        let attempt = Attempt::begun(number, role);
        let mut scope = None;
        if let Some(cause) = staged.cause {
            let attempt = &attempt;
            let resent =
                (self.route).event(exchange.target(), EventKind::Resent { attempt, cause });
            for observer in self.route.observers() {
                observer.observe(&resent);
                scope = scope.or_else(|| observer.scope(&resent));
            }
        }
        let future = within(scope.as_deref(), || transport.call(request));
        let future = Box::pin(future.ok_or(StopReason::NotReady)?);
        if role == Role::Retry {
            self.best = None;
            self.hints
                .iter_mut()
                .for_each(|hints| hints.not_before = None);
        }
        let spent = std::mem::replace(&mut self.hold, Hold::Nothing);
        self.history.push(attempt);
        self.flights.reserve_exact(1);
        self.flights.push(Flight {
            refundable: spent == Hold::Token && role == Role::Retry,
            scope,
            ..Flight::new(number, now, Stage::Sent(future))
        });
        self.plan_hedge(exchange, now);
        Ok(())
    }

    /// Cancels a hedge that has not started.
    pub(super) fn call_off<T>(&mut self, transport: &mut Option<T>, exchange: &X)
    where
        T: Transport<X::Request>,
    {
        // It may have been made ready, or be in line to be, even after a load shedder's refusal.
        if let Some(transport) = transport {
            transport.release();
        }
        self.let_go(exchange.target());
    }

    /// Gives up the next attempt, and returns what it held to the budget.
    pub(super) fn let_go(&mut self, target: Target<'_>) {
        let (ledger, destination) = (&self.route.shared.ledger, self.bucket());
        match std::mem::replace(&mut self.hold, Hold::Nothing) {
            Hold::Nothing => {}
            Hold::Place(ticket) => ledger.leave(destination, ticket, self.route.now()),
            Hold::Token => ledger.refund(destination, self.route.now()),
        }
        self.leave_line(target);
    }

    fn admit(&self, at: Instant) -> Result<(), StopReason> {
        (self.route.timing.schedule).admit(self.attempts(), self.elapsed(at), self.limit)
    }

    /// The time before which the next attempt must start, and the setting that says so.
    fn last_start(&self) -> Option<(Instant, StopReason)> {
        (self.limit).map(|limit| (after(self.started, limit.at), limit.reason))
    }

    fn elapsed(&self, at: Instant) -> Duration {
        at.saturating_duration_since(self.started)
    }
}
