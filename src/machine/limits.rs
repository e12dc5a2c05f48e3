//! The limits on attempts and on time, from the policy and from the caller.

use std::time::{Duration, Instant};

use super::state::Machine;
use crate::policy::Limit;
use crate::report::StopReason;
use crate::time::earlier;

impl Machine {
    /// The running attempt that times out first, and when it does.
    pub(super) fn cutoff(&self) -> Option<(u32, Instant)> {
        let oldest = self.attempts.running().next()?;
        let by_policy = self.policy.settings().cutoff(self.began, oldest.at);
        Some((oldest.attempt.number, earlier(by_policy, self.until)?))
    }

    /// Whether the limits on attempts and on time allow one more attempt `at` that time.
    pub(super) fn allows(&self, at: Instant) -> Result<(), StopReason> {
        (self.policy.settings()).allows(self.counted(), self.elapsed(at), self.limit())
    }

    pub(super) fn limit(&self) -> Option<Limit> {
        let by_caller = self.until.map(|until| Limit {
            at: self.elapsed(until),
            reason: StopReason::CallerDeadline,
        });
        let limits = by_caller
            .into_iter()
            .chain(self.policy.settings().limit(self.deadline));
        limits.min_by_key(|limit| limit.at)
    }

    pub(super) fn is_past_callers_limit(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| until <= now)
    }

    /// How many attempts count against the policy.
    pub(super) fn counted(&self) -> u32 {
        self.attempts.count().saturating_sub(self.attempts.forgiven)
    }

    pub(super) fn attempts_left(&self) -> u32 {
        self.policy
            .settings()
            .max_attempts
            .saturating_sub(self.counted())
    }

    pub(super) fn elapsed(&self, at: Instant) -> Duration {
        at.saturating_duration_since(self.began)
    }
}
