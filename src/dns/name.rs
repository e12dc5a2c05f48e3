//! One name: its last good answer, and the address that its requests go to. Time is passed in.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use crate::destination::next_number;

/// The most addresses that are kept of one name.
const MOST_ADDRESSES: usize = 256;
/// One connection tries this many of each IP version, since they share the time for connecting.
const MOST_TRIED: usize = 4;
/// Failures in a row are counted up to here, so that an address which once failed often is tried again.
const MOST_FAILURES: u32 = 3;

/// Which of a name's addresses a client connects to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Dial {
    /// Any, at random. This is for a name that has no answer yet.
    Any,
    /// This one, and others if it cannot be reached.
    First(SocketAddr),
    Only(SocketAddr),
}

/// How an attempt ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Answered,
    Failed,
    /// It was dropped soon. That is a failure of its address only if it happens again.
    Dropped,
}

#[derive(Default)]
pub(super) struct Name {
    /// In the resolver's order.
    pub addresses: Arc<[SocketAddr]>,
    /// A new number for each change of them, and the last of those that was not part of a rotation.
    pub version: u64,
    pub news: u64,
    /// How many answers in a row have each differed from the one before.
    changes: u32,
    current: Option<SocketAddr>,
    /// Whether it has left the client that all names share, whose connections may lead anywhere.
    has_moved: bool,
    /// The addresses that its clients have had connections to, and whether one of those has left.
    peers: HashSet<SocketAddr>,
    pub has_stale_clients: bool,
    /// Whether its last attempt was dropped soon.
    was_dropped: bool,
    /// How often in a row an address has failed, and when it last did.
    failures: HashMap<SocketAddr, (u32, Instant)>,
}

impl Name {
    /// The client for a route that does not spread its requests. `None` is the shared one.
    pub(super) fn dial(&self) -> Option<Dial> {
        (self.has_moved).then(|| self.current.map_or(Dial::Any, Dial::First))
    }

    /// Whether a client that dials in this way is still of use.
    pub(super) fn needs(&self, dial: Dial) -> bool {
        match dial {
            Dial::Any => self.addresses.is_empty(),
            Dial::First(at) if self.current == Some(at) => true,
            Dial::First(at) | Dial::Only(at) => self.addresses.contains(&at),
        }
    }

    /// The addresses that a new connection tries, in order.
    pub(super) fn to_try(&self, dial: Option<Dial>) -> Vec<SocketAddr> {
        if let Some(only @ Dial::Only(at)) = dial {
            return Vec::from_iter(self.needs(only).then_some(at));
        }
        let mut all = self.addresses.to_vec();
        if dial == Some(Dial::Any) {
            fastrand::shuffle(&mut all);
        }
        all.sort_by_key(|at| (dial != Some(Dial::First(*at)), self.failures.get(at)));
        let mut taken = [0; 2];
        all.retain(|at| {
            taken[usize::from(at.is_ipv6())] += 1;
            taken[usize::from(at.is_ipv6())] <= MOST_TRIED
        });
        all
    }

    /// Takes in an answer. One that `is_given` comes from the user, and holds at once.
    pub(super) fn note_answer(&mut self, answer: Vec<SocketAddr>, is_given: bool) {
        let (answer, listed) = distinct(answer);
        let is_same = answer.len() == self.addresses.len()
            && self.addresses.iter().all(|at| listed.contains(at));
        let is_first = self.addresses.is_empty();
        self.changes = match is_same || is_given || is_first {
            true => 0,
            false => self.changes.saturating_add(1),
        };
        self.addresses = answer.into();
        if !is_same {
            self.version = next_number() + 1;
            if !self.rotates() {
                self.news = self.version;
            }
        }
        (self.failures).retain(|at, _| listed.contains(at) || self.current == Some(*at));
        if self.changes == 0 && !self.peers.is_subset(&listed) {
            (self.peers, self.has_moved, self.has_stale_clients) = (HashSet::new(), true, true);
        }
        match self.current {
            None => self.current = self.addresses.first().copied(),
            // A working address is left only once two answers agree that it is gone.
            Some(at) if !listed.contains(&at) && (self.changes == 0 || self.is_failing(at)) => {
                self.move_from(at)
            }
            Some(_) => {}
        }
    }

    pub(super) fn forget_answer(&mut self) {
        if !self.addresses.is_empty() {
            (self.addresses, self.version) = (Arc::default(), next_number() + 1);
        }
    }

    /// Notes how an attempt ended that went out by `dial`, and was answered by `peer` if by anybody.
    pub(super) fn note_result(
        &mut self,
        (dial, peer): (Option<Dial>, Option<SocketAddr>),
        fate: Fate,
        now: Instant,
    ) {
        let is_peer = |at: &SocketAddr| {
            peer.is_some_and(|peer| at.ip() == peer.ip() && [0, peer.port()].contains(&at.port()))
        };
        let listed = self.addresses.iter().copied().find(is_peer);
        let at = match dial {
            Some(Dial::First(at)) => listed.unwrap_or(at),
            // The shared client's requests may have been on their way since before the move.
            None if self.has_moved && listed.is_none() => return,
            None => match listed.or(self.current) {
                Some(at) => at,
                None => return,
            },
            Some(_) => return,
        };
        let was_dropped = std::mem::replace(&mut self.was_dropped, fate == Fate::Dropped);
        if self.was_dropped && !was_dropped {
            return;
        }
        if self.peers.len() < MOST_ADDRESSES {
            self.peers.extend(listed);
        }
        if fate == Fate::Answered {
            self.failures.remove(&at);
            self.current = if self.has_moved {
                self.current
            } else {
                Some(at)
            };
        } else if self.needs(Dial::First(at)) {
            let count = self.failures.get(&at).map_or(1, |(count, _)| count + 1);
            self.failures.insert(at, (count.min(MOST_FAILURES), now));
            if self.is_failing(at) {
                self.move_from(at);
            }
        }
    }

    /// Whether each lookup brings other addresses, as with S3.
    fn rotates(&self) -> bool {
        self.changes > 1
    }

    /// Each move of a name that rotates needs a new client, so there a single failure is not enough.
    fn is_failing(&self, at: SocketAddr) -> bool {
        let least = if self.rotates() { MOST_FAILURES } else { 1 };
        (self.failures.get(&at)).is_some_and(|(count, _)| *count >= least)
    }

    /// Goes to the address with the fewest failures in a row, and of those the one that failed longest ago.
    fn move_from(&mut self, at: SocketAddr) {
        let rank = |one: &SocketAddr| (self.failures.get(one), self.current != Some(*one));
        let best = self.addresses.iter().copied().min_by_key(rank);
        (self.current, self.has_moved) = (best, self.has_moved || best != Some(at));
    }
}

/// An answer with no address twice. Of too many, each process keeps its own share.
fn distinct(mut answer: Vec<SocketAddr>) -> (Vec<SocketAddr>, HashSet<SocketAddr>) {
    static ORDER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    if answer.len() > MOST_ADDRESSES {
        answer.sort_by_cached_key(|at| ORDER.hash_one(at));
    }
    let mut listed = HashSet::new();
    answer.retain(|at| listed.len() < MOST_ADDRESSES && listed.insert(*at));
    (answer, listed)
}
