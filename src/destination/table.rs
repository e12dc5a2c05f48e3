//! Stores the buckets of the destinations that are in trouble. The others are full, and take no room.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::OnceLock;
use std::task::Waker;
use std::time::Instant;

use super::bucket::Bucket;
use super::key::Destination;
use super::tally::Tally;
use crate::policy::Budget;
use crate::sync::{AtomicU16, Mutex, Ordering, lock};

pub(crate) struct Table {
    /// How many buckets fall in each slot, written under the lock. A zero lets a healthy answer
    /// skip the lock. A stale zero only loses one gain, in the instant that the bucket is made.
    counts: OnceLock<Box<[AtomicU16]>>,
    pub(super) tally: Tally,
    locked: Mutex<Locked>,
    limit: usize,
}

struct Locked {
    buckets: HashMap<Destination, Box<Bucket>>,
    sweep_at: usize,
}

impl Table {
    /// A table of at most `limit` buckets, not counting those that have waiters.
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            counts: OnceLock::new(),
            tally: Tally::new(),
            locked: Mutex::new(Locked {
                buckets: HashMap::new(),
                sweep_at: limit,
            }),
            limit,
        }
    }

    /// False if `key` has no bucket. Takes no lock.
    #[inline]
    pub(super) fn may_hold(&self, key: Destination) -> bool {
        (self.counts.get())
            .is_some_and(|counts| counts[key.slot(counts.len())].load(Ordering::Relaxed) != 0)
    }

    /// Runs `act` on the bucket of `key`. If there is none, it is a `new` one with this budget, or `act` does not
    /// run. Without `now`, no time passes for the bucket.
    pub(super) fn visit<T>(
        &self,
        key: Destination,
        new: Option<Budget>,
        now: Option<Instant>,
        act: impl FnOnce(&mut Bucket) -> T,
    ) -> Option<T> {
        if new.is_none() && !self.may_hold(key) {
            return None;
        }
        let (mut locked, mut wake) = (lock(&self.locked), Vec::new());
        if let Some(now) = now.filter(|_| locked.buckets.len() >= locked.sweep_at) {
            self.sweep(&mut locked, now, &mut wake);
        }
        let entry = match locked.buckets.entry(key) {
            Entry::Occupied(entry) => Some(entry),
            Entry::Vacant(entry) => new.zip(now).map(|(budget, now)| {
                self.count(key).fetch_add(1, Ordering::Relaxed);
                entry.insert_entry(Box::new(Bucket::new(budget, now)))
            }),
        };
        let result = entry.map(|mut entry| {
            let bucket = entry.get_mut();
            bucket.uses = bucket.uses.saturating_add(1);
            self.collect(key, bucket);
            now.inspect(|now| bucket.advance(*now));
            let result = act(bucket);
            bucket.serve();
            wake.append(&mut bucket.wake);
            if bucket.is_blank() {
                entry.remove();
                self.count(key).fetch_sub(1, Ordering::Relaxed);
            } else if let room @ 1.. = bucket.room_for_answers()
                && self.tally.open(key, room)
            {
                bucket.tallied = room;
            }
            result
        });
        // Waking or dropping a waker can run a task's destructor, which may come back here.
        drop(locked);
        wake.into_iter().for_each(Waker::wake);
        result
    }

    /// Forgets the buckets that have refilled, then the least used, to free a quarter of the room.
    fn sweep(&self, locked: &mut Locked, now: Instant, wake: &mut Vec<Waker>) {
        let mut ranked = Vec::with_capacity(locked.buckets.len());
        for (key, bucket) in &mut locked.buckets {
            self.collect(*key, bucket);
            bucket.advance(now);
            wake.append(&mut bucket.wake);
            ranked.extend((bucket.rank()).map(|rank| ((!bucket.is_blank(), rank), *key)));
            bucket.uses /= 2;
        }
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let room = self.limit.div_ceil(4);
        let blank = ranked.partition_point(|((used, _), _)| !used);
        let excess = (ranked.len() + room).saturating_sub(self.limit);
        for (_, key) in ranked.iter().take(blank.max(excess)) {
            locked.buckets.remove(key);
            self.count(*key).fetch_sub(1, Ordering::Relaxed);
        }
        locked.sweep_at = self.limit.max(locked.buckets.len() + room);
    }

    /// Gives `bucket` the answers that were counted without the lock.
    fn collect(&self, key: Destination, bucket: &mut Bucket) {
        if let room @ 1.. = std::mem::take(&mut bucket.tallied) {
            bucket.note_answers(room - self.tally.close(key));
        }
    }

    fn count(&self, key: Destination) -> &AtomicU16 {
        let zeroes = || (0..self.limit * 2).map(|_| AtomicU16::new(0)).collect();
        let counts = self.counts.get_or_init(zeroes);
        &counts[key.slot(counts.len())]
    }
}
