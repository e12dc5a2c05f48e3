//! Any `Clone` request, and closures.

use std::fmt;
use std::marker::PhantomData;
use std::task::{Context, Poll};

use super::table::Table;
use super::{Client, Protocol, RetryLayer};
use crate::engine::{Answer, Attempt, BoxError, Call, Error, ErrorKind, Exchange, Glance, Halt};
use crate::engine::{
    HookFuture, Judgement, Repeated, Reply, Report, Resend, ResponseFuture, Role, Start, Unread,
};
use crate::http::{BoundRules, diagnose};
use crate::schedule::Verdict;

/// Marks a [`RetryLayer`] around any service, with classifier `C` and hook `H`.
#[derive(Clone, Copy)]
pub struct Plain<C, H = ()> {
    pub(super) classifier: C,
    pub(super) hook: H,
}

impl<C, H> fmt::Debug for Plain<C, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Plain")
    }
}

/// Judges the result of a plain service or a closure.
pub trait Classify<T, E> {
    fn classify(&self, result: &Result<T, E>) -> Judgement;
}

impl<T, E, C: Fn(&Result<T, E>) -> Verdict> Classify<T, E> for C {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Judgement {
        let answer = match result {
            Ok(_) => Answer::Value,
            Err(_) => Answer::Error(ErrorKind::Other),
        };
        Judgement::answered(self(result), answer)
    }
}

/// `Ok` is a success, and an error is looked up like an HTTP client's.
#[derive(Clone, Copy, Debug)]
pub struct ByError;

impl<T, E> Classify<T, E> for ByError {
    #[inline]
    fn classify(&self, result: &Result<T, E>) -> Judgement {
        match result {
            Ok(_) => Judgement::answered(Verdict::Success, Answer::Value),
            Err(_) => Judgement::UNREAD_ERROR,
        }
    }
}

/// Changes a plain request between attempts. `()` is no hook.
pub trait Hook<Req> {
    fn run(&self, request: &Req, previous: Attempt) -> Option<HookFuture<Req>>;
}

impl<Req> Hook<Req> for () {
    fn run(&self, _: &Req, _: Attempt) -> Option<HookFuture<Req>> {
        None
    }
}

impl<Req: Clone, H, Fut> Hook<Req> for H
where
    H: Fn(Req, Attempt) -> Fut,
    Fut: Future<Output = Result<Req, BoxError>> + Send + 'static,
{
    fn run(&self, request: &Req, previous: Attempt) -> Option<HookFuture<Req>> {
        Some(Box::pin(self(request.clone(), previous)))
    }
}

/// Who vouches that repeating the request is harmless, when its policy does not say.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Voucher {
    Nobody,
    /// The classifier does, for each result that it calls transient.
    Classifier,
    /// The caller does, whatever the policy says.
    Caller,
}

pub struct PlainExchange<Req, Res, C, H> {
    request: Option<Req>,
    plain: Plain<C, H>,
    voucher: Voucher,
    response: PhantomData<fn(Res)>,
}

impl<C: Clone, H: Clone> Plain<C, H> {
    #[inline]
    fn call<Req: Clone, Res>(
        &self,
        table: &Table,
        request: &Req,
        voucher: Voucher,
    ) -> Call<PlainExchange<Req, Res, C, H>>
    where
        H: Hook<Req>,
    {
        let route = table.default.clone();
        Call {
            destination: route.destination,
            exchange: PlainExchange {
                request: route.timing.resends().then(|| request.clone()),
                plain: self.clone(),
                voucher,
                response: PhantomData,
            },
            route,
        }
    }

    #[inline]
    fn run<F: FnMut() -> Fut, Fut, T>(
        &self,
        table: &Table,
        mut work: F,
        voucher: Voucher,
    ) -> Running<F, Fut, T, C, H>
    where
        H: Hook<()>,
    {
        let call = self.call(table, &(), voucher);
        match call.start() {
            Start::Now(started) => ResponseFuture::sent(call, started, work(), || Repeated(work)),
            Start::Later(run) => ResponseFuture::held(call, run, Repeated(work)),
        }
    }
}

impl<Req, Res, E, C, H> Protocol<Req, Res, E> for Plain<C, H>
where
    Req: Clone,
    E: Into<BoxError>,
    C: Classify<Res, E> + Clone,
    H: Hook<Req> + Clone,
{
    type Exchange = PlainExchange<Req, Res, C, H>;

    #[inline]
    fn begin(&self, table: &Table, request: &mut Req) -> Call<Self::Exchange> {
        self.call(table, request, Voucher::Classifier)
    }

    fn not_ready(error: E) -> Error {
        Error::not_ready(error.into())
    }
}

