//! A scripted service, for testing retries with no server and no sleeping.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_reprise::BoxError> {
//! use std::time::Duration;
//! use tower::{Layer, ServiceExt};
//! use tower_reprise::{Jitter, MockClock, Policy, RetryLayer, testing::Script};
//!
//! let (clock, secs) = (MockClock::auto(), Duration::from_secs);
//! let script = Script::new(clock.clone(), [503, 503, 200]);
//! let policy = Policy::builder().base(secs(2)).jitter(Jitter::None).build()?;
//! let client = RetryLayer::new(policy).with_clock(clock.clone()).layer(script.clone());
//!
//! let response = client.oneshot(http::Request::new(String::new())).await?;
//! assert_eq!(response.status(), 200);
//! assert_eq!(clock.waits(), [secs(2), secs(4)]);
//! # Ok(()) }
//! ```

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use tower::Service;

use crate::clock::{Clock, SleepKind, after};
use crate::engine::BoxError;
use crate::sync::{Mutex, lock};

/// What a [`Script`] does with one request. A bare status converts into it.
#[derive(Clone)]
#[must_use]
pub struct Step {
    action: Action,
    headers: Vec<(String, String)>,
    body: Bytes,
    delay: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Respond(u16),
    Fail(io::ErrorKind),
    Hang,
}

impl Step {
    /// Answers with this status. One that is not valid makes the call fail.
    pub fn status(status: u16) -> Self {
        Self::new(Action::Respond(status))
    }

    /// Fails as a refused connection does: the request was never sent, and its body is not read.
    pub fn refuse() -> Self {
        Self::error(io::ErrorKind::ConnectionRefused)
    }

    /// Fails with an I/O error of this kind, such as `ConnectionReset` or `TimedOut`.
    pub fn error(kind: io::ErrorKind) -> Self {
        Self::new(Action::Fail(kind))
    }

    /// Never answers.
    pub fn hang() -> Self {
        Self::new(Action::Hang)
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

    /// Waits this long on the script's clock first.
    pub fn after(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    fn new(action: Action) -> Self {
        Self {
            action,
            headers: Vec::new(),
            body: Bytes::new(),
            delay: Duration::ZERO,
        }
    }

    async fn play(self, clock: &dyn Clock) -> Result<Response<Full<Bytes>>, BoxError> {
        if !self.delay.is_zero() {
            (clock.sleep_until(after(clock.now(), self.delay), SleepKind::Wait)).await;
        }
        let mut response = match self.action {
            Action::Respond(status) => Response::builder().status(status),
            Action::Fail(kind) => return Err(io::Error::from(kind).into()),
            Action::Hang => return std::future::pending().await,
        };
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        Ok(response.body(Full::new(self.body))?)
    }
}

impl From<u16> for Step {
    fn from(status: u16) -> Self {
        Self::status(status)
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step")
            .field("action", &self.action)
            .field("delay", &self.delay)
            .finish_non_exhaustive()
    }
}

/// A request that a [`Script`] received.
#[derive(Clone)]
#[non_exhaustive]
pub struct Seen {
    /// When it arrived, counted from when the script was made.
    pub at: Duration,
    /// Its method, URI, version, headers and extensions.
    pub head: Parts,
    /// Its body, once that has been read to a clean end.
    pub body: Option<Bytes>,
    /// Its trailers.
    pub trailers: Option<HeaderMap>,
}

impl fmt::Debug for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seen")
            .field("at", &self.at)
            .field("method", &self.head.method)
            .field("body_len", &self.body.as_ref().map(Bytes::len))
            .finish_non_exhaustive()
    }
}

/// An HTTP service that plays its steps in order, repeats the last, and records each request.
///
/// Clones share the script and the record. With no steps it answers 200.
#[derive(Clone)]
pub struct Script(Arc<Shared>);

struct Shared {
    clock: Box<dyn Clock>,
    made: Instant,
    steps: Vec<Step>,
    seen: Mutex<Vec<Seen>>,
}

impl Script {
    /// A script that takes its time from `clock`, which should be the layer's.
    pub fn new(clock: impl Clock, steps: impl IntoIterator<Item = impl Into<Step>>) -> Self {
        Self(Arc::new(Shared {
            made: clock.now(),
            clock: Box::new(clock),
            steps: steps.into_iter().map(Into::into).collect(),
            seen: Mutex::default(),
        }))
    }

    /// The requests so far, in the order they arrived.
    pub fn seen(&self) -> Vec<Seen> {
        lock(&self.0.seen).clone()
    }

    /// When each of them arrived.
    pub fn times(&self) -> Vec<Duration> {
        lock(&self.0.seen).iter().map(|seen| seen.at).collect()
    }
}

impl<B> Service<Request<B>> for Script
where
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Full<Bytes>>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (head, body) = request.into_parts();
        let mut seen = lock(&self.0.seen);
        let index = seen.len();
        seen.push(Seen {
            at: self.0.clock.now().saturating_duration_since(self.0.made),
            head,
            body: None,
            trailers: None,
        });
        let step = self.0.steps.get(index).or(self.0.steps.last());
        let step = step.cloned().unwrap_or(Step::status(200));
        let shared = self.0.clone();
        Box::pin(async move {
            if !matches!(step.action, Action::Fail(io::ErrorKind::ConnectionRefused)) {
                let body = body.collect().await.map_err(Into::into)?;
                if let Some(seen) = lock(&shared.seen).get_mut(index) {
                    seen.trailers = body.trailers().cloned();
                    seen.body = Some(body.to_bytes());
                }
            }
            step.play(&*shared.clock).await
        })
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script")
            .field("steps", &self.0.steps)
            .field("seen", &self.seen())
            .finish()
    }
}
