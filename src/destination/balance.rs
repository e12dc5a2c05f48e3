//! The endpoints of one route, and which of them gets a first attempt.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::endpoint::{EndpointHealth, Look};
use super::key::Key;
use super::message::{Harm, Place};
use crate::sync::{Mutex, lock};

/// A probe that may fail its request goes only once this many others have passed the endpoint by, and
/// one that may hang with no hedge to save it only after this many.
const PASSES: u32 = 40;
const PASSES_FOR_A_HANG: u32 = 200;
/// A route's own host has a health for each scheme and port, up to this many.
const MOST_ORIGINS: usize = 16;

/// An endpoint, by the origin of the requests if it is their own host.
#[derive(Default)]
pub(super) struct Slot(Mutex<Vec<(Key, EndpointHealth)>>);

/// The endpoints that a layer's routes are using, so that new routes can take them over.
#[derive(Default)]
pub(crate) struct KnownEndpoints(Mutex<HashMap<Key, Weak<Slot>>>);

/// An endpoint's part in its route.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub key: Key,
    /// As in a [`Place`].
    pub service: u16,
    /// A replica that has left is listed only for the attempts that it has had.
    pub has_left: bool,
}

/// The endpoints of a route, by their indices.
pub(crate) struct Pool {
    slots: Box<[(Seat, Arc<Slot>)]>,
    /// The indices of the replicas or the request's own host, and then those of the fallbacks.
    order: Box<[usize]>,
    replicas: usize,
    /// Whether its first service keeps each request's scheme and port, and so is one for each of those.
    is_own_host: bool,
    /// Stands for the replicas together, whichever they are.
    route: Key,
}

/// An endpoint that a later attempt could go to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Candidate {
    pub place: Place,
    pub look: Look,
}

/// What the choice of an endpoint needs to know of a first attempt.
pub(crate) struct FirstAsk<'a> {
    pub origin: Key,
    pub repeatable: bool,
    pub hedgeable: bool,
    /// The services that cannot take it.
    pub unfit: &'a [u16],
    /// A random number from 0 to 1.
    pub draw: f64,
}

/// Is told that the endpoint with this index is now down, or no longer is.
pub(super) type Tell<'a> = &'a dyn Fn(usize, bool);

impl Slot {
    pub(super) fn with<T>(&self, origin: Key, act: impl FnOnce(&mut EndpointHealth) -> T) -> T {
        let mut all = lock(&self.0);
        let at = all
            .iter()
            .position(|(key, _)| *key == origin)
            .unwrap_or_else(|| {
                all.truncate(MOST_ORIGINS - 1);
                all.reserve_exact(1);
                all.push((origin, EndpointHealth::default()));
                all.len() - 1
            });
        act(&mut all[at].1)
    }
}

impl Seat {
    pub(crate) fn new(key: Key, service: u16) -> Self {
        Self {
            key,
            service,
            has_left: false,
        }
    }
}

impl Pool {
    pub(crate) fn new(
        route: Key,
        seats: impl Iterator<Item = Seat>,
        is_own_host: bool,
        known: &KnownEndpoints,
    ) -> Self {
        let mut known = lock(&known.0);
        let slot = |seat: Seat| {
            if known.len() == known.capacity() {
                known.retain(|_, slot| slot.strong_count() > 0);
            }
            let slot = known
                .get(&seat.key)
                .and_then(Weak::upgrade)
                .unwrap_or_default();
            known.insert(seat.key, Arc::downgrade(&slot));
            (seat, slot)
        };
        let slots: Box<[_]> = seats.map(slot).collect();
        let mut order: Box<[_]> = (0..slots.len())
            .filter(|at| !slots[*at].0.has_left)
            .collect();
        order.sort_by_key(|at| slots[*at].0.service);
        let replicas = order.partition_point(|at| slots[*at].0.service == 0);
        Self {
            slots,
            order,
            replicas,
            is_own_host,
            route,
        }
    }

    pub(crate) fn place(&self, index: usize) -> Place {
        let Seat { key, service, .. } = self.slots[index].0;
        Place {
            key,
            index: Some(index as u16),
            service,
        }
    }

    /// The destination that has the budget and the line for `place`, and whether other endpoints share it.
    pub(super) fn destination(&self, place: Place, origin: Key) -> (Key, bool) {
        match (place.service, self.is_own_host) {
            (0, true) => (self.route.and(origin), self.replicas > 1),
            (0, false) => (self.route, self.replicas > 1),
            _ => (place.key, false),
        }
    }

    /// The slot of the endpoint with this index, and the key that it has for requests to this `origin`.
    pub(super) fn slot(&self, index: usize, origin: Key) -> (&Arc<Slot>, Key) {
        let (seat, slot) = &self.slots[index];
        (
            slot,
            if seat.service == 0 && self.is_own_host {
                origin
            } else {
                Key::default()
            },
        )
    }

