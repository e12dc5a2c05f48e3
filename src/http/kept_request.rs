//! A request, kept for its later attempts, and what is known of how its latest one was sent.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::request::Parts;
use http::{Extensions, HeaderMap, Method, Request};

use super::classify_error::{Evidence, Sends};
use super::head::Head;
use super::libraries::Inner;
use super::memory::Charge;
use super::request_body::{BodyFactory, KeptBody, RequestBody};
use super::route::HttpRoute;
use super::trace::{Guard, Trace};
use super::{classify_response, grpc, safety};
use crate::destination::Destination;
use crate::driver::Edited;
use crate::machine::Sending;
use crate::policy::HookFuture;
use crate::report::Attempt;
use crate::time::earlier;

/// What a request says of itself.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub idempotent: Option<bool>,
    pub deadline: Option<Duration>,
    pub factory: Option<BodyFactory>,
}

#[derive(Default)]
struct Rare {
    options: Options,
    /// The hook while it runs for the next attempt, and then the head that it has made.
    hook: Option<HookFuture<Parts>>,
    edit: Option<Box<Parts>>,
}

pub(super) struct KeptRequest<B> {
    pub route: Arc<HttpRoute>,
    pub head: Head,
    pub body: KeptBody<B>,
    /// Boxed, because most requests have none of it, and the future that holds it is moved.
    rare: Option<Box<Rare>>,
    pub inner: Inner,
    generated_key: bool,
    pub repeatable: bool,
    pub grpc: bool,
    /// How many attempts the server may still be working on, the running ones included.
    pub unsettled: u8,
    /// Whether the last failure may have been the fault of its connection.
    pub failed_on_connection: bool,
    /// The trace of the latest attempt, if it has one.
    trace: Option<Arc<Trace>>,
    /// Whether that attempt went on after the inner service may have consumed its request.
    outlived_request: bool,
}

impl<B: RequestBody> KeptRequest<B> {
    /// Readies `request` for its first attempt, and keeps as much of it as the policy needs.
    #[inline(always)]
    pub(super) fn new(
        request: &mut Request<B>,
        route: Arc<HttpRoute>,
        options: Option<Options>,
        inner: Inner,
    ) -> Self {
        let settings = route.settings();
        let generated_key = settings.generate_key
            && safety::generate_key(&request.method().clone(), request.headers_mut());
        let (resends, grpc) = (settings.resends(), grpc::is_call(request));
        let copies = resends || grpc || classify_response::looks_further(settings);
        let head = copies.then(|| Head::copy(request));
        let mut kept = Self {
            head: head.unwrap_or_default(),
            route,
            body: KeptBody::Nothing,
            rare: options.map(|options| {
                Box::new(Rare {
                    options,
                    ..Rare::default()
                })
            }),
            inner,
            generated_key,
            repeatable: false,
            grpc,
            unsettled: 1,
            failed_on_connection: false,
            trace: None,
            outlived_request: false,
        };
        kept.repeatable = kept.is_repeatable(request.method(), request.headers());
        if !kept.repeatable {
            kept.trace_first(request.extensions_mut());
        }
        kept.body = match KeptBody::share(request.body_mut(), kept.guard()) {
            Some(shared) => shared,
            None if resends => kept.record(request.body_mut()),
            None => KeptBody::Nothing,
        };
        kept
    }

    fn record(&self, body: &mut B) -> KeptBody<B> {
        let settings = self.route.settings();
        let factory = self.rare.as_ref().and_then(|r| r.options.factory.as_ref());
        // What a factory can make again need not be kept.
        let limit = factory.map_or(settings.replay_limit, |_| 0);
        let charge = |limit| Charge::new(limit, &self.route.layer.request_memory);
        // A classifier may declare any result not applied.
        let has_classifier = settings.classify_response.is_some()
            || settings.classify_body.is_some()
            || settings.classify_error.is_some();
        let charge = match self.inner {
            _ if self.repeatable || has_classifier => charge(limit),
            // Once a handler has read from it, an unsafe request is never repeated.
            Inner::Handlers => charge(0),
            // From then on, only an HTTP/2 server's refusal can let a client repeat it.
            _ => charge(limit).with_low_priority(),
        };
        KeptBody::record(body, charge, factory)
    }
}

impl<B> KeptRequest<B> {
    #[inline]
    fn is_repeatable(&self, method: &Method, headers: &HeaderMap) -> bool {
        let (settings, layer) = (self.route.settings(), &self.route.layer);
        let own = self.rare.as_ref().and_then(|r| r.options.idempotent);
        let listed_codes = (self.grpc && settings.grpc_codes != 0).then_some(true);
        let trusts_key = || self.generated_key || settings.trust_keys.unwrap_or(layer.trust_keys);
        let idempotent = settings.idempotent.or(listed_codes);
        own.unwrap_or_else(|| safety::is_repeatable(method, headers, idempotent, trusts_key))
    }

