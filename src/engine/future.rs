use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use pin_project_lite::pin_project;

use super::flight::Stage;
use super::run::Run;
use super::{Answer, BoxError, EventKind, Exchange, Glance, Report, Route};
use super::{Target, Transport, Unread, nesting};
use crate::budget::Destination;
use crate::clock::{Sleep, SleepKind};
use crate::schedule::Verdict;

/// A request, bound to its route and ready to start.
pub struct Call<X: Exchange> {
    pub route: Arc<Route<X::Rules>>,
    pub destination: Destination,
    pub exchange: X,
}

pin_project! {
    /// A request with all its attempts. Dropping it stops everything.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<T, F, X: Exchange> {
        #[pin]
        first: Option<F>,
        transport: Option<T>,
        call: Call<X>,
        started: Option<Instant>,
        nested: bool,
        state: State<F, X>,
    }
}

enum State<F, X: Exchange> {
    /// The first attempt is running, perhaps against the earliest of its timeouts and its hedge.
    First(Option<Sleep>),
    /// It failed, was interrupted, or could not start at once.
    Run(Box<Run<F, X>>),
    Done,
}

impl<T, F, X: Exchange> ResponseFuture<T, F, X> {
    /// Starts `call`. Unless its destination is cooling down, `send` makes the first attempt on
    /// `sender`; `keep` then turns that into the transport for later ones, if there can be any.
    #[inline]
    pub(crate) fn start<S>(
        call: Call<X>,
        mut sender: S,
        send: impl FnOnce(&mut S) -> F,
        keep: impl FnOnce(S, bool) -> T,
    ) -> Self {
        let route = &*call.route;
        let started = (X::ALWAYS_TIMED || route.is_timed).then(|| route.now());
        let cooling = match started {
            Some(now) if route.timing.cooldown => Run::cooling(&call, now),
            _ => None,
        };
        let first = cooling.is_none().then(|| send(&mut sender));
        Self {
            transport: (route.timing.resends()).then(|| keep(sender, first.is_some())),
            first,
            call,
            started,
            nested: false,
            state: cooling.map_or(State::First(None), State::Run),
        }
    }

    /// Resolves to the result and its [`Report`], for any protocol and any outcome.
    pub fn with_report(self) -> WithReport<T, F, X> {
        WithReport { future: self }
    }

    /// `report` receives the report, if the caller wants it.
    #[inline]
    fn poll_into<E>(
        self: Pin<&mut Self>,
        report: Option<&mut Option<Report>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<X::Ok, X::Err>>
    where
        T: Transport<X::Request, Future = F, Error = E>,
        F: Future<Output = Result<X::Response, E>>,
        X: Glance<E>,
        E: Into<BoxError>,
    {
        let mut this = self.project();
        let call = this.call;
        if let (State::First(alarm), Some(first)) =
            (&mut *this.state, this.first.as_mut().as_pin_mut())
        {
            let stage = match nesting::watch(this.nested, || first.poll(cx)) {
                Poll::Pending if !call.route.has_alarm => return Poll::Pending,
                Poll::Pending => {
                    ready!(call.poll_alarm(alarm, *this.started, cx));
                    Stage::First
                }
                Poll::Ready(result) => {
                    this.first.set(None);
                    let judgement = call.exchange.glance(&call.route.rules, &result);
                    let settled = judgement.unread == Unread::Nothing;
                    match result {
                        Ok(response) if settled && judgement.verdict == Verdict::Success => {
                            *this.state = State::Done;
                            call.succeed(judgement.answer, *this.started, report);
                            return Poll::Ready(Ok(call.exchange.pass(response)));
                        }
                        result => Stage::examining::<X, E>(result, judgement),
                    }
                }
            };
            *this.state = State::Run(Run::adopt(call, stage, *this.started, *this.nested));
        }
        let State::Run(run) = &mut *this.state else {
            return Poll::Pending;
        };
        let halt = ready!(run.poll(this.first.as_mut(), this.transport, &mut call.exchange, cx));
        let (output, finished) = run.finish(halt, &mut call.exchange);
        *this.state = State::Done;
        *this.transport = None;
        this.first.set(None);
        if let Some(report) = report {
            *report = Some(finished);
        }
        Poll::Ready(output)
    }
}

impl<X: Exchange> Call<X> {
    /// Ready when the first attempt has run into a timeout, or is due to be hedged.
    fn poll_alarm(
        &self,
        alarm: &mut Option<Sleep>,
        started: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let route = &*self.route;
        if let (None, Some(started)) = (&alarm, started) {
            let cutoff = route.cutoff(started, started).map(|(due, _)| due);
            let hedge = route.hedge_due(started);
            let hedge = hedge.filter(|_| self.exchange.is_hedgeable(&route.rules));
            let due = cutoff.into_iter().chain(hedge).min();
            *alarm = due.map(|due| route.shared.clock.sleep_until(due, SleepKind::Timeout));
        }
        alarm
            .as_mut()
            .map_or(Poll::Pending, |a| a.as_mut().poll(cx))
    }

    /// Books a first-try success, which as a rule is of interest to nobody.
    #[inline]
    fn succeed(&self, answer: Answer, started: Option<Instant>, out: Option<&mut Option<Report>>) {
        let route = &*self.route;
        if route.shared.ledger.may_track(self.destination) {
            (route.shared.ledger).credit(self.destination, false, route.now());
        }
        if out.is_some() || route.watches_first_tries() {
            let duration = started.map(|at| route.now().saturating_duration_since(at));
            duration.inspect(|latency| route.record_latency(*latency));
            let report = Report::first_try(answer, duration);
            for attempt in report.history() {
                route.emit(Target::default(), EventKind::AttemptEnded(attempt));
            }
            route.emit(Target::default(), EventKind::Finished(&report));
            if let Some(out) = out {
                *out = Some(report);
            }
        }
    }
}

impl<T, F, X, E> Future for ResponseFuture<T, F, X>
where
    T: Transport<X::Request, Future = F, Error = E>,
    F: Future<Output = Result<X::Response, E>>,
    X: Glance<E>,
    E: Into<BoxError>,
{
    type Output = Result<X::Ok, X::Err>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_into(None, cx)
    }
}

impl<T, F, X: Exchange> fmt::Debug for ResponseFuture<T, F, X> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture")
            .field("route", &self.call.route.name)
            .finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of [`ResponseFuture::with_report`].
    #[must_use = "futures do nothing unless polled"]
    pub struct WithReport<T, F, X: Exchange> {
        #[pin]
        future: ResponseFuture<T, F, X>,
    }
}

impl<T, F, X, E> Future for WithReport<T, F, X>
where
    T: Transport<X::Request, Future = F, Error = E>,
    F: Future<Output = Result<X::Response, E>>,
    X: Glance<E>,
    E: Into<BoxError>,
{
    type Output = (Result<X::Ok, X::Err>, Report);

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut report = None;
        let output = ready!(self.project().future.poll_into(Some(&mut report), cx));
        report.map_or(Poll::Pending, |report| Poll::Ready((output, report)))
    }
}

impl<T, F, X: Exchange> fmt::Debug for WithReport<T, F, X> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.future.fmt(f)
    }
}
