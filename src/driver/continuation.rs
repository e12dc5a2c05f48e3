//! A request that goes on after its response was handed over, because the body may end early.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use tower::Service;

use super::exchange::{Abort, Exchange, Leftovers, Received, Unread};
use super::retries::Retries;
use super::route::Route;
use super::steps::{Loop, Trial, reset};
use crate::destination::{Account, Place};
use crate::machine::{Classified, Shortfall};
use crate::report::{Attempt, BoxError, Error, ErrorKind, EventKind, Report, StopReason};

/// `S` is the inner service and `F` its future, `X` keeps the request, and `T` is a response.
pub(crate) struct Continuation<S, F, X, T> {
    pub exchange: X,
    service: Option<S>,
    /// The report of the response that was handed over.
    report: Report,
    account: Account,
    /// Made when the body first falls short.
    later: Option<Later<F, T>>,
}

struct Later<F, T> {
    own: Box<Retries<F, T>>,
    /// A resume has worked only once its body makes progress, so its token is settled then.
    trial: Option<Trial>,
    /// When the latest response was handed to the body.
    handed_over: Instant,
    /// Why the last round found no response. Until one has ended, the reason is that none can run.
    failure: Abort,
}

impl<F, T> Later<F, T> {
    fn new<Res, E>(exchange: &impl Exchange<Res, E>, report: &Report, account: Account) -> Self {
        let (route, now) = (exchange.route(), exchange.route().now());
        let mut own = Retries::new(exchange, (account, Place::default()), now);
        let place =
            |attempt: &Attempt| Some(route.gate.pool.as_ref()?.place(attempt.endpoint_index()?));
        own.machine
            .continue_from(report, |attempt| place(attempt).unwrap_or_default());
        own.told_finished = true;
        Self {
            own,
            trial: None,
            handed_over: now,
            failure: (StopReason::NotResumable, None),
        }
    }

    /// With `progress`, the resumes that failed on the way are made good too.
    fn confirm(&mut self, progress: bool) {
        if let Some((permit, mut ending)) = self.trial.take() {
            ending.repays = self.own.machine.failed_resumes() * u32::from(progress);
            let own = &self.own;
            own.route.record(
                (own.account, own.machine.place()),
                (permit, ending),
                &|| None,
                own.route.now(),
            );
        }
    }
}

/// A reader that loses interest is no failure of the destination.
impl<F, T> Drop for Later<F, T> {
    fn drop(&mut self) {
        self.confirm(false);
    }
}

