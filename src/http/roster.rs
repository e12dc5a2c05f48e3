//! The endpoints that a route has at one moment, and how a request follows a change of them.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use http::{HeaderMap, Uri};

use super::endpoint_url::{ClientSetup, EndpointUrl};
use crate::destination::{Key, KnownEndpoints, Pool, Seat, next_number};
use crate::dns::{Dial, Lane};
use crate::report::EndpointNames;
use crate::sync::{Mutex, lock};

/// Callers choose the names in their requests, so this bounds what a route's warnings hold.
const MOST_WARNINGS: usize = 100;

/// How an attempt reaches an endpoint.
#[derive(Clone)]
pub(crate) enum Via {
    OwnHost,
    Url(Arc<EndpointUrl>),
    /// The request's own URL, at one of its name's addresses.
    Address(Lane),
}

#[derive(Clone)]
pub(crate) struct Member {
    pub seat: Seat,
    /// What reports call it.
    pub name: Arc<str>,
    pub via: Via,
}

pub(crate) struct Roster {
    /// An attempt names its endpoint by its index here.
    members: Vec<Member>,
    pub route: Key,
    /// Two rosters of a route have the same replicas if they have the same version.
    pub version: u64,
    /// The name whose addresses are the replicas, if they are.
    pub spreads: Option<Arc<str>>,
    /// The fallbacks, and the replicas that refuse any request that another replica would.
    strictest: Vec<usize>,
    warned: Arc<Mutex<HashSet<(Key, String)>>>,
}

impl Member {
    /// An address of the name in `lane`, as a replica of this `route`.
    pub(crate) fn of_address(route: Key, lane: Lane) -> Self {
        let name = match lane.dial {
            Dial::Only(at) if at.port() == 0 => at.ip().to_string().into(),
            Dial::Only(at) => at.to_string().into(),
            _ => lane.name.clone(),
        };
        Self {
            seat: Seat::new(route.and(lane.dial), 0),
            name,
            via: Via::Address(lane),
        }
    }

    fn url(&self) -> Option<&EndpointUrl> {
        match &self.via {
            Via::Url(url) => Some(url),
            _ => None,
        }
    }
}

impl Roster {
    /// The `members` that a route was built with. There is at least one that is no fallback.
    pub(crate) fn new(route: Key, members: Vec<Member>) -> Self {
        let spreads = members.iter().find_map(|member| match &member.via {
            Via::Address(lane) => Some(lane.name.clone()),
            _ => None,
        });
        Self {
            strictest: strictest(&members),
            version: if spreads.is_some() {
                0
            } else {
                next_number() + 1
            },
            warned: Arc::default(),
            members,
            route,
            spreads,
        }
    }

    pub(super) fn bind(&self, known: &KnownEndpoints) -> (Arc<Pool>, EndpointNames) {
        let seats = self.members.iter().map(|member| member.seat);
        let pool = Pool::new(self.route, seats, !self.lists_replicas(), known);
        let names = self.members.iter().map(|member| member.name.clone());
        (Arc::new(pool), names.collect())
    }

    pub(super) fn via(&self, index: usize) -> Option<&Via> {
        Some(&self.members.get(index)?.via)
    }

    pub(super) fn url(&self, index: usize) -> Option<&EndpointUrl> {
        self.members.get(index)?.url()
    }

    /// Whether what a client adds to a request, or where it sends it on to, matters to any endpoint.
    pub(crate) fn minds_client(&self) -> bool {
        let minds = |url: &EndpointUrl| url.forwarding.is_some() || url.exposed_header().is_some();
        (self.strictest.iter()).any(|index| self.url(*index).is_some_and(minds))
    }

    pub(super) fn lists_replicas(&self) -> bool {
        self.replicas()
            .next()
            .is_some_and(|first| first.url().is_some())
    }

    pub(super) fn replicas(&self) -> impl Iterator<Item = &Member> {
        let is_replica = |member: &&Member| member.seat.service == 0 && !member.seat.has_left;
        self.members.iter().filter(is_replica)
    }

    /// The replicas that these `addresses` of its name are. With none, the client finds out why.
    pub(super) fn members_at(&self, name: &Arc<str>, addresses: &[SocketAddr]) -> Vec<Member> {
        let dials = addresses.iter().copied().map(Dial::Only);
        let dials = dials.chain(addresses.is_empty().then_some(Dial::Any));
        let member = |dial| {
            Member::of_address(
                self.route,
                Lane {
                    name: name.clone(),
                    dial,
                },
            )
        };
        dials.map(member).collect()
    }

    /// This roster with other `replicas`. The fallbacks keep their indices, and so do the replicas that
    /// a request `has_tried`, even if they have left.
    pub(super) fn with_replicas(
        &self,
        (version, replicas): (u64, Vec<Member>),
        has_tried: &dyn Fn(usize) -> bool,
    ) -> Self {
        let is_fixed = |index: &usize| self.members[*index].seat.service > 0 || has_tried(*index);
        let (fixed, mut free): (Vec<_>, Vec<_>) = (0..self.members.len()).rev().partition(is_fixed);
        let fixed: HashMap<_, _> = (fixed.into_iter())
            .filter(|index| self.members[*index].seat.service == 0)
            .map(|index| (self.members[index].seat.key, index))
            .collect();
        let mut members = self.members.clone();
        for member in &mut members {
            member.seat.has_left = member.seat.service == 0;
        }
        for replica in replicas {
            match fixed.get(&replica.seat.key).copied().or_else(|| free.pop()) {
                Some(index) => members[index] = replica,
                None => members.push(replica),
            }
        }
        Self {
            strictest: strictest(&members),
            spreads: self.spreads.clone(),
            warned: self.warned.clone(),
            route: self.route,
            members,
            version,
        }
    }

    /// The endpoints that cannot take a request with this head, each with the cause. One replica
    /// stands for all.
    pub(super) fn unfit(
        &self,
        uri: &Uri,
        headers: &HeaderMap,
        client: &ClientSetup,
    ) -> Vec<(usize, String)> {
        let cause =
            |index: &usize| Some((*index, self.url(*index)?.check(uri, headers, client).err()?));
        self.strictest.iter().filter_map(cause).collect()
    }

    /// Whether observers have yet to hear of this endpoint and cause.
    pub(super) fn is_news(&self, (index, cause): &(usize, String)) -> bool {
        let mut warned = lock(&self.warned);
        warned.len() < MOST_WARNINGS
            && warned.insert((self.members[*index].seat.key, cause.clone()))
    }
}

fn strictest(members: &[Member]) -> Vec<usize> {
    let present = members
        .iter()
        .enumerate()
        .filter(|(_, member)| !member.seat.has_left);
    let urls = present.filter_map(|(at, member)| Some((at, member.url()?)));
    let replicas = || urls.clone().filter(|(_, url)| url.forwarding.is_none());
    let extremes = [
        replicas().max_by_key(|(_, url)| url.prefix.len()),
        replicas().max_by_key(|(_, url)| url.added_len()),
        replicas().max_by_key(|(_, url)| (url.exposed_header().is_some(), url.headers.len())),
    ];
    let fallbacks = urls.clone().filter(|(_, url)| url.forwarding.is_some());
    let mut indices: Vec<_> = (extremes.into_iter().flatten().chain(fallbacks))
        .map(|(at, _)| at)
        .collect();
    indices.sort_unstable();
    indices.dedup();
    indices
}
