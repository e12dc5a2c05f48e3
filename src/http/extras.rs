use std::mem::take;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Request, Uri};

use super::address::ClientSetup;
use super::body::Body;
use super::idle::Idle;
use super::libraries::Inner;
use super::request_body::BodyFactory;
use super::route::HttpRoute;
use crate::driver::{Traits, Trip};
use crate::policy::HookFuture;
use crate::rare::Rare;
use crate::report::StopReason;

/// What a request says of itself.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub idempotent: Option<bool>,
    pub deadline: Option<Duration>,
    pub factory: Option<BodyFactory>,
    /// The hash of its own budget key.
    pub budget_key: Option<u64>,
}

/// What only some requests need.
#[derive(Default)]
pub(crate) struct Extras {
    pub(super) options: Options,
    /// The hook while it runs for the next attempt, and then the head that it has made.
    pub(super) hook: Option<HookFuture<Parts>>,
    pub(super) edit: Option<Box<Parts>>,
    /// The attempts that are watched for a stall until their response's head comes.
    pub(super) stalls: Vec<(u32, Idle)>,
    /// How long the head of a resume may take, once the request resumes a body.
    pub(super) resume: Option<Option<Duration>>,
    pub(super) trip: Option<Trip>,
    pub(crate) client: ClientSetup,
    /// Why the request cannot be sent at all.
    pub(super) obstacle: Option<StopReason>,
    /// Whether its URL did not survive the conversion to `http`'s type.
    pub(super) has_bad_url: bool,
}

impl Extras {
    /// `None` if the `options` say nothing.
    pub(crate) fn of(options: &Options) -> Option<Box<Self>> {
        if let Options {
            idempotent: None,
            deadline: None,
            factory: None,
            budget_key: None,
        } = options
        {
            return None;
        }
        let options = options.clone();
        Some(Box::new(Self {
            options,
            ..Self::default()
        }))
    }

    /// Sends `request` to one of its route's endpoints.
    pub(super) fn begin_trip<B>(
        &mut self,
        request: &mut Request<B>,
        route: &HttpRoute,
        inner: Inner,
        traits: Traits,
    ) {
        if matches!(inner, Inner::Handlers | Inner::Channel) {
            self.obstacle = Some(StopReason::EndpointsUnusable);
        } else if request.uri().authority().is_some() {
            // Otherwise a `Host` header has matched the route, and anyone may have set that.
            let unfit = self.unfit(route, request.uri(), request.headers());
            self.trip = Trip::new(&route.core, self.options.budget_key, traits, unfit);
        }
        let mut uri = take(request.uri_mut());
        if self
            .address(route, &mut uri, request.headers_mut())
            .is_none()
        {
            self.obstacle = Some(StopReason::Unsendable);
        }
        *request.uri_mut() = uri;
    }

    /// The endpoints that cannot take a request with this head. Observers hear of each cause once.
    pub(super) fn unfit(
        &self,
        route: &HttpRoute,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Vec<(usize, String)> {
        let Some(addresses) = &route.addresses else {
            return Vec::new();
        };
        let unfit = addresses.unfit(uri, headers, &self.client);
        for (index, cause) in unfit.iter().filter(|unfit| addresses.is_news(unfit)) {
            route.core.tell_skipped(*index, cause);
        }
        unfit
    }

    /// Rewrites a request's `uri` and `headers` for the next attempt's endpoint, if that can take it.
    pub(super) fn address(
        &self,
        route: &HttpRoute,
        uri: &mut Uri,
        headers: &mut HeaderMap,
    ) -> Option<()> {
        let Some(trip) = &self.trip else {
            return Some(());
        };
        trip.fits(trip.next).then_some(())?;
        (route.addresses.as_ref()?.get(trip.next)).map_or(Some(()), |address| {
            address.apply(uri, headers, &self.client)
        })
    }
}

/// The streamed `body` of attempt `number`, watched for a stall if the route has an `idle_timeout`.
pub(super) fn watch_upload(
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