    /// The request's deadline: its own or its policy's, and at most its `grpc-timeout`.
    pub(super) fn deadline(&self) -> Option<Duration> {
        let own = self.rare.as_ref().and_then(|r| r.options.deadline);
        let carried = self.grpc.then(|| grpc::deadline(&self.head)).flatten();
        let deadline = own.or(self.route.settings().deadline);
        earlier(deadline, carried)
    }

    /// Whether the connection may become a tunnel, which nothing must read from or duplicate.
    pub(super) fn tunnels(&self) -> bool {
        self.head.method() == Some("CONNECT") || self.head.header("upgrade").is_some()
    }

    /// Runs the user's hook for the next attempt, and gives the host that it sends that to.
    pub(super) fn poll_edit(&mut self, previous: Attempt, cx: &mut Context<'_>) -> Poll<Edited> {
        let rare = self.rare.get_or_insert_default();
        if let (None, Some(hook)) = (&rare.hook, &self.route.settings().before_retry) {
            rare.hook = self.head.rebuild().map(|head| hook(head, previous));
        }
        if let Some(hook) = &mut rare.hook {
            rare.edit = Some(Box::new(ready!(hook.as_mut().poll(cx))?));
            rare.hook = None;
        }
        let authority = rare.edit.as_ref().and_then(|edit| edit.uri.authority());
        let authority = authority.filter(|_| self.inner != Inner::Handlers);
        Poll::Ready(Ok(authority.map(|to| Destination::authority(to.as_str()))))
    }

    /// Drops what was prepared for the next attempt.
    pub(super) fn call_off(&mut self) {
        self.body.drop_claimed();
        if let Some(rare) = &mut self.rare {
            (rare.hook, rare.edit) = (None, None);
        }
    }

    /// The next attempt, from the hook's edit if there is one.
    pub(super) fn build(&mut self, sending: &Sending) -> Option<Request<B>> {
        if let Some(edit) = self.rare.as_mut().and_then(|rare| rare.edit.take()) {
            self.repeatable &= self.is_repeatable(&edit.method, &edit.headers);
            self.head = Head::copy(&Request::from_parts(*edit, ()));
        }
        let mut head = self.head.rebuild()?;
        if self.grpc {
            grpc::stamp(&mut head.headers, sending);
        }
        let number = sending.attempt.number;
        self.unsettled = self.unsettled.saturating_add(u8::from(number > 1));
        self.outlived_request = false;
        if let (true, Some(recording)) = (sending.is_final, self.body.recording()) {
            recording.leave_to(number);
        }
        self.start_trace(number, &mut head.extensions);
        let guard = Guard::new(self.repeatable, self.is_watchable(), &mut self.trace);
        Some(Request::from_parts(head, self.body.take_claimed(guard)?))
    }

    /// Traces the first attempt of an unsafe request, if that can show anything.
    fn trace_first(&mut self, extensions: &mut Extensions) {
        let settings = self.route.settings();
        let times_out = settings.attempt_timeout.is_some() || settings.total_timeout.is_some();
        if times_out || (self.inner == Inner::Stack && settings.sends_once.is_none()) {
            self.start_trace(1, extensions);
        }
    }

    /// Handlers have no connection, and reqwest and tonic do not tell of theirs.
    fn start_trace(&mut self, number: u32, extensions: &mut Extensions) {
        let watch = self.route.layer.libraries.watch_connection;
        let attach = || Trace::attach(number, extensions, watch);
        self.trace = matches!(self.inner, Inner::Stack | Inner::Hyper).then(attach);
    }

    #[inline]
    fn guard(&mut self) -> Guard<'_> {
        let watchable = !self.repeatable && self.is_watchable();
        Guard::new(self.repeatable, watchable, &mut self.trace)
    }

    /// Whether a call of the inner service is known to be one send.
    pub(super) fn sends_once(&self) -> bool {
        let by_itself = matches!(self.inner, Inner::Hyper | Inner::Channel);
        self.route.settings().sends_once.unwrap_or(by_itself)
    }

    /// Whether a poll of the body can only be the client's own, for the one send that it makes.
    fn is_watchable(&self) -> bool {
        matches!(self.inner, Inner::Hyper | Inner::Channel | Inner::Reqwest) && self.sends_once()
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
                _ if self.sends_once() => Sends::One,
                Inner::Stack if undeclared && none_seen => Sends::NoneSeen { outlived_request },
                _ => Sends::Unknown,
            },
            body_polled: polled && self.is_watchable(),
            grpc: self.grpc,
        }
    }
}
