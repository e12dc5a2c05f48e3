//! The entries, behind one lock, and the counts that tell without it whether a key has one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use super::recent::RecentAnswers;
use crate::destination::key::Key;
use crate::destination::message::Summary;
use crate::destination::state::Destination;
use crate::policy::Budget;
use crate::sync::{AtomicU32, Mutex, Ordering, lock};
use crate::time::Clock;

/// What a destination adds to its slot's count, and what it adds on top while it watches first attempts.
const KNOWN: u32 = 1;
const WATCHING: u32 = 1 << 16;

pub(crate) struct Destinations {
    /// Written under the lock, and read without it. A stale zero only loses one answer, in the
    /// instant that its destination is added.
    counts: OnceLock<Box<[AtomicU32]>>,
    locked: Mutex<Locked>,
    limit: usize,
    pub(crate) recent: RecentAnswers,
    /// For a permit that is dropped. All other callers pass the time in.
    pub(crate) clock: Arc<dyn Clock>,
}

struct Locked {
    known: HashMap<Key, Box<Destination>>,
    sweep_at: usize,
}

impl Destinations {
    /// A table of at most `limit` destinations, not counting those that are in use.
    pub(crate) fn new(limit: usize, clock: Arc<dyn Clock>) -> Self {
        let (known, sweep_at) = (HashMap::new(), limit);
        Self {
            counts: OnceLock::new(),
            locked: Mutex::new(Locked { known, sweep_at }),
            limit,
            recent: RecentAnswers::new(clock.now()),
            clock,
        }
    }

    /// False if `key` has no entry. Takes no lock.
    #[inline]
    pub(crate) fn may_know(&self, key: Key) -> bool {
        self.load(key) != 0
    }

    /// False if it does not watch first attempts. Takes no lock.
    #[inline]
    pub(crate) fn may_watch(&self, key: Key) -> bool {
        self.load(key) >= WATCHING
    }

    /// Runs `act` on the destination of `key`. If there is none, it is a `new` one with this budget,
    /// or `act` does not run.
    pub(in crate::destination) fn visit<T>(
        &self,
        key: Key,
        new: Option<Budget>,
        now: Instant,
        act: impl FnOnce(&mut Destination) -> T,
    ) -> Option<T> {
        if new.is_none() && !self.may_know(key) {
            return None;
        }
        let (mut locked, mut wake) = (lock(&self.locked), Vec::new());
        if locked.known.len() >= locked.sweep_at {
            self.sweep(&mut locked, now, &mut wake);
        }
        let (mut entry, before) = match locked.known.entry(key) {
            Entry::Occupied(entry) => {
                let before = weight(entry.get());
                (entry, before)
            }
            Entry::Vacant(entry) => (entry.insert_entry(Box::new(Destination::new(new?, now))), 0),
        };
        let destination = entry.get_mut();
        destination.advance(now);
        destination.serve();
        let result = act(destination);
        destination.serve();
        wake.append(&mut destination.line.wake);
        let after = if destination.is_blank() {
            0
        } else {
            weight(destination)
        };
        if after == 0 {
            entry.remove();
        }
        self.recount(key, before, after);
        // Waking or dropping a waker can run a task's destructor, which may come back here.
        drop(locked);
        wake.into_iter().for_each(Waker::wake);
        Some(result)
    }

    pub(crate) fn summaries(&self, now: Instant) -> Vec<Summary> {
        let (mut locked, mut wake) = (lock(&self.locked), Vec::new());
        self.advance_all(&mut locked, now, &mut wake);
        let summaries = locked
            .known
            .values()
            .filter_map(|known| known.summary())
            .collect();
        drop(locked);
        wake.into_iter().for_each(Waker::wake);
        summaries
    }

    fn advance_all(&self, locked: &mut Locked, now: Instant, wake: &mut Vec<Waker>) {
        for (key, destination) in &mut locked.known {
            let before = weight(destination);
            destination.advance(now);
            self.recount(*key, before, weight(destination));
            wake.append(&mut destination.line.wake);
        }
    }

    /// Forgets the destinations that are blank, and then those worth least, to free a quarter of the room.
    fn sweep(&self, locked: &mut Locked, now: Instant, wake: &mut Vec<Waker>) {
        self.advance_all(locked, now, wake);
        let mut ranked: Vec<_> = (locked.known.iter())
            .filter_map(|(key, known)| Some(((!known.is_blank(), known.worth()?), *key)))
            .collect();
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let room = self.limit.div_ceil(4);
        let blank = ranked.partition_point(|((used, _), _)| !used);
        let excess = (ranked.len() + room).saturating_sub(self.limit);
        for (_, key) in ranked.iter().take(blank.max(excess)) {
            self.recount(
                *key,
                locked
                    .known
                    .remove(key)
                    .map_or(0, |forgotten| weight(&forgotten)),
                0,
            );
        }
        locked.sweep_at = self.limit.max(locked.known.len() + room);
    }

    #[inline]
    fn load(&self, key: Key) -> u32 {
        (self.counts.get()).map_or(0, |counts| {
            counts[key.slot(counts.len())].load(Ordering::Relaxed)
        })
    }

    fn recount(&self, key: Key, before: u32, after: u32) {
        if before != after {
            let counts = self
                .counts
                .get_or_init(|| (0..self.limit * 2).map(|_| AtomicU32::new(0)).collect());
            counts[key.slot(counts.len())].fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
        }
    }
}

fn weight(destination: &Destination) -> u32 {
    KNOWN
        + if destination.is_watching() {
            WATCHING
        } else {
            0
        }
}
