//! A streamed request body, recorded as it flows so that later attempts can read it again.
//!
//! The tape owns the source. Each attempt has a [`Reader`], which replays the recorded frames and
//! then pulls from the source itself; nothing is read ahead. The request's [`Recording`]
//! decides which readers are live. A reader that is not ends in an error, never in a clean short
//! end. Once recording stops, at most one reader is live, and frames are freed as it passes them.

mod track;
mod waiting;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use self::track::Track;
use super::memory::Charge;
use super::prefix::less;
use crate::engine::BoxError;
use crate::schedule::StopReason;
use crate::sync::{Mutex, lock};

pub type Source = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

/// The request's handle on its tape. Dropping it cuts off every reader but the one committed to.
pub struct Recording {
    tape: Arc<Mutex<Track>>,
    /// The source's hint before any of it was read, so that every attempt is framed alike.
    hint: SizeHint,
    winner: Option<u32>,
}

/// One attempt's view of the body.
pub struct Reader {
    tape: Arc<Mutex<Track>>,
    attempt: u32,
    hint: SizeHint,
    ended: bool,
}

impl Recording {
    /// Starts recording `source`, with a reader for `attempt`.
    pub fn new(source: Source, attempt: u32, charge: Charge) -> (Self, Reader) {
        let hint = source.size_hint();
        let mut track = Track::new(source, charge);
        track.add_cursor(attempt);
        let tape = Arc::new(Mutex::new(track));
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
            tape.cursors.retain(|_| beside);
            tape.add_cursor(attempt);
            Ok(self.reader(attempt))
        })
    }

    /// Notes that `attempt` has failed, so that its upload is the first to give way.
    pub fn demote(&self, attempt: u32) {
        let mut tape = lock(&self.tape);
        (tape.cursors.iter_mut()).for_each(|cursor| cursor.failed |= cursor.attempt == attempt);
    }

    /// Whether the client has polled the reader of `attempt`, which is the latest.
    pub fn was_polled(&self, attempt: u32) -> bool {
        lock(&self.tape).last_polled == attempt
    }

    /// Stops recording, since no attempt can follow `attempt`.
    pub fn leave_to(&self, attempt: u32) {
        change(&self.tape, |tape| {
            let reason = tape.closed.unwrap_or(StopReason::AttemptsUsed);
            tape.close(reason, Some(attempt));
        });
    }

    /// Lets `attempt` finish its upload after the recording is dropped.
    pub fn commit(&mut self, attempt: u32) {
        self.winner = Some(attempt);
    }

    /// Starts over with a new `source`, which is not kept. The old readers are cut off.
    pub fn restart(&mut self, source: Source, attempt: u32) -> Reader {
        let charge = Charge::new(0, lock(&self.tape).charge.memory());
        let reader;
        (*self, reader) = Self::new(source, attempt, charge);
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
            tape.cursors.retain(|cursor| cursor.attempt != self.attempt)
        });
    }
}

/// Changes who may read, frees what nobody can reach any more, and tells the waiting readers.
fn change<T>(tape: &Mutex<Track>, act: impl FnOnce(&mut Track) -> T) -> T {
    let mut tape = lock(tape);
    let result = act(&mut tape);
    let _source = tape.free_unreachable();
    let waiting = tape.waiting.clone();
    drop(tape);
    waiting.wake_all();
    result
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
        let shared = tape.cursors.len() > 1;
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
