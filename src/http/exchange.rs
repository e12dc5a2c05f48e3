use std::marker::PhantomData;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use http::request::Parts;
use http::{Request, Response};

use super::head::Head;
use super::request_body::{BodyFactory, KeptBody};
use super::safety::{self, Declared};
use super::{BoundRules, Dialect, RequestBody, ResponseBody, Wire, diagnose, hint};
use crate::engine::{
    Advice, Attempt, Describe, Error, ErrorKind, Exchange, Glance, Halt, HookFuture,
};
use crate::engine::{Judgement, Reply, Report, Resend, Role, Target, Unread};
use crate::schedule::{StopReason, Verdict};

/// How much of a failed response is read so that its connection can be used again.
const DRAIN_LIMIT: usize = 64 * 1024;

/// One HTTP request, kept for its later attempts.
pub struct HttpExchange<W: Wire> {
    head: Head,
    body: KeptBody<W::Outgoing>,
    options: Option<Box<Options>>,
    generated_key: bool,
    repeatable: bool,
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
    /// Readies `request` for its first attempt and, if it `resends`, keeps a copy.
    #[inline(always)]
    pub fn new(
        request: &mut Request<W::Outgoing>,
        rules: &BoundRules,
        options: Option<Box<Options>>,
        resends: bool,
    ) -> Self
    where
        W::Outgoing: RequestBody,
    {
        let policy = &rules.policy;
        let generated_key = policy.generate_key
            && safety::generate_key(&request.method().clone(), request.headers_mut());
        let declared = Self::declared(rules, options.as_deref(), generated_key);
        let reads = policy.buffer_limit.is_some() || policy.classify_body.is_some();
        Self {
            repeatable: safety::is_repeatable(request.method(), request.headers(), declared),
            head: if resends || reads {
                Head::copy(request)
            } else {
                Head::default()
            },
            body: if resends {
                let factory = options.as_ref().and_then(|own| own.factory.as_ref());
                KeptBody::keep(request.body_mut(), rules, factory)
            } else {
                KeptBody::Nothing
            },
            options,
            generated_key,
            wire: PhantomData,
        }
    }

    #[inline]
    fn declared(rules: &BoundRules, options: Option<&Options>, generated_key: bool) -> Declared {
        Declared {
            request: options.and_then(|own| own.idempotent),
            policy: W::Dialect::idempotent(&rules.policy),
            trusts_key: generated_key || rules.policy.trust_keys.unwrap_or(rules.layer.trust_keys),
        }
    }

    /// Whether the connection may become a tunnel, which nothing must read from or duplicate.
    fn tunnels(&self) -> bool {
        self.head.method() == Some("CONNECT") || self.head.header("upgrade").is_some()
    }

    fn reads_bodies(&self) -> bool {
        W::Dialect::READS_BODIES && !self.tunnels()
    }

    /// What is left to read of a response that has this verdict from everything but its buffering.
    #[inline]
    fn buffering(&self, rules: &BoundRules, verdict: Verdict) -> Unread {
        match rules.policy.buffer_limit {
            Some(_) if verdict == Verdict::Success && self.reads_bodies() => Unread::Body,
            _ => Unread::Nothing,
        }
    }
}

impl<W: Wire, E> Glance<E> for HttpExchange<W> {
    #[inline(always)]
    fn glance(&self, rules: &BoundRules, result: &Result<W::Response, E>) -> Judgement {
        let Ok(response) = result else {
            return Judgement::UNREAD_ERROR;
        };
        let (status, headers) = W::head(response);
        let mut judgement = W::Dialect::classify(&rules.policy, status, headers);
        let classifier = rules.policy.classify_head.as_ref();
        if let Some(verdict) = classifier.and_then(|classify| classify(status, headers)) {
            judgement = Judgement::answered(verdict, judgement.answer);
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
    type Claim = W::Outgoing;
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
        reply: &mut Reply<Self::Held>,
        judgement: &mut Judgement,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let response = match reply {
            Reply::Response(response) => response,
            Reply::Error(error) if judgement.unread == Unread::Error => {
                *judgement = diagnose(&**error, rules, W::COMPOUND);
                return Poll::Ready(());
            }
            _ => return Poll::Ready(()),
        };
        if let (Unread::BodyPrefix, Some((limit, classify))) =
            (judgement.unread, &rules.policy.classify_body)
        {
            ready!(response.body_mut().poll_read(*limit, cx));
            if !response.body().is_broken()
                && let Some(verdict) = classify(
                    response.status(),
                    response.headers(),
                    response.body().prefix(*limit),
                )
            {
                *judgement = Judgement::answered(verdict, judgement.answer);
            }
            judgement.unread = self.buffering(rules, judgement.verdict);
        }
        if let (Unread::Body, Some(limit)) = (judgement.unread, rules.policy.buffer_limit) {
            // One byte more, so that a body of just the limit is read to its end.
            ready!(response.body_mut().poll_read(limit.saturating_add(1), cx));
        }
        if judgement.verdict == Verdict::Success && response.body().is_broken() {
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
        (own.or(policy)
            .into_iter()
            .chain(W::Dialect::deadline(&self.head)))
        .min()
    }

    fn target(&self) -> Target<'_> {
        Some(&self.head)
    }

    fn advice(held: &Self::Held, wall: SystemTime) -> Advice {
        W::Dialect::advice(held.headers(), wall)
    }

    fn inner_report(held: &Self::Held) -> Option<&Report> {
        held.extensions().get()
    }

    fn drain(&mut self, held: &mut Self::Held, cx: &mut Context<'_>) {
        self.head.shrink();
        if self.reads_bodies() {
            let _ = held.body_mut().poll_read(DRAIN_LIMIT + 1, cx);
        }
    }

    fn failed(&self, number: u32) {
        self.body.demote(number);
    }

    fn authority(&self) -> Option<&str> {
        self.head.authority().filter(|_| !W::SERVES)
    }

    fn claim(&mut self, number: u32, role: Role) -> Result<W::Outgoing, Halt> {
        self.body.again(number, role)
    }

    fn hook(&self, rules: &BoundRules, previous: Attempt) -> Option<HookFuture<Parts>> {
        let hook = rules.policy.hook.as_ref()?;
        Some(hook(self.head.rebuild()?, previous))
    }

    fn apply(&mut self, rules: &BoundRules, edit: Parts) {
        let declared = Self::declared(rules, self.options.as_deref(), self.generated_key);
        self.repeatable &= safety::is_repeatable(&edit.method, &edit.headers, declared);
        self.head = Head::copy(&Request::from_parts(edit, ()));
    }

    fn build(&mut self, body: W::Outgoing, resend: Resend) -> Option<W::Request> {
        let mut parts = self.head.rebuild()?;
        W::Dialect::stamp(&mut parts.headers, resend);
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
        report: Option<&Report>,
    ) -> W::Ok {
        self.body.release(Some(number));
        if let Some(report) = report {
            held.extensions_mut().insert(report.clone());
        }
        if Self::inner_report(&held).is_some_and(|report| marks(rules, report)) {
            hint::mark(held.headers_mut());
        }
        W::close(held)
    }

    fn fail(&mut self, rules: &BoundRules, mut error: Error) -> Result<W::Ok, W::Err> {
        self.body.release(None);
        if marks(rules, error.report()) {
            error.mark();
        }
        if error.is_timeout() && error.source_mut().is_none() {
            *error.source_mut() = W::Dialect::timeout_error();
        }
        W::fail(error)
    }
}

fn marks(rules: &BoundRules, report: &Report) -> bool {
    rules.layer.mark_exhausted && report.stop_reason() == StopReason::AttemptsUsed
}
