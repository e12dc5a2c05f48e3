//! Readies a request for its first attempt, and keeps as much of it as the policy needs.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;

use super::head::Head;
use super::kept::{BUFFERED, KeptRequest};
use super::options::{Extras, watch_upload};
use super::proof::Guard;
use super::safety;
use crate::destination::{Account, Key};
use crate::driver::Start;
use crate::http::deadline;
use crate::http::grpc;
use crate::http::libraries::Inner;
use crate::http::route::HttpRoute;
use crate::http::upload::body_fn::Keeper;
use crate::http::upload::kept::{BodyFactory, KeptBody};
use crate::rare::Rare;
use crate::report::StopReason;

impl<B> KeptRequest<B> {
    #[inline(always)]
    pub(crate) fn new(
        request: &mut Request<B>,
        route: Arc<HttpRoute>,
        extras: Option<Box<Extras>>,
        (inner, keeper): (Inner, impl Keeper<B>),
    ) -> Self {
        // Most requests are GETs under a policy that needs nothing of them but a copy.
        if (route.only_copies && extras.is_none() && request.method().is_safe())
            && inner != Inner::Redirects
            && let Some(body) = keeper.share(request.body_mut(), Guard::None)
        {
            return Self::of(route, inner, Head::copy(request), body);
        }
        Self::prepare(request, route, extras, inner, keeper)
    }

    /// A request that is safe to repeat.
    #[inline(always)]
    fn of(route: Arc<HttpRoute>, inner: Inner, head: Head, body: KeptBody<B>) -> Self {
        Self {
            route,
            head,
            body,
            extras: Rare(None),
            inner,
            generated_key: false,
            repeatable: true,
            grpc: false,
            unsettled: 1,
            failed_on_connection: false,
            possibly_applied: false,
            trace: None,
            outlived_request: false,
        }
    }

    #[inline(never)]
    fn prepare(
        request: &mut Request<B>,
        route: Arc<HttpRoute>,
        extras: Option<Box<Extras>>,
        inner: Inner,
        keeper: impl Keeper<B>,
    ) -> Self {
        let mut kept = Self::of(route, inner, Head::default(), KeptBody::Nothing);
        (kept.extras, kept.grpc) = (Rare(extras), grpc::is_call(request));
        let (route, grpc) = (&kept.route, kept.grpc);
        kept.generated_key = route.settings().generate_key
            && safety::generate_key(&request.method().clone(), request.headers_mut());
        if let (true, Some(until)) = (grpc && inner != Inner::Handlers, route.core.until) {
            let left = until.saturating_duration_since(route.core.now());
            grpc::limit(request.headers_mut(), left);
        }
        kept.head = match route.core.resends || grpc || route.examines {
            true => Head::copy(request),
            false => Head::copy_line(request),
        };

        // What follows is for the first attempt alone, so it is not in the copy.
        let own = kept
            .extras
            .0
            .as_ref()
            .and_then(|own| own.options.idempotent);
        let (method, headers) = (request.method(), request.headers());
        kept.repeatable =
            own.unwrap_or_else(|| route.is_repeatable(method, headers, grpc, kept.generated_key));
        // A download's `ETag` belongs to the URL that it came from, so a redirect must show.
        if (!kept.repeatable && route.traces_first(inner)) || inner == Inner::Redirects {
            kept.trace = route.start_trace(inner, 1, request.extensions_mut());
        }
        if inner == Inner::Handlers && (grpc || route.core.interrupts) {
            let carried = deadline::carried(request.headers(), grpc);
            deadline::attach(
                &route.core,
                Duration::ZERO,
                carried,
                request.extensions_mut(),
            );
        }
        kept.body = kept.keep_body(request.body_mut(), keeper);
        if let Some(extras) = &mut kept.extras.0 {
            extras.is_keyed = own.is_none() && !kept.route.is_idempotent(request.method(), grpc);
        }
        kept
    }

