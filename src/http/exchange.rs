use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};

use super::classify::error::classify_error;
use super::classify::hint::Advice;
use super::classify::response::{by_head, poll_further};
use super::client_types::ClientTypes;
use super::grpc;
use super::libraries::Inner;
use super::request::kept::KeptRequest;
use super::request::options::Extras;
use super::request::proof::Trace;
use super::response::body::ResponseBody;
use super::response::idle::Idle;
use super::route::HttpRoute;
use super::upload::body_fn::Keeper;
use crate::destination::Key;
use crate::driver::{Abort, Exchange, Received, Route, Start, Unread};
use crate::machine::{Classified, Facts, Sending};
use crate::report::{
    Answer, Attempt, BoxError, ErrorKind, Report, Role, StopReason, Target, Verdict,
};

/// The part of a [`ResponseFuture`](crate::ResponseFuture) that keeps an HTTP request with a body of
/// type `B`. `P` is the layer's marker, and `W` is `reqwest::Client` for reqwest's types.
pub struct HttpExchange<B, P, W = ()> {
    pub(super) request: KeptRequest<B>,
    marker: PhantomData<fn(P, W)>,
}

partial_debug!(HttpExchange<B, P, W>);

impl<B, P, W> HttpExchange<B, P, W> {
    /// Keeps `request`, and readies it for its first attempt. Says whether that goes out now.
    #[inline(always)]
    pub(crate) fn begin(
        request: &mut Request<B>,
        (route, origin, extras): (Arc<HttpRoute>, Key, Option<Box<Extras>>),
        inner: (Inner, impl Keeper<B>),
    ) -> (Self, (Start, bool)) {
        let mut kept = KeptRequest::new(request, route, extras, inner);
        let start = kept.start(request, origin);
        (Self::of(kept), start)
    }

    #[inline(always)]
    pub(super) fn of(request: KeptRequest<B>) -> Self {
        let marker = PhantomData;
        Self { request, marker }
    }
}

impl<B, P, W, Res: ClientTypes<B>, E> Exchange<Res, E> for HttpExchange<B, P, W> {
    type Request = Res::Request;
    type Held = Response<ResponseBody<Res::Body>>;

    const ALWAYS_TIMED: bool = true;

    #[inline]
    fn route(&self) -> &Arc<Route> {
        &self.request.route.core
    }

    fn facts(&self) -> Facts {
        self.request.facts()
    }

