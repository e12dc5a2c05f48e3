//! A request, kept for its later attempts, and what is known of how its latest one was sent.

use std::mem::{replace, take};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Request};

use super::body::Body;
use super::classify_error::{Evidence, Sends};
use super::head::{Head, host_of};
use super::idle::Idle;
use super::keeper::Keeper;
use super::libraries::Inner;
use super::replay::Recording;
use super::request_body::{BodyFactory, KeptBody};
use super::route::HttpRoute;
use super::trace::{Guard, Trace};
use super::{deadline, grpc, safety};
use crate::destination::Destination;
use crate::driver::{Abort, Edited, Traits, Trip};
use crate::machine::Sending;
use crate::policy::HookFuture;
use crate::rare::Rare;
use crate::report::{Attempt, Protocol, Role, StopReason};
use crate::time::earlier;

/// What a request says of itself.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub idempotent: Option<bool>,
    pub deadline: Option<Duration>,
    pub factory: Option<BodyFactory>,
    /// The hash of its own budget key.
    pub budget_key: Option<u64>,
}

#[derive(Default)]
struct Extras {
    options: Options,
    /// The hook while it runs for the next attempt, and then the head that it has made.
    hook: Option<HookFuture<Parts>>,
    edit: Option<Box<Parts>>,
    /// The attempts that are watched for a stall until their response's head comes.
    stalls: Vec<(u32, Idle)>,
    /// How long the head of a resume may take, once the request resumes a body.
    resume: Option<Option<Duration>>,
    trip: Option<Trip>,
    /// Why the request cannot be sent at all.
    obstacle: Option<(StopReason, &'static str)>,
}

impl Extras {
    /// Sends `request` to one of its route's endpoints.
    fn begin_trip<B>(
        &mut self,
        request: &mut Request<B>,
        route: &HttpRoute,
        inner: Inner,
        traits: Traits,
    ) {
        if matches!(inner, Inner::Handlers | Inner::Channel) {
            self.obstacle = Some((
                StopReason::EndpointsUnusable,
                "this layer cannot choose a host",
            ));
        } else if request.uri().authority().is_some() {
            // Otherwise a `Host` header has matched the route, and anyone may have set that.
            self.trip = Trip::new(&route.core, self.options.budget_key, traits);
        }
        let Some(trip) = &self.trip else { return };
        let mut uri = take(request.uri_mut());
        if route
            .address(trip.next, inner, &mut uri, request.headers_mut())
            .is_none()
        {
            self.obstacle = Some((StopReason::Permanent, TOO_LARGE));
        }
        *request.uri_mut() = uri;
    }
}

const TOO_LARGE: &str = "the request's path or headers are too large once the endpoint's are added";

/// A body in memory that is longer than this may not fit the connection's buffers.
const BUFFERED: usize = 256 * 1024;

/// A factory for a long body in memory, which goes out as a stream so that a stall shows. reqwest
/// cannot follow a redirect with a stream, and a layer around it may need the bytes to sign them.
#[cold]
fn slicing(bytes: Option<Bytes>, route: &HttpRoute, inner: Inner) -> Option<BodyFactory> {
    let needs_bytes =
        matches!(inner, Inner::Reqwest | Inner::ReqwestStack) && !route.is_watchable(inner);
    let bytes = bytes.filter(|bytes| bytes.len() > BUFFERED && !needs_bytes)?;
    Some(Arc::new(move || Ok(bytes.clone().into())))
}

/// The streamed `body` of attempt `number`, watched for a stall if the route has an `idle_timeout`.
fn watch_upload(
    extras: &mut Rare<Extras>,
    route: &HttpRoute,
    inner: Inner,
    number: u32,
    body: Body,
) -> Body {
    let Some(limit) = route.idle_timeout(inner) else {
        return body;
    };
    let (idle, body) = Idle::of_upload(limit, &route.core, body);
    extras.0.get_or_insert_default().stalls.push((number, idle));
    body
}

pub(super) struct KeptRequest<B> {
    pub route: Arc<HttpRoute>,
    pub head: Head,
    pub body: KeptBody<B>,
    extras: Rare<Extras>,
    pub inner: Inner,
    generated_key: bool,
    pub repeatable: bool,
    pub grpc: bool,
    /// How many attempts the server may still be working on, the running ones included.
    pub unsettled: u8,
    /// Whether the last failure may have been the fault of its connection.
    pub failed_on_connection: bool,
    pub possibly_applied: bool,
    /// The trace of the latest attempt, if it has one.
    trace: Option<Arc<Trace>>,
    /// Whether that attempt went on after the inner service may have consumed its request.
    outlived_request: bool,
}

impl<B> KeptRequest<B> {
    /// Readies `request` for its first attempt, and keeps as much of it as the policy needs.
    #[inline(always)]
    pub(super) fn new(
        request: &mut Request<B>,
        route: Arc<HttpRoute>,
        options: Option<Options>,
        (inner, keeper): (Inner, impl Keeper<B>),
    ) -> Self {
        let settings = route.settings();
        let generated_key = settings.generate_key
            && safety::generate_key(&request.method().clone(), request.headers_mut());
        let (resends, grpc) = (
            route.core.resends || route.core.until.is_some(),
            grpc::is_call(request),
        );
        if let (true, Some(until)) = (grpc && inner != Inner::Handlers, route.core.until) {
            grpc::limit(
                request.headers_mut(),
                until.saturating_duration_since(route.core.now()),
            );
        }
        let copies = resends || grpc || route.examines;
        let head = copies.then(|| Head::copy(request));
        let own = options.as_ref().and_then(|own| own.idempotent);
        let (method, headers) = (request.method(), request.headers());
        let repeatable =
            own.unwrap_or_else(|| route.is_repeatable(method, headers, grpc, generated_key));
        let mut trace = None;
        if !repeatable && route.traces_first(inner) {
            trace = route.start_trace(inner, 1, request.extensions_mut());
        }
        let extras = |options| {
            Box::new(Extras {
                options,
                ..Extras::default()
            })
        };
        let mut extras = Rare(options.map(extras));
        if inner == Inner::Handlers && (grpc || route.core.interrupts) {
            let carried = deadline::carried(request.headers(), grpc);
            deadline::attach(
                &route.core,
                Duration::ZERO,
                carried,
                request.extensions_mut(),
            );
        }
        let watches = route.idle_timeout(inner).is_some();
        let guard = Guard::new(repeatable, || route.is_watchable(inner), &mut trace);
        let sliced = watches
            .then(|| slicing(keeper.bytes(request.body_mut()), &route, inner))
            .flatten();
        let shared = sliced
            .is_none()
            .then(|| keeper.share(request.body_mut(), guard));
        let body = match shared.flatten() {
            Some(shared) => shared,
            None if resends || watches => {
                let factory = sliced.or_else(|| extras.0.as_ref()?.options.factory.clone());
                let charge = route.charge_for_recording(inner, repeatable, factory.is_some());
                let watch = |body| watch_upload(&mut extras, &route, inner, 1, body);
                (keeper.take_stream(request.body_mut())).map_or(KeptBody::Nothing, |stream| {
                    KeptBody::record(
                        request.body_mut(),
                        stream,
                        (charge, keeper.can_be_cut_off()),
                        factory,
                        watch,
                    )
                })
            }
            None => KeptBody::Nothing,
        };
        if route.addresses.is_some() {
            let is_long = |stream: &Recording| stream.len().is_none_or(|len| len > BUFFERED as u64);
            let traits = Traits {
                repeatable,
                is_keyed: own.is_none() && !route.is_idempotent(request.method(), grpc),
                // A gRPC call never states its length, and is seldom long.
                uploads: !grpc && body.recording().is_some_and(is_long),
            };
            (extras.0.get_or_insert_default()).begin_trip(request, &route, inner, traits);
        }
        Self {
            route,
            head: head.unwrap_or_default(),
            body,
            extras,
            inner,
            generated_key,
            repeatable,
            grpc,
            unsettled: 1,
            failed_on_connection: false,
            possibly_applied: false,
            trace,
            outlived_request: false,
        }
    }
}

impl<B> KeptRequest<B> {
    /// Moves what is kept out of a request that has ended.
    pub(super) fn take(&mut self) -> Self {
        Self {
            route: self.route.clone(),
            head: take(&mut self.head),
            body: replace(&mut self.body, KeptBody::Nothing),
            extras: Rare(self.extras.0.take()),
            trace: self.trace.take(),
            ..*self
        }
    }

