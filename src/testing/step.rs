use std::hash::BuildHasher;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE, RANGE};
use http::{HeaderMap, Response, response};
use http_body::Frame;

use crate::http::Body;
use crate::report::BoxError;
use crate::time::{Clock, SleepKind, after};

/// What a [`Script`](super::Script) does with one request. A bare status converts into it.
#[derive(Clone)]
#[must_use]
pub struct Step {
    action: Play,
    headers: Vec<(String, String)>,
    body: Bytes,
    /// After how many bytes the body stops, and whether it then breaks or only stalls.
    cut: Option<(usize, bool)>,
    delay: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Play {
    Respond(u16),
    Serve,
    Fail(io::ErrorKind),
    Hang,
}

impl Step {
    /// Answers with this status. One that is not valid makes the call fail.
    pub fn status(status: u16) -> Self {
        Self::new(Play::Respond(status))
    }

    /// Answers as a file server does: with these bytes and their `ETag`, or with the range of them
    /// that a resume asks for.
    pub fn file(bytes: impl Into<Bytes>) -> Self {
        Self::new(Play::Serve).body(bytes)
    }

    /// Fails as a refused connection does: the request was never sent, and its body is not read.
    pub fn refuse() -> Self {
        Self::error(io::ErrorKind::ConnectionRefused)
    }

    /// Fails with an I/O error of this kind, such as `ConnectionReset` or `TimedOut`.
    pub fn error(kind: io::ErrorKind) -> Self {
        Self::new(Play::Fail(kind))
    }

    /// Never answers.
    pub fn hang() -> Self {
        Self::new(Play::Hang)
    }

    /// Adds a header to the response. One that is not valid makes the call fail.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Gives the response a body.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    /// Makes the response's body fail with a reset once it has given this many bytes.
    pub fn break_after(mut self, bytes: usize) -> Self {
        self.cut = Some((bytes, true));
        self
    }

    /// Makes the response's body give this many bytes and then nothing, without ending.
    pub fn stall_after(mut self, bytes: usize) -> Self {
        self.cut = Some((bytes, false));
        self
    }

    /// Waits this long on the script's clock first.
    pub fn after(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    fn new(action: Play) -> Self {
        Self {
            action,
            headers: Vec::new(),
            body: Bytes::new(),
            cut: None,
            delay: Duration::ZERO,
        }
    }

    pub(super) fn reads_body(&self) -> bool {
        !matches!(self.action, Play::Fail(io::ErrorKind::ConnectionRefused))
    }

    pub(super) async fn play(
        mut self,
        request: &HeaderMap,
        clock: &dyn Clock,
    ) -> Result<Response<Body>, BoxError> {
        if !self.delay.is_zero() {
            (clock.sleep_until(after(clock.now(), self.delay), SleepKind::Wait)).await;
        }
        let mut response = match self.action {
            Play::Respond(status) => Response::builder().status(status),
            Play::Serve => serve(&mut self.body, request),
            Play::Fail(kind) => return Err(io::Error::from(kind).into()),
            Play::Hang => return std::future::pending().await,
        };
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        Ok(response.body(match self.cut {
            Some((len, breaks)) => {
                self.body.truncate(len);
                Body::wrap(Cut(self.body, breaks))
            }
            None => self.body.into(),
        })?)
    }
}

/// The head of a file server's answer to `request`. It cuts `file` down to that answer's body.
fn serve(file: &mut Bytes, request: &HeaderMap) -> response::Builder {
    let tag = format!(
        "\"{:x}\"",
        foldhash::quality::FixedState::default().hash_one(&file[..])
    );
    let asked = || {
        let range = request.get(RANGE)?.to_str().ok()?;
        let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
        let last = last
            .parse()
            .unwrap_or(usize::MAX)
            .min(file.len().checked_sub(1)?);
        Some(first.parse().ok()?..=last).filter(|range| !range.is_empty())
    };
    let mut head = Response::builder().header(ETAG, &tag);
    if let Some(range) = asked().filter(|_| request.get(IF_RANGE).is_none_or(|own| *own == tag)) {
        let span = format!("bytes {}-{}/{}", range.start(), range.end(), file.len());
        (head, *file) = (
            head.status(206).header(CONTENT_RANGE, span),
            file.slice(range),
        );
    }
    head.header(CONTENT_LENGTH, file.len())
}

/// A body that gives its bytes, and then breaks or else stalls.
struct Cut(Bytes, bool);

impl http_body::Body for Cut {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match (std::mem::take(&mut self.0), self.1) {
            (bytes, _) if !bytes.is_empty() => Poll::Ready(Some(Ok(Frame::data(bytes)))),
            (_, true) => Poll::Ready(Some(Err(io::ErrorKind::ConnectionReset.into()))),
            (_, false) => Poll::Pending,
        }
    }
}

impl From<u16> for Step {
    fn from(status: u16) -> Self {
        Self::status(status)
    }
}

partial_debug!(Step, |step| action: step.action, delay: step.delay);
