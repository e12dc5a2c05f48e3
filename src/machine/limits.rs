//! The limits on attempts and on time, from the policy and from the caller.

use std::time::{Duration, Instant};

use super::state::Machine;
use crate::policy::Limit;
use crate::report::StopReason;
use crate::time::earlier;

impl Machine {
    /// The running attempt that times out first, and when it does.
    pub(super) fn cutoff(&self) -> Option<(u32, Instant)> {
        let (number, began, _) = *self.attempts.running.first()?;
        let by_policy = self.policy.settings().cutoff(self.began, began);
        Some((number, earlier(by_policy, self.until())?))
    }

    /// Whether the limits on attempts and on time allow one more attempt `at` that time.
    pub(super) fn allows(&self, at: Instant) -> Result<(), StopReason> {
        (self.policy.settings()).allows(self.counted(), self.elapsed(at), self.limit())
    }

    pub(super) fn limit(&self) -> Option<Limit> {
        let (settings, own) = (self.policy.settings(), self.notes.as_ref());
        let by_policy = settings.limit(own.and_then(|own| own.deadline).or(settings.deadline));
        let by_caller = self.until().map(|until| Limit {
            at: self.elapsed(until),
            reason: StopReason::CallerDeadline,
        });
        by_caller
            .into_iter()
            .chain(by_policy)
            .min_by_key(|limit| limit.at)
    }

    pub(super) fn is_past_callers_limit(&self, now: Instant) -> bool {
        self.until().is_some_and(|until| until <= now)
    }

    fn until(&self) -> Option<Instant> {
        self.notes.as_ref()?.until
    }

    /// How many attempts count against the policy.
    pub(super) fn counted(&self) -> u32 {
        self.attempts.count().saturating_sub(self.forgiven())
    }

    pub(super) fn forgiven(&self) -> u32 {
        self.notes.as_ref().map_or(0, |notes| notes.forgiven)
    }

    pub(super) fn elapsed(&self, at: Instant) -> Duration {
        at.saturating_duration_since(self.began)
    }

    /// Whether the next attempt is the last, and at least three came before it.
    pub(crate) fn is_last_of_several(&self) -> bool {
        self.counted() >= 3 && self.counted() == self.policy.settings().max_attempts - 1
    }
}
