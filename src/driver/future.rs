use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use pin_project_lite::pin_project;
use tower::Service;

use super::exchange::{Exchange, Handover, Leftovers, Received, Unread};
use super::nesting::Inside;
use super::retries::{Retries, Stage};
use super::start::{More, Start};
use super::steps::Loop;
use crate::report::{BoxError, Error, Report, StopReason, Verdict};
use crate::time::{Sleep, SleepKind, after, earlier};

pin_project! {
    /// A request with all its attempts. Dropping it stops everything.
    ///
    /// `S` is the inner service and `F` its future, `X` keeps the request, and `T` is a response.
    /// Time limits count from the first poll. Polling it after it has finished panics.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, F, X, T> {
        #[pin]
        first: Option<F>,
        service: Option<S>,
        exchange: X,
        start: Start,
        state: Phase<F, T>,
    }
}

enum Phase<F, T> {
    /// The first attempt is running. Without one, a cooldown holds it back; or, with no service
    /// either, the request has finished.
    First(Watch),
    Retries(Box<Retries<F, T>>),
}

/// What is noted of the first attempt while it runs.
#[derive(Default)]
struct Watch {
    began: Option<Instant>,
    inside: Inside,
    /// Ends at its timeout or at its hedge, whichever is earlier.
    timer: Option<Sleep>,
}

impl<S, F, X, T> ResponseFuture<S, F, X, T> {
    /// It has the `first` attempt unless a cooldown holds that back, and a `service` if others may follow.
    #[inline(always)]
    pub(crate) fn new(exchange: X, start: Start, first: Option<F>, service: Option<S>) -> Self {
        Self {
            first,
            service,
            exchange,
            start,
            state: Phase::First(Watch::default()),
        }
    }

    /// Resolves to the result and its [`Report`], for any protocol and any outcome.
    pub fn with_report(self) -> WithReport<S, F, X, T> {
        WithReport { future: self }
    }
}