impl<Req: Clone, Res, E, C: Classify<Res, E>, H: Hook<Req>> Glance<E>
    for PlainExchange<Req, Res, C, H>
{
    #[inline]
    fn glance(&self, _: &BoundRules, result: &Result<Res, E>) -> Judgement {
        self.plain.classifier.classify(result)
    }
}

impl<Req: Clone, Res, C, H: Hook<Req>> Exchange for PlainExchange<Req, Res, C, H> {
    type Rules = BoundRules;
    type Request = Req;
    type Response = Res;
    type Held = Res;
    type Claim = ();
    type Edit = Req;
    type Ok = Res;
    type Err = Error;

    const ALWAYS_TIMED: bool = false;

    fn hold(response: Res) -> Res {
        response
    }

    fn poll_settle(
        &self,
        rules: &BoundRules,
        reply: &mut Reply<Res>,
        judgement: &mut Judgement,
        _: &mut Context<'_>,
    ) -> Poll<()> {
        if let (Reply::Error(error), Unread::Error) = (reply, judgement.unread) {
            *judgement = diagnose(&**error, rules, true);
        }
        Poll::Ready(())
    }

    fn is_repeatable(&self, rules: &BoundRules, judged: bool) -> bool {
        let by_classifier = judged && self.voucher == Voucher::Classifier;
        self.voucher == Voucher::Caller || rules.policy.idempotent.unwrap_or(by_classifier)
    }

    fn claim(&mut self, _: u32, _: Role) -> Result<(), Halt> {
        Ok(())
    }

    fn hook(&self, _: &BoundRules, previous: Attempt) -> Option<HookFuture<Req>> {
        self.plain.hook.run(self.request.as_ref()?, previous)
    }

    fn apply(&mut self, _: &BoundRules, edit: Req) {
        self.request = Some(edit);
    }

    fn build(&mut self, (): (), _: Resend) -> Option<Req> {
        self.request.clone()
    }

    #[inline]
    fn pass(&mut self, response: Res) -> Res {
        response
    }

    fn respond(&mut self, _: &BoundRules, _: u32, held: Res, _: Option<&Report>) -> Res {
        held
    }

    fn fail(&mut self, _: &BoundRules, error: Error) -> Result<Res, Error> {
        Err(error)
    }
}

type Running<F, Fut, T, C, H> = ResponseFuture<Repeated<F>, Fut, PlainExchange<(), T, C, H>>;

const BY_ERROR: Plain<ByError> = Plain {
    classifier: ByError,
    hook: (),
};

/// Closures, under the layer's default policy. They share one bucket of its budget.
impl RetryLayer<Client> {
    /// Retries an async closure that is harmless to run twice, such as "send, read and parse".
    ///
    /// `Ok` is a success. An error is classified as an HTTP client's would be, by the policy's
    /// [`classify_error`](crate::PolicyBuilder::classify_error) first.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tower_reprise::{Policy, RetryLayer};
    ///
    /// let layer = RetryLayer::new(Policy::default());
    /// let mut calls = 0;
    /// let answer = layer.run_idempotent(|| {
    ///     calls += 1;
    ///     async move { if calls < 3 { Err("not yet") } else { Ok(calls) } }
    /// });
    /// assert_eq!(answer.await.unwrap(), 3);
    /// # }
    /// ```
    #[inline]
    pub fn run_idempotent<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, ByError, ()>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        BY_ERROR.run(&self.live.load(), work, Voucher::Caller)
    }

    /// Like [`run_idempotent`](Self::run_idempotent), for a closure that must not take effect
    /// twice. Unless the policy is `idempotent`, it runs again only after an error that shows it
    /// had no effect; a connect error shows that only with `sends_once`.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, ByError, ()>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        BY_ERROR.run(&self.live.load(), work, Voucher::Nobody)
    }
}

impl<C, H> RetryLayer<Plain<C, H>> {
    /// Retries an async closure, as the layer's classifier says.
    #[inline]
    pub fn run<F, Fut, T, E>(&self, work: F) -> Running<F, Fut, T, C, H>
    where
        F: FnMut() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        C: Fn(&Result<T, E>) -> Verdict + Clone,
        H: Hook<()> + Clone,
    {
        (self.protocol).run(&self.live.load(), work, Voucher::Classifier)
    }

    /// Runs `hook` before each retry or hedge, with the request and the attempt before. The
    /// request it returns is used from then on; an error ends the request.
    pub fn before_retry<Req, G, Fut>(self, hook: G) -> RetryLayer<Plain<C, G>>
    where
        G: Fn(Req, Attempt) -> Fut + Clone,
        Fut: Future<Output = Result<Req, BoxError>> + Send + 'static,
    {
        let classifier = self.protocol.classifier;
        RetryLayer {
            live: self.live,
            protocol: Plain { classifier, hook },
        }
    }
}
