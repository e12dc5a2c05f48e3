//! The protocol for any `Clone` request, whose results the user's classifier judges.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::Request;
use http::request::Parts;

use crate::destination::Key;
use crate::driver::{Exchange, Handover, Leftovers, Received, Route, Unread};
use crate::http::{Evidence, Libraries, Options, classify_error, reclassify_error};
use crate::machine::{Classified, Facts, Sending};
use crate::policy::HookFuture;
use crate::rare::Rare;
use crate::report::{Answer, Attempt, BoxError, Error, ErrorKind, Protocol, Report, Verdict};

/// Marks a [`RetryLayer`](crate::RetryLayer) around any service, with classifier `C` and hook `H`.
#[derive(Clone, Copy)]
pub struct Plain<C, H = ()> {
    pub(crate) classifier: C,
    pub(crate) hook: H,
    /// Whether the policy may be one for HTTP, so that its hook is not meant for these requests.
    pub(crate) shares_policy: bool,
}

impl<C> Plain<C> {
    pub(crate) fn new(classifier: C, shares_policy: bool) -> Self {
        let hook = ();
        Self {
            classifier,
            hook,
            shares_policy,
        }
    }
}

partial_debug!(Plain<C, H>);

/// The hook of a plain layer: `()` for none, or the closure that was given to
/// [`RetryLayer::before_retry`](crate::RetryLayer::before_retry).
pub trait PlainHook<Req> {
    /// Starts to edit `request`. `None` leaves it as it is.
    #[allow(clippy::type_complexity, reason = "an alias would need exporting")]
    fn start(
        &self,
        request: &Req,
        previous: Attempt,
    ) -> Option<Pin<Box<dyn Future<Output = Result<Req, BoxError>> + Send>>>;
}

impl<Req> PlainHook<Req> for () {
    fn start(&self, _: &Req, _: Attempt) -> Option<HookFuture<Req>> {
        None
    }
}

impl<Req: Clone, H, Fut> PlainHook<Req> for H
where
    H: Fn(Req, Attempt) -> Fut,
    Fut: Future<Output = Result<Req, BoxError>> + Send + 'static,
{
    fn start(&self, request: &Req, previous: Attempt) -> Option<HookFuture<Req>> {
        Some(Box::pin(self(request.clone(), previous)))
    }
}

/// The classifier of [`RetryLayer::run`](crate::RetryLayer::run) on a client layer: `Ok` is a success,
/// and an error is judged as an HTTP client's is.
pub struct ByError {
    pub(crate) libraries: &'static Libraries,
    /// Whether the caller has declared a repeat harmless.
    pub(crate) idempotent: bool,
}

partial_debug!(ByError);

/// The user's classifier, or [`ByError`].
pub(crate) trait Classifier<Res, E> {
    fn verdict(&self, result: &Result<Res, E>) -> Verdict;

    fn by_error(&self) -> Option<&ByError> {
        None
    }

    fn answer(&self, _: &Res) -> Answer {
        Answer::Value
    }

    /// Whether it is that of `run_typed`, whose attempts cannot overlap and whose successes have no report.
    const IS_TYPED: bool = false;
}

/// The user's classifier for work that borrows, whose whole result stands as a response.
pub(crate) struct Typed<C>(pub C);

impl<T, E, X, C: Fn(&Result<T, E>) -> Verdict> Classifier<Result<T, E>, X> for Typed<C> {
    fn verdict(&self, result: &Result<Result<T, E>, X>) -> Verdict {
        result.as_ref().map_or(Verdict::Permanent, &self.0)
    }

    fn answer(&self, result: &Result<T, E>) -> Answer {
        (result.as_ref()).map_or(Answer::Error(ErrorKind::Other), |_| Answer::Value)
    }

    const IS_TYPED: bool = true;
}

impl<Res, E, C: Fn(&Result<Res, E>) -> Verdict> Classifier<Res, E> for C {
    fn verdict(&self, result: &Result<Res, E>) -> Verdict {
        self(result)
    }
}

impl<Res, E> Classifier<Res, E> for ByError {
    fn verdict(&self, result: &Result<Res, E>) -> Verdict {
        (result.as_ref()).map_or(Verdict::Transient, |_| Verdict::Success)
    }

    fn by_error(&self) -> Option<&ByError> {
        Some(self)
    }
}

/// The part of a [`ResponseFuture`](crate::ResponseFuture) that keeps a plain request, with the
/// layer's classifier `C` and hook `H`.
pub struct PlainExchange<Req, C, H = ()> {
    route: Arc<Route>,
    request: Option<Req>,
    plain: Plain<C, H>,
    /// Whether the last attempt to fail was cut off, so that the classifier never saw it.
    cut_off: bool,
    extras: Rare<(Options, Option<Hooks<Req>>)>,
}

/// The policy's hook runs first, and then the layer's.
type Hooks<Req> = (Option<HookFuture<Parts>>, Option<HookFuture<Req>>);

partial_debug!(PlainExchange<Req, C, H>);