    /// One endpoint of each service.
    pub(super) fn services(&self) -> impl Iterator<Item = Place> + Clone {
        self.order[self.replicas - 1..]
            .iter()
            .map(|index| self.place(*index))
    }

    /// The indices of the replicas that observers were told are down, each with the time when they were.
    pub(crate) fn avoided_replicas(&self) -> impl Iterator<Item = (usize, Instant)> {
        let since = |index: &usize| {
            let all = lock(&self.slots[*index].1.0);
            Some((
                *index,
                all.iter().find_map(|(_, endpoint)| endpoint.told_down)?,
            ))
        };
        // An only replica is its route's destination.
        self.order[..self.replicas]
            .iter()
            .filter(|_| self.replicas > 1)
            .filter_map(since)
    }

    /// How each endpoint looks now. A random `draw` says which replica is listed first.
    pub(crate) fn candidates<'a>(
        &'a self,
        origin: Key,
        draw: f64,
        now: Instant,
        tell: Tell<'a>,
    ) -> impl Iterator<Item = Candidate> + 'a {
        let count = self.replicas;
        let replicas =
            (0..count).map(move |at| (at + (draw * count as f64) as usize % count) % count);
        let all = replicas.chain(count..self.order.len());
        all.map(move |at| self.candidate(self.order[at], origin, now, tell))
    }

    /// The endpoint for a first attempt. If that is a probe which may hang, this also gives the delay of its hedge.
    pub(crate) fn choose_first(
        &self,
        ask: &FirstAsk<'_>,
        now: Instant,
        tell: Tell<'_>,
    ) -> (Place, Option<Duration>) {
        // The better of two random replicas will nearly always do, however many there are.
        let (count, others) = (self.replicas, self.replicas.max(2) - 1);
        let pair = (ask.draw * (count * others) as f64) as usize;
        let pair = [pair % count, (pair + 1 + pair / count % others) % count];
        let mut seen = pair
            .map(|at| self.candidate(self.order[at], ask.origin, now, tell))
            .to_vec();
        seen.truncate(count);
        let better = |best: Candidate, other: Candidate| {
            if other.look.is_better_than(&best.look) {
                other
            } else {
                best
            }
        };
        let is_usable = |one: &Candidate| !one.look.is_down && one.look.cool_until.is_none();
        let mut best = seen.iter().copied().reduce(better).unwrap_or_default();
        if !is_usable(&best) || best.look.is_late || best.look.fails_often() {
            let mut all = self.candidates(ask.origin, ask.draw, now, tell);
            best = all.by_ref().take(count).fold(best, better);
            // A fallback is used only while all before it are down, and while it serves what it gets.
            while !is_usable(&best)
                && let Some(fallback) = all.find(|other| !ask.unfit.contains(&other.place.service))
            {
                let is_less_bad = best.look.is_late && !fallback.look.is_late;
                if !fallback.look.has_refused && (is_usable(&fallback) || is_less_bad) {
                    best = fallback;
                }
                seen.push(fallback);
            }
        }
        let takes_probe = |other: &&Candidate| {
            let passes = match other.look.harm {
                _ if other.look.is_late => {
                    if ask.hedgeable {
                        PASSES
                    } else {
                        PASSES_FOR_A_HANG
                    }
                }
                harm if other.look.is_down && (ask.repeatable || harm == Harm::None) => 1,
                _ => PASSES,
            };
            let is_worth_it = other.place != best.place && (is_usable(&best) || is_usable(other));
            is_worth_it
                && self.with(other.place, ask.origin, |endpoint| {
                    endpoint.takes_probe(passes, now)
                })
        };
        match seen.iter().find(takes_probe) {
            Some(probed) if probed.look.is_late => (
                probed.place,
                Some(self.with(best.place, ask.origin, |well| well.usual())),
            ),
            probed => (probed.unwrap_or(&best).place, None),
        }
    }

    /// Notes that the body of an endpoint's answer broke or stalled.
    pub(crate) fn note_break(&self, index: usize, origin: Key) {
        self.with(self.place(index), origin, EndpointHealth::note_break);
    }

    pub(super) fn candidate(
        &self,
        index: usize,
        origin: Key,
        now: Instant,
        tell: Tell<'_>,
    ) -> Candidate {
        let place = self.place(index);
        let (look, was_down) = self.with(place, origin, |endpoint| {
            let look = endpoint.look(now);
            let since = look.is_down.then(|| endpoint.told_down.unwrap_or(now));
            (
                look,
                std::mem::replace(&mut endpoint.told_down, since).is_some(),
            )
        });
        if look.is_down != was_down {
            tell(index, look.is_down);
        }
        Candidate { place, look }
    }

    fn with<T>(&self, place: Place, origin: Key, act: impl FnOnce(&mut EndpointHealth) -> T) -> T {
        let (slot, origin) = self.slot(place.index.map_or(0, usize::from), origin);
        slot.with(origin, act)
    }
}
