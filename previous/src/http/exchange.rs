use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use http::request::Parts;
use http::{Extensions, Request, Response};

use super::diagnose::{Evidence, Sends};
use super::head::Head;
use super::memory::Charge;
use super::prefix::{Prefixed, unshare};
use super::request_body::{BodyFactory, Guard, KeptBody};
use super::safety::{self, Declared};
use super::trace::Trace;
use super::{BoundRules, RequestBody, ResponseBody, Wire, diagnose, grpc, hint, wire};
use crate::engine::{Advice, Answer, Attempt, Describe, Error, ErrorKind, Exchange, Glance, Halt};
use crate::engine::{HookFuture, Judgement, Reply, Report, Resend, Role, Target, Unread};
use crate::schedule::{StopReason, Verdict};

/// One HTTP request, kept for its later attempts.
pub struct HttpExchange<W: Wire> {
    head: Head,
    body: KeptBody<W::Outgoing>,
    options: Option<Box<Options>>,
    /// The trace of the latest attempt, if it has one.
    trace: Option<Arc<Trace>>,
    latest: u32,
    /// The attempts that are running or may have taken effect.
    possibly_applied: u8,
    generated_key: bool,
    repeatable: bool,
    grpc: bool,
    /// Whether the inner service is a client itself, with no layer around it.
    bare_client: bool,
    /// Whether the headers of the failed response that is held have been copied.
    unshared: bool,
    wire: PhantomData<fn(W)>,
}

/// What a request says of itself.
#[derive(Clone, Default)]
pub struct Options {
    pub idempotent: Option<bool>,
    pub deadline: Option<Duration>,
    pub factory: Option<BodyFactory>,
}

impl<W: Wire> HttpExchange<W> {
    /// Readies `request` for its first attempt and, if it `resends`, keeps a copy. `future` is the
    /// type of the inner service's future.
    #[inline(always)]
    pub fn new(
        request: &mut Request<W::Outgoing>,
        rules: &BoundRules,
        options: Option<Box<Options>>,
        (resends, times_out): (bool, bool),
        future: TypeId,
    ) -> Self
    where
        W::Outgoing: RequestBody,
    {
        let policy = &rules.policy;
        let generated_key = policy.generate_key
            && safety::generate_key(&request.method().clone(), request.headers_mut());
        let grpc = grpc::is_call(request.method(), request.headers());
        let declared = declared(rules, options.as_deref(), generated_key, grpc);
        let reads = policy.buffer_limit.is_some() || policy.classify_body.is_some();
        let mut exchange = Self {
            repeatable: safety::is_repeatable(request.method(), request.headers(), declared),
            head: if resends || reads || grpc {
                Head::copy(request)
            } else {
                Head::default()
            },
            body: KeptBody::Nothing,
            options,
            trace: None,
            latest: 1,
            possibly_applied: 1,
            generated_key,
            grpc,
            bare_client: (rules.layer.libraries.is_bare_client)(future),
            unshared: false,
            wire: PhantomData,
        };
        // A bare client needs no trace for proof, only to retire a connection that went silent.
        if !exchange.repeatable && (times_out || !exchange.sends_once(rules)) {
            exchange.start_trace(rules, request.extensions_mut());
        }
        if resends || !exchange.repeatable {
            let guard = guard(
                exchange.repeatable,
                exchange.is_watchable(rules),
                &mut exchange.trace,
            );
            exchange.body = match KeptBody::share(request.body_mut(), guard) {
                Some(shared) => shared,
                None if resends => exchange.record(request.body_mut(), rules),
                None => KeptBody::Nothing,
            };
        }
        exchange
    }

    fn record(&self, body: &mut W::Outgoing, rules: &BoundRules) -> KeptBody<W::Outgoing>
    where
        W::Outgoing: RequestBody,
    {
        let factory = self.options.as_ref().and_then(|own| own.factory.as_ref());
        // What a factory can make again need not be kept.
        let limit = factory.map_or(rules.policy.replay_limit, |_| 0);
        let charge = |limit| Charge::new(limit, &rules.layer.request_memory);
        let charge = if self.repeatable || rules.policy.has_classifier() {
            charge(limit)
        } else if W::SERVES {
            // Once a handler has read from it, an unsafe request is never repeated.
            charge(0)
        } else {
            // From then on, only an HTTP/2 server's refusal can let a client repeat it.
            charge(limit).with_low_priority()
        };
        KeptBody::record(body, charge, factory)
    }