impl<Req: Clone, C, H> PlainExchange<Req, C, H> {
    #[inline]
    pub(crate) fn new(
        route: Arc<Route>,
        options: Option<&Options>,
        request: &Req,
        plain: Plain<C, H>,
    ) -> Self {
        Self {
            request: route.resends.then(|| request.clone()),
            route,
            plain,
            cut_off: false,
            extras: Rare(options.map(|options| Box::new((options.clone(), None)))),
        }
    }
}

impl<Req, C, H, Res, E> Exchange<Res, E> for PlainExchange<Req, C, H>
where
    Req: Clone,
    C: Classifier<Res, E>,
    H: PlainHook<Req>,
{
    type Request = Req;
    type Held = Res;

    const REPORTS_SUCCESS: bool = !C::IS_TYPED;

    #[inline]
    fn route(&self) -> &Arc<Route> {
        &self.route
    }

    fn facts(&self) -> Facts {
        let (settings, by_error) = (self.route.settings(), self.plain.classifier.by_error());
        let declared = by_error.and_then(|by_error| by_error.idempotent.then_some(true));
        // By calling a result transient, the user's classifier says that a repeat is harmless.
        let (declared, classifies) = (declared.or(settings.idempotent), by_error.is_none());
        let own = self.extras.0.as_ref().map(|extras| &extras.0);
        let declared = own.and_then(|own| own.idempotent).or(declared);
        Facts {
            deadline: own.and_then(|own| own.deadline).or(settings.deadline),
            until: self.route.until,
            protocol: Protocol::Plain,
            repeatable: declared.unwrap_or(classifies && !self.cut_off),
            hedgeable: declared == Some(true) && !C::IS_TYPED,
            ..Facts::default()
        }
    }

    #[inline]
    fn classify(&self, result: &Result<Res, E>) -> (Classified, Unread) {
        let (answer, unread) = match result {
            Ok(value) => (self.plain.classifier.answer(value), Unread::Nothing),
            Err(_) => (Answer::Error(ErrorKind::Other), Unread::Head),
        };
        let verdict = self.plain.classifier.verdict(result);
        (Classified::answered(verdict, answer), unread)
    }

    fn hold(response: Res) -> Res {
        response
    }

    fn poll_examine(
        &mut self,
        _: u32,
        received: &mut Received<Res>,
        _: &mut Context<'_>,
    ) -> Poll<()> {
        let settings = self.route.settings();
        if let (Err(error), Unread::Head) = (&received.result, received.unread) {
            let seen = Evidence::of_closure(settings);
            received.classified = match self.plain.classifier.by_error() {
                Some(by_error) => classify_error(&**error, settings, by_error.libraries, seen),
                None => reclassify_error(&**error, settings, received.classified),
            };
        }
        received.unread = Unread::Nothing;
        Poll::Ready(())
    }

    fn fail(&mut self, _: u32, result: &mut Classified, _: Key) {
        self.cut_off = result.cut_off;
    }

    /// The policy's hook is meant for HTTP. It gets a blank head, and an edit of that is an error,
    /// since it could not reach the request.
    fn poll_edit(&mut self, previous: Attempt, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        const LOST: &str = "the policy's `before_retry` edited an HTTP head, which a plain request \
                            does not have; edit the request in `RetryLayer::before_retry`";
        let hooks = &mut self.extras.0.get_or_insert_default().1;
        let (of_policy, of_layer) = hooks.get_or_insert_with(|| {
            let hook =
                (self.route.settings().before_retry.as_ref()).filter(|_| !self.plain.shares_policy);
            let (blank, ()) = Request::new(()).into_parts();
            let of_layer = (self.request.as_ref()).and_then(|r| self.plain.hook.start(r, previous));
            (hook.map(|hook| hook(blank, previous)), of_layer)
        });
        if let Some(hook) = of_policy {
            let head = ready!(hook.as_mut().poll(cx))?;
            *of_policy = None;
            let added = head.headers.len() + head.extensions.len();
            (head.method == "GET" && head.uri == "/" && added == 0)
                .then_some(())
                .ok_or(LOST)?;
        }
        if let Some(hook) = of_layer {
            self.request = Some(ready!(hook.as_mut().poll(cx))?);
        }
        *hooks = None;
        Poll::Ready(Ok(()))
    }

    fn build(&mut self, _: &Sending) -> Option<Req> {
        self.request.clone()
    }

    fn call_off(&mut self) {
        self.extras.0.iter_mut().for_each(|extras| extras.1 = None);
    }
}

impl<S, Req, C, H, Res> Handover<S, Res, Res> for PlainExchange<Req, C, H> {
    type Response = Res;

    #[inline]
    fn pass(&mut self, response: Res, _: Leftovers<'_, S>) -> Res {
        response
    }

    fn finish(
        &mut self,
        result: Result<Res, Error>,
        _: &Report,
        _: Leftovers<'_, S>,
    ) -> Result<Res, Error> {
        result
    }
}