    fn target(&self) -> Target<'_> {
        (self.request.head.method(), self.request.head.host())
    }

    fn origin(&self) -> Option<String> {
        self.request
            .head
            .origin()
            .filter(|_| self.request.inner != Inner::Handlers)
    }

    fn unfit(&self) -> &[(usize, String)] {
        self.request
            .extras
            .0
            .as_ref()
            .map_or(&[], |extras| &extras.unfit)
    }

    fn follow(&mut self, has_tried: &dyn Fn(usize) -> bool) -> Option<u64> {
        self.request.follow(has_tried)
    }

    #[inline]
    fn note_pending(&mut self) {
        self.request.note_pending();
    }

    fn poll_stalled(&mut self, number: u32, cx: &mut Context<'_>) -> Poll<()> {
        self.request.poll_stalled(number, cx)
    }

    #[inline(always)]
    fn classify(&self, result: &Result<Res, E>) -> (Classified, Unread) {
        let Ok(response) = result else {
            return (Classified::failed(ErrorKind::Other), Unread::Head);
        };
        let (request, settings) = (&self.request, self.request.route.settings());
        let mut look = by_head(settings, request.grpc, response.head());
        // This may only mean that the server is still working on another attempt with the same key.
        if request.unsettled > 1
            && look.answer == Answer::Status(409)
            && request.head.header("idempotency-key").is_some()
        {
            look = Classified::answered(Verdict::Transient, look.answer);
        }
        // The user's classifiers know nothing of ranges, and the body checks these answers itself.
        if request.is_resuming() && matches!(look.answer, Answer::Status(200 | 206 | 416)) {
            return (
                Classified::answered(Verdict::Success, look.answer),
                Unread::Nothing,
            );
        }
        match request.route.examines {
            true => (look, Unread::Head),
            false => (look, Unread::Nothing),
        }
    }

    fn hold(response: Res) -> Self::Held {
        response.hold()
    }

    fn poll_examine(
        &mut self,
        number: u32,
        received: &mut Received<Self::Held>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let upload = self.request.unwatch(number);
        let (request, route) = (&self.request, &*self.request.route);
        if let (Ok(response), Unread::Head) = (&mut received.result, received.unread)
            && request.inner != Inner::Handlers
            && let Some(idle) =
                upload.or_else(|| Idle::of_body(route.settings().idle_timeout, &route.core))
        {
            response.body_mut().watch(idle);
        }
        let mut progress = Poll::Ready(());
        if received.unread != Unread::Nothing {
            // A gRPC reply's headers commit the call, and its stream may never end.
            let reads_body = route.settings().reads_bodies() && !request.grpc && !request.tunnels();
            progress = poll_further(route.settings(), reads_body, received, cx);
        }
        let result = &mut received.classified;
        match &received.result {
            Err(error) if received.unread != Unread::Nothing => {
                let (libraries, seen) = (route.layer.libraries, request.evidence(number));
                *result = classify_error(&**error, route.settings(), libraries, seen);
            }
            Ok(response) if result.verdict != Verdict::Success => {
                result.inner_decided = response.extensions().get().is_some_and(Report::is_final);
                Advice::of(response.headers(), route.core.shared.clock.wall()).add_to(result);
                // What a later hop says of itself does not show that the first one did nothing.
                let did_nothing = result.elsewhere.unwrap_or(result.verdict) == Verdict::NotApplied;
                if did_nothing
                    && !request.repeatable
                    && request.may_have_redirected(number, response.extensions())
                {
                    *result.elsewhere.as_mut().unwrap_or(&mut result.verdict) = Verdict::Transient;
                }
                if request.grpc {
                    grpc::read_pushback(response.headers(), result);
                }
            }
            _ => {}
        }
        progress.map(|()| received.unread = Unread::Nothing)
    }

    fn fail(&mut self, number: u32, result: &mut Classified, to: Key) {
        self.request.unwatch(number);
        let (request, trace) = (&self.request, self.request.trace(number));
        // The client's future has been dropped, so it will not send the request now.
        let unconnected =
            request.inner == Inner::Hyper && trace.is_some_and(Trace::awaits_connection);
        if result.cut_off && unconnected && request.route.sends_once(request.inner) {
            result.verdict = Verdict::NotApplied;
        }
        if let (Some(StopReason::BodyFailed), false) =
            (request.body.why_lost(), result.inner_decided)
        {
            result.verdict = Verdict::Permanent;
            if let Answer::Error(kind) = &mut result.answer {
                *kind = ErrorKind::Request;
            }
        }
        let failed = result.verdict.is_transient() && result.answer.may_blame_connection();
        let again = failed && request.failed_on_connection;
        if let Some(connection) = trace.and_then(Trace::connection)
            && (again || result.answer == Answer::Error(ErrorKind::Timeout))
            && request.route.may_retire(to)
        {
            connection.retire();
        }
        self.request.body.demote(number, result.is_response);
        self.request.failed_on_connection = failed;
        self.request.possibly_applied |= result.verdict != Verdict::NotApplied;
        // A 5xx may come from a gateway whose upstream is still at work.
        if matches!(result.answer, Answer::Status(..500)) || result.verdict == Verdict::NotApplied {
            self.request.unsettled = self.request.unsettled.saturating_sub(1);
        }
    }

    fn poll_drain(
        &mut self,
        kept: Option<&mut Self::Held>,
        force: bool,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let request = &mut self.request;
        request.head.shrink();
        let memory = &request.route.layer.response_memory;
        let reads = !force && !request.tunnels();
        let drained = kept.is_none_or(|kept| ResponseBody::drain(kept, reads, memory, cx));
        let uploads = request.body.uploads_to_cut();
        if force {
            uploads.inspect(|uploads| uploads.cut_off_failed_readers());
        }
        match drained && !uploads.is_some_and(|uploads| uploads.has_failed_readers()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    fn poll_edit(&mut self, previous: Attempt, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.request.poll_edit(previous, cx)
    }

    fn claim(&mut self, number: u32, role: Role) -> Result<(), Abort> {
        self.request.claim(number, role)
    }

    fn build(&mut self, sending: &Sending) -> Option<Res::Request> {
        Res::request(self.request.build(sending)?)
    }

    fn call_off(&mut self) {
        self.request.call_off();
    }
}