    /// Chooses where the first attempt goes, and says whether it goes out now.
    #[inline(always)]
    pub(crate) fn start(&mut self, request: &mut Request<B>, origin: Key) -> (Start, bool) {
        // A body that could not be kept would be lost in a wait for a cooldown.
        let can_wait = !matches!(self.body, KeptBody::Nothing);
        let tenant = self
            .extras
            .0
            .as_ref()
            .and_then(|extras| extras.options.budget_key);
        let account = Account { origin, tenant };
        let among_endpoints = self
            .route
            .roster
            .is_some()
            .then(|| self.start_among(request, account));
        (among_endpoints.flatten()).unwrap_or_else(|| self.route.core.start(account, can_wait))
    }

    /// `None` if only a `Host` header has matched the route, since anyone may have set that.
    #[inline(never)]
    fn start_among(&mut self, request: &mut Request<B>, account: Account) -> Option<(Start, bool)> {
        let (facts, route) = (self.facts(), &self.route);
        let extras = self.extras.0.get_or_insert_default();
        extras.obstacle = Some(StopReason::EndpointsUnusable);
        let spreads = route
            .roster
            .as_ref()
            .is_some_and(|roster| roster.spreads.is_some());
        let can_dial = !spreads || route.layer.names.is_some();
        if can_dial && !matches!(self.inner, Inner::Handlers | Inner::Channel) {
            extras.obstacle = None;
            extras.origin = Some(request.uri().authority().and(Some(account.origin))?);
            extras.find_unfit(route, request.uri(), request.headers());
            let is_replica = |(index, _): &(usize, _)| {
                route
                    .url(Some(*index))
                    .is_some_and(|own| own.forwarding.is_none())
            };
            if !extras.unfit.iter().any(is_replica) {
                let (start, mut uri) = (
                    route.core.start_among(account, &facts, &extras.unfit),
                    take(request.uri_mut()),
                );
                let parts = (&mut uri, request.headers_mut());
                extras.endpoint = start.0.endpoint();
                if let Some(lane) = extras.address(route, parts) {
                    lane.map(|lane| request.extensions_mut().insert(lane));
                    *request.uri_mut() = uri;
                    return Some(start);
                }
            }
            extras.obstacle = Some(StopReason::Unsendable);
        }
        Some((Start::nowhere(), false))
    }

    /// Keeps `body`, and leaves the first attempt's in its place.
    fn keep_body(&mut self, body: &mut B, keeper: impl Keeper<B>) -> KeptBody<B> {
        let (route, inner) = (&self.route, self.inner);
        let watches = route.idle_timeout(inner).is_some();
        let sliced = watches
            .then(|| slicing(keeper.bytes(body), route, inner))
            .flatten();
        let guard = Guard::new(
            self.repeatable,
            || route.is_watchable(inner),
            &mut self.trace,
        );
        if let Some(Some(shared)) = sliced.is_none().then(|| keeper.share(body, guard)) {
            return shared;
        }
        let Some(Some(stream)) = (route.core.resends || watches).then(|| keeper.take_stream(body))
        else {
            return KeptBody::Nothing;
        };
        let factory = sliced.or_else(|| self.extras.0.as_ref()?.options.factory.clone());
        let charge = route.charge_for_recording(inner, self.repeatable, factory.is_some());
        let watch = |body| watch_upload(&mut self.extras, route, inner, 1, body);
        KeptBody::record(
            body,
            stream,
            (charge, keeper.can_be_cut_off()),
            factory,
            watch,
        )
    }
}

/// A factory for a long body in memory, which goes out as a stream so that a stall shows. reqwest
/// cannot follow a redirect with a stream, and a layer around it may need the bytes to sign them.
#[cold]
fn slicing(bytes: Option<Bytes>, route: &HttpRoute, inner: Inner) -> Option<BodyFactory> {
    let needs_bytes = matches!(
        inner,
        Inner::Reqwest | Inner::OwnReqwest | Inner::ReqwestStack
    ) && !route.is_watchable(inner);
    let bytes = bytes.filter(|bytes| bytes.len() > BUFFERED && !needs_bytes)?;
    Some(Arc::new(move || Ok(bytes.clone().into())))
}