    /// The request's deadline: its own or its policy's, and at most its `grpc-timeout`.
    pub(super) fn deadline(&self) -> Option<Duration> {
        let own = self.extras.0.as_ref().and_then(|r| r.options.deadline);
        let carried = self.grpc.then(|| grpc::deadline(&self.head)).flatten();
        let deadline = own.or(self.route.settings().deadline);
        earlier(deadline, carried)
    }

    #[inline]
    pub(super) fn trip(&self) -> Option<&Trip> {
        self.extras.0.as_ref()?.trip.as_ref()
    }

    #[cfg(feature = "reqwest")]
    pub(super) fn refuse(&mut self, cause: &'static str) {
        self.extras.0.get_or_insert_default().obstacle = Some((StopReason::Permanent, cause));
    }

    pub(super) fn trip_mut(&mut self) -> Option<&mut Trip> {
        self.extras.0.as_mut()?.trip.as_mut()
    }

    /// Whether the first attempt may go out now. If the route has endpoints, this changes where `to`.
    #[inline(always)]
    pub(super) fn admit_first(&mut self, to: &mut Destination) -> bool {
        let route = &self.route.core;
        // A body that could not be kept would be lost in a wait for a cooldown.
        let admits = |to| {
            route.admits_first(to) || (matches!(self.body, KeptBody::Nothing) && route.has_time())
        };
        let Some(extras) = &mut self.extras.0 else {
            return admits(*to);
        };
        *to = extras
            .trip
            .as_ref()
            .map_or(*to, |trip| trip.place().destination);
        let is_admitted = extras.obstacle.is_none() && admits(*to);
        if let Some(trip) = extras.trip.as_mut().filter(|_| is_admitted) {
            trip.begin(1, route.now());
        }
        is_admitted
    }