impl<S, F, X, T, Res, E> Continuation<S, F, X, T>
where
    S: Service<X::Request, Future = F, Error = E> + Clone,
    F: Future<Output = Result<Res, E>>,
    X: Exchange<Res, E, Held = T>,
    E: Into<BoxError>,
{
    pub(crate) fn new(exchange: X, report: Report, rest: Leftovers<'_, S>) -> Self {
        Self {
            exchange,
            service: rest.service.take(),
            report,
            account: rest.account,
            later: None,
        }
    }

    pub(crate) fn route(&self) -> &Arc<Route> {
        self.exchange.route()
    }

    /// Tells the destination that the latest response has made progress.
    pub(crate) fn confirm(&mut self) {
        self.later.iter_mut().for_each(|later| later.confirm(true));
    }

    /// Goes on after the body has failed with `error`, as for [`fall_short`](Self::fall_short).
    pub(crate) fn fail(&mut self, error: BoxError, progress: bool) {
        let mut received = Received {
            result: Err(error),
            classified: Classified::failed(ErrorKind::Other),
            unread: Unread::Head,
        };
        // An error is examined at once. No attempt has the number 0, so no trace speaks for it.
        let _ =
            (self.exchange).poll_examine(0, &mut received, &mut Context::from_waker(Waker::noop()));
        let shortfall = Shortfall::Broke(received.classified.of_body());
        self.fall_short(shortfall, received.result.err(), progress);
    }

    /// Goes on after the body has fallen short, having made `progress` or not. [`poll`](Self::poll)
    /// then gives the next response.
    pub(crate) fn fall_short(&mut self, why: Shortfall, error: Option<BoxError>, progress: bool) {
        let (now, account, later) = (self.route().now(), self.account, self.later());
        match why {
            Shortfall::Broke(result) if result.verdict.is_transient() => {
                (later.own.route).note_break(later.own.machine.previous(), account.origin);
            }
            _ => later.confirm(false),
        }
        let held = now.saturating_duration_since(later.handed_over);
        let permit = later.trial.take().map(|(permit, _)| permit);
        if let Some((number, result)) = later.own.machine.on_shortfall(now, why, (held, progress)) {
            self.with_loop(|parts| {
                let (place, ending) = parts.take_result(number, error.map(Err), result);
                if let Shortfall::Broke(_) = why {
                    (parts.own.route).record(
                        (account, place),
                        (permit.unwrap_or_default(), ending),
                        &|| parts.exchange.origin(),
                        now,
                    );
                }
            });
        }
    }

    /// The next response that is a success, with its attempt, or `None` if there will be none.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<(T, Attempt)>> {
        let now = self.route().now();
        self.later().own.machine.on_read(now);
        let (reason, cause) = ready!(self.with_loop(|parts| parts.poll(cx)));
        let later = self.end_round();
        Poll::Ready(
            match (
                cause.map(Err).or(later.own.kept.take()),
                later.own.machine.previous(),
            ) {
                (Some(Ok(response)), Some(won)) if reason == StopReason::Succeeded => {
                    Some((response, *won))
                }
                (failure, _) => {
                    later.failure = (reason, failure.and_then(Result::err));
                    None
                }
            },
        )
    }

    /// Stops asking, and makes the response that gave the last bytes the latest again.
    pub(crate) fn go_back(&mut self) {
        let later = self.end_round();
        later.confirm(false);
        later.own.kept = None;
        later.own.machine.go_back(later.handed_over);
    }

    /// Makes the latest response the one to go back to.
    pub(crate) fn take_over(&mut self) {
        self.later().own.machine.on_taken_over();
    }

    /// The error that ends the body.
    pub(crate) fn into_error(mut self) -> Error {
        let later = self.end_round();
        let cause = (later.failure.1.take()).or(later.own.kept.take().and_then(Result::err));
        let report = later.own.report(later.failure.0);
        self.route()
            .emit(self.exchange.target(), EventKind::BodyFailed(&report));
        Error::new(report, cause)
    }

    /// Notes that the latest response continues a body of which so much was `delivered`.
    pub(crate) fn note_resumed(&mut self, delivered: u64) {
        self.with_loop(|Loop { own, exchange, .. }| {
            own.machine.on_resumed();
            let resumed = |attempt| EventKind::Resumed { attempt, delivered };
            (own.machine.previous())
                .map(|attempt| own.route.emit(exchange.target(), resumed(attempt)));
        });
    }

    /// The report of a body that has fallen short and has not failed.
    pub(crate) fn report(&self) -> Option<Report> {
        Some(self.later.as_ref()?.own.report(StopReason::Succeeded))
    }

    fn end_round(&mut self) -> &mut Later<F, T> {
        self.with_loop(|Loop { own, exchange, .. }| {
            own.drop_attempts(exchange.target());
            (own.retrying, own.timer, own.drain_timer) = Default::default();
        });
        self.exchange.call_off();
        self.service.as_mut().map(reset);
        let (now, later) = (self.route().now(), self.later());
        later.handed_over = now;
        later
    }

    fn later(&mut self) -> &mut Later<F, T> {
        (self.later).get_or_insert_with(|| Later::new(&self.exchange, &self.report, self.account))
    }

    fn with_loop<R>(&mut self, act: impl FnOnce(&mut Loop<'_, S, F, X, T>) -> R) -> R {
        let now = self.route().now();
        let later = (self.later)
            .get_or_insert_with(|| Later::new(&self.exchange, &self.report, self.account));
        act(&mut Loop {
            own: &mut later.own,
            first: pin!(None),
            service: &mut self.service,
            reset,
            exchange: &mut self.exchange,
            trial: Some(&mut later.trial),
            now,
        })
    }
}
