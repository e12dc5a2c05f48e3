//! The end of an HTTP exchange: what the caller's response or error is given.

use std::hash::BuildHasher;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use http::{Extensions, HeaderName, HeaderValue, Response};
use http_body::Body;

use super::client_types::{ClientTypes, FinalUrl};
use super::exchange::HttpExchange;
use super::libraries::Inner;
use super::response::body::ResponseBody;
use super::response::reported;
use crate::driver::{Handover, Leftovers};
use crate::report::{Attempt, Error, Report, StopReason};

/// The marker of a layer that does not resume bodies.
pub(crate) trait Unresumed {}

/// A response in the form that the driver holds it in.
pub(crate) type Held<R> = Response<ResponseBody<R>>;

impl<S, B, P: Unresumed, W, Res: ClientTypes<B>> Handover<S, Res, Held<Res::Body>>
    for HttpExchange<B, P, W>
{
    type Response = Res::Output;

    #[inline(always)]
    fn pass(&mut self, response: Res, _: Leftovers<'_, S>) -> Res::Output {
        self.pass_whole(response)
    }

    fn finish(
        &mut self,
        result: Result<Held<Res::Body>, Error>,
        report: &Report,
        _: Leftovers<'_, S>,
    ) -> Result<Res::Output, Error> {
        let response = self.conclude(result, report)?;
        Ok(self.close::<Res>(response, report))
    }
}

impl<B, P, W> HttpExchange<B, P, W> {
    /// Hands over a first-try success whose body will not be resumed.
    #[inline(always)]
    pub(crate) fn pass_whole<Res: ClientTypes<B>>(&mut self, response: Res) -> Res::Output {
        self.request.body.release(Some(1));
        response.pass(&self.request.route)
    }

    /// Hands over any other response whose body will not be resumed.
    pub(crate) fn close<Res: ClientTypes<B>>(
        &mut self,
        mut response: Held<Res::Body>,
        report: &Report,
    ) -> Res::Output {
        let origin = self
            .request
            .extras
            .0
            .as_ref()
            .and_then(|extras| extras.origin);
        (response.body_mut()).hand_over(
            (&self.request.route, origin.unwrap_or_default()),
            report,
            self.request.protocol(),
        );
        Res::close(response)
    }

    /// Ends the attempts, and gives the result its report and its marks.
    pub(crate) fn conclude<R: Body<Data = Bytes>>(
        &mut self,
        mut result: Result<Held<R>, Error>,
        report: &Report,
    ) -> Result<Held<R>, Error> {
        let request = &mut self.request;
        let winner = report.decisive().filter(|_| result.is_ok());
        request.call_off();
        request.body.release(winner.map(|attempt| attempt.number));
        let layer = &request.route.layer;
        let marks =
            |r: &Report| layer.mark_exhausted && r.stop_reason() == StopReason::AttemptsUsed;
        match &mut result {
            Ok(response) => {
                reported::attach(response, report);
                if response.extensions().get().is_some_and(marks) {
                    reported::mark_exhausted(response.headers_mut(), request.grpc);
                }
            }
            Err(error) => {
                error.0.grpc = request.grpc;
                error.0.marked |= marks(error.report());
                if request.grpc && error.is_timeout() && error.0.source.is_none() {
                    error.0.source = (layer.libraries.grpc_timeout)();
                }
            }
        }
        // A generated client keeps nothing of a failed reply but its status. It does keep an error that
        // has a status among its causes, so this is how the report reaches its caller.
        let is_telling = report.attempts() > 1 || report.stop_reason() != StopReason::Permanent;
        if let (Ok(response), Some(extensions)) = (&result, request.head.extensions())
            && (request.grpc && is_telling && request.inner != Inner::Handlers)
            && report.stop_reason() != StopReason::Succeeded
            && let Some(status) = (layer.libraries.grpc_status)(extensions, response.headers())
        {
            let report = response.extensions().get().unwrap_or(report);
            let mut error = Error::new(report.clone(), Some(status));
            error.0.grpc = true;
            return Err(error);
        }
        result
    }
}

/// What a body that resumes itself needs of its request.
impl<B, P, W> HttpExchange<B, P, W> {
    /// Moves the request out of an exchange that has ended.
    pub(crate) fn take(&mut self) -> Self {
        Self::of(self.request.take())
    }

    pub(crate) fn now(&self) -> Instant {
        self.request.route.core.now()
    }

    /// Whether the request is a GET that may be sent again once its response has been handed over.
    pub(crate) fn may_resume(&self) -> bool {
        let (request, settings) = (&self.request, self.request.route.settings());
        (settings.resume && settings.max_attempts > 1)
            && (request.repeatable && request.body.is_in_memory())
            && request.head.method() == Some("GET")
    }

    /// Keeps the request from being sent again or, unless it `may_go_once`, at all.
    #[cfg(feature = "reqwest")]
    pub(crate) fn note_bad_url(&mut self, may_go_once: bool) {
        let extras = self.request.extras.0.get_or_insert_default();
        extras.has_bad_url = true;
        extras.obstacle = extras
            .obstacle
            .or((!may_go_once).then_some(StopReason::Unsendable));
    }

    /// A hash of the URL that the response to this `attempt` came from, given its `extensions`.
    /// `None` if a redirect may have led anywhere. What a replica puts in front is left out.
    pub(crate) fn source(&self, attempt: &Attempt, extensions: &Extensions) -> Option<u64> {
        let (request, state) = (&self.request, foldhash::quality::FixedState::default());
        if let Some(FinalUrl(url)) = extensions.get() {
            let address = request.route.url(attempt.endpoint_index());
            let own = address.and_then(|address| address.target_of(url));
            return Some(state.hash_one(own.as_deref().unwrap_or(url)));
        }
        let is_direct = !request.stack_may_have_redirected(attempt.number, extensions);
        is_direct.then(|| state.hash_one(request.head.target()))
    }

    pub(crate) fn wall(&self) -> SystemTime {
        self.request.route.core.shared.clock.wall()
    }

    #[cfg(feature = "reqwest")]
    pub(crate) fn has_endpoints(&self) -> bool {
        (self.request.extras.0.as_ref()).is_some_and(|extras| extras.origin.is_some())
    }

    /// Whether the inner service may have decompressed a body, which removes its length.
    pub(crate) fn may_decode(&self) -> bool {
        self.request.inner != Inner::Hyper
    }

    /// Makes the later attempts resumes with these `headers`, whose heads may take up to `limit`.
    pub(crate) fn resume_with(
        &mut self,
        headers: [(HeaderName, HeaderValue); 2],
        limit: Option<Duration>,
    ) {
        self.request.resume_with(headers, limit);
    }
}
