use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::OnceLock;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::bucket::Bucket;
use super::{Budget, Destination, Take, Ticket};
use crate::sync::{AtomicU16, Mutex, Ordering, lock};

/// The buckets of the destinations that are in trouble. The rest are full, and are not stored.
pub struct Ledger {
    /// How many buckets fall in each slot, written under the lock. A zero lets a healthy answer
    /// skip the lock; a stale zero costs a bucket one gain, in the instant that it is made.
    census: OnceLock<Box<[AtomicU16]>>,
    table: Mutex<Table>,
    limit: usize,
}

struct Table {
    buckets: HashMap<Destination, Bucket>,
    tickets: u64,
    sweep_at: usize,
}

impl Ledger {
    /// A ledger of at most `limit` buckets, not counting those that have waiters.
    pub fn new(limit: usize) -> Self {
        Self {
            census: OnceLock::new(),
            table: Mutex::new(Table {
                buckets: HashMap::new(),
                tickets: 0,
                sweep_at: limit,
            }),
            limit,
        }
    }

    /// False if `destination` has no bucket. Takes no lock.
    #[inline]
    pub fn may_track(&self, destination: Destination) -> bool {
        self.census.get().is_some_and(|census| {
            census[destination.slot(census.len())].load(Ordering::Relaxed) != 0
        })
    }

    /// Counts a healthy answer, and gives back the token that its attempt took, if `refund`.
    pub fn credit(&self, destination: Destination, refund: bool, now: Instant) {
        self.visit(destination, None, now, |bucket, _| {
            bucket.gain(bucket.budget.per_answer + f64::from(u8::from(refund)));
        });
    }

    /// Gives back a token whose attempt never started.
    pub fn refund(&self, destination: Destination, now: Instant) {
        self.visit(destination, None, now, |bucket, _| bucket.gain(1.0));
    }

    /// Asks for a retry's token; again with its `ticket`, if it was told to wait.
    pub fn take(
        &self,
        destination: Destination,
        budget: Budget,
        ticket: Option<Ticket>,
        invited: bool,
        waker: &Waker,
        now: Instant,
    ) -> Take {
        let take = |bucket: &mut Bucket, visit: &mut Visit| match ticket {
            Some(ticket) => bucket.retake(ticket, invited, waker, &mut visit.wake),
            None => bucket.take(visit.ticket, invited, waker),
        };
        self.visit(destination, Some(budget), now, take)
            .unwrap_or(Take::Granted)
    }

    /// Gives up a place in line, and the token that it may have been granted meanwhile.
    pub fn leave(&self, destination: Destination, ticket: Ticket, now: Instant) {
        self.visit(destination, None, now, |bucket, visit| {
            bucket.leave(ticket, &mut visit.wake);
        });
    }

    /// Takes a hedge's token, if there is one to spare.
    pub fn take_spare(&self, destination: Destination, budget: Budget, now: Instant) -> bool {
        self.visit(destination, Some(budget), now, |b, _| b.take_spare()) == Some(true)
    }

    /// Whether a retry should fail now, without backing off first.
    pub fn turns_away(&self, destination: Destination, invited: bool, now: Instant) -> bool {
        self.may_track(destination)
            && self.visit(destination, None, now, |b, _| b.turns_away(invited)) == Some(true)
    }

    /// Notes that `destination` asked to be left alone `until` then.
    pub fn cool(&self, destination: Destination, until: Instant, now: Instant) {
        self.visit(destination, Some(Budget::default()), now, |bucket, _| {
            bucket.cool_until = bucket.cool_until.max(Some(until));
        });
    }

    /// Whether a connection to `destination` may be retired for failing. One may each second.
    pub fn may_retire(&self, destination: Destination, now: Instant) -> bool {
        let take_turn = |bucket: &mut Bucket, _: &mut Visit| {
            let may = bucket.keep_connections_until.is_none();
            if may {
                bucket.keep_connections_until = now.checked_add(Duration::from_secs(1));
            }
            may
        };
        self.visit(destination, Some(Budget::default()), now, take_turn) == Some(true)
    }

    /// When the cooldown of `destination` ends, if it is in one.
    pub fn cooling(&self, destination: Destination, now: Instant) -> Option<Instant> {
        if !self.may_track(destination) {
            return None;
        }
        self.visit(destination, None, now, |bucket, _| bucket.cool_until)?
    }

    /// Runs `act` on the up-to-date bucket. With `settings`, the bucket is made if need be.
    fn visit<T>(
        &self,
        destination: Destination,
        settings: Option<Budget>,
        now: Instant,
        act: impl FnOnce(&mut Bucket, &mut Visit) -> T,
    ) -> Option<T> {
        let mut table = lock(&self.table);
        table.tickets += 1;
        let mut visit = Visit {
            ticket: Ticket(table.tickets),
            wake: Vec::new(),
        };
        if table.buckets.len() >= table.sweep_at {
            self.sweep(&mut table, now, &mut visit.wake);
        }
        let entry = match table.buckets.entry(destination) {
            Entry::Occupied(entry) => Some(entry),
            Entry::Vacant(entry) => settings.map(|budget| {
                self.slot(destination).fetch_add(1, Ordering::Relaxed);
                entry.insert_entry(Bucket::new(budget, now))
            }),
        };
        let result = entry.map(|mut entry| {
            let bucket = entry.get_mut();
            bucket.uses = bucket.uses.saturating_add(1);
            bucket.serve(now, &mut visit.wake);
            let result = act(bucket, &mut visit);
            bucket.serve(now, &mut visit.wake);
            if bucket.is_blank() {
                entry.remove();
                self.slot(destination).fetch_sub(1, Ordering::Relaxed);
            }
            result
        });
        // Waking or dropping a waker can run a task's destructor, which may come back here.
        drop(table);
        visit.wake.into_iter().for_each(Waker::wake);
        result
    }

    /// Forgets the buckets that have refilled, then the least used, to free a quarter of the room.
    fn sweep(&self, table: &mut Table, now: Instant, wake: &mut Vec<Waker>) {
        let mut ranked = Vec::with_capacity(table.buckets.len());
        for (destination, bucket) in &mut table.buckets {
            bucket.serve(now, wake);
            let rank = bucket.rank();
            ranked.extend(rank.map(|rank| ((!bucket.is_blank(), rank), *destination)));
            bucket.uses /= 2;
        }
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let room = self.limit.div_ceil(4);
        let blank = ranked.partition_point(|((used, _), _)| !used);
        let excess = (ranked.len() + room).saturating_sub(self.limit);
        for (_, destination) in ranked.iter().take(blank.max(excess)) {
            table.buckets.remove(destination);
            self.slot(*destination).fetch_sub(1, Ordering::Relaxed);
        }
        table.sweep_at = self.limit.max(table.buckets.len() + room);
    }

    fn slot(&self, destination: Destination) -> &AtomicU16 {
        let zeroes = || (0..self.limit * 2).map(|_| AtomicU16::new(0)).collect();
        let census = self.census.get_or_init(zeroes);
        &census[destination.slot(census.len())]
    }
}

/// What one turn under the lock has to hand: a fresh ticket, and the wakers to call afterwards.
struct Visit {
    ticket: Ticket,
    wake: Vec<Waker>,
}
