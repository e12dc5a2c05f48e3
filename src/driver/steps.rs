//! The loop: asks the machine for the next step, and carries it out.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tower::Service;

use super::exchange::{Abort, Exchange, Received};
use super::nesting::{self, Inside, Retrying};
use super::retries::{Retries, Stage};
use crate::destination::{Admission, AskKind, Ending, Permit, Place};
use crate::machine::{Action, Classified};
use crate::report::{BoxError, Error, ErrorKind, EventKind, Report, Scope};
use crate::report::{StopReason, Verdict};
use crate::time::{SleepKind, after};

/// How long failed attempts may go on using their connections while the request waits.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// What the destination has yet to be told of an attempt whose head was a success.
pub(super) type Trial = (Permit, Ending);

/// The parts of a request, borrowed for one poll.
pub(super) struct Loop<'a, S, F, X, T> {
    pub own: &'a mut Retries<F, T>,
    pub first: Pin<&'a mut Option<F>>,
    /// The request's own instance of the inner service. `None` once that has failed.
    pub service: &'a mut Option<S>,
    /// Makes the service give up whatever its `poll_ready` has reserved or queued for.
    pub reset: fn(&mut S),
    pub exchange: &'a mut X,
    /// If this is given, a success is not recorded with its destination but left here.
    pub trial: Option<&'a mut Option<Trial>>,
    /// The time, read again whenever the user's code or an attempt has run.
    pub now: Instant,
}

