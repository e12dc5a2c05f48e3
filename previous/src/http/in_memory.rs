use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::Guard;
use super::trace::Trace;

/// A request body in memory, which can tell its attempt's trace that the client has polled it.
pub struct InMemory {
    bytes: Bytes,
    trace: Option<Arc<Trace>>,
}

impl InMemory {
    pub const fn new(bytes: Bytes) -> Self {
        Self { bytes, trace: None }
    }

    #[inline]
    pub fn share(&self, guard: Guard<'_>) -> Self {
        let trace = match guard {
            // hyper never polls an empty body.
            Guard::Watch(trace) if !self.bytes.is_empty() => Some(trace.get_or_insert_default()),
            _ => None,
        };
        Self {
            bytes: self.bytes.clone(),
            trace: trace.cloned(),
        }
    }
}

impl Body for InMemory {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.trace.take().inspect(|trace| trace.note_body_polled());
        let bytes = Some(std::mem::take(&mut self.bytes)).filter(|bytes| !bytes.is_empty());
        Poll::Ready(bytes.map(Frame::data).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.bytes.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes.len() as u64)
    }
}
