use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::frames::{Frames, Source};
use crate::http::memory::Charge;
use crate::http::response::read_ahead::less;
use crate::report::{BoxError, StopReason};
use crate::sync::{Mutex, lock};

/// The request's handle on the shared frames. Dropping it cuts off every reader but the one committed to.
pub(crate) struct Recording {
    shared: Arc<Mutex<Frames>>,
    /// The source's hint before any of it was read, so that every attempt is framed alike.
    hint: SizeHint,
    winner: Option<u32>,
}

/// One attempt's view of the body.
pub(crate) struct Reader {
    shared: Arc<Mutex<Frames>>,
    attempt: u32,
    hint: SizeHint,
    ended: bool,
}

impl Recording {
    /// Starts recording `source`, with a reader for `attempt`.
    pub(crate) fn new(source: Source, attempt: u32, charge: Charge) -> (Self, Reader) {
        let hint = source.size_hint();
        let mut frames = Frames::new(source, charge);
        frames.add_cursor(attempt);
        let shared = Arc::new(Mutex::new(frames));
        let winner = None;
        let recording = Self {
            shared,
            hint,
            winner,
        };
        let reader = recording.reader(attempt);
        (recording, reader)
    }

    /// The most bytes that the body has, if its source said.
    pub(crate) fn len(&self) -> Option<u64> {
        self.hint.upper()
    }

    /// Why the body cannot be sent again, if so.
    pub(crate) fn why_lost(&self) -> Option<StopReason> {
        lock(&self.shared).closed
    }

    /// A reader from the start. Unless it runs `beside` the others, they are cut off.
    pub(crate) fn replay(&self, attempt: u32, beside: bool) -> Result<Reader, StopReason> {
        change(&self.shared, |shared| {
            shared.closed.map_or(Ok(()), Err)?;
            shared.cursors.retain(|_| beside);
            shared.add_cursor(attempt);
            Ok(self.reader(attempt))
        })
    }

    /// Notes that `attempt` has failed, so that its upload is the first to give way.
    pub(crate) fn demote(&self, attempt: u32) {
        let mut shared = lock(&self.shared);
        (shared.cursors.iter_mut()).for_each(|cursor| cursor.failed |= cursor.attempt == attempt);
    }

    /// Whether an attempt that has failed is still uploading.
    pub(crate) fn has_failed_readers(&self) -> bool {
        lock(&self.shared).cursors.iter().any(|c| c.failed)
    }

    pub(crate) fn cut_off_failed_readers(&self) {
        change(&self.shared, |shared| shared.cursors.retain(|c| !c.failed));
    }

    /// Whether the client has polled the reader of `attempt`, which is the latest.
    pub(crate) fn was_polled(&self, attempt: u32) -> bool {
        lock(&self.shared).last_polled == attempt
    }

    /// Stops recording, since no attempt can follow `attempt`.
    pub(crate) fn leave_to(&self, attempt: u32) {
        change(&self.shared, |shared| {
            let reason = shared.closed.unwrap_or(StopReason::AttemptsUsed);
            shared.close(reason, Some(attempt));
        });
    }

    /// Lets `attempt` finish its upload after the recording is dropped.
    pub(crate) fn commit(&mut self, attempt: u32) {
        self.winner = Some(attempt);
    }

    /// Starts over with a new `source`, which is not kept. The old readers are cut off.
    pub(crate) fn restart(&mut self, source: Source, attempt: u32) -> Reader {
        let charge = Charge::new(0, lock(&self.shared).charge.memory());
        let reader;
        (*self, reader) = Self::new(source, attempt, charge);
        reader
    }

    fn reader(&self, attempt: u32) -> Reader {
        Reader {
            shared: self.shared.clone(),
            attempt,
            hint: self.hint,
            ended: false,
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        change(&self.shared, |shared| {
            shared.close(StopReason::Succeeded, self.winner)
        });
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        change(&self.shared, |shared| {
            shared
                .cursors
                .retain(|cursor| cursor.attempt != self.attempt)
        });
    }
}

/// Changes who may read, frees what nobody can reach any more, and tells the waiting readers.
fn change<T>(shared: &Mutex<Frames>, act: impl FnOnce(&mut Frames) -> T) -> T {
    let mut shared = lock(shared);
    let result = act(&mut shared);
    let _source = shared.free_unreachable();
    let waiting = shared.waiting.clone();
    drop(shared);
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
        let mut shared = lock(&self.shared);
        let has_others = shared.cursors.len() > 1;
        let polled = shared.poll_next(self.attempt, cx);
        let others = has_others.then(|| shared.waiting.clone());
        drop(shared);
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
