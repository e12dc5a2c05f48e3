//! A streamed request body, recorded as it flows so that later attempts can read it again.
//!
//! The tape owns the source. Each attempt has a [`Reader`], which replays the recorded frames and
//! then pulls from the source itself; nothing is read ahead or copied. The request's [`Recording`]
//! decides which readers are live. A reader that is not ends in an error, never in a clean short
//! end. Once recording stops, at most one reader is live, and frames are freed as it passes them.

mod memory;
mod waiting;

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use self::memory::Charge;
pub use self::memory::ReplayMemory;
use self::waiting::Waiting;
use super::response_body::less;
use crate::engine::BoxError;
use crate::schedule::StopReason;
use crate::sync::{Mutex, lock};

pub type Source = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

type Polled<T> = Poll<Result<T, BoxError>>;

/// What a frame costs to keep beyond its bytes: its slot, and the header of its allocation.
const FRAME_OVERHEAD: usize = 96;

#[derive(Debug, thiserror::Error)]
#[error("this attempt's request body was cut off: another attempt has it, or its source failed")]
struct CutOff;

struct Tape {
    /// `None` once it has ended or failed, and while it is being polled.
    source: Option<Source>,
    ended: bool,
    frames: VecDeque<Piece>,
    /// How many frames came before the first that is held.
    freed: usize,
    /// Each live reader's attempt, and how many frames it has read.
    readers: Vec<(u32, usize)>,
    /// Why no further reader can be made, once that is so.
    closed: Option<StopReason>,
    charge: Charge,
    waiting: Waiting,
}

#[derive(Clone)]
enum Piece {
    Data(Bytes),
    Trailers(Box<HeaderMap>),
}

/// The request's handle on its tape. Dropping it cuts off every reader but the one committed to.
pub struct Recording {
    tape: Arc<Mutex<Tape>>,
    /// The source's hint before any of it was read, so that every attempt is framed alike.
    hint: SizeHint,
    winner: Option<u32>,
}

/// One attempt's view of the body.
pub struct Reader {
    tape: Arc<Mutex<Tape>>,
    attempt: u32,
    hint: SizeHint,
    ended: bool,
}

impl Recording {
    /// Starts recording `source`, with a reader for `attempt`.
    pub fn new(
        source: Source,
        attempt: u32,
        limit: usize,
        memory: Arc<ReplayMemory>,
    ) -> (Self, Reader) {
        let hint = source.size_hint();
        let tape = Arc::new(Mutex::new(Tape {
            source: Some(source),
            ended: false,
            frames: VecDeque::new(),
            freed: 0,
            readers: vec![(attempt, 0)],
            closed: None,
            charge: Charge::new(limit, memory),
            waiting: Waiting::default(),
        }));
        let winner = None;
        let recording = Self { tape, hint, winner };
        let reader = recording.reader(attempt);
        (recording, reader)
    }

    /// Why the body cannot be sent again, if so.
    pub fn obstacle(&self) -> Option<StopReason> {
        lock(&self.tape).closed
    }

    /// A reader from the start. Unless it runs `beside` the others, they are cut off.
    pub fn replay(&self, attempt: u32, beside: bool) -> Result<Reader, StopReason> {
        change(&self.tape, |tape| {
            tape.closed.map_or(Ok(()), Err)?;
            tape.readers.retain(|_| beside);
            tape.readers.push((attempt, 0));
            Ok(self.reader(attempt))
        })
    }

    /// Lets `attempt` finish its upload after the recording is dropped.
    pub fn commit(&mut self, attempt: u32) {
        self.winner = Some(attempt);
    }

    /// Starts over with a new `source`, which is not kept. The old readers are cut off.
    pub fn restart(&mut self, source: Source, attempt: u32) -> Reader {
        let memory = lock(&self.tape).charge.memory().clone();
        let reader;
        (*self, reader) = Self::new(source, attempt, 0, memory);
        reader
    }

    fn reader(&self, attempt: u32) -> Reader {
        Reader {
            tape: self.tape.clone(),
            attempt,
            hint: self.hint,
            ended: false,
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        change(&self.tape, |tape| {
            tape.close(StopReason::Succeeded, self.winner)
        });
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        change(&self.tape, |tape| {
            tape.readers.retain(|(live, _)| *live != self.attempt)
        });
    }
}

/// Changes who may read, frees what nobody can reach any more, and tells the waiting readers.
fn change<T>(tape: &Mutex<Tape>, act: impl FnOnce(&mut Tape) -> T) -> T {
    let mut tape = lock(tape);
    let result = act(&mut tape);
    tape.free_passed();
    let unreachable = tape.closed.is_some() && tape.readers.is_empty();
    let _source = tape.source.take_if(|_| unreachable);
    let waiting = tape.waiting.clone();
    drop(tape);
    waiting.wake_all();
    result
}

impl Tape {
    fn close(&mut self, reason: StopReason, survivor: Option<u32>) {
        self.closed.get_or_insert(reason);
        self.readers.retain(|(live, _)| Some(*live) == survivor);
    }

