//! The endpoints of one route, and the choice among them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::key::Destination;
use super::standing::{Harm, Look, Sign, Standing, View, Visit};
use crate::sync::{Mutex, lock};

/// The standings that a layer's routes are using, so that new routes can take them over.
#[derive(Default)]
pub(crate) struct Standings(Mutex<HashMap<Destination, Weak<Mutex<Standing>>>>);

/// Endpoints are known by their index: the replicas or the request's own host, and then the fallbacks.
pub(crate) struct Pool {
    endpoints: Box<[(Destination, Arc<Mutex<Standing>>)]>,
    /// How many come before the fallbacks.
    replicas: usize,
}

/// Is told that the endpoint with this index is now avoided, or no longer is.
pub(crate) type Tell<'a> = &'a dyn Fn(usize, bool);

impl Pool {
    pub(crate) fn new(
        keys: impl Iterator<Item = Destination>,
        replicas: usize,
        known: &Standings,
    ) -> Self {
        let mut known = lock(&known.0);
        let endpoint = |key| {
            if known.len() == known.capacity() {
                known.retain(|_, standing| standing.strong_count() > 0);
            }
            let standing = known.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            known.insert(key, Arc::downgrade(&standing));
            (key, standing)
        };
        let endpoints = keys.map(endpoint).collect();
        Self {
            endpoints,
            replicas,
        }
    }

    pub(crate) fn destination(&self, index: usize) -> Destination {
        self.endpoints[index].0
    }

    /// Zero for the replicas, which are one service, and then a number for each fallback.
    pub(crate) fn service(&self, index: usize) -> usize {
        (index + 1).saturating_sub(self.replicas)
    }

    /// The endpoint for a first attempt that can shrug off failures of this `harm`. `draw` is a random number from 0 to 1.
    pub(crate) fn choose_first(
        &self,
        harm: Harm,
        fits: impl Fn(usize) -> bool,
        draw: f64,
        now: Instant,
        tell: Tell<'_>,
    ) -> usize {
        // The better of two random replicas will nearly always do, however many there are.
        let (count, others) = (self.replicas, (self.replicas - 1).max(1));
        let pair = (draw * (count * others) as f64) as usize;
        let (one, other) = (pair % count, (pair + 1 + pair / count % others) % count);
        let mut best: Option<(usize, View)> = None;
        for index in [one, other].into_iter().take(count) {
            let view = self.view(index, harm, true, now, tell);
            if view.look == Look::Due {
                return index;
            } else if view.look == Look::Good
                && best.is_none_or(|(_, best)| view.is_lighter_than(&best))
            {
                best = Some((index, view));
            }
        }
        if let Some((index, _)) = best {
            return index;
        }
        // A fallback is probed only if nothing before it is usable.
        let mut is_needed = true;
        let rank = |index| {
            fits(index).then_some(())?;
            let view = self.view(index, harm, is_needed && index >= count, now, tell);
            is_needed &= matches!(view.look, Look::Avoided { .. });
            let avoided = Some(view.look).filter(|look| matches!(look, Look::Avoided { .. }));
            Some(((avoided, self.service(index), view.look), view))
        };
        self.best(one, rank).map_or(one, |(index, _)| index)
    }

    /// The endpoint for a later attempt. `objection` says how much the request holds against each, where
    /// one try of it counts 2, or `None` if it must not go there.
    pub(crate) fn choose_next(
        &self,
        objection: impl Fn(usize) -> Option<u64>,
        draw: f64,
        now: Instant,
        tell: Tell<'_>,
    ) -> Option<(usize, Look)> {
        let rank = |index| {
            let (objection, view) = (
                objection(index)?,
                self.view(index, Harm::Applied, false, now, tell),
            );
            let objection = objection.saturating_add(match view.look {
                Look::Good | Look::Late => 0,
                Look::Due => 1,
                Look::Avoided { .. } => 3,
            });
            Some(((objection, self.service(index), view.look), view))
        };
        self.best((draw * self.replicas as f64) as usize, rank)
    }

    pub(crate) fn look(&self, index: usize, now: Instant, tell: Tell<'_>) -> Look {
        self.view(index, Harm::None, false, now, tell).look
    }

    pub(crate) fn begin(&self, index: usize, is_timed: bool, now: Instant) -> Visit {
        lock(&self.endpoints[index].1).begin(is_timed, now)
    }

    pub(crate) fn end(&self, index: usize, visit: Visit, sign: Sign, now: Instant, tell: Tell<'_>) {
        let is_back = self.change(index, tell, |standing| {
            let was_avoided = standing.is_avoided();
            standing.end(visit, sign, now);
            was_avoided && !standing.is_avoided()
        });
        // Endpoints that all failed together may be back together, and one cannot take all the load.
        let others = (self.endpoints.iter().enumerate()).filter(|(at, _)| *at != index);
        let others = others.map(|(_, (_, standing))| standing);
        if is_back
            && others
                .clone()
                .take(self.replicas.max(2) - 1)
                .all(|other| lock(other).is_avoided())
        {
            others.for_each(|other| lock(other).hasten(now));
        }
    }

    /// Notes that the body of an endpoint's answer broke or stalled.
    pub(crate) fn note_break(&self, index: usize, now: Instant, tell: Tell<'_>) {
        self.change(index, tell, |standing| standing.note_break(now));
    }

    /// The endpoint of the lowest rank and then the lightest load. Ties go to the replica at `start`.
    fn best<R: Ord>(
        &self,
        start: usize,
        mut rank: impl FnMut(usize) -> Option<(R, View)>,
    ) -> Option<(usize, Look)> {
        let replicas = (0..self.replicas).map(|at| (at + start % self.replicas) % self.replicas);
        let all = replicas.chain(self.replicas..self.endpoints.len());
        let ranked = all.filter_map(|index| Some((index, rank(index)?)));
        let (index, (_, view)) = ranked.reduce(|best, other| {
            let ((rank, view), (best_rank, best_view)) = (&other.1, &best.1);
            let wins = rank < best_rank || (rank == best_rank && view.is_lighter_than(best_view));
            if wins { other } else { best }
        })?;
        Some((index, view.look))
    }

    /// If the caller `considers` it for a first attempt and a probe is due, that is reserved for it.
    fn view(
        &self,
        index: usize,
        harm: Harm,
        considers: bool,
        now: Instant,
        tell: Tell<'_>,
    ) -> View {
        self.change(index, tell, |standing| {
            let view = standing.view(harm, now);
            if considers {
                standing.note_considered(view.look == Look::Due, now);
            }
            view
        })
    }

    fn change<T>(&self, index: usize, tell: Tell<'_>, act: impl FnOnce(&mut Standing) -> T) -> T {
        let mut standing = lock(&self.endpoints[index].1);
        let was_avoided = standing.is_avoided();
        let (result, is_avoided) = (act(&mut standing), standing.is_avoided());
        drop(standing);
        if is_avoided != was_avoided {
            tell(index, is_avoided);
        }
        result
    }
}