    /// Whether one call of the inner service is known to be one send.
    fn sends_once(&self, rules: &BoundRules) -> bool {
        (rules.policy.sends_once).unwrap_or(self.bare_client && !W::REDIRECTS)
    }

    /// Whether a poll of the body can only be the client's own, for the one send that it makes.
    fn is_watchable(&self, rules: &BoundRules) -> bool {
        self.bare_client && self.sends_once(rules)
    }

    fn start_trace(&mut self, rules: &BoundRules, extensions: &mut Extensions) {
        // Handlers have no connection to watch, and reqwest passes no extension on.
        let traceable = !W::SERVES && !W::REDIRECTS;
        let watch = rules.layer.libraries.watch_connection;
        self.trace = traceable.then(|| Trace::attach(extensions, watch));
    }

    fn trace(&self, number: u32) -> Option<&Trace> {
        self.trace.as_deref().filter(|_| number == self.latest)
    }

    fn evidence(&self, rules: &BoundRules, number: u32) -> Evidence {
        let trace = self.trace(number);
        let sends = match (rules.policy.sends_once, trace) {
            _ if self.sends_once(rules) => Sends::One,
            (None, _) if W::REDIRECTS => Sends::Unknown,
            (None, Some(trace)) if trace.shows_no_send() => Sends::NoneSeen,
            (None, None) => Sends::Untraced,
            _ => Sends::Unknown,
        };
        let polled = trace.is_some_and(Trace::was_body_polled)
            || (self.body.recording()).is_some_and(|recording| recording.was_polled(number));
        Evidence {
            sends,
            body_polled: polled && self.is_watchable(rules),
            grpc: self.grpc,
        }
    }

    /// Whether the connection may become a tunnel, which nothing must read from or duplicate.
    fn tunnels(&self) -> bool {
        self.head.method() == Some("CONNECT") || self.head.header("upgrade").is_some()
    }

    /// A gRPC reply is not read either: its headers commit the call, and its stream may never end.
    fn reads_bodies(&self) -> bool {
        !self.grpc && !self.tunnels()
    }

    /// What is left to read of a response that has this verdict from everything but its buffering.
    #[inline]
    fn buffering(&self, rules: &BoundRules, verdict: Verdict) -> Unread {
        match rules.policy.buffer_limit {
            Some(_) if verdict == Verdict::Success && self.reads_bodies() => Unread::Body,
            _ => Unread::Nothing,
        }
    }

    /// Whether a 409 may only mean that the server is still working on another attempt.
    fn conflicts_with_itself(&self) -> bool {
        self.possibly_applied > 1 && self.head.header("idempotency-key").is_some()
    }
}

#[inline]
fn guard(repeatable: bool, watchable: bool, trace: &mut Option<Arc<Trace>>) -> Guard<'_> {
    match (repeatable, watchable) {
        (true, _) => Guard::None,
        (false, false) => Guard::Unsafe,
        (false, true) => Guard::Watch(trace),
    }
}

#[inline]
fn declared(
    rules: &BoundRules,
    options: Option<&Options>,
    generated_key: bool,
    grpc: bool,
) -> Declared {
    let policy = &rules.policy;
    Declared {
        request: options.and_then(|own| own.idempotent),
        policy: (policy.idempotent).or((grpc && policy.grpc_codes != 0).then_some(true)),
        trusts_key: generated_key || policy.trust_keys.unwrap_or(rules.layer.trust_keys),
    }
}

