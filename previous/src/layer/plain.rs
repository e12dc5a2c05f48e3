//! Any `Clone` request, judged by a classifier.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::task::{Context, Poll};

use super::table::Table;
use super::{Protocol, RetryLayer};
use crate::engine::{Answer, Attempt, BoxError, Call, Error, ErrorKind, Exchange, Glance, Halt};
use crate::engine::{HookFuture, Judgement, Reply, Report, Resend, Role, Unread};
use crate::http::{BoundRules, Evidence, Sends, diagnose};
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
pub(super) enum Voucher {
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
    pub(super) fn call<Req: Clone, Res>(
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
    fn begin(&self, table: &Table, request: &mut Req, _: TypeId) -> Call<Self::Exchange> {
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
        _: u32,
        reply: &mut Reply<Res>,
        judgement: &mut Judgement,
        _: &mut Context<'_>,
    ) -> Poll<()> {
        let Reply::Error(error) = reply else {
            return Poll::Ready(());
        };
        let evidence = Evidence {
            sends: match rules.policy.sends_once {
                Some(true) => Sends::One,
                _ => Sends::Unknown,
            },
            body_polled: false,
            grpc: false,
        };
        *judgement = match judgement.unread {
            Unread::Error => diagnose(&**error, rules, evidence),
            _ => rules.policy.reclassify_error(&**error, *judgement),
        };
        Poll::Ready(())
    }

    fn is_repeatable(&self, rules: &BoundRules, judged: bool) -> bool {
        let by_classifier = judged && self.voucher == Voucher::Classifier;
        self.voucher == Voucher::Caller || rules.policy.idempotent.unwrap_or(by_classifier)
    }

    fn claim(&mut self, _: u32, _: Role) -> Result<(), Halt> {
        Ok(())
    }

    /// A plain layer's policy may have a hook for HTTP. It gets a blank head, and an edit of that
    /// is an error, since it could not reach the request.
    fn notice(&self, rules: &BoundRules, previous: Attempt) -> Option<HookFuture<()>> {
        let hook = rules.policy.hook.as_ref();
        let hook = hook.filter(|_| self.voucher == Voucher::Classifier)?;
        let edited = hook(http::Request::new(()).into_parts().0, previous);
        Some(Box::pin(async move {
            let head = edited.await?;
            let is_blank = (head.method == http::Method::GET && head.uri == "/")
                && (head.headers.is_empty() && head.extensions.is_empty());
            let fix = "the policy's `before_retry` edited an HTTP head, which a plain request does \
                       not have; edit the request in `RetryLayer::before_retry`";
            is_blank.then_some(()).ok_or_else(|| fix.into())
        }))
    }

    fn hook(&self, _: &BoundRules, previous: Attempt) -> Option<HookFuture<Req>> {
        self.plain.hook.run(self.request.as_ref()?, previous)
    }

    fn apply(&mut self, _: &BoundRules, edit: Req) {
        self.request = Some(edit);
    }

    fn build(&mut self, _: &BoundRules, (): (), _: Resend) -> Option<Req> {
        self.request.clone()
    }

    #[inline]
    fn pass(&mut self, response: Res) -> Res {
        response
    }

    fn respond(&mut self, _: &BoundRules, _: u32, held: Res, _: Answer, _: Option<&Report>) -> Res {
        held
    }

    fn fail(&mut self, _: &BoundRules, error: Error) -> Result<Res, Error> {
        Err(error)
    }
}

impl<C, H> RetryLayer<Plain<C, H>> {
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
            family: self.family,
            protocol: Plain { classifier, hook },
        }
    }
}
