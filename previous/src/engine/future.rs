use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use pin_project_lite::pin_project;

use super::flight::Stage;
use super::nesting::{Inside, Watch};
use super::run::Run;
use super::{Answer, BoxError, Exchange, Glance, Report, Route};
use super::{Judgement, Reply, Transport};
use crate::budget::Destination;
use crate::clock::{Sleep, SleepKind};

/// A request, bound to its route and ready to start.
pub struct Call<X: Exchange> {
    pub route: Arc<Route<X::Rules>>,
    pub destination: Destination,
    pub exchange: X,
}

pin_project! {
    /// A request with all its attempts. Dropping it stops everything.
    ///
    /// Its time limits count from its first poll. Polling it after it has finished panics.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<T, F, X: Exchange> {
        #[pin]
        first: Option<F>,
        transport: Option<T>,
        call: Call<X>,
        started: Option<Instant>,
        inside: Inside,
        state: State<F, X>,
    }
}

enum State<F, X: Exchange> {
    /// The first attempt is running, perhaps against the earliest of its timeouts and its hedge.
    /// With no first attempt, the request is over.
    First(Option<Sleep>),
    /// It failed, was interrupted, or could not start at once.
    Run(Box<Run<F, X>>),
}

impl<T, F, X: Exchange> ResponseFuture<T, F, X> {
    /// A call whose `first` attempt has been sent. `keep` makes the transport for later ones.
    #[inline(always)]
    pub(crate) fn sent(call: Call<X>, first: F, keep: impl FnOnce() -> T) -> Self {
        Self {
            transport: call.route.timing.resends().then(keep),
            first: Some(first),
            call,
            started: None,
            inside: Inside::default(),
            state: State::First(None),
        }
    }

    /// A call whose first attempt must wait.
    pub(crate) fn held(call: Call<X>, run: Box<Run<F, X>>, transport: T) -> Self {
        Self {
            transport: Some(transport),
            first: None,
            call,
            started: None,
            inside: Inside::default(),
            state: State::Run(run),
        }
    }

    /// Resolves to the result and its [`Report`], for any protocol and any outcome.
    pub fn with_report(self) -> WithReport<T, F, X> {
        WithReport { future: self }
    }
}

impl<T, F, X, E> ResponseFuture<T, F, X>
where
    T: Transport<X::Request, Future = F, Error = E>,
    F: Future<Output = Result<X::Response, E>>,
    X: Glance<E>,
    E: Into<BoxError>,
{
    /// `report` receives the report, if the caller wants it.
    #[inline(always)]
    fn poll_into(
        mut self: Pin<&mut Self>,
        report: Option<&mut Option<Report>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<X::Ok, X::Err>> {
        let mut this = self.as_mut().project();
        let call = this.call;
        if let (State::First(alarm), Some(first)) =
            (&mut *this.state, this.first.as_mut().as_pin_mut())
        {
            if (X::ALWAYS_TIMED || call.route.is_timed) && this.started.is_none() {
                *this.started = Some(call.route.now());
            }
            let watch = Watch::start();
            let polled = first.poll(cx);
            watch.stop(this.inside);
            match polled {
                Poll::Pending if !call.route.has_alarm => return Poll::Pending,
                Poll::Pending => {
                    ready!(call.poll_alarm(alarm, *this.started, cx));
                    *this.state =
                        State::Run(Run::adopt(call, Stage::First, *this.started, *this.inside));
                }
                Poll::Ready(result) => {
                    this.first.set(None);
                    *alarm = None;
                    let judgement = call.exchange.glance(&call.route.rules, &result);
                    return match result {
                        Ok(response) if judgement.is_success() => {
                            call.succeed(judgement.answer, *this.started, report);
                            Poll::Ready(Ok(call.exchange.pass(response)))
                        }
                        result => self
                            .poll_examined(result, judgement, report, cx)
                            .map(rebuilt),
                    };
                }
            }
        }
        self.poll_run(report, cx).map(rebuilt)
    }

    /// Goes on from a first result that is not a success at a glance. It may yet turn out to be one.
    #[cold]
    #[inline(never)]
    fn poll_examined(
        mut self: Pin<&mut Self>,
        result: Result<X::Response, E>,
        mut judgement: Judgement,
        report: Option<&mut Option<Report>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<X::Ok, X::Err>> {
        let this = self.as_mut().project();
        let (call, mut reply) = (this.call, Reply::of::<X, E>(result));
        let _ = call
            .exchange
            .poll_settle(&call.route.rules, 1, &mut reply, &mut judgement, cx);
        let stage = match reply {
            Reply::Response(held) if judgement.is_success() => {
                call.succeed(judgement.answer, *this.started, report);
                let (rules, answer) = (&call.route.rules, judgement.answer);
                return Poll::Ready(Ok(call.exchange.respond(rules, 1, held, answer, None)));
            }
            reply => Stage::Examining(reply, judgement),
        };
        *this.state = State::Run(Run::adopt(call, stage, *this.started, *this.inside));
        self.poll_run(report, cx)
    }

    /// Kept out of line, so that a first-try success runs through little code.
    #[cold]
    #[inline(never)]
    fn poll_run(
        self: Pin<&mut Self>,
        report: Option<&mut Option<Report>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<X::Ok, X::Err>> {
        let mut this = self.project();
        let (State::Run(run), exchange) = (&mut *this.state, &mut this.call.exchange) else {
            #[allow(
                clippy::panic,
                reason = "a bug in the caller, which would otherwise hang"
            )]
            {
                panic!("`ResponseFuture` polled after it finished");
            }
        };
        let halt = ready!(run.poll(this.first.as_mut(), this.transport, exchange, cx));
        let (output, finished) = run.finish(halt, exchange);
        (*this.state, *this.transport) = (State::First(None), None);
        this.first.set(None);
        if let Some(report) = report {
            *report = Some(finished);
        }
        Poll::Ready(output)
    }
}

/// `result`, taken apart and put together again. Otherwise the cold paths write it straight to the
/// caller's memory, which forces a success's through memory too and stalls the load that follows.
#[allow(clippy::needless_question_mark)]
#[inline(always)]
fn rebuilt<T, E>(result: Result<T, E>) -> Result<T, E> {
    Ok(result?)
}

/// How a call begins.
pub enum Start<F, X: Exchange> {
    /// Its first attempt goes out now.
    Now,
    /// Its destination is cooling down.
    Later(Box<Run<F, X>>),
}

impl<X: Exchange> Call<X> {
    #[inline(always)]
    pub fn start<F>(&self) -> Start<F, X> {
        if self.route.timing.cooldown
            && let Some(run) = Run::cooling(self, self.route.now())
        {
            return Start::Later(run);
        }
        Start::Now
    }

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
    #[inline(always)]
    fn succeed(&self, answer: Answer, started: Option<Instant>, out: Option<&mut Option<Report>>) {
        let route = &*self.route;
        let (ledger, bucket) = (&route.shared.ledger, route.bucket(self.destination));
        if ledger.may_track(bucket) {
            ledger.credit(bucket, false, route.now());
        }
        if out.is_some() || route.watches_first_tries() {
            route.report_first_try(answer, started, out);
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