    pub(super) fn protocol(&self) -> Protocol {
        if self.grpc {
            Protocol::Grpc
        } else {
            Protocol::Http
        }
    }

    /// Whether the connection may become a tunnel, which nothing must read from or duplicate.
    pub(super) fn tunnels(&self) -> bool {
        self.head.method() == Some("CONNECT") || self.head.header("upgrade").is_some()
    }

    /// Runs the user's hook for the next attempt, and gives the host that it sends that to.
    pub(super) fn poll_edit(&mut self, previous: Attempt, cx: &mut Context<'_>) -> Poll<Edited> {
        let extras = self.extras.0.get_or_insert_default();
        if let (None, Some(hook)) = (&extras.hook, &self.route.settings().before_retry) {
            extras.hook = self.head.rebuild().map(|head| hook(head, previous));
        }
        if let Some(hook) = &mut extras.hook {
            extras.edit = Some(Box::new(ready!(hook.as_mut().poll(cx))?));
            extras.hook = None;
        }
        let authority = extras.edit.as_ref().and_then(|edit| edit.uri.authority());
        if extras.trip.is_some() {
            // Its edits for that host, credentials too, would otherwise go to an endpoint.
            const MOVED: &str =
                "`before_retry` changed the host of a request whose route has endpoints";
            let stays = extras.edit.is_none()
                || authority.map(|to| host_of(to.as_str())) == self.head.host();
            return Poll::Ready(if stays { Ok(None) } else { Err(MOVED.into()) });
        }
        let authority = authority.filter(|_| self.inner != Inner::Handlers);
        let to = authority.map(|to| Destination::authority(to.as_str()));
        Poll::Ready(Ok(to.map(|to| to.keyed(extras.options.budget_key))))
    }

    /// Secures the body for an attempt, unless the hook has made that an unsafe repeat.
    pub(super) fn claim(&mut self, number: u32, role: Role) -> Result<(), Abort> {
        if let Some((reason, cause)) = self.extras.0.as_ref().and_then(|extras| extras.obstacle) {
            return Err((reason, Some(cause.into())));
        }
        if let Some(edit) = self.extras.0.as_ref().and_then(|e| e.edit.as_deref()) {
            let is_repeat =
                self.possibly_applied && self.head.method() == Some(edit.method.as_str());
            if (is_repeat || role == Role::Hedge) && !self.stays_repeatable(edit) {
                return Err((StopReason::Unsafe, None));
            }
        }
        self.body.claim(number, role)
    }

    fn stays_repeatable(&self, edit: &Parts) -> bool {
        let own = self.extras.0.as_ref().and_then(|e| e.options.idempotent);
        let (method, headers, key) = (&edit.method, &edit.headers, self.generated_key);
        own.unwrap_or_else(|| self.route.is_repeatable(method, headers, self.grpc, key))
    }

    /// Drops what was prepared for the next attempt.
    pub(super) fn call_off(&mut self) {
        self.body.drop_claimed();
        if let Some(extras) = &mut self.extras.0 {
            (extras.hook, extras.edit) = (None, None);
        }
    }