    fn free_passed(&mut self) {
        if self.closed.is_none() {
            return;
        }
        let needed = self.readers.first().map_or(usize::MAX, |(_, read)| *read);
        while self.freed < needed
            && let Some(piece) = self.frames.pop_front()
        {
            self.freed += 1;
            self.charge.release(piece.cost());
        }
        if self.frames.is_empty() {
            self.frames = VecDeque::new();
        }
    }

    /// The next frame for `attempt`, and whether it is the last.
    fn poll_next(
        &mut self,
        attempt: u32,
        cx: &mut Context<'_>,
    ) -> Polled<(Option<Frame<Bytes>>, bool)> {
        let reader = self.readers.iter_mut().find(|(live, _)| *live == attempt);
        let (_, read) = reader.ok_or(CutOff)?;
        let index = read.saturating_sub(self.freed);
        if let Some(piece) = self.frames.get(index).cloned() {
            *read += 1;
            let last = self.ended && index + 1 == self.frames.len();
            self.free_passed();
            return Poll::Ready(Ok((Some(piece.into()), last)));
        }
        if self.ended {
            return Poll::Ready(Ok((None, true)));
        }
        let frame = std::task::ready!(self.poll_source(cx))?;
        if let (Some(frame), None) = (&frame, self.closed) {
            self.record(frame, attempt);
        }
        Poll::Ready(Ok((frame, self.ended)))
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Polled<Option<Frame<Bytes>>> {
        // Taken out, so that a source which fails or panics is never polled again.
        let mut source = self.source.take().ok_or(CutOff)?;
        // A source keeps one waker, and the reader that polled last may never poll again.
        let all: Option<Waker> =
            (self.readers.len() > 1).then(|| self.waiting.join(cx.waker()).fan_out());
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
                self.closed = Some(StopReason::BodyFailed);
                self.readers.clear();
                self.free_passed();
                return Poll::Ready(Err(error));
            }
            Poll::Ready(frame) => frame.and_then(Result::ok),
        };
        // A client stops polling at trailers or at `is_end_stream`, without waiting for `None`.
        self.ended = frame.as_ref().is_none_or(Frame::is_trailers) || source.is_end_stream();
        self.source = Some(source).filter(|_| !self.ended);
        Poll::Ready(Ok(frame))
    }

    /// Keeps the frame that `attempt` has pulled or, past the limits, leaves the body to it alone.
    fn record(&mut self, frame: &Frame<Bytes>, attempt: u32) {
        let piece = match (frame.data_ref(), frame.trailers_ref()) {
            (_, Some(trailers)) => Piece::Trailers(Box::new(trailers.clone())),
            (data, None) => Piece::Data(data.cloned().unwrap_or_default()),
        };
        if self.charge.try_add(piece.cost()) {
            self.frames.push_back(piece);
            let pulled = self.readers.iter_mut().filter(|(live, _)| *live == attempt);
            pulled.for_each(|(_, read)| *read += 1);
        } else {
            self.close(StopReason::BodyTooLarge, Some(attempt));
            self.free_passed();
        }
    }
}

impl Piece {
    fn cost(&self) -> usize {
        let field = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
            name.as_str().len() + value.len() + FRAME_OVERHEAD
        };
        FRAME_OVERHEAD
            + match self {
                Self::Data(data) => data.len(),
                Self::Trailers(trailers) => trailers.iter().map(field).sum(),
            }
    }
}

impl From<Piece> for Frame<Bytes> {
    fn from(piece: Piece) -> Self {
        match piece {
            Piece::Data(data) => Self::data(data),
            Piece::Trailers(trailers) => Self::trailers(*trailers),
        }
    }
}

impl Body for Reader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let mut tape = lock(&self.tape);
        let shared = tape.readers.len() > 1;
        let polled = tape.poll_next(self.attempt, cx);
        let others = shared.then(|| tape.waiting.clone());
        drop(tape);
        let result = std::task::ready!(polled);
        others.inspect(|others| others.wake_all());
        let (frame, last) = result?;
        self.ended = last;
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            self.hint = less(&self.hint, data.len());
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        self.hint
    }
}
