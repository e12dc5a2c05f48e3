use std::time::Duration;

use super::{Backoff, StopReason, Verdict};

/// What follows an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// Try again after this delay.
    Retry(Duration),
    /// Make no further attempt.
    Stop(StopReason),
}

/// Where a request stands when an attempt has ended.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Attempts made so far.
    pub attempts: u32,
    pub verdict: Verdict,
    /// Time since the first attempt started.
    pub elapsed: Duration,
    /// Whether the request may be sent again after it possibly took effect.
    pub repeatable: bool,
    /// A reason to stop that holds whatever the allowance and the time.
    pub veto: Option<StopReason>,
    /// The least wait that the server asked for, or zero.
    pub hint: Duration,
    pub limit: Option<Limit>,
}

/// The time, counted from the first attempt, before which another must start.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub at: Duration,
    /// The setting that it comes from.
    pub reason: StopReason,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    pub max_attempts: u32,
    pub backoff: Backoff,
    pub deadline: Option<Duration>,
    pub total_timeout: Option<Duration>,
}

impl Schedule {
    /// The one decision function. `draw` is a random number from 0 to 1.
    pub fn decide(&self, progress: &Progress, draw: f64) -> Decision {
        self.delay(progress, draw)
            .map_or_else(Decision::Stop, Decision::Retry)
    }

    fn delay(&self, progress: &Progress, draw: f64) -> Result<Duration, StopReason> {
        match (progress.verdict, progress.veto) {
            (Verdict::Success, _) => return Err(StopReason::Succeeded),
            (_, Some(veto @ (StopReason::InnerLayer | StopReason::BodyFailed))) => {
                return Err(veto);
            }
            (Verdict::Permanent, _) => return Err(StopReason::Permanent),
            (Verdict::Transient, _) if !progress.repeatable => return Err(StopReason::Unsafe),
            (_, Some(veto)) => return Err(veto),
            (_, None) => {}
        }
        self.admit(progress.attempts, progress.elapsed, progress.limit)?;
        let hinted = self.hinted(progress.hint, progress.elapsed, progress.limit, draw)?;
        let delay = self.backoff.delay(progress.attempts, draw).max(hinted);
        let due = progress.elapsed.saturating_add(delay);
        self.admit(progress.attempts, due, progress.limit)?;
        Ok(delay)
    }

    /// Whether a further attempt, retry or hedge, may start `at` this time after the first.
    pub fn admit(
        &self,
        attempts: u32,
        at: Duration,
        limit: Option<Limit>,
    ) -> Result<(), StopReason> {
        if attempts >= self.max_attempts {
            return Err(StopReason::AttemptsUsed);
        }
        match limit {
            Some(limit) if at >= limit.at => Err(limit.reason),
            _ => Ok(()),
        }
    }

    /// The wait that obeys `hint`, if one fits.
    pub fn hinted(
        &self,
        hint: Duration,
        elapsed: Duration,
        limit: Option<Limit>,
        draw: f64,
    ) -> Result<Duration, StopReason> {
        let slack = match limit {
            Some(limit) => limit.at.saturating_sub(elapsed.saturating_add(hint)),
            None => Duration::MAX,
        };
        if slack.is_zero() {
            return Err(StopReason::HintTooLong);
        }
        Ok(self.backoff.above(hint, slack, draw))
    }

    /// The limit for a request with this `deadline`, which is as a rule the schedule's own.
    pub fn limit(&self, deadline: Option<Duration>) -> Option<Limit> {
        [
            (self.total_timeout, StopReason::TotalTimeout),
            (deadline, StopReason::Deadline),
        ]
        .into_iter()
        .filter_map(|(at, reason)| Some(Limit { at: at?, reason }))
        .min_by_key(|limit| limit.at)
    }

    /// The progress of a request that is safe to repeat, to a server that gave no advice.
    pub fn progress(&self, attempts: u32, verdict: Verdict, elapsed: Duration) -> Progress {
        Progress {
            attempts,
            verdict,
            elapsed,
            repeatable: true,
            veto: None,
            hint: Duration::ZERO,
            limit: self.limit(self.deadline),
        }
    }
}
