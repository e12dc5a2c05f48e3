//! Reads a download part by part.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tokio::runtime::Handle;
use tower::Service;

use super::download::Download;
use crate::driver::Continuation;
use crate::http::{HttpExchange, Idle, ResponseBody, Resumable, Source, Wire, stalled};
use crate::machine::{Classified, Shortfall};
use crate::report::{BoxError, Error, ErrorKind, Report, StopReason, Verdict};

/// This many new bytes renew the policy's attempts and time limits.
const PROGRESS: u64 = 4096;
/// The `idle_timeout` of a body that can be resumed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Frames skipped in one turn, so that a part which is always ready cannot hog the thread.
const TURN: usize = 256;

pub(super) type Held<R> = Response<ResponseBody<R>>;
pub(super) type Request<S, F, B, P, W, R> = Continuation<S, F, HttpExchange<B, P, W>, Held<R>>;

pub(super) struct ResumingBody<C, R: Body> {
    /// `None` once the body has ended or failed.
    request: Option<C>,
    download: Download,
    /// The response that is being read. `None` while the next is being fetched.
    part: Option<Part<R>>,
    idle: Option<Idle>,
    /// How long the head of a resume may take.
    head_limit: Option<Duration>,
    /// The offset of the body's first byte, and of the first that came after the last renewal.
    start: u64,
    renewed_at: u64,
    /// Where the first response came from, after any redirects.
    source: Option<u64>,
    /// The runtime that it was handed over in, for a reader that polls it outside of any.
    runtime: Option<Handle>,
    /// The report of a body that was resumed and has ended.
    report: Option<Box<Report>>,
}

struct Part<R: Body> {
    body: Pin<Box<ResponseBody<R>>>,
    /// The offsets of the bytes that it has yet to give.
    left: Range<u64>,
    is_first: bool,
    /// Whether it has given the reader a byte.
    has_given: bool,
}

