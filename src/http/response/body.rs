use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::error::{BodyError, Fault};
use super::idle::{Idle, stalled};
use super::read_ahead::{Prefixed, unshare};
use crate::destination::Key;
use crate::http::memory::Memory;
use crate::http::route::HttpRoute;
use crate::report::{Answer, Error, EventKind, Protocol, Report, StopReason, Target};
use crate::sync::{Mutex, lock, unlocked};

pin_project! {
    /// The inner service's response body, with whatever the layer has read of it put back in front.
    /// From a layer that is [`resuming`](crate::RetryLayer::resuming), it continues itself.
    pub struct ResponseBody<B: Body> {
        #[pin]
        untouched: Option<B>,
        state: Reading<B>,
    }
}

enum Reading<B: Body> {
    /// The body is `untouched` or empty. After a first-try success, this route hears if it fails.
    Passed(Option<Arc<HttpRoute>>),
    Opened(Box<Opened<B>>),
    /// The mutex makes the body `Sync`, and the outer box keeps every response one word smaller.
    Resuming(Box<Mutex<Box<dyn Resumable>>>),
}

struct Opened<B: Body> {
    body: Prefixed<B>,
    /// It has this once the caller has the body.
    origin: Option<Box<Origin>>,
}

/// The route that hears if a body fails, with the response's report and the request's destination.
type Origin = (Arc<HttpRoute>, (Report, Key));

/// A body that continues itself.
pub(crate) trait Resumable: Body<Data = Bytes, Error = Error> + Send + Unpin {
    fn report(&self) -> Option<Report>;
}

