//! Notices a peer that lets nothing move.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use crate::driver::Route;
use crate::http::upload::body::Body;
use crate::report::BoxError;
use crate::sync::{Mutex, lock, unlocked};
use crate::time::{Clock, Sleep, SleepKind, after};

/// The most of an upload that a client gets at once. It asks for more only as the peer takes it.
const SLICE: usize = 64 * 1024;

/// The error of a body that has stalled.
pub(crate) fn stalled() -> BoxError {
    let text = "the response's body did not arrive within its `idle_timeout` or its caller's limit";
    io::Error::new(io::ErrorKind::TimedOut, text).into()
}

/// The timer of one attempt's upload and response body.
pub(crate) struct Idle {
    limit: Duration,
    /// The caller's hard limit, which ends a body even if it moves.
    until: Option<Instant>,
    clock: Arc<dyn Clock>,
    /// Since when the response has been waited for.
    since: Option<Instant>,
    /// How many of its bytes count as movement, how many have come since the last, and in how long.
    least: u64,
    partial: (u64, Duration),
    /// It is left as it is when something moves, and set again when it turns out to be early.
    sleep: Mutex<Option<Sleep>>,
    upload: Option<Arc<Mutex<Upload>>>,
}

#[derive(Clone, Copy)]
enum Upload {
    /// The attempt may be waiting in a line of ours, or for a connection.
    Unbegun,
    /// The client has not asked for more of it since then.
    WaitsForPeer(Instant),
    WaitsForSource,
    Ended(Instant),
}

impl Idle {
    /// The timer of a response body, unless there is neither a `limit` nor a hard one.
    pub(crate) fn of_body(limit: Option<Duration>, route: &Route) -> Option<Self> {
        let limit = limit.or(route.until.map(|_| Duration::MAX))?;
        Some(Self::new(limit, route))
    }

    pub(crate) fn new(limit: Duration, route: &Route) -> Self {
        Self {
            limit,
            until: route.until,
            clock: route.shared.clock.clone(),
            since: None,
            least: 1,
            partial: Default::default(),
            sleep: Mutex::default(),
            upload: None,
        }
    }

    /// Counts a body as stalled unless it gives at `least` this many bytes within the limit.
    pub(crate) fn expecting(self, least: u64) -> Self {
        Self { least, ..self }
    }

    /// Starts again after a stall, with twice the limit.
    pub(crate) fn double(&mut self) {
        self.stop();
        (self.limit, self.partial) = (self.limit.saturating_mul(2), Default::default());
    }

    /// A timer for an attempt that uploads `body`, and the body to send in its place.
    pub(crate) fn of_upload(limit: Duration, route: &Route, body: Body) -> (Self, Body) {
        let state = Arc::new(Mutex::new(Upload::Unbegun));
        let mut idle = Self::new(limit, route);
        idle.upload = Some(state.clone());
        let (clock, rest) = (idle.clock.clone(), Bytes::new());
        (
            idle,
            Body::wrap(Watched {
                body,
                rest,
                state,
                clock,
            }),
        )
    }

    /// Ready when an attempt that has no response yet has stalled. A server may take any time to
    /// answer an upload that has ended.
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(Upload::Ended(_)) = self.upload() {
            self.stop();
            return Poll::Pending;
        }
        self.poll(cx)
    }

    pub(crate) fn is_out_of_time(&self) -> bool {
        self.until.is_some_and(|until| until <= self.clock.now())
    }

    /// Stops the time until a body is next waited for.
    pub(crate) fn stop(&mut self) {
        (self.since, *unlocked(&mut self.sleep)) = (None, None);
    }

    /// Takes in what a response's body gave when it was `polled`.
    #[inline]
    pub(crate) fn has_stalled<E>(
        &mut self,
        polled: &Poll<Option<Result<Frame<Bytes>, E>>>,
        cx: &mut Context<'_>,
    ) -> bool {
        match polled {
            Poll::Pending => return self.poll(cx).is_ready(),
            Poll::Ready(Some(Ok(_))) if self.is_out_of_time() => return true,
            Poll::Ready(Some(Ok(frame))) => {
                let len = frame
                    .data_ref()
                    .map_or(self.least, |data| data.len() as u64);
                let (bytes, mut waited) = (self.partial.0.saturating_add(len), self.partial.1);
                if let Some(since) = self.since.take().filter(|_| bytes < self.least) {
                    waited += self.clock.now().saturating_duration_since(since);
                }
                self.partial = if bytes < self.least {
                    (bytes, waited)
                } else {
                    Default::default()
                };
            }
            Poll::Ready(_) => self.stop(),
        }
        false
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let since = *self.since.get_or_insert_with(|| self.clock.now());
        loop {
            let mut sleep = match unlocked(&mut self.sleep).take() {
                Some(sleep) => sleep,
                None => self.clock.sleep_until(self.due(since), SleepKind::Timeout),
            };
            if sleep.as_mut().poll(cx).is_pending() {
                *unlocked(&mut self.sleep) = Some(sleep);
                return Poll::Pending;
            }
            if self.due(since) <= self.clock.now() {
                return Poll::Ready(());
            }
        }
    }

    /// A peer may be silent because it waits for the upload, so that counts as movement too.
    fn due(&self, since: Instant) -> Instant {
        let moved = match self.upload() {
            None => since,
            Some(Upload::Unbegun | Upload::WaitsForSource) => self.clock.now(),
            Some(Upload::WaitsForPeer(at) | Upload::Ended(at)) => at.max(since),
        };
        let due = after(moved, self.limit.saturating_sub(self.partial.1));
        self.until.map_or(due, |until| until.min(due))
    }

    fn upload(&self) -> Option<Upload> {
        self.upload.as_ref().map(|upload| *lock(upload))
    }
}

/// An upload that notes whom it waits for.
struct Watched {
    body: Body,
    /// What the client has yet to get of the last frame.
    rest: Bytes,
    state: Arc<Mutex<Upload>>,
    clock: Arc<dyn Clock>,
}

impl Watched {
    fn poll_slice(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.rest.is_empty() {
            match ready!(http_body::Body::poll_frame(Pin::new(&mut self.body), cx)) {
                Some(Ok(frame)) if frame.is_data() => {
                    self.rest = frame.into_data().unwrap_or_default()
                }
                other => return Poll::Ready(other),
            }
        }
        let slice = self.rest.split_to(self.rest.len().min(SLICE));
        Poll::Ready(Some(Ok(Frame::data(slice))))
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        // The source may also be slow by blocking its thread.
        *lock(&self.state) = Upload::WaitsForSource;
        let frame = ready!(self.poll_slice(cx));
        let goes_on = matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !self.is_end_stream();
        let now = self.clock.now();
        *lock(&self.state) = if goes_on {
            Upload::WaitsForPeer(now)
        } else {
            Upload::Ended(now)
        };
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint() + SizeHint::with_exact(self.rest.len() as u64)
    }
}

/// A client drops a body once it has written the length that the head declares.
impl Drop for Watched {
    fn drop(&mut self) {
        let now = self.clock.now();
        *lock(&self.state) = Upload::Ended(now);
    }
}
