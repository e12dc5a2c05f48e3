use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tower::Service;

use super::step::Step;
use crate::http::Body;
use crate::report::BoxError;
use crate::sync::{Mutex, lock};
use crate::time::Clock;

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

partial_debug!(Seen, |seen|
    at: seen.at, method: seen.head.method, body_len: seen.body.as_ref().map(Bytes::len));

/// An HTTP service that plays its steps in order, repeats the last, and records each request.
///
/// Clones share the script and the record. With no steps it answers 200.
#[derive(Clone)]
pub struct Script(Arc<Playback>);

struct Playback {
    clock: Box<dyn Clock>,
    made: Instant,
    steps: Vec<Step>,
    seen: Mutex<Vec<Seen>>,
}

impl Script {
    /// A script that takes its time from `clock`, which should be the layer's.
    pub fn new(clock: impl Clock, steps: impl IntoIterator<Item = impl Into<Step>>) -> Self {
        Self(Arc::new(Playback {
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
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (head, body) = request.into_parts();
        let (headers, mut seen) = (head.headers.clone(), lock(&self.0.seen));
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
            if step.reads_body() {
                let body = body.collect().await.map_err(Into::into)?;
                if let Some(seen) = lock(&shared.seen).get_mut(index) {
                    seen.trailers = body.trailers().cloned();
                    seen.body = Some(body.to_bytes());
                }
            }
            step.play(&headers, &*shared.clock).await
        })
    }
}

partial_debug!(Script, |script| steps: script.0.steps, seen: script.seen());
