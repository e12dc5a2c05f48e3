//! One response's share of a download.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame};

use super::content_range::{Span, UNKNOWN};
use super::download::Download;
use super::timers::unless_timers_are_gone;
use crate::http::{Idle, ResponseBody};
use crate::report::BoxError;

pub(super) struct Part<R: Body> {
    body: Pin<Box<ResponseBody<R>>>,
    /// The offsets of the bytes that it has yet to give.
    left: Range<u64>,
    /// The length of the resource, by its head.
    total: Option<u64>,
    pub idle: Option<Idle>,
    /// How many bytes it has given the reader since it began or last stalled.
    pub given: u64,
}

/// What came of reading a part.
pub(super) enum Read {
    /// Bytes that the reader has yet to get. There are none if it has had them all.
    Data(Bytes),
    /// The download is whole. These may be its trailers.
    Done(Option<Frame<Bytes>>),
    /// The part has come whole, and the download has not.
    UsedUp,
    /// Its bytes are not those that were delivered.
    Differs,
    Stalled,
    Failed(BoxError),
}

impl<R: Body<Data = Bytes, Error: Into<BoxError>>> Part<R> {
    pub(super) fn new(mut body: ResponseBody<R>, (left, total): Span, idle: Option<Idle>) -> Self {
        body.unwatch();
        let body = Box::pin(body);
        Self {
            body,
            left,
            total,
            idle,
            given: 0,
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.body.is_end_stream()
    }

    /// Reads one frame. A later part's trailers speak of that part alone, so only those of the part
    /// that `is_first` are waited for.
    pub(super) fn poll(
        &mut self,
        download: &mut Download,
        is_first: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Read> {
        let is_whole = download.missing.is_empty() || self.total == Some(download.missing.start);
        if !is_first && (self.left.is_empty() || download.missing.is_empty()) {
            return Poll::Ready(if is_whole {
                Read::Done(None)
            } else {
                Read::UsedUp
            });
        }
        let polled = self.body.as_mut().poll_frame(cx);
        let watch = |idle: &mut Idle| unless_timers_are_gone(|| idle.has_stalled(&polled, cx));
        match self.idle.as_mut().map(watch) {
            Some(Some(true)) if download.missing.is_empty() => {
                return Poll::Ready(Read::Done(None));
            }
            Some(Some(true)) => return Poll::Ready(Read::Stalled),
            Some(None) => self.idle = None,
            _ => {}
        }
        let has_no_end = self.left.end == UNKNOWN;
        Poll::Ready(
            match ready!(polled).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) if !download.missing.is_empty() || data.is_empty() => {
                    self.take(data, download)
                }
                // Only trailers may follow the last byte, and a failure there loses nothing.
                last if download.missing.is_empty() => {
                    Read::Done(last.and_then(|frame| frame.ok()?.err()))
                }
                Some(Err(error)) => Read::Failed(error.into_cause()),
                _ if has_no_end && self.left.start < download.missing.start => Read::Differs,
                last if has_no_end => Read::Done(last.and_then(|frame| frame.ok()?.err())),
                _ => Read::Failed("the response's body ended before its stated length".into()),
            },
        )
    }

    /// Compares what has been delivered of `data`, and delivers the rest.
    fn take(&mut self, mut data: Bytes, download: &mut Download) -> Read {
        let (at, most) = (self.left.start, |bytes: u64| {
            usize::try_from(bytes).unwrap_or(usize::MAX)
        });
        data.truncate(most(self.left.end.min(download.missing.end) - at));
        let known = most(download.missing.start - at).min(data.len());
        if !download.matches(at, &data[..known]) {
            return Read::Differs;
        }
        self.left.start += data.len() as u64;
        data.advance(known);
        if let (false, UNKNOWN, Some(total)) = (data.is_empty(), download.missing.end, self.total) {
            (download.missing.end, download.total) = (total, self.total);
        }
        download.deliver(&data);
        self.given += data.len() as u64;
        Read::Data(data)
    }
}