#[allow(private_bounds, reason = "the methods are private too")]
impl<S, F, X, T, Res, E> ResponseFuture<S, F, X, T>
where
    S: Service<X::Request, Future = F, Error = E>,
    F: Future<Output = Result<Res, E>>,
    X: Exchange<Res, E, Held = T> + Handover<S, Res, T>,
    E: Into<BoxError>,
{
    /// Polls the request. `report` receives the report, if the caller wants it.
    #[inline(always)]
    pub(crate) fn drive(
        mut self: Pin<&mut Self>,
        reset: fn(&mut S),
        report: Option<&mut Option<Report>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<X::Response, Error>> {
        let mut this = self.as_mut().project();
        let (Phase::First(watch), Some(first)) = (this.state, this.first.as_mut().as_pin_mut())
        else {
            return rebuilt(self.drive_retries(None, reset, report, cx));
        };
        let (exchange, route) = (&mut *this.exchange, X::route);
        if (X::ALWAYS_TIMED || route(exchange).is_timed) && watch.began.is_none() {
            watch.began = Some(route(exchange).now());
            if route(exchange)
                .until
                .is_some_and(|until| Some(until) <= watch.began)
            {
                // It counts as an attempt, since a service may start its work in `call`.
                this.first.set(None);
                return rebuilt(self.drive_retries(Some(Stage::First), reset, report, cx));
            }
        }
        let Poll::Ready(result) = watch.inside.watch(|| first.poll(cx)) else {
            exchange.note_pending();
            if !route(exchange).interrupts
                || Self::poll_timer(watch, exchange, this.start, cx).is_pending()
            {
                return Poll::Pending;
            }
            return rebuilt(self.drive_retries(Some(Stage::First), reset, report, cx));
        };
        this.first.set(None);
        watch.timer = None;
        let (look, unread) = exchange.classify(&result);
        match result {
            Ok(response) if look.verdict == Verdict::Success && unread == Unread::Nothing => {
                let report = report.filter(|_| X::REPORTS_SUCCESS);
                route(exchange).succeed_at_once(this.start, look.answer, watch.began, report);
                let rest = Leftovers {
                    service: this.service,
                    account: this.start.account(),
                    began: watch.began,
                };
                let response = exchange.pass(response, rest);
                *this.service = None;
                Poll::Ready(Ok(response))
            }
            result => {
                let stage = Stage::Received(Received::new((look, unread), result, X::hold));
                rebuilt(self.drive_retries(Some(stage), reset, report, cx))
            }
        }
    }

    /// Ready when the first attempt has stalled or timed out, or is due to be hedged.
    fn poll_timer(
        watch: &mut Watch,
        exchange: &mut X,
        start: &Start,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if exchange.poll_stalled(1, cx).is_ready() {
            return Poll::Ready(());
        }
        if let (None, Some(began), route) = (&watch.timer, watch.began, exchange.route()) {
            let hedge = route.hedge_after(|| exchange.facts().hedgeable);
            let hedge = earlier(hedge, start.hedge_after()).map(|delay| after(began, delay));
            let due = earlier(
                earlier(hedge, route.until),
                route.settings().cutoff(began, began),
            );
            let sleep = |due| route.shared.clock.sleep_until(due, SleepKind::Timeout);
            watch.timer = due.map(sleep);
        }
        (watch.timer.as_mut()).map_or(Poll::Pending, |timer| timer.as_mut().poll(cx))
    }

    /// Runs the loop, which takes over the `first` attempt if that is given. It is kept out of line,
    /// so that a first-try success runs through little code.
    #[cold]
    #[inline(never)]
    #[allow(clippy::panic, reason = "the caller's bug would otherwise hang")]
    fn drive_retries(
        self: Pin<&mut Self>,
        mut first: Option<Stage<F, T>>,
        reset: fn(&mut S),
        report: Option<&mut Option<Report>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<X::Response, Error>> {
        let mut this = self.project();
        let (exchange, start) = (this.exchange, this.start);
        if first.is_none() && this.service.is_none() && matches!(this.state, Phase::First(_)) {
            panic!("`ResponseFuture` polled after it finished");
        }
        // A success that only needed a closer look allocates nothing either.
        let success = first.take_if(|first| match first {
            Stage::Received(received) if received.unread != Unread::Nothing => {
                let examined = exchange.poll_examine(1, received, cx).is_ready();
                examined && received.classified.verdict == Verdict::Success
            }
            _ => false,
        });
        let (result, finished, began) = match (success, &mut *this.state) {
            (Some(Stage::Received(received)), Phase::First(watch)) => {
                let (answer, began, route) =
                    (received.classified.answer, watch.began, exchange.route());
                route.succeed_at_once(start, answer, began, report);
                let report = route.first_try(start.endpoint(), answer, start.endpoint().and(began));
                let failed = |error| Error::new(report.clone(), Some(error));
                (received.result.map_err(failed), report, began)
            }
            (_, state) => {
                let now = exchange.route().now();
                let own = state.retries(exchange, start, first, now);
                let mut parts = Loop {
                    own,
                    first: this.first.as_mut(),
                    service: this.service,
                    reset,
                    exchange,
                    trial: None,
                    now,
                };
                let stop = ready!(parts.poll(cx));
                let (result, finished) = parts.finish(stop);
                report.map(|report| report.insert(finished.clone()));
                (result, finished, None)
            }
        };
        this.first.set(None);
        *this.state = Phase::First(Watch::default());
        let service = &mut this.service.take();
        Poll::Ready(exchange.finish(
            result,
            &finished,
            Leftovers {
                service,
                account: start.account(),
                began,
            },
        ))
    }
}

impl<F, T> Phase<F, T> {
    /// The request's box. If it has none yet, this makes one that takes over the `first` attempt.
    fn retries<Res, E>(
        &mut self,
        exchange: &impl Exchange<Res, E>,
        start: &mut Start,
        first: Option<Stage<F, T>>,
        now: Instant,
    ) -> &mut Retries<F, T> {
        match self {
            Self::Retries(retries) => retries,
            Self::First(watch) => {
                let More {
                    place,
                    permit,
                    hedge_after,
                    fails_fast,
                    ..
                } = start.take();
                let mut retries = Retries::new(
                    exchange,
                    (start.account(), place),
                    watch.began.unwrap_or(now),
                );
                if let Some(stage) = first {
                    retries.permit = permit;
                    retries.begin(stage, watch.inside, None);
                    let hedge_after = earlier(
                        exchange.route().hedge_after(|| exchange.facts().hedgeable),
                        hedge_after,
                    );
                    (retries.machine).on_first_sent(watch.began.is_some(), hedge_after);
                }
                if fails_fast {
                    retries.machine.on_abort(now, StopReason::FailedFast);
                }
                *self = Self::Retries(retries);
                self.retries(exchange, start, None, now)
            }
        }
    }
}

/// `polled`, taken apart and put together again. Otherwise the cold path writes it straight to the
/// caller's memory, which forces a success's through memory too.
#[inline(always)]
#[allow(clippy::needless_question_mark)]
fn rebuilt<T, E>(polled: Poll<Result<T, E>>) -> Poll<Result<T, E>> {
    polled.map(|result| Ok(result?))
}

pin_project! {
    /// The future of [`ResponseFuture::with_report`].
    #[must_use = "futures do nothing unless polled"]
    pub struct WithReport<S, F, X, T> {
        #[pin]
        future: ResponseFuture<S, F, X, T>,
    }
}

impl<S, F, X, T> WithReport<S, F, X, T> {
    pub(crate) fn future(self: Pin<&mut Self>) -> Pin<&mut ResponseFuture<S, F, X, T>> {
        self.project().future
    }
}

partial_debug!(ResponseFuture<S, F, X, T>);
partial_debug!(WithReport<S, F, X, T>);

/// Implements `Future` for one use of the driver, and for its [`WithReport`].
///
/// One generic impl would do the same, but its signature would name the private [`Exchange`] trait
/// where these show the types that the user gets.
macro_rules! impl_future {
    (
        impl[$($generic:ident),*] for <$($parameter:ty),*> -> $output:ty,
        reset: $reset:expr, on_error: $on_error:expr,
        where $($bounds:tt)*
    ) => {
        impl<$($generic),*> Future for $crate::driver::ResponseFuture<$($parameter),*> where $($bounds)* {
            type Output = $output;

            #[inline]
            fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
                self.drive($reset, None, cx).map(|result| result.or_else($on_error))
            }
        }

        impl<$($generic),*> Future for $crate::driver::WithReport<$($parameter),*> where $($bounds)* {
            type Output = ($output, $crate::report::Report);

            fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
                let mut report = None;
                let result = std::task::ready!(self.future().drive($reset, Some(&mut report), cx));
                let unreported = || $crate::report::Report::unreported($crate::report::Answer::Unanswered);
                Poll::Ready((result.or_else($on_error), report.unwrap_or_else(unreported)))
            }
        }
    };
}

pub(crate) use impl_future;
