//! The state that a recording and its readers share.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};

use super::waiting::Waiting;
use crate::http::memory::Charge;
use crate::http::response::read_ahead::unshare;
use crate::report::{BoxError, StopReason};

/// What a frame costs to keep beyond its bytes: its slot, and the header of its allocation.
const FRAME_OVERHEAD: usize = 96;

/// No read from a connection gives a frame this long.
const IN_MEMORY: usize = 512 * 1024;

pub(crate) type Source = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;
type PollResult<T> = Poll<Result<T, BoxError>>;

#[derive(Debug, thiserror::Error)]
#[error("this attempt's request body was cut off: another attempt has it, or its source failed")]
struct CutOff;

pub(crate) struct Frames {
    /// `None` once it has ended or failed, and while it is being polled.
    source: Option<Source>,
    ended: bool,
    frames: VecDeque<Piece>,
    /// How many frames came before the first that is held.
    freed: usize,
    /// The live readers, oldest first.
    pub cursors: Vec<Cursor>,
    /// Why no further reader can be made, once that is so.
    pub closed: Option<StopReason>,
    pub charge: Charge,
    /// The latest attempt whose reader has been polled.
    pub last_polled: u32,
    pub waiting: Waiting,
}

pub(crate) struct Cursor {
    pub attempt: u32,
    /// Whether its attempt has failed, although the upload goes on.
    pub failed: bool,
    read: usize,
}

#[derive(Clone)]
enum Piece {
    Data(Bytes),
    /// A whole body that was in memory already, and so costs nothing to keep.
    Whole(Bytes),
    Trailers(Box<HeaderMap>),
}

impl Frames {
    pub(crate) fn new(source: Source, charge: Charge) -> Self {
        Self {
            source: Some(source),
            ended: false,
            frames: VecDeque::new(),
            freed: 0,
            cursors: Vec::new(),
            closed: None,
            charge,
            last_polled: 0,
            waiting: Waiting::default(),
        }
    }

    pub(crate) fn add_cursor(&mut self, attempt: u32) {
        self.cursors.push(Cursor {
            attempt,
            failed: false,
            read: 0,
        });
    }

    /// Stops recording, and cuts off every reader but that of `survivor`.
    pub(crate) fn close(&mut self, reason: StopReason, survivor: Option<u32>) {
        self.closed = Some(reason);
        self.cursors.retain(|c| Some(c.attempt) == survivor);
    }

    /// Frees the frames that nobody can reach any more, and returns the source if that is one.
    pub(crate) fn free_unreachable(&mut self) -> Option<Source> {
        self.closed?;
        let needed = self.cursors.first().map_or(usize::MAX, |c| c.read);
        while self.freed < needed
            && let Some(piece) = self.frames.pop_front()
        {
            self.freed += 1;
            self.charge.release(piece.cost());
        }
        if self.frames.is_empty() {
            self.frames = VecDeque::new();
        }
        self.source.take_if(|_| self.cursors.is_empty())
    }

    /// The next frame for `attempt`, and whether it is the last.
    pub(crate) fn poll_next(
        &mut self,
        attempt: u32,
        cx: &mut Context<'_>,
    ) -> PollResult<(Option<Frame<Bytes>>, bool)> {
        self.last_polled = self.last_polled.max(attempt);
        let index = self.cursor(attempt)?.read - self.freed;
        if index == self.frames.len() && !self.ended {
            match ready!(self.poll_source(cx))? {
                Some(frame) if self.closed.is_some() => {
                    return Poll::Ready(Ok((Some(frame), self.ended)));
                }
                Some(frame) => self.record(frame),
                None => {}
            }
        }
        let frame = self.frames.get(index).cloned().map(Frame::from);
        let last = self.ended && index + 1 >= self.frames.len();
        self.cursor(attempt)?.read += usize::from(frame.is_some());
        self.free_unreachable();
        Poll::Ready(Ok((frame, last)))
    }

    fn cursor(&mut self, attempt: u32) -> Result<&mut Cursor, CutOff> {
        let found = self.cursors.iter_mut().find(|c| c.attempt == attempt);
        found.ok_or(CutOff)
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> PollResult<Option<Frame<Bytes>>> {
        // Taken out, so that a source which fails or panics is never polled again.
        let mut source = self.source.take().ok_or(CutOff)?;
        // A source keeps one waker, and the reader that polled last may never poll again.
        let all = (self.cursors.len() > 1).then(|| self.waiting.join(cx.waker()).fan_out());
        let mut cx = Context::from_waker(all.as_ref().unwrap_or(cx.waker()));
        let frame = match source.as_mut().poll_frame(&mut cx) {
            Poll::Pending => {
                if all.is_none() {
                    self.waiting.join(cx.waker());
                }
                self.source = Some(source);
                return Poll::Pending;
            }
            Poll::Ready(Some(Err(error))) => {
                self.close(StopReason::BodyFailed, None);
                self.free_unreachable();
                return Poll::Ready(Err(error));
            }
            Poll::Ready(frame) => frame.and_then(Result::ok),
        };
        // A client stops polling at trailers or at `is_end_stream`, without waiting for `None`.
        self.ended = frame.as_ref().is_none_or(Frame::is_trailers) || source.is_end_stream();
        self.source = Some(source).filter(|_| !self.ended);
        Poll::Ready(Ok(frame))
    }

    /// Keeps `frame`. If that passes a limit, the body is left to the oldest attempt that has not
    /// failed, so that a hedge never costs a request the upload that it would have had without one.
    fn record(&mut self, frame: Frame<Bytes>) {
        let mut piece = match frame.into_data() {
            Ok(data) => Piece::Data(data),
            Err(other) => Piece::Trailers(Box::new(other.into_trailers().unwrap_or_default())),
        };
        let is_whole = self.frames.is_empty() && self.ended && !self.charge.allows_nothing();
        if let Piece::Data(data) = &mut piece
            && (is_whole && data.len() >= IN_MEMORY)
        {
            piece = Piece::Whole(std::mem::take(data));
        } else if self.charge.try_add(piece.cost()) {
            // A frame is a slice of a read buffer, all of which it would keep alive uncharged.
            match &mut piece {
                Piece::Data(data) | Piece::Whole(data) => *data = Bytes::copy_from_slice(data),
                Piece::Trailers(trailers) => unshare(trailers),
            }
        } else {
            let survivor = self.cursors.iter().min_by_key(|cursor| cursor.failed);
            self.close(StopReason::BodyTooLarge, survivor.map(|c| c.attempt));
        }
        self.frames.push_back(piece);
    }
}

impl Piece {
    fn cost(&self) -> usize {
        let field = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
            name.as_str().len() + value.len() + FRAME_OVERHEAD
        };
        match self {
            Self::Data(data) => FRAME_OVERHEAD + data.len(),
            Self::Whole(_) => 0,
            Self::Trailers(trailers) => FRAME_OVERHEAD + trailers.iter().map(field).sum::<usize>(),
        }
    }
}

impl From<Piece> for Frame<Bytes> {
    fn from(piece: Piece) -> Self {
        match piece {
            Piece::Data(data) | Piece::Whole(data) => Self::data(data),
            Piece::Trailers(trailers) => Self::trailers(*trailers),
        }
    }
}
