//! A destination that has been reported as down, and the circuit breaker that `fail_fast` makes of that.

use std::time::{Duration, Instant};

use super::health::MEMORY;
use crate::time::after;

/// While first attempts are refused, one goes as a probe this often.
const PROBE_GAP: Duration = Duration::from_secs(1);

/// It lasts until a real answer comes, however long nothing is sent.
pub(super) struct Outage {
    pub since: Instant,
    /// When an attempt last failed or a probe last went, and when a probe did.
    last: Instant,
    probed: Instant,
}

impl Outage {
    pub(super) fn new(since: Instant, now: Instant) -> Self {
        Self {
            since,
            last: now,
            probed: since,
        }
    }

    /// Whether it is recent enough to act on.
    pub(super) fn is_current(&self, now: Instant) -> bool {
        now < after(self.last, MEMORY)
    }

    pub(super) fn note_failure(&mut self, now: Instant) {
        if !self.is_current(now) {
            self.since = now;
        }
        self.last = now;
    }

    pub(super) fn has_lasted(&self, time: Duration, now: Instant) -> bool {
        self.is_current(now) && after(self.since, time) <= now
    }

    /// Whether a first attempt goes as its probe now.
    pub(super) fn takes_probe(&mut self, now: Instant) -> bool {
        let is_due = after(self.probed, PROBE_GAP) <= now;
        if is_due {
            (self.probed, self.last) = (now, now);
        }
        is_due
    }
}
