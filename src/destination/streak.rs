//! A run of failures at one destination, and when it is worth probing.

use std::time::{Duration, Instant};

use super::message::{Ending, Retry};
use crate::time::after;

/// This many failures in a row, from more than one request, hold back all retries.
const FAILURES_TO_CLOSE: u32 = 4;
const SHORTEST_SILENCE: Duration = Duration::from_millis(200);
const SHORTEST_MEMORY: Duration = Duration::from_secs(1);
pub(super) const LONGEST_MEMORY: Duration = Duration::from_secs(30);
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(8);

/// It ends with a healthy answer to an attempt that began after it did. An answer to an older
/// attempt shows less, since a server that is shutting down still finishes its work.
pub(super) struct Streak {
    pub began: Instant,
    /// How many requests have begun to fail in it.
    requests: u32,
    /// When an attempt first failed as in a restart.
    pub down_since: Option<Instant>,
    /// When it began or, if later, when the last of those older answers came.
    pub unanswered_since: Instant,
    /// The failures and the probes since then.
    failures: u32,
    probes: u32,
    /// When the last attempt failed or the last probe was let through.
    pub last: Instant,
    hint: Duration,
    /// While all its failures are of one request, the number of that request's last attempt.
    only_request: Option<u32>,
    /// When a retry last outlived the failures.
    pub progress: Option<Instant>,
}

impl Streak {
    pub(super) fn new(number: u32, now: Instant) -> Self {
        Self {
            began: now,
            unanswered_since: now,
            requests: 0,
            down_since: None,
            failures: 0,
            probes: 0,
            last: now,
            hint: Duration::ZERO,
            only_request: Some(number.saturating_sub(1)),
            progress: None,
        }
    }

    pub(super) fn note_failure(&mut self, number: u32, ending: &Ending, now: Instant) {
        let follows = self.only_request == Some(number.saturating_sub(1));
        self.only_request = follows.then_some(number);
        self.failures = self.failures.saturating_add(1);
        self.requests = self.requests.saturating_add(u32::from(number == 1));
        self.down_since = self.down_since.or(ending.saw_restart.then_some(now));
        (self.last, self.hint) = (now, ending.hint);
    }

    pub(super) fn note_older_answer(&mut self, now: Instant) {
        (self.unanswered_since, self.failures, self.probes) = (now, 0, 0);
    }

    pub(super) fn note_probe(&mut self, now: Instant) {
        (self.last, self.probes) = (now, self.probes.saturating_add(1));
    }

    /// Whether it has lasted since the first failure of the request that `retry` belongs to.
    pub(super) fn covers(&self, retry: &Retry) -> bool {
        self.began <= retry.failing_since
    }

    pub(super) fn is_of_one_request(&self) -> bool {
        self.only_request.is_some()
    }

    /// Whether several requests have failed, and nobody has had an answer.
    pub(super) fn is_outage(&self) -> bool {
        self.failures >= FAILURES_TO_CLOSE && !self.is_of_one_request()
    }

    /// Whether new requests have failed in it, and not only the retries of one bad URL.
    pub(super) fn is_widespread(&self) -> bool {
        self.requests >= 2
    }

    /// Whether it says nothing about a request that fails `now`. A brief one is soon out of date.
    pub(super) fn is_stale(&self, now: Instant) -> bool {
        let span = self.last.saturating_duration_since(self.began);
        after(
            self.last,
            span.saturating_mul(2)
                .clamp(SHORTEST_MEMORY, LONGEST_MEMORY),
        ) <= now
    }

    /// Whether retries must wait for somebody's answer.
    pub(super) fn is_closed(&self) -> bool {
        self.is_outage() && self.progress.is_none_or(|progress| progress <= self.last)
    }

    /// First attempts are the usual probes. A retry becomes one after a silence that is long for
    /// this traffic, and three times longer after each probe.
    pub(super) fn next_probe(&self) -> Instant {
        let age = self.last.saturating_duration_since(self.unanswered_since);
        let by_traffic = age.saturating_mul(8) / self.failures.max(FAILURES_TO_CLOSE);
        let by_probes = SHORTEST_SILENCE * 3_u32.pow(self.probes.min(4));
        let silence = by_traffic.max(by_probes).max(self.hint);
        after(self.last, silence.min(LONGEST_SILENCE))
    }
}