impl<W: Wire, E> Glance<E> for HttpExchange<W> {
    #[inline(always)]
    fn glance(&self, rules: &BoundRules, result: &Result<W::Response, E>) -> Judgement {
        let Ok(response) = result else {
            return Judgement::UNREAD_ERROR;
        };
        let (status, headers) = W::head(response);
        let mut judgement = match status.as_u16() {
            _ if self.grpc => match grpc::code(status, headers) {
                Some(code) => rules.policy.classify_grpc(code),
                None => Judgement::answered(Verdict::Success, Answer::Status(200)),
            },
            409 if self.conflicts_with_itself() => {
                Judgement::answered(Verdict::Transient, Answer::Status(409))
            }
            status => rules.policy.classify_status(status),
        };
        let classifier = rules.policy.classify_head.as_ref();
        if let Some(verdict) = classifier.and_then(|classify| classify(status, headers)) {
            // A success that looks like a failure needs its report, which `respond` attaches.
            let overruled = judgement.verdict != Verdict::Success;
            judgement = Judgement::answered(verdict, judgement.answer);
            if overruled && self.buffering(rules, verdict) == Unread::Nothing {
                judgement.unread = Unread::Report;
                return judgement;
            }
        } else if rules.policy.classify_body.is_some() && self.reads_bodies() {
            judgement.unread = Unread::BodyPrefix;
            return judgement;
        }
        judgement.unread = self.buffering(rules, judgement.verdict);
        judgement
    }
}

impl<W: Wire> Exchange for HttpExchange<W> {
    type Rules = BoundRules;
    type Request = W::Request;
    type Response = W::Response;
    type Held = Response<ResponseBody<W::Incoming>>;
    type Claim = Option<W::Outgoing>;
    type Edit = Parts;
    type Ok = W::Ok;
    type Err = W::Err;

    const ALWAYS_TIMED: bool = true;

    fn hold(response: W::Response) -> Self::Held {
        W::open(response).map(ResponseBody::new)
    }

    fn poll_settle(
        &self,
        rules: &BoundRules,
        number: u32,
        reply: &mut Reply<Self::Held>,
        judgement: &mut Judgement,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let response = match reply {
            Reply::Response(response) => response,
            Reply::Error(error) if judgement.unread == Unread::Error => {
                *judgement = diagnose(&**error, rules, self.evidence(rules, number));
                return Poll::Ready(());
            }
            _ => return Poll::Ready(()),
        };
        let mut read = |body: &mut ResponseBody<_>, limit| {
            (body.open()).map_or(Poll::Ready(()), |body| body.poll_read(limit, cx))
        };
        if let (Unread::BodyPrefix, Some((limit, classify))) =
            (judgement.unread, &rules.policy.classify_body)
        {
            ready!(read(response.body_mut(), *limit));
            let mut body = std::mem::take(response.body_mut());
            let opened = body.opened().map(|opened| &*opened);
            let prefix = opened.map_or(&[][..], |opened| opened.prefix(*limit));
            if !opened.is_some_and(Prefixed::is_broken)
                && let Some(verdict) = classify(response.status(), response.headers(), prefix)
            {
                *judgement = Judgement::answered(verdict, judgement.answer);
            }
            *response.body_mut() = body;
            judgement.unread = self.buffering(rules, judgement.verdict);
        }
        if let (Unread::Body, Some(limit)) = (judgement.unread, rules.policy.buffer_limit) {
            // One byte more, so that a body of just the limit is read to its end.
            ready!(read(response.body_mut(), limit.saturating_add(1)));
        }
        let broken = response.body_mut().opened().is_some_and(|b| b.is_broken());
        if judgement.verdict == Verdict::Success && broken {
            *judgement = Judgement::error(Verdict::Transient, ErrorKind::ResponseBody);
        }
        judgement.unread = Unread::Nothing;
        Poll::Ready(())
    }

    fn is_repeatable(&self, _: &BoundRules, _judged: bool) -> bool {
        self.repeatable
    }

    fn is_hedgeable(&self, _: &BoundRules) -> bool {
        self.repeatable && !self.tunnels() && !self.body.has_factory()
    }

    fn obstacle(&self) -> Option<StopReason> {
        self.body.obstacle()
    }

    fn deadline(&self, policy: Option<Duration>) -> Option<Duration> {
        let own = self.options.as_ref().and_then(|own| own.deadline);
        let carried = self.grpc.then(|| grpc::deadline(&self.head)).flatten();
        own.or(policy).into_iter().chain(carried).min()
    }

