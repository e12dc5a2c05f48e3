//! What one request has learnt of each destination that it has been to.

use std::time::Instant;

use crate::destination::Destination;
use crate::report::StopReason;

/// What stands in the way of the next attempt at a destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hint {
    NotBefore(Instant),
    Never(StopReason),
}

#[derive(Default)]
pub(super) struct Hosts {
    hosts: Vec<Host>,
    /// Where the body that is being resumed last came from.
    pub home: Option<Destination>,
}

#[derive(Clone, Copy)]
pub(super) struct Host {
    destination: Destination,
    pub hint: Option<Hint>,
    /// How many attempts have gone there, and when the first of them failed. These are kept only
    /// for endpoints.
    pub tries: u32,
    pub failing_since: Option<Instant>,
}

impl Host {
    pub(super) fn new(destination: Destination) -> Self {
        Self {
            destination,
            hint: None,
            tries: 0,
            failing_since: None,
        }
    }

    /// Keeps the stricter of its hint and this one.
    pub(super) fn add_hint(&mut self, hint: Hint) {
        self.hint = Some(match (self.hint, hint) {
            (Some(Hint::NotBefore(old)), Hint::NotBefore(new)) => Hint::NotBefore(old.max(new)),
            (Some(never @ Hint::Never(_)), _) => never,
            _ => hint,
        });
    }

    /// Whether it cannot give a resume the missing bytes.
    fn is_mismatch(&self) -> bool {
        use StopReason::{BadRange, Changed, Permanent};
        matches!(self.hint, Some(Hint::Never(Changed | BadRange | Permanent)))
    }
}

impl Hosts {
    pub(super) fn get(&self, destination: Destination) -> Host {
        let known = self
            .hosts
            .iter()
            .find(|host| host.destination == destination);
        known.copied().unwrap_or(Host::new(destination))
    }

    pub(super) fn change(&mut self, destination: Destination, change: impl FnOnce(&mut Host)) {
        let mut host = self.get(destination);
        change(&mut host);
        self.hosts.retain(|other| other.destination != destination);
        if host.hint.is_some() || host.tries > 0 {
            self.hosts.push(host);
        }
    }

    /// Starts anew, after a body has made progress. A host with another version will still have that.
    pub(super) fn renew(&mut self) {
        self.hosts
            .retain(|host| host.is_mismatch() || matches!(host.hint, Some(Hint::NotBefore(_))));
    }

    /// How much the request holds against `destination`, where one try counts 2. A hint that ends at
    /// `latest` or after cannot be waited for.
    pub(super) fn objection(
        &self,
        destination: Destination,
        now: Instant,
        latest: Option<Instant>,
    ) -> u64 {
        let host = self.get(destination);
        let tries = 2 * u64::from(host.tries);
        match host.hint {
            Some(Hint::Never(_)) => 1 << 61,
            Some(Hint::NotBefore(until)) if latest.is_some_and(|latest| until >= latest) => 1 << 60,
            Some(Hint::NotBefore(until)) if until > now => tries + 2,
            // Where copies differ, the one that the body came from is the best chance.
            _ if self.home.is_none() || !self.hosts.iter().any(Host::is_mismatch) => tries,
            _ if self.home == Some(destination) => tries.saturating_sub(2),
            _ => tries + 2,
        }
    }
}