    /// The next attempt, from the hook's edit if there is one.
    pub(super) fn build(&mut self, sending: &Sending) -> Option<Request<B>> {
        if let Some(edit) = self.extras.0.as_mut().and_then(|extras| extras.edit.take()) {
            self.repeatable &= self.stays_repeatable(&edit);
            self.head = Head::copy(&Request::from_parts(*edit, ()));
        }
        let mut head = self.head.rebuild()?;
        if let Some(trip) = self.trip() {
            (self.route).address(trip.next, self.inner, &mut head.uri, &mut head.headers)?;
        }
        if self.grpc {
            grpc::stamp(&mut head.headers, sending);
        }
        if self.inner == Inner::Handlers {
            let carried = deadline::carried(&head.headers, self.grpc);
            deadline::attach(
                &self.route.core,
                sending.elapsed,
                carried,
                &mut head.extensions,
            );
        }
        let number = sending.attempt.number;
        self.unsettled = self.unsettled.saturating_add(u8::from(number > 1));
        self.outlived_request = false;
        if let (true, Some(recording)) = (sending.is_final, self.body.recording()) {
            recording.leave_to(number);
        }
        let (route, inner) = (&self.route, self.inner);
        self.trace = route.start_trace(inner, number, &mut head.extensions);
        let is_watchable = || route.is_watchable(inner);
        let guard = Guard::new(self.repeatable, is_watchable, &mut self.trace);
        if let Some(extras) = &mut self.extras.0
            && let Some(Some(limit)) = extras.resume
        {
            extras.stalls.push((number, Idle::new(limit, &route.core)));
        }
        let watch = |body| watch_upload(&mut self.extras, route, inner, number, body);
        Some(Request::from_parts(
            head,
            self.body.take_claimed(guard, watch)?,
        ))
    }

    /// Makes the later attempts resumes with these `headers`, whose heads may take up to `limit`.
    pub(super) fn resume_with(
        &mut self,
        headers: [(HeaderName, HeaderValue); 2],
        limit: Option<Duration>,
    ) -> Option<()> {
        let mut head = self.head.rebuild()?;
        for (name, value) in headers {
            head.headers.try_insert(name, value).ok()?;
        }
        self.head = Head::copy(&Request::from_parts(head, ()));
        let extras = self.extras.0.get_or_insert_default();
        (extras.resume, extras.stalls) = (Some(limit), Vec::new());
        Some(())
    }

    #[inline]
    pub(super) fn is_resuming(&self) -> bool {
        (self.extras.0.as_ref()).is_some_and(|extras| extras.resume.is_some())
    }

    pub(super) fn poll_stalled(&mut self, number: u32, cx: &mut Context<'_>) -> Poll<()> {
        let mut stalls = self
            .extras
            .0
            .iter_mut()
            .flat_map(|extras| &mut extras.stalls);
        (stalls.find(|(of, _)| *of == number)).map_or(Poll::Pending, |(_, idle)| idle.poll_head(cx))
    }

    /// Stops watching attempt `number` for a stall.
    pub(super) fn unwatch(&mut self, number: u32) -> Option<Idle> {
        let stalls = &mut self.extras.0.as_mut()?.stalls;
        let index = stalls.iter().position(|(of, _)| *of == number)?;
        Some(stalls.swap_remove(index).1)
    }

    #[inline]
    pub(super) fn note_pending(&mut self) {
        self.outlived_request |= self.trace.as_ref().is_none_or(|trace| trace.is_consumed());
    }

    pub(super) fn trace(&self, number: u32) -> Option<&Trace> {
        self.trace.as_deref().filter(|trace| trace.is_of(number))
    }

    /// What is known of how attempt `number` was sent.
    pub(super) fn evidence(&self, number: u32) -> Evidence {
        let (trace, outlived_request) = (self.trace(number), self.outlived_request);
        let undeclared = self.route.settings().sends_once.is_none();
        let none_seen = self.trace.is_none() || trace.is_some_and(Trace::shows_no_send);
        let polled = trace.is_some_and(Trace::was_body_polled)
            || (self.body.recording()).is_some_and(|recording| recording.was_polled(number));
        Evidence {
            sends: match self.inner {
                _ if self.route.sends_once(self.inner) => Sends::One,
                Inner::Stack if undeclared && none_seen => Sends::NoneSeen { outlived_request },
                _ => Sends::Unknown,
            },
            body_polled: polled && self.route.is_watchable(self.inner),
            grpc: self.grpc,
        }
    }
}