impl<B: Body<Data = Bytes>> ResponseBody<B> {
    /// The report of the request with all its resumes so far, or `None` if the body has needed none.
    /// If the body has failed, its [error](BodyError::report) has the report.
    pub fn report(&self) -> Option<Report> {
        match &self.state {
            Reading::Resuming(body) => lock(body).report(),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn new(body: B) -> Self {
        Self {
            untouched: Some(body),
            state: Reading::Passed(None),
        }
    }

    #[inline]
    pub(crate) fn passed(body: B, route: &Arc<HttpRoute>) -> Self {
        let may_be_heard = route.core.is_observed() && !body.is_end_stream();
        Self {
            untouched: Some(body),
            state: Reading::Passed(may_be_heard.then(|| route.clone())),
        }
    }

    pub(crate) fn resuming(body: Box<dyn Resumable>) -> Self {
        Self {
            untouched: None,
            state: Reading::Resuming(Box::new(Mutex::new(body))),
        }
    }

    /// A server's answer when it has no response. A fault in its own setup is explained in the body.
    pub(crate) fn in_place_of(error: Error) -> Response<Self> {
        let reason = error.report().stop_reason();
        let mut response: Response<Self> = error.into();
        if reason == StopReason::EndpointsUnusable && response.status() != StatusCode::OK {
            let (body, origin) = (Prefixed::of_bytes(reason.to_string().into()), None);
            *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            response.body_mut().state = Reading::Opened(Box::new(Opened { body, origin }));
        }
        response
    }

    /// The body in a form that the layer can read from, or `None` if it is empty.
    fn open(&mut self) -> Option<&mut Opened<B>> {
        if let Some(body) = self.untouched.take_if(|body| !body.is_end_stream()) {
            let (body, origin) = (Prefixed::new(body), None);
            self.state = Reading::Opened(Box::new(Opened { body, origin }));
        }
        match &mut self.state {
            Reading::Opened(opened) => Some(opened),
            _ => None,
        }
    }

    fn opened(&self) -> Option<&Prefixed<B>> {
        match &self.state {
            Reading::Opened(opened) => Some(&opened.body),
            _ => None,
        }
    }

    /// Makes the body fail if it stalls.
    pub(crate) fn watch(&mut self, mut idle: Idle) {
        idle.stop();
        self.open()
            .map(|opened| opened.body.idle.insert(Box::new(idle)));
    }

    pub(crate) fn unwatch(&mut self) {
        if let Reading::Opened(opened) = &mut self.state {
            opened.body.idle = None;
        }
    }

    /// As [`Prefixed::poll_read`].
    pub(crate) fn poll_read(
        &mut self,
        least: usize,
        limit: usize,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        (self.open()).map_or(Poll::Ready(()), |opened| {
            opened.body.poll_read(least, limit, cx)
        })
    }

    /// Up to `limit` of the bytes that have been read, or `None` if reading ran into an error.
    pub(crate) fn prefix(&self, limit: usize) -> Option<&[u8]> {
        (self.opened()).map_or(Some(&[]), |opened| opened.prefix(limit))
    }

    pub(crate) fn has_unread(&self) -> bool {
        (self.opened()).map_or_else(|| !self.is_end_stream(), Prefixed::has_more)
    }

    /// Makes a failed response let go of its connection and its read buffers, and says whether it
    /// has. Unless it `reads` the rest of the body for that, it drops it.
    pub(crate) fn drain(
        response: &mut Response<Self>,
        reads: bool,
        memory: &Arc<Memory>,
        cx: &mut Context<'_>,
    ) -> bool {
        let body = response.body();
        if body.untouched.is_some() || body.opened().is_some_and(|opened| !opened.is_draining()) {
            unshare(response.headers_mut());
        }
        let body = response.body_mut();
        let is_drained =
            (body.open()).is_none_or(|opened| opened.body.poll_drain(reads, memory, cx).is_ready());
        // An empty body is dropped too, which marks the response as done.
        body.untouched = None;
        is_drained
    }

    /// Gives the body to the caller. What has been read no longer counts against the layer.
    pub(crate) fn hand_over(
        &mut self,
        (route, origin): (&Arc<HttpRoute>, Key),
        report: &Report,
        protocol: Protocol,
    ) {
        if report.is_first_try() && self.untouched.is_some() {
            self.state = Reading::Passed(Some(route.clone()));
        } else if let Some(opened) = self.open() {
            opened.body.hand_over();
            let mut report = report.clone();
            report.protocol = protocol;
            opened.origin = Some(Box::new((route.clone(), (report, origin))));
        }
    }
}

impl<B: Body> Reading<B> {
    /// The error for `fault`. The route hears of it once.
    #[cold]
    fn fail(&mut self, fault: Fault<B::Error>) -> BodyError<B::Error> {
        let (route, report) = match self {
            Self::Opened(opened) => opened.origin.take().map(|origin| *origin).unzip(),
            Self::Passed(route) => (take(route), None),
            Self::Resuming(_) => (None, None),
        };
        let (report, origin) =
            report.unwrap_or_else(|| (Report::first_try(Answer::Unanswered, None), Key::default()));
        let is_truncated = matches!(fault, Fault::Truncated);
        let for_grpc = route.as_ref().filter(|_| report.protocol == Protocol::Grpc);
        let timeout = || {
            for_grpc
                .and_then(|route| (route.layer.libraries.grpc_timeout)())
                .unwrap_or_else(stalled)
        };
        let error = BodyError::new(fault, report, timeout);
        if let Some(route) = route.filter(|_| !is_truncated) {
            route.core.note_break(error.report().decisive(), origin);
            (route.core).emit(Target::default(), EventKind::BodyFailed(error.report()));
        }
        error
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BodyError<B::Error>;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let this = self.project();
        let polled = match (this.untouched.as_pin_mut(), &mut *this.state) {
            (Some(body), _) => body.poll_frame(cx).map_err(Fault::Inner),
            (None, Reading::Opened(opened)) => opened.body.poll_frame(cx),
            (None, Reading::Resuming(body)) => {
                return (Pin::new(&mut **unlocked(body)).poll_frame(cx)).map_err(BodyError::of);
            }
            (None, Reading::Passed(_)) => Poll::Ready(None),
        };
        polled.map_err(|fault| this.state.fail(fault))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match (&self.untouched, &self.state) {
            (Some(body), _) => body.is_end_stream(),
            (None, Reading::Opened(opened)) => opened.body.is_end_stream(),
            (None, Reading::Resuming(body)) => lock(body).is_end_stream(),
            (None, Reading::Passed(_)) => true,
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (&self.untouched, &self.state) {
            (Some(body), _) => body.size_hint(),
            (None, Reading::Opened(opened)) => opened.body.size_hint(),
            (None, Reading::Resuming(body)) => lock(body).size_hint(),
            (None, Reading::Passed(_)) => SizeHint::with_exact(0),
        }
    }
}

/// An empty body.
impl<B: Body> Default for ResponseBody<B> {
    fn default() -> Self {
        Self {
            untouched: None,
            state: Reading::Passed(None),
        }
    }
}

partial_debug!(ResponseBody<B: Body>);
