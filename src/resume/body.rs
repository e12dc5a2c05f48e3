//! Reads a download part by part.

use std::mem::replace;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tokio::runtime::Handle;

use super::content_range::UNKNOWN;
use super::download::Download;
use super::part::{Part, Read};
use super::request::{NextPart, Why};
use super::timers::unless_timers_are_gone;
use crate::driver::Route;
use crate::http::{Idle, ResponseBody, Resumable, stalled};
use crate::report::{BoxError, Error, Report, StopReason};

/// This many new bytes renew the policy's attempts and time limits. Under the default idle limit, a
/// connection that takes longer than that limit to bring them has stalled.
const PROGRESS: u64 = 4096;
/// Frames skipped in one turn, so that a part which is always ready cannot hog the thread.
const TURN: usize = 256;

pub(super) struct ResumingBody<N, R: Body> {
    request: Request<N>,
    download: Download,
    /// The part that gave the last bytes, unless it has ended or failed. Then there is a `resume`.
    current: Option<Part<R>>,
    is_first_part: bool,
    resume: Option<Resume<R>>,
    /// How long the first response's head took, which says how slow the server is.
    head_took: Duration,
    /// The offset of the body's first byte, and of the first that came after the last renewal.
    start: u64,
    renewed_at: u64,
    /// The runtime that it was handed over in, for a reader that polls it outside of any.
    runtime: Option<Handle>,
}

enum Request<N> {
    Open(N),
    /// The body has ended or failed. If it ended after a resume, this is its report.
    Closed(Option<Box<Report>>),
}

/// How far a request for the missing bytes has come.
enum Resume<R: Body> {
    Asking,
    /// Its head fits, and its body has yet to prove good.
    Comparing(Part<R>),
}

/// What the reader gets, if anything yet.
type Given = Option<Result<Frame<Bytes>, Error>>;

impl<N: NextPart<R>, R: Body<Data = Bytes, Error: Into<BoxError>>> ResumingBody<N, R> {
    pub(super) fn new(
        request: N,
        download: Download,
        body: ResponseBody<R>,
        head_took: Duration,
    ) -> Self {
        let (span, start) = (
            (download.missing.clone(), download.total),
            download.missing.start,
        );
        Self {
            current: Some(Part::new(body, span, idle(request.route()))),
            request: Request::Open(request),
            download,
            is_first_part: true,
            resume: None,
            head_took,
            start,
            renewed_at: start,
            runtime: Handle::try_current().ok(),
        }
    }

    /// Moves the resume on. It takes the place of a part that has only stalled once it has made progress.
    fn poll_resume(&mut self, cx: &mut Context<'_>) -> Poll<Given> {
        let (Request::Open(request), Some(resume)) = (&mut self.request, &mut self.resume) else {
            return Poll::Pending;
        };
        let Resume::Comparing(part) = resume else {
            let polled = unless_timers_are_gone(|| request.poll(cx));
            return Poll::Ready(match ready!(polled.unwrap_or(Poll::Ready(None))) {
                Some((response, source, endpoint)) => self.check(response, source, endpoint),
                None => self.give_up(),
            });
        };
        let delivered = self.download.missing.start - self.start;
        let read = ready!(part.poll(&mut self.download, false, cx));
        if matches!(&read, Read::Data(data) if !data.is_empty() && part.given == data.len() as u64)
        {
            request.note_resumed(delivered);
        }
        let least = if self.current.is_some() { PROGRESS } else { 1 };
        let has_proved_good = part.given >= least || self.download.missing.is_empty();
        if let (Read::Data(_), true) = (&read, has_proved_good)
            && let Some(Resume::Comparing(part)) = self.resume.take()
        {
            request.take_over();
            (self.current, self.is_first_part) = (Some(part), false);
        }
        Poll::Ready(self.act_on(read, true))
    }

    fn poll_current(&mut self, cx: &mut Context<'_>) -> Poll<Given> {
        let (Request::Open(request), Some(part)) = (&mut self.request, &mut self.current) else {
            return Poll::Pending;
        };
        let read = ready!(part.poll(&mut self.download, self.is_first_part, cx));
        let (route, is_resuming) = (request.route(), self.resume.is_some());
        match &read {
            Read::Data(_) if !is_resuming || part.given < PROGRESS => {}
            Read::Data(_) | Read::Done(_) => {
                if self.resume.take().is_some() {
                    request.call_off();
                }
            }
            // Nobody asked for this limit, so it must not end a download that would finish.
            Read::Stalled if route.settings().resume_after.is_some() && route.has_time() => {
                part.idle.as_mut().map(Idle::double);
                part.given = 0;
            }
            _ => self.current = None,
        }
        Poll::Ready(match read {
            Read::Data(_) | Read::Done(_) => self.act_on(read, !is_resuming),
            _ if is_resuming => None,
            _ => self.act_on(read, !is_resuming),
        })
    }