impl<S, F, X, T, Res, E> Loop<'_, S, F, X, T>
where
    S: Service<X::Request, Future = F, Error = E>,
    F: Future<Output = Result<Res, E>>,
    X: Exchange<Res, E, Held = T>,
    E: Into<BoxError>,
{
    /// Ready when the request has stopped.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Abort> {
        self.drain(cx);
        self.poll_attempts(cx);
        self.own.watch_pauses(cx.waker());
        let mut cause = None;
        loop {
            if self.own.machine.is_pausable() && self.own.is_paused(self.exchange, Place::default())
            {
                self.own.machine.on_paused(self.now);
            }
            let step = match self.own.machine.poll(self.now) {
                Action::Stop(reason) => return Poll::Ready((reason, cause)),
                step => step,
            };
            cause = None;
            match self.poll_step(step, cx) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err((reason, error))) => {
                    self.own.machine.on_abort(self.now, reason);
                    cause = error;
                }
                Poll::Pending => {
                    self.drain(cx);
                    let (clock, wakeup) =
                        (&*self.own.route.shared.clock, self.own.machine.wakeup());
                    ready!(self.own.timer.poll(clock, wakeup, cx));
                    self.poll_attempts(cx);
                }
            }
        }
    }

    /// Ready when the machine has something new to say.
    fn poll_step(&mut self, step: Action, cx: &mut Context<'_>) -> Poll<Result<(), Abort>> {
        let own = &mut *self.own;
        match step {
            Action::Sleep | Action::Stop(_) => return Poll::Pending,
            Action::Yield => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Action::TimeOut(number) => self.end(number, true),
            Action::CallOff => {
                own.permit = Permit::default();
                self.exchange.call_off();
                // Even after a load shedder's refusal, the service may still be queued for a slot.
                self.service.as_mut().map(self.reset);
            }
            Action::Decide => {
                let to = own.choose(self.exchange, self.now);
                let refusal = |ask| own.route.gate.refusal(to, ask, self.now);
                let mut facts = self.exchange.facts();
                let has_failed = self.service.is_none().then_some(StopReason::NotReady);
                let paused = own
                    .is_paused(self.exchange, Place::default())
                    .then_some(StopReason::Paused);
                facts.cannot_resend = facts.cannot_resend.or(has_failed).or(paused);
                let delay =
                    (own.machine).decide(self.now, &facts, refusal, (own.route.shared.random)());
                self.announce(delay);
            }
            Action::Admit
                if (own.running.iter()).any(|running| running.rules_out_hedge(&own.route)) =>
            {
                return Poll::Ready(Err((StopReason::InnerLayer, None)));
            }
            Action::Admit => {
                let (to, ask) = (own.choose(self.exchange, self.now), own.machine.ask());
                let is_paused = to.1.service > 0 && own.is_paused(self.exchange, to.1);
                let hindrance = (is_paused.then_some(Admission::Refused(StopReason::Paused)))
                    .or_else(|| own.machine.hindrance(self.now))
                    .inspect(|_| own.permit = Permit::default());
                let admission = hindrance.unwrap_or_else(|| {
                    (own.route.gate).admit(to, ask, &mut own.permit, cx.waker(), self.now)
                });
                let queued = own.machine.on_admission(self.now, admission);
                own.tell_queued(queued, self.exchange.target());
                if queued {
                    // A first attempt is pausable only from here on.
                    let is_paused = own.is_paused(self.exchange, Place::default());
                    return if is_paused {
                        Poll::Ready(Ok(()))
                    } else {
                        Poll::Pending
                    };
                } else if admission != Admission::Granted {
                    own.permit = Permit::default();
                } else if ask.kind == AskKind::Hedge {
                    own.retrying.get_or_insert_with(Retrying::begin);
                }
            }
            Action::Edit(previous) => {
                let edited = ready!(self.exchange.poll_edit(previous, cx));
                self.now = own.route.now();
                edited.map_err(|error| (StopReason::HookFailed, Some(error)))?;
                own.rule_out(self.exchange.unfit());
                own.machine.on_edited(self.now);
            }
            Action::Claim(number, role) => {
                self.exchange.claim(number, role)?;
                // The failed response may hold the connection or the permit that the retry needs.
                own.kept
                    .take_if(|kept| kept.is_ok() && own.machine.outdates_kept());
                return self.poll_send(cx);
            }
            Action::Send => return self.poll_send(cx),
        }
        Poll::Ready(Ok(()))
    }

    /// Polls the running attempts, until one succeeds.
    fn poll_attempts(&mut self, cx: &mut Context<'_>) {
        let mut index = 0;
        self.now = self.own.route.now();
        while let Some(running) = self.own.running.get_mut(index) {
            let number = running.number;
            let future = match &mut running.stage {
                Stage::First => self.first.as_mut().as_pin_mut(),
                Stage::Sent(future) => Some(future.as_mut()),
                Stage::Received(_) => None,
            };
            if let Some(future) = future {
                let poll = || running.inside.watch(|| future.poll(cx));
                if let Some(Poll::Ready(result)) = within(running.scope.as_deref(), poll) {
                    // Even a finished future may hold a permit that the next attempt needs.
                    if running.number == 1 {
                        self.first.set(None);
                    }
                    let look = self.exchange.classify(&result);
                    running.stage = Stage::Received(Received::new(look, result, X::hold));
                } else if self.exchange.poll_stalled(number, cx).is_ready() {
                    self.own.machine.on_stalled(self.now, number);
                    self.end(number, true);
                    continue;
                } else {
                    self.exchange.note_pending();
                }
            }
            if let Stage::Received(received) = &mut running.stage
                && self.exchange.poll_examine(number, received, cx).is_ready()
            {
                let succeeded = received.classified.verdict == Verdict::Success;
                self.now = self.own.route.now();
                self.end(number, false);
                if succeeded {
                    return;
                }
            } else {
                index += 1;
            }
        }
    }

    /// Ends attempt `number`, which has its verdict or else is `cut_off` by a timeout.
    fn end(&mut self, number: u32, cut_off: bool) {
        let own = &mut *self.own;
        let Some(index) = own.running.iter().position(|r| r.number == number) else {
            return;
        };
        let running = own.running.remove(index);
        own.running.shrink_to_fit();
        if number == 1 {
            self.first.set(None);
        }
        let timeout = Classified::failed(ErrorKind::Timeout);
        let (result, mut classified) = match running.stage {
            Stage::Received(received) if !cut_off => (Some(received.result), received.classified),
            // What the head asked for holds, although the body never came.
            Stage::Received(Received {
                classified: Classified { hint, refused, .. },
                ..
            }) => (
                None,
                Classified {
                    hint,
                    refused,
                    ..timeout
                },
            ),
            _ => (None, timeout),
        };
        classified.inner_decided |= running.inside.gave_up();
        classified.inner_is_retrying = running.inside.is_retrying();
        classified.cut_off = cut_off;
        let (place, ending) = self.take_result(number, result, classified);
        match &mut self.trial {
            Some(trial) if classified.verdict == Verdict::Success => {
                **trial = Some((running.permit, ending));
            }
            _ => {
                let (at, origin) = ((self.own.account, place), || self.exchange.origin());
                (self.own.route).record(at, (running.permit, ending), &origin, self.now)
            }
        }
        (self.own).tell_ended(number, running.scope, self.exchange.target());
    }

    /// Tells the exchange and the machine of the result of attempt `number`. Returns its
    /// destination, and what that should be told.
    pub(super) fn take_result(
        &mut self,
        number: u32,
        result: Option<Result<T, BoxError>>,
        mut classified: Classified,
    ) -> (Place, Ending) {
        let own = &mut *self.own;
        let inner_report = (result.as_ref()).and_then(|r| Report::find(&**r.as_ref().err()?));
        classified.inner_decided |= inner_report.is_some_and(Report::is_final);
        classified.is_response = matches!(result, Some(Ok(_)));
        let place = own.machine.place_of(number);
        if classified.verdict == Verdict::Success {
            (own.route).record_latency(
                self.now
                    .saturating_duration_since(own.machine.round_began()),
            );
        } else {
            (self.exchange).fail(number, &mut classified, own.account.origin.and(place.key));
        }
        let (keep, ending) =
            (own.machine).on_result(self.now, number, &classified, &self.exchange.facts());
        if keep {
            (own.kept, own.drain_timer) = (result, None);
        }
        (place, ending)
    }

    /// Waits for the inner service to be ready, and sends the next attempt.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Abort>> {
        let service = self.service.as_mut().ok_or((StopReason::NotReady, None))?;
        if let Err(error) = ready!(service.poll_ready(cx)) {
            *self.service = None;
            return Poll::Ready(Err((StopReason::NotReady, Some(error.into()))));
        }
        let own = &mut *self.own;
        self.now = own.route.now();
        let sending = own.machine.sending(self.now).map_err(|late| (late, None))?;
        let request = (self.exchange.build(&sending)).ok_or((StopReason::HookFailed, None))?;
        let (attempt, target) = (&sending.attempt, self.exchange.target());
        let resent = (sending.cause).map(|cause| EventKind::Resent { attempt, cause });
        let scope = resent.and_then(|resent| own.route.emit(target, resent));
        let facts = self.exchange.facts();
        (own.route.gate).send(
            (own.account, own.machine.place()),
            &mut own.permit,
            !facts.uploads,
            self.now,
        );
        let future = within(scope.as_deref(), || service.call(request));
        let future = Box::pin(future.ok_or((StopReason::NotReady, None))?);
        own.begin(Stage::Sent(future), Inside::default(), scope);
        let hedge_after = own.route.hedge_after(|| facts.hedgeable);
        own.machine.on_sent(self.now, hedge_after);
        self.poll_attempts(cx);
        Poll::Ready(Ok(()))
    }

    /// Frees what the failed attempts hold, so that a request which waits costs others nothing.
    fn drain(&mut self, cx: &mut Context<'_>) {
        let own = &mut *self.own;
        let kept = own.kept.as_mut().and_then(|kept| kept.as_mut().ok());
        let mut kept = kept.filter(|_| !own.machine.has_final_answer());
        if (self.exchange.poll_drain(kept.as_deref_mut(), false, cx)).is_pending() {
            let clock = &*own.route.shared.clock;
            let start = || clock.sleep_until(after(self.now, DRAIN_TIME), SleepKind::Cleanup);
            let timer = own.drain_timer.get_or_insert_with(|| Box::new(start()));
            if Pin::new(timer).poll(cx).is_pending() {
                return;
            }
            let _ = self.exchange.poll_drain(kept, true, cx);
        }
        own.drain_timer = None;
    }

    /// Tells observers and outer layers that a wait for a retry has begun, if one has.
    fn announce(&mut self, delay: Option<Duration>) {
        if let (Some(delay), Some(attempt)) = (delay, self.own.machine.previous()) {
            self.own.retrying.get_or_insert_with(Retrying::begin);
            let retrying = EventKind::Retrying { attempt, delay };
            self.own.route.emit(self.exchange.target(), retrying);
        }
    }

    /// Ends a request that has stopped, and tells the observers.
    pub(super) fn finish(&mut self, (reason, cause): Abort) -> (Result<T, Error>, Report) {
        let (own, target) = (&mut *self.own, self.exchange.target());
        own.told_finished = true;
        own.drop_attempts(target);
        let mut report = own.report(reason);
        report.skipped = self.exchange.unfit().into();
        report.protocol = self.exchange.facts().protocol;
        own.route.emit(target, EventKind::Finished(&report));
        if report.is_final() {
            nesting::note_giving_up();
        }
        let result = match cause.map(Err).or(own.kept.take()) {
            Some(Ok(response)) => Ok(response),
            failure => Err(Error::new(report.clone(), failure.and_then(Result::err))),
        };
        (result, report)
    }
}

/// Makes a service give up what it has reserved. A clone starts out not ready, and holds nothing.
pub(crate) fn reset<S: Clone>(service: &mut S) {
    *service = service.clone();
}

/// Runs `work` in `scope`. `None` only if the scope fails to run it.
fn within<T>(scope: Option<&dyn Scope>, work: impl FnOnce() -> T) -> Option<T> {
    let Some(scope) = scope else {
        return Some(work());
    };
    let (mut work, mut result) = (Some(work), None);
    scope.enter(&mut || result = work.take().map(|work| work()));
    result
}