    fn target(&self) -> Target<'_> {
        Some(&self.head)
    }

    fn advice(&self, held: &Self::Held, wall: SystemTime) -> Advice {
        let mut advice = hint::advice(held.headers(), wall);
        if self.grpc {
            grpc::add_pushback(held.headers(), &mut advice);
        }
        advice
    }

    fn inner_report(held: &Self::Held) -> Option<&Report> {
        held.extensions().get()
    }

    fn shrink(&mut self) {
        self.head.shrink();
    }

    fn poll_drain(
        &mut self,
        rules: &BoundRules,
        held: &mut Self::Held,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if !std::mem::replace(&mut self.unshared, true) {
            unshare(held.headers_mut());
        }
        match held.body_mut().open() {
            Some(body) if self.tunnels() => body.truncate(),
            Some(body) => ready!(body.poll_drain(&rules.layer.response_memory, cx)),
            None => {}
        }
        Poll::Ready(())
    }

    fn truncate(held: &mut Self::Held) {
        held.body_mut().open().map(Prefixed::truncate);
    }

    fn failed(&mut self, number: u32, verdict: Verdict) {
        self.unshared = false;
        if verdict == Verdict::NotApplied {
            self.possibly_applied = self.possibly_applied.saturating_sub(1);
        }
        (self.body.recording()).inspect(|recording| recording.demote(number));
    }

    fn retire_connection(&self, number: u32, may: impl FnOnce() -> bool) {
        let connection = self.trace(number).and_then(Trace::connection);
        connection.filter(|_| may()).inspect(|c| c.retire());
    }

    fn authority(&self) -> Option<&str> {
        self.head.authority().filter(|_| !W::SERVES)
    }

    fn claim(&mut self, number: u32, role: Role) -> Result<Self::Claim, Halt> {
        self.body.claim(number, role)
    }

    fn hook(&self, rules: &BoundRules, previous: Attempt) -> Option<HookFuture<Parts>> {
        let hook = rules.policy.hook.as_ref()?;
        Some(hook(self.head.rebuild()?, previous))
    }

    fn apply(&mut self, rules: &BoundRules, edit: Parts) {
        let declared = declared(
            rules,
            self.options.as_deref(),
            self.generated_key,
            self.grpc,
        );
        self.repeatable &= safety::is_repeatable(&edit.method, &edit.headers, declared);
        self.head = Head::copy(&Request::from_parts(edit, ()));
    }

    fn build(
        &mut self,
        rules: &BoundRules,
        claim: Self::Claim,
        resend: Resend,
    ) -> Option<W::Request> {
        let mut parts = self.head.rebuild()?;
        if self.grpc {
            grpc::stamp(&mut parts.headers, resend);
        }
        self.possibly_applied = self
            .possibly_applied
            .saturating_add(u8::from(resend.number > 1));
        self.latest = resend.number;
        self.start_trace(rules, &mut parts.extensions);
        if let (true, Some(recording)) = (resend.is_final, self.body.recording()) {
            recording.leave_to(resend.number);
        }
        let guard = guard(self.repeatable, self.is_watchable(rules), &mut self.trace);
        let body = claim.or_else(|| self.body.copy(guard))?;
        W::request(Request::from_parts(parts, body))
    }

    #[inline(always)]
    fn pass(&mut self, response: W::Response) -> W::Ok {
        self.body.release(Some(1));
        W::pass(response)
    }

    fn respond(
        &mut self,
        rules: &BoundRules,
        number: u32,
        mut held: Self::Held,
        answer: Answer,
        report: Option<&Report>,
    ) -> W::Ok {
        self.body.release(Some(number));
        held.body_mut().opened().map(Prefixed::hand_over);
        if let Some(report) = report {
            held.extensions_mut().insert(report.clone());
        } else if wire::failure(held.status(), held.headers()).is_some() {
            (held.extensions_mut()).get_or_insert_with(|| Report::first_try(answer, None));
        }
        if Self::inner_report(&held).is_some_and(|report| marks(rules, report)) {
            wire::mark_exhausted(held.headers_mut(), self.grpc);
        }
        W::close(held)
    }

    fn fail(&mut self, rules: &BoundRules, mut error: Error) -> Result<W::Ok, W::Err> {
        self.body.release(None);
        error.reply_mut().grpc = self.grpc;
        error.reply_mut().marked |= marks(rules, error.report());
        if self.grpc && error.is_timeout() && error.source_mut().is_none() {
            *error.source_mut() = (rules.layer.libraries.grpc_timeout)();
        }
        W::fail(error)
    }
}

fn marks(rules: &BoundRules, report: &Report) -> bool {
    rules.layer.mark_exhausted && report.stop_reason() == StopReason::AttemptsUsed
}
