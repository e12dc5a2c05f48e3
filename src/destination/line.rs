//! The attempts that wait for one destination.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use super::message::{Ask, AskKind};

/// A place in line: a rank, and a number that no other ticket has had. Retries that need a token are
/// ranked by their requests' attempts, so that a URL which always fails cannot starve the others. Of equals,
/// those that saw a restart come first, since only they can show that it is over.
/// Retries that need none follow, and then first attempts, whose deadlines are the furthest off.
pub(super) type Ticket = (u32, u64);

const NO_TOKEN: u32 = u32::MAX - 1;

/// Only the first waiter that needs a token, and the first that does not, set a timer for their
/// turn. Each is woken when it becomes the first.
#[derive(Default)]
pub(super) struct Line {
    waiters: BTreeMap<Ticket, (Ask, Waker)>,
    /// The firsts whose timers are up to date.
    watchers: [Option<Ticket>; 2],
    /// The wakers to call once the table's lock is released.
    pub wake: Vec<Waker>,
}

/// A number that is higher than all before it in this process.
pub(crate) fn next_number() -> u64 {
    static NUMBERS: AtomicU64 = AtomicU64::new(0);
    NUMBERS.fetch_add(1, Ordering::Relaxed)
}

pub(super) fn needs_token((rank, _): Ticket) -> bool {
    rank < NO_TOKEN
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub(super) fn join(&mut self, ask: Ask) -> Ticket {
        let rank = match ask.kind {
            AskKind::Retry => ask.attempts.min(NO_TOKEN / 2 - 1) * 2 + u32::from(!ask.saw_restart),
            AskKind::First => NO_TOKEN + 1,
            _ => NO_TOKEN,
        };
        let ticket = (rank, next_number());
        self.waiters.insert(ticket, (ask, Waker::noop().clone()));
        ticket
    }

    /// Gives a waiter its current `waker`. False if it has left the line.
    pub(super) fn register(&mut self, ticket: Ticket, waker: &Waker) -> bool {
        let known = self.waiters.get_mut(&ticket).map(|(_, known)| known);
        let is_waiting = known.is_some();
        let old = known.filter(|known| !known.will_wake(waker));
        self.wake
            .extend(old.map(|known| std::mem::replace(known, waker.clone())));
        is_waiting
    }

    /// Takes a waiter out of the line and wakes it. False if it had left already.
    pub(super) fn remove(&mut self, ticket: Ticket) -> bool {
        let removed = self
            .waiters
            .remove(&ticket)
            .map(|(_, waker)| self.wake.push(waker));
        if self.waiters.is_empty() {
            // An emptied map keeps its last node.
            (self.waiters, self.watchers) = Default::default();
        }
        removed.is_some()
    }

    pub(super) fn firsts(&self) -> [Option<(Ticket, Ask)>; 2] {
        let firsts = [
            self.waiters.range(..(NO_TOKEN, 0)).next(),
            self.waiters.range((NO_TOKEN, 0)..).next(),
        ];
        firsts.map(|first| first.map(|(ticket, (ask, _))| (*ticket, *ask)))
    }

    pub(super) fn is_first(&self, ticket: Ticket) -> bool {
        self.watchers.contains(&Some(ticket))
    }

    /// Wakes the firsts that have no timer yet or, if their turns `may_be_sooner`, both.
    pub(super) fn wake_firsts(&mut self, may_be_sooner: bool) {
        if self.is_empty() {
            return;
        }
        let firsts = self.firsts().map(|first| first.map(|(ticket, _)| ticket));
        let new = firsts
            .iter()
            .flatten()
            .filter(|ticket| may_be_sooner || !self.watchers.contains(&Some(**ticket)));
        self.wake
            .extend(new.filter_map(|ticket| Some(self.waiters.get(ticket)?.1.clone())));
        self.watchers = firsts;
    }
}
