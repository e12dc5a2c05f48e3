use std::num::NonZeroU64;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Uri};

use crate::destination::Key;
use crate::dns::Lane;
use crate::http::endpoint_url::ClientSetup;
use crate::http::libraries::Inner;
use crate::http::response::idle::Idle;
use crate::http::roster::Via;
use crate::http::route::HttpRoute;
use crate::http::upload::body::Body;
use crate::http::upload::kept::BodyFactory;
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
    pub budget_key: Option<NonZeroU64>,
}

/// What only some requests need.
#[derive(Default)]
pub(crate) struct Extras {
    pub(crate) options: Options,
    /// The hook while it runs for the next attempt, and then the head that it has made.
    pub(crate) hook: Option<HookFuture<Parts>>,
    pub(crate) edit: Option<Box<Parts>>,
    /// The attempts that are watched for a stall until their response's head comes.
    pub(crate) stalls: Vec<(u32, Idle)>,
    /// How long the head of a resume may take, once the request resumes a body.
    pub(crate) resume: Option<Option<Duration>>,
    /// If the request goes to endpoints: where it was addressed to, and those that cannot take it,
    /// each with the cause. One replica stands for all.
    pub(crate) origin: Option<Key>,
    pub(crate) unfit: Vec<(usize, String)>,
    /// The index of the endpoint that its latest attempt goes to.
    pub(crate) endpoint: Option<usize>,
    /// The last change of its name's addresses that it knows of.
    pub(crate) news: Option<u64>,
    /// Whether only its `Idempotency-Key` makes it repeatable.
    pub(crate) is_keyed: bool,
    pub(crate) client: ClientSetup,
    /// Why the request cannot be sent at all.
    pub(crate) obstacle: Option<StopReason>,
    /// Whether its URL did not survive the conversion to `http`'s type.
    pub(crate) has_bad_url: bool,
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

    /// Adds the endpoints that cannot take a request with this head. Observers hear of each cause once.
    pub(crate) fn find_unfit(&mut self, route: &HttpRoute, uri: &Uri, headers: &HeaderMap) {
        if let Some(roster) = &route.roster {
            for unfit in roster.unfit(uri, headers, &self.client) {
                if roster.is_news(&unfit) {
                    route.core.tell_skipped(unfit.0, &unfit.1);
                }
                self.unfit.retain(|(other, _)| *other != unfit.0);
                self.unfit.push(unfit);
            }
        }
    }

    /// Readies a request's head for its `endpoint`, and gives its lane if it is an address.
    pub(crate) fn address(
        &self,
        route: &HttpRoute,
        (uri, headers): (&mut Uri, &mut HeaderMap),
    ) -> Option<Option<Lane>> {
        match route
            .roster
            .as_ref()
            .zip(self.endpoint)
            .and_then(|(roster, index)| roster.via(index))
        {
            Some(Via::Url(url)) => url.apply(uri, headers, &self.client).map(|()| None),
            Some(Via::Address(lane)) => Some(Some(lane.clone())),
            Some(Via::OwnHost) | None => Some(None),
        }
    }
}

/// The streamed `body` of attempt `number`, watched for a stall if the route has an `idle_timeout`.
pub(crate) fn watch_upload(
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