    /// Goes on from what a part gave, which `is_latest` unless a resume has followed it.
    fn act_on(&mut self, read: Read, is_latest: bool) -> Given {
        let why = match read {
            Read::Data(data) => {
                let has_worked =
                    !data.is_empty() && (self.has_progressed() || self.download.missing.is_empty());
                if let (Request::Open(request), true) = (&mut self.request, is_latest && has_worked)
                {
                    request.confirm();
                }
                if self.download.missing.is_empty() && !self.is_first_part {
                    self.close();
                }
                return (!data.is_empty()).then(|| Ok(Frame::data(data)));
            }
            Read::Done(trailers) => {
                self.close();
                return trailers.map(Ok);
            }
            Read::UsedUp => Why::Partial,
            Read::Differs => Why::Unusable(StopReason::Changed),
            Read::Stalled => Why::Failed(stalled()),
            Read::Failed(error) => Why::Failed(error),
        };
        self.ask_for_the_rest(why)
    }

    fn check(
        &mut self,
        response: Response<ResponseBody<R>>,
        source: Option<u64>,
        endpoint: usize,
    ) -> Given {
        let (head, body) = response.into_parts();
        match (self.download.check(&head, source, endpoint), &self.request) {
            (Ok(Some(span)), Request::Open(request)) => {
                self.resume = Some(Resume::Comparing(Part::new(
                    body,
                    span,
                    idle(request.route()),
                )));
                None
            }
            (Ok(_), _) => self.ask_for_the_rest(Why::Partial),
            (Err(reason), _) => self.ask_for_the_rest(Why::Unusable(reason)),
        }
    }

    fn ask_for_the_rest(&mut self, why: Why) -> Given {
        let progress = self.has_progressed();
        if progress {
            self.renewed_at = self.download.missing.start;
        }
        self.resume = Some(Resume::Asking);
        if let Request::Open(request) = &mut self.request {
            let allowance = self.head_took.saturating_mul(2);
            let limit = idle_timeout(request.route()).map(|limit| limit.saturating_add(allowance));
            request.ask(why, progress, self.download.request(), limit);
        }
        None
    }

    /// No resume has worked. That ends the body, unless the part that stalled may yet go on.
    fn give_up(&mut self) -> Given {
        self.resume = None;
        match &mut self.request {
            Request::Open(request) if self.current.is_some() && request.route().has_time() => {
                request.call_off();
                return None;
            }
            _ => self.current = None,
        }
        match replace(&mut self.request, Request::Closed(None)) {
            Request::Open(request) => Some(Err(request.into_error())),
            Request::Closed(_) => None,
        }
    }

    fn has_progressed(&self) -> bool {
        self.download.missing.start - self.renewed_at >= PROGRESS
    }

    fn close(&mut self) {
        self.request = Request::Closed(self.request.report().map(Box::new));
        (self.current, self.resume) = (None, None);
        self.download.missing.end = self.download.missing.start;
    }
}

impl<N> Request<N> {
    fn report<R: Body>(&self) -> Option<Report>
    where
        N: NextPart<R>,
    {
        match self {
            Self::Open(request) => request.report(),
            Self::Closed(report) => report.as_deref().cloned(),
        }
    }
}

fn idle_timeout(route: &Route) -> Option<Duration> {
    route
        .settings()
        .idle_timeout
        .or(route.settings().resume_after)
}

/// The timer of one part.
fn idle(route: &Route) -> Option<Idle> {
    let least = route.settings().resume_after.map_or(1, |_| PROGRESS);
    Idle::of_body(idle_timeout(route), route).map(|idle| idle.expecting(least))
}

/// Nothing in it is pinned in place.
impl<N, R: Body> Unpin for ResumingBody<N, R> {}

impl<N: NextPart<R>, R: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResumingBody<N, R> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Given> {
        // The idle timer and a resume need a runtime, although reading the inner body may not.
        let runtime = Handle::try_current()
            .err()
            .and_then(|_| self.runtime.clone());
        let _entered = runtime.as_ref().map(Handle::enter);
        for _ in 0..TURN {
            if let Request::Closed(_) = self.request {
                return Poll::Ready(None);
            }
            let given = match self.poll_resume(cx) {
                Poll::Ready(given) => given,
                Poll::Pending => ready!(self.poll_current(cx)),
            };
            if given.is_some() {
                return Poll::Ready(given);
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.download.missing.is_empty() && self.current.as_ref().is_none_or(Part::has_ended)
    }

    fn size_hint(&self) -> SizeHint {
        match self.download.missing.end {
            UNKNOWN => SizeHint::new(),
            end => SizeHint::with_exact(end - self.download.missing.start),
        }
    }
}

impl<N: NextPart<R>, R: Body<Data = Bytes, Error: Into<BoxError>>> Resumable for ResumingBody<N, R>
where
    Self: Send,
{
    fn report(&self) -> Option<Report> {
        self.request.report()
    }
}