impl<S, F, E, B, P, W, Res, R> ResumingBody<Request<S, F, B, P, W, R>, R>
where
    S: Service<Res::Request, Future = F, Error = E> + Clone,
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
    Res: Wire<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError>>,
{
    /// The first response's head `took` this long, which says how slow the server is.
    pub(super) fn new(
        request: Request<S, F, B, P, W, R>,
        download: Download,
        mut body: ResponseBody<R>,
        (took, source): (Duration, Option<u64>),
    ) -> Self {
        body.unwatch();
        let (route, left) = (request.route(), download.missing.clone());
        let limit = match route.settings().idle_timeout_is_set {
            true => route.settings().idle_timeout,
            false => Some(IDLE_TIMEOUT),
        };
        Self {
            idle: Idle::of_body(limit, route),
            head_limit: limit.map(|limit| limit.saturating_add(took.saturating_mul(2))),
            request: Some(request),
            start: left.start,
            renewed_at: left.start,
            part: Some(Part {
                body: Box::pin(body),
                left,
                is_first: true,
                has_given: true,
            }),
            download,
            source,
            runtime: Handle::try_current().ok(),
            report: None,
        }
    }

    /// Reads from the current part. Gives a frame for the reader, or `None` if there is none yet.
    fn poll_part(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame<Bytes>>> {
        let (Some(part), missing) = (&mut self.part, &mut self.download.missing) else {
            return Poll::Ready(None);
        };
        let polled = part.body.as_mut().poll_frame(cx);
        let frame = match (self.idle.as_mut()).is_some_and(|idle| idle.has_stalled(&polled, cx)) {
            true => Some(Err(stalled())),
            false => ready!(polled).map(|frame| frame.map_err(|error| error.into_cause())),
        };
        let mut data = match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) if !missing.is_empty() || data.is_empty() => data,
            // Only trailers may follow the last byte, and a failure there loses nothing.
            other if missing.is_empty() => {
                self.end();
                return Poll::Ready(other.and_then(|frame| frame.ok()?.err()));
            }
            other => {
                let short = || "the response's body ended before its stated length".into();
                self.fall_short(Err(other.and_then(Result::err).unwrap_or_else(short)));
                return Poll::Ready(None);
            }
        };
        let most = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        data.truncate(most(part.left.end.min(missing.end) - part.left.start));
        let delivered = most(missing.start - part.left.start).min(data.len());
        part.left.start += data.len() as u64;
        data.advance(delivered);
        if let (false, false, Some(request)) = (part.has_given, data.is_empty(), &mut self.request)
        {
            part.has_given = true;
            request.note_resumed(missing.start - self.start);
        }
        missing.start += data.len() as u64;
        if !part.is_first {
            self.after_resumed_data();
        }
        Poll::Ready((!data.is_empty()).then(|| Frame::data(data)))
    }

    /// A later part's trailers speak of that part alone, so it ends with its last useful byte.
    fn after_resumed_data(&mut self) {
        let has_worked = self.has_progressed() || self.download.missing.is_empty();
        self.request
            .iter_mut()
            .filter(|_| has_worked)
            .for_each(Continuation::confirm);
        if self.download.missing.is_empty() {
            self.end();
        } else if self.part.as_ref().is_some_and(|part| part.left.is_empty()) {
            self.fall_short(Ok(Shortfall::Part));
        }
    }

    /// Drops the current part, which has failed or fallen short otherwise, and asks for the rest.
    fn fall_short(&mut self, why: Result<Shortfall, BoxError>) {
        let progress = self.has_progressed();
        self.part = None;
        self.idle.as_mut().map(Idle::stop);
        if progress {
            self.renewed_at = self.download.missing.start;
        }
        let Some(request) = &mut self.request else {
            return;
        };
        // Without these headers the answer is the whole resource, which is checked like any other.
        if let Some(headers) = self.download.request() {
            request.exchange.resume_with(headers, self.head_limit);
        }
        match why {
            Ok(shortfall) => request.fall_short(shortfall, None, progress),
            Err(error) if Res::is_callers_limit(&*error) => {
                let result = Classified::error(Verdict::Permanent, ErrorKind::Timeout);
                request.fall_short(Shortfall::Broke(result), Some(error), progress);
            }
            Err(error) => request.fail(error, progress),
        }
    }

    /// Fetches the next part, or finds that the answer cannot be used.
    fn poll_next_part(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(request) = &mut self.request else {
            return Poll::Ready(Ok(()));
        };
        let response = ready!(request.poll(cx))?;
        let head = (response.status(), response.headers());
        let exchange = &request.exchange;
        let source = response
            .extensions()
            .get()
            .map(|Source(path)| exchange.resource(path));
        let checked = match source == self.source {
            true => (self.download).check(head, exchange.endpoint(), exchange.may_decode()),
            false => Err(StopReason::Changed),
        };
        match checked {
            Ok(None) => self.fall_short(Ok(Shortfall::Part)),
            Ok(Some(left)) => {
                let body = Box::pin(response.into_body());
                self.part = Some(Part {
                    body,
                    left,
                    is_first: false,
                    has_given: false,
                });
            }
            Err(reason) => self.fall_short(Ok(Shortfall::Unusable(reason))),
        }
        Poll::Ready(Ok(()))
    }

    fn has_progressed(&self) -> bool {
        self.download.missing.start - self.renewed_at >= PROGRESS
    }

    fn end(&mut self) {
        self.report = (self.request.take()).and_then(|request| request.report().map(Box::new));
        (self.part, self.idle) = (None, None);
    }
}

/// Nothing in it is pinned in place.
impl<C, R: Body> Unpin for ResumingBody<C, R> {}

impl<S, F, E, B, P, W, Res, R> Body for ResumingBody<Request<S, F, B, P, W, R>, R>
where
    S: Service<Res::Request, Future = F, Error = E> + Clone,
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
    Res: Wire<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        // The idle timer and a resume need a runtime, although reading the inner body may not.
        let runtime = Handle::try_current()
            .err()
            .and_then(|_| self.runtime.clone());
        let _entered = runtime.as_ref().map(Handle::enter);
        for _ in 0..TURN {
            if self.request.is_none() {
                return Poll::Ready(None);
            } else if self.part.is_some() {
                if let Some(frame) = ready!(self.poll_part(cx)) {
                    return Poll::Ready(Some(Ok(frame)));
                }
            } else if let Err(error) = ready!(self.poll_next_part(cx)) {
                (self.request, self.idle) = (None, None);
                return Poll::Ready(Some(Err(error)));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        let has_ended = |part: &Part<R>| part.body.is_end_stream();
        self.download.missing.is_empty() && self.part.as_ref().is_none_or(has_ended)
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.download.missing.end - self.download.missing.start)
    }
}

impl<S, F, E, B, P, W, Res, R> Resumable for ResumingBody<Request<S, F, B, P, W, R>, R>
where
    S: Service<Res::Request, Future = F, Error = E> + Clone,
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
    Res: Wire<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError>>,
    Self: Send,
{
    fn report(&self) -> Option<Report> {
        match &self.request {
            Some(request) => request.report(),
            None => self.report.as_deref().cloned(),
        }
    }
}
