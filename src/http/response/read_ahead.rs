//! The start of a response body that the layer has read, and the rest that it has not.

use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body::{Body, Frame, SizeHint};

use super::error::Fault;
use super::idle::Idle;
use crate::http::memory::{Charge, Memory};
use crate::report::StopReason;

/// How much of a failed response is read while its request waits.
const DRAIN_LIMIT: usize = 64 * 1024;
/// Frames read in one turn, so that a body which is always ready cannot hog the thread.
const TURN: usize = 1024;

pub(crate) type Polled<E> = Poll<Option<Result<Frame<Bytes>, Fault<E>>>>;

/// A body that has been read from. It yields `read` and `excess`. Then it fails if it is
/// `truncated`, and otherwise yields `rest` or `last`.
pub(crate) struct Prefixed<B: Body> {
    read: Vec<u8>,
    /// What there was no need to copy of the last frame.
    excess: Bytes,
    truncated: bool,
    rest: Option<Pin<Box<B>>>,
    /// The trailers or the error that the body ended on.
    last: Option<Result<Frame<Bytes>, Fault<B::Error>>>,
    /// Ends `rest` if it stalls.
    pub idle: Option<Box<Idle>>,
    hint: SizeHint,
    /// Once it is being drained: the bytes seen so far, and the charge for those in `read`.
    drained: Option<(usize, Charge)>,
}

impl<B: Body<Data = Bytes>> Prefixed<B> {
    pub(crate) fn new(body: B) -> Self {
        Self {
            hint: body.size_hint(),
            rest: Some(Box::pin(body)),
            ..Self::of_bytes(Bytes::new())
        }
    }

    pub(crate) fn of_bytes(bytes: Bytes) -> Self {
        Self {
            read: Vec::new(),
            hint: SizeHint::with_exact(bytes.len() as u64),
            excess: bytes,
            truncated: false,
            rest: None,
            last: None,
            idle: None,
            drained: None,
        }
    }

    /// Reads until `least` bytes are held, or the body has ended or failed. The first `limit` of
    /// those that it holds are then in one piece.
    pub(crate) fn poll_read(
        &mut self,
        least: usize,
        limit: usize,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        for _ in 0..TURN {
            let wants_more = self.read.len() + self.excess.len() < least && self.has_more();
            // A lone frame is left as it is. Several are joined, up to the limit.
            if wants_more || !self.read.is_empty() {
                let room = limit.saturating_sub(self.read.len());
                let taken = self.excess.split_to(room.min(self.excess.len()));
                self.read.extend_from_slice(&taken);
            }
            if !wants_more {
                return Poll::Ready(());
            }
            self.excess = ready!(self.poll_data(cx));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Reads a failed response so that its connection is free, and keeps what `memory` has room
    /// for. Unless it `reads`, it drops the rest at once. Ready when the inner body is gone.
    pub(crate) fn poll_drain(
        &mut self,
        reads: bool,
        memory: &Arc<Memory>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if self.drained.is_none() {
            self.idle = None;
            self.drained = Some((0, Charge::new(DRAIN_LIMIT, memory)));
            let (read, excess) = (take(&mut self.read), take(&mut self.excess));
            self.keep(&read);
            self.keep(&excess);
        }
        for _ in 0..TURN {
            let seen = self.drained.as_ref().map_or(0, |(seen, _)| *seen);
            if !reads || seen > DRAIN_LIMIT || !self.has_more() {
                self.truncated |= self.has_more();
                self.rest = None;
                return Poll::Ready(());
            }
            let data = ready!(self.poll_data(cx));
            self.keep(&data);
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drained.is_some()
    }

    /// Copies `data`, since a frame keeps the whole buffer alive that it was read into.
    fn keep(&mut self, data: &[u8]) {
        let Some((seen, charge)) = &mut self.drained else {
            return;
        };
        *seen = seen.saturating_add(data.len());
        if self.truncated {
            return;
        }
        let (len, capacity) = (self.read.len(), self.read.capacity());
        let needed = (*seen).min(DRAIN_LIMIT);
        let grown = needed.max(capacity * 2).min(DRAIN_LIMIT);
        if needed > capacity && charge.try_add(grown - capacity) {
            self.read.reserve_exact(grown - len);
        }
        let room = needed.min(self.read.capacity()) - len;
        self.read.extend_from_slice(&data[..room]);
        self.truncated = room < data.len();
    }

    pub(crate) fn has_more(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| !rest.is_end_stream())
    }

    /// The inner body's next data. If it has ended instead, this is empty.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        self.last = match ready!(self.poll_rest(cx)).map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => return Poll::Ready(data),
            Some(Ok(Err(mut trailers))) => {
                trailers.trailers_mut().map(unshare);
                Some(Ok(trailers))
            }
            Some(Err(fault)) => Some(Err(fault)),
            None => None,
        };
        self.rest = None;
        Poll::Ready(Bytes::new())
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Polled<B::Error> {
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let polled = rest.as_mut().poll_frame(cx);
        if (self.idle.as_mut()).is_some_and(|idle| idle.has_stalled(&polled, cx)) {
            let reason = match self.idle.as_deref().is_some_and(Idle::is_out_of_time) {
                true => StopReason::CallerDeadline,
                false => StopReason::NotResumable,
            };
            self.rest = None;
            return Poll::Ready(Some(Err(Fault::Stalled(reason))));
        }
        polled.map_err(Fault::Inner)
    }

    pub(crate) fn prefix(&self, limit: usize) -> Option<&[u8]> {
        let held: &[u8] = match self.read.is_empty() {
            true => &self.excess,
            false => &self.read,
        };
        let is_broken = matches!(self.last, Some(Err(_)));
        (!is_broken).then(|| held.get(..limit).unwrap_or(held))
    }

    pub(crate) fn hand_over(&mut self) {
        self.drained = None;
    }

    pub(crate) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled<B::Error> {
        let frame = if !self.read.is_empty() {
            Some(Ok(Frame::data(take(&mut self.read).into())))
        } else if !self.excess.is_empty() {
            Some(Ok(Frame::data(take(&mut self.excess))))
        } else if self.truncated {
            (self.truncated, self.rest, self.last) = (false, None, None);
            return Poll::Ready(Some(Err(Fault::Truncated)));
        } else if self.rest.is_some() {
            ready!(self.poll_rest(cx))
        } else {
            self.last.take()
        };
        if let Some(Ok(frame)) = &frame {
            self.hint = less(&self.hint, frame.data_ref().map_or(0, Bytes::len));
        }
        Poll::Ready(frame)
    }

    pub(crate) fn is_end_stream(&self) -> bool {
        let held = !self.read.is_empty() || !self.excess.is_empty();
        !(held || self.truncated || self.last.is_some() || self.has_more())
    }

    pub(crate) fn size_hint(&self) -> SizeHint {
        self.hint
    }
}

/// Gives each value memory of its own. As hyper reads them, they keep its read buffer alive.
pub(crate) fn unshare(headers: &mut HeaderMap) {
    for value in headers.values_mut() {
        if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
            copy.set_sensitive(value.is_sensitive());
            *value = copy;
        }
    }
}

/// `hint`, once `read` more bytes have gone. It stays as exact, or as vague, as it was.
pub(crate) fn less(hint: &SizeHint, read: usize) -> SizeHint {
    let mut less = SizeHint::new();
    less.set_lower(hint.lower().saturating_sub(read as u64));
    if let Some(upper) = hint.upper() {
        less.set_upper(upper.saturating_sub(read as u64));
    }
    less
}
