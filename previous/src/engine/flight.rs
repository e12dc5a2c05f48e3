use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::nesting::{Inside, Watch};
use super::observe::{Scope, within};
use super::{BoxError, ErrorKind, Glance, Judgement, Reply, Route};
use crate::clock::{SleepKind, Timer};
use crate::schedule::{StopReason, Verdict};

/// An attempt that has started and has no verdict yet.
pub struct Flight<F, H> {
    pub number: u32,
    pub started: Instant,
    /// Whether it took a token that a healthy answer gives back.
    pub refundable: bool,
    pub inside: Inside,
    pub scope: Option<Box<dyn Scope>>,
    pub timer: Timer,
    pub stage: Stage<F, H>,
}

pub enum Stage<F, H> {
    /// Its future is the one inside the `ResponseFuture`.
    First,
    Sent(Pin<Box<F>>),
    Examining(Reply<H>, Judgement),
}

/// An attempt's result and its verdict.
pub struct Landing<H> {
    pub reply: Reply<H>,
    pub judgement: Judgement,
    /// What the way it ended says against a retry.
    pub veto: Option<StopReason>,
}

impl<F, H> Flight<F, H> {
    pub fn new(number: u32, started: Instant, stage: Stage<F, H>) -> Self {
        Self {
            number,
            started,
            refundable: false,
            inside: Inside::default(),
            scope: None,
            timer: Timer::default(),
            stage,
        }
    }

    /// Drives the attempt to its verdict or its timeout. `origin` is when the request began.
    pub fn poll<X, E>(
        &mut self,
        mut first: Pin<&mut Option<F>>,
        exchange: &X,
        route: &Route<X::Rules>,
        origin: Instant,
        cx: &mut Context<'_>,
    ) -> Poll<Landing<H>>
    where
        F: Future<Output = Result<X::Response, E>>,
        X: Glance<E, Held = H>,
        E: Into<BoxError>,
    {
        if let Poll::Ready(landing) = self.poll_verdict(first.as_mut(), exchange, route, cx) {
            return Poll::Ready(landing);
        }
        let (due, total) = route.cutoff(origin, self.started).unzip();
        let clock = &*route.shared.clock;
        ready!(self.timer.poll(clock, due, SleepKind::Timeout, cx));
        if let Stage::First = self.stage {
            first.set(None);
        }
        Poll::Ready(Landing {
            reply: Reply::Nothing,
            judgement: Judgement::error(Verdict::Transient, ErrorKind::Timeout),
            veto: match total {
                Some(true) => Some(StopReason::TotalTimeout),
                // Another attempt would have the inner layer start its retries over.
                _ => self.inside.is_retrying().then_some(StopReason::InnerLayer),
            },
        })
    }

    fn poll_verdict<X, E>(
        &mut self,
        mut first: Pin<&mut Option<F>>,
        exchange: &X,
        route: &Route<X::Rules>,
        cx: &mut Context<'_>,
    ) -> Poll<Landing<H>>
    where
        F: Future<Output = Result<X::Response, E>>,
        X: Glance<E, Held = H>,
        E: Into<BoxError>,
    {
        loop {
            let future = match &mut self.stage {
                Stage::First => first.as_mut().as_pin_mut(),
                Stage::Sent(future) => Some(future.as_mut()),
                Stage::Examining(reply, judgement) => {
                    ready!(exchange.poll_settle(&route.rules, self.number, reply, judgement, cx));
                    return Poll::Ready(Landing {
                        reply: std::mem::replace(reply, Reply::Nothing),
                        judgement: *judgement,
                        veto: None,
                    });
                }
            };
            let watch = Watch::start();
            let polled = within(self.scope.as_deref(), || future.map(|f| f.poll(cx)));
            watch.stop(&mut self.inside);
            let Some(Poll::Ready(result)) = polled.flatten() else {
                return Poll::Pending;
            };
            // A finished future may still hold a permit that the next attempt needs.
            if let Stage::First = self.stage {
                first.set(None);
            }
            let judgement = exchange.glance(&route.rules, &result);
            self.stage = Stage::Examining(Reply::of::<X, E>(result), judgement);
        }
    }
}
