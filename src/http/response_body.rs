use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

pin_project! {
    /// The inner service's response body, with whatever the layer has read of it put back in front.
    pub struct ResponseBody<B: Body> {
        #[pin]
        untouched: Option<B>,
        opened: Option<Box<Opened<B>>>,
    }
}

/// A body that has been read from. It yields `read`, `excess`, `last`, then `rest`.
struct Opened<B: Body> {
    read: BytesMut,
    /// What there was no need to copy of the last frame.
    excess: Bytes,
    /// The trailers or the error that the body ended on.
    last: Option<Result<Frame<Bytes>, B::Error>>,
    rest: Option<Pin<Box<B>>>,
    hint: SizeHint,
}

impl<B: Body<Data = Bytes>> ResponseBody<B> {
    #[inline]
    pub(crate) fn new(body: B) -> Self {
        Self {
            untouched: Some(body),
            opened: None,
        }
    }

    /// Reads until `limit` bytes are held, or the body has ended or failed.
    pub(crate) fn poll_read(&mut self, limit: usize, cx: &mut Context<'_>) -> Poll<()> {
        /// Frames read in one turn, so that a body which is always ready cannot hog the thread.
        const TURN: usize = 1024;

        if let Some(body) = self.untouched.take_if(|body| !body.is_end_stream()) {
            self.opened = Some(Box::new(Opened {
                read: BytesMut::new(),
                excess: Bytes::new(),
                last: None,
                hint: body.size_hint(),
                rest: Some(Box::pin(body)),
            }));
        }
        let Some(opened) = &mut self.opened else {
            return Poll::Ready(());
        };
        for _ in 0..TURN {
            let held = opened.read.len() + opened.excess.len();
            let wants_more = |rest: &&mut Pin<Box<B>>| held < limit && !rest.is_end_stream();
            let rest = opened.rest.as_mut().filter(wants_more);
            // A lone frame is left as it is. Several are joined, up to the limit.
            if rest.is_some() || !opened.read.is_empty() {
                let room = limit.saturating_sub(opened.read.len());
                let taken = opened.excess.split_to(room.min(opened.excess.len()));
                opened.read.extend_from_slice(&taken);
            }
            let Some(rest) = rest else {
                return Poll::Ready(());
            };
            match ready!(rest.as_mut().poll_frame(cx)).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => opened.excess = data,
                Some(Ok(Err(trailers))) => (opened.last, opened.rest) = (Some(Ok(trailers)), None),
                Some(Err(error)) => (opened.last, opened.rest) = (Some(Err(error)), None),
                None => opened.rest = None,
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// The first bytes, after reading up to this `limit`.
    pub(crate) fn prefix(&self, limit: usize) -> &[u8] {
        let held: &[u8] = match &self.opened {
            Some(opened) if opened.read.is_empty() => &opened.excess,
            Some(opened) => &opened.read,
            None => &[],
        };
        held.get(..limit).unwrap_or(held)
    }

    /// Whether reading ran into an error.
    pub(crate) fn is_broken(&self) -> bool {
        (self.opened.as_ref()).is_some_and(|opened| matches!(opened.last, Some(Err(_))))
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        match (this.untouched.as_pin_mut(), this.opened) {
            (Some(body), _) => body.poll_frame(cx),
            (None, Some(opened)) => opened.poll_frame(cx),
            (None, None) => Poll::Ready(None),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match (&self.untouched, &self.opened) {
            (Some(body), _) => body.is_end_stream(),
            (None, Some(opened)) => {
                let held = !opened.read.is_empty() || !opened.excess.is_empty();
                !held && opened.last.is_none() && opened.rest.iter().all(|b| b.is_end_stream())
            }
            (None, None) => true,
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (&self.untouched, &self.opened) {
            (Some(body), _) => body.size_hint(),
            (None, Some(opened)) => opened.hint,
            (None, None) => SizeHint::with_exact(0),
        }
    }
}

impl<B: Body<Data = Bytes>> Opened<B> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = if !self.read.is_empty() {
            Some(Ok(Frame::data(std::mem::take(&mut self.read).freeze())))
        } else if !self.excess.is_empty() {
            Some(Ok(Frame::data(std::mem::take(&mut self.excess))))
        } else if let Some(rest) = &mut self.rest {
            ready!(rest.as_mut().poll_frame(cx))
        } else {
            self.last.take()
        };
        if let Some(Ok(frame)) = &frame {
            self.hint = less(&self.hint, frame.data_ref().map_or(0, Bytes::len));
        }
        Poll::Ready(frame)
    }
}

/// An empty body.
impl<B: Body> Default for ResponseBody<B> {
    fn default() -> Self {
        Self {
            untouched: None,
            opened: None,
        }
    }
}

impl<B: Body> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}

/// `hint`, once `read` more bytes have gone. It stays as exact, or as vague, as it was.
pub fn less(hint: &SizeHint, read: usize) -> SizeHint {
    let mut less = SizeHint::new();
    less.set_lower(hint.lower().saturating_sub(read as u64));
    if let Some(upper) = hint.upper() {
        less.set_upper(upper.saturating_sub(read as u64));
    }
    less
}
