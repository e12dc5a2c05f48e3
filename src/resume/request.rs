//! The request behind a download, which fetches each further part.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use http_body::Body;
use tower::Service;

use crate::driver::{Continuation, Route};
use crate::http::{ClientTypes, Held, HttpExchange};
use crate::machine::{Classified, Shortfall};
use crate::report::{BoxError, Error, ErrorKind, Report, StopReason, Verdict};

/// Why the latest response does not finish the download.
pub(super) enum Why {
    Failed(BoxError),
    /// It held only a part of what was asked for.
    Partial,
    Unusable(StopReason),
}

/// A resume's answer, as [`poll`](NextPart::poll) describes it.
type Fetched<R> = (Held<R>, Option<u64>, usize);

/// A [`Continuation`], without the types of its service.
pub(super) trait NextPart<R: Body> {
    fn route(&self) -> &Route;

    /// Begins to ask again, with these `headers`. A head may take up to `limit`. If the body has
    /// made `progress`, the policy's limits start anew.
    fn ask(
        &mut self,
        why: Why,
        progress: bool,
        headers: Option<[(HeaderName, HeaderValue); 2]>,
        limit: Option<Duration>,
    );

    /// The next success, with a hash of the URL that it came from and its endpoint's index. `None`
    /// if the request has stopped without one.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Fetched<R>>>;

    /// Stops asking, because the response that gave the last bytes goes on after all.
    fn call_off(&mut self);

    /// Notes that the latest response continues a body of which so much was `delivered`.
    fn note_resumed(&mut self, delivered: u64);

    /// Makes it the response that [`call_off`](Self::call_off) goes back to.
    fn take_over(&mut self);

    /// Notes that it has made progress.
    fn confirm(&mut self);

    fn report(&self) -> Option<Report>;

    fn into_error(self) -> Error;
}

impl<S, F, E, B, P, W, Res, R> NextPart<R> for Continuation<S, F, HttpExchange<B, P, W>, Held<R>>
where
    S: Service<Res::Request, Future = F, Error = E> + Clone,
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
    Res: ClientTypes<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError>>,
{
    fn route(&self) -> &Route {
        self.route()
    }

    fn ask(
        &mut self,
        why: Why,
        progress: bool,
        headers: Option<[(HeaderName, HeaderValue); 2]>,
        limit: Option<Duration>,
    ) {
        // Without these headers the answer is the whole resource, which is checked like any other.
        if let Some(headers) = headers {
            self.exchange.resume_with(headers, limit);
        }
        match why {
            Why::Partial => self.fall_short(Shortfall::Part, None, progress),
            Why::Unusable(reason) => self.fall_short(Shortfall::Unusable(reason), None, progress),
            Why::Failed(error) if Res::is_callers_limit(&*error) => {
                let result = Classified::error(Verdict::Permanent, ErrorKind::Timeout);
                self.fall_short(Shortfall::Broke(result), Some(error), progress);
            }
            Why::Failed(error) => self.fail(error, progress),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Fetched<R>>> {
        Poll::Ready(ready!(self.poll(cx)).map(|(response, attempt)| {
            let source = self.exchange.source(&attempt, response.extensions());
            (response, source, attempt.endpoint_index().unwrap_or(0))
        }))
    }

    fn call_off(&mut self) {
        self.go_back();
    }

    fn note_resumed(&mut self, delivered: u64) {
        self.note_resumed(delivered);
    }

    fn take_over(&mut self) {
        self.take_over();
    }

    fn confirm(&mut self) {
        self.confirm();
    }

    fn report(&self) -> Option<Report> {
        self.report()
    }

    fn into_error(self) -> Error {
        self.into_error()
    }
}
