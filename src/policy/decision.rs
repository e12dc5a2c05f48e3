use std::time::{Duration, Instant};

use super::settings::Settings;
use crate::report::{Answer, ErrorKind, StopReason, Verdict};
use crate::time::{after, earlier};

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
pub(crate) struct Progress {
    /// Attempts made so far.
    pub attempts: u32,
    /// Which step of the backoff is next: as `attempts`, unless there are endpoints. Zero means none.
    pub step: u32,
    pub verdict: Verdict,
    /// Time since the first attempt started.
    pub elapsed: Duration,
    /// Whether the request may be sent again after it possibly took effect.
    pub repeatable: bool,
    /// A reason to stop that holds however many attempts and how much time are left.
    pub veto: Option<StopReason>,
    /// The least wait that the server asked for, or zero.
    pub hint: Duration,
    pub limit: Option<Limit>,
}

/// The time, counted from the first attempt, before which another must start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub at: Duration,
    /// The setting that it comes from.
    pub reason: StopReason,
}

impl Limit {
    /// The latest that an attempt is planned for, which leaves it some time to run.
    pub(crate) fn latest(self) -> Duration {
        self.at - self.at / 10
    }
}

impl Settings {
    /// The one decision function: the delay before a retry, or the reason that there is none.
    /// `draw` is a random number from 0 to 1.
    pub(crate) fn delay(&self, progress: &Progress, draw: f64) -> Result<Duration, StopReason> {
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
        self.allows(progress.attempts, progress.elapsed, progress.limit)?;
        let hinted = self.hinted(progress.hint, progress.elapsed, progress.limit, draw)?;
        let backoff = (progress.step > 0).then(|| self.backoff.delay(progress.step, draw));
        let delay = backoff.unwrap_or_default().max(hinted);
        let due = progress.elapsed.saturating_add(delay);
        self.allows(progress.attempts, due, progress.limit)?;
        Ok(delay)
    }

    /// Whether a request that got `answer` waits for its destination to come back. An answer that is
    /// not understood counts only if the user has asked for that wait.
    pub(crate) fn saw_restart(&self, answer: Answer) -> bool {
        let is_unknown = matches!(answer, Answer::Value | Answer::Error(ErrorKind::Other));
        answer.is_like_restart() || (is_unknown && self.unknown_is_restart)
    }

    /// How long a request that is alone saves its next attempt, so that its last comes as `ride_out`
    /// ends. Each of these waits is twice the one before. Most failures are brief, so its first two
    /// retries keep their backoff, provided that two more can follow.
    pub(crate) fn saving(&self, progress: &Progress, answer: Answer, draw: f64) -> Duration {
        let left = self.max_attempts.saturating_sub(progress.attempts);
        let spreads = self.saw_restart(answer) && self.spreads;
        if !spreads
            || progress.step == 0
            || !(1..32).contains(&left)
            || (progress.attempts <= 2 && left > 2)
        {
            return Duration::ZERO;
        }
        let latest = progress.limit.map_or(Duration::MAX, Limit::latest);
        let remaining = self.ride_out.min(latest).saturating_sub(progress.elapsed);
        let wait = remaining / ((1 << left) - 1);
        // The last wait is cut little, or the request would not ride out all that was promised.
        self.backoff
            .below(wait, if left == 1 { wait / 32 } else { wait / 2 }, draw)
    }

    /// The least that a request waits once a rate limit has refused it three times. Under a cooldown its
    /// last attempts must outlast a long window, so each wait is eight times the one before. Otherwise
    /// hints that did not help show that many others wait too, so it spreads them at random over `ride_out`.
    pub(crate) fn reserve(&self, progress: &Progress, draw: f64) -> Duration {
        let left = self.max_attempts.saturating_sub(progress.attempts);
        let Some(limit) = progress.limit.filter(|_| progress.attempts > 2 && left > 0) else {
            return Duration::ZERO;
        };
        if self.cooldown {
            return limit.latest().saturating_sub(progress.elapsed) / 8_u32.saturating_pow(left);
        }
        let remaining = self
            .ride_out
            .min(limit.latest())
            .saturating_sub(progress.elapsed);
        let wait = remaining / (2_u32.saturating_pow(left) - 1);
        self.backoff.below(wait, wait, draw) * u32::from(self.spreads && !progress.hint.is_zero())
    }

    /// The verdict on an HTTP status.
    #[inline]
    pub(crate) fn classify(&self, status: u16) -> Verdict {
        match status {
            _ if self.elsewhere.contains(status) => Verdict::Elsewhere,
            _ if self.not_applied.contains(status) => Verdict::NotApplied,
            _ if self.statuses.contains(status) => Verdict::Transient,
            ..400 => Verdict::Success,
            _ => Verdict::Permanent,
        }
    }

    /// Whether nothing but a success or a lasting failure ends a request with this `limit`.
    pub(crate) fn is_endless(&self, limit: Option<Limit>) -> bool {
        limit.is_none() && self.max_attempts >= 1_000_000
    }

    /// Whether a further attempt, retry or hedge, may start `at` this time after the first.
    pub(crate) fn allows(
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
    fn hinted(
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
        match limit.map(|limit| limit.reason).filter(|_| slack.is_zero()) {
            Some(reason @ StopReason::CallerDeadline) => return Err(reason),
            Some(_) => return Err(StopReason::HintTooLong),
            None => {}
        }
        Ok(self.backoff.above(hint, slack, draw))
    }

    /// The limit for a request with this `deadline`, which is usually the policy's own.
    pub(crate) fn limit(&self, deadline: Option<Duration>) -> Option<Limit> {
        [
            (self.total_timeout, StopReason::TotalTimeout),
            (deadline, StopReason::Deadline),
        ]
        .into_iter()
        .filter_map(|(at, reason)| Some(Limit { at: at?, reason }))
        .min_by_key(|limit| limit.at)
    }

    /// Whether the start of a response's body may be read before it is handed over.
    pub(crate) fn reads_bodies(&self) -> bool {
        self.classify_body.is_some() || self.buffer_responses.is_some()
    }

    /// Whether any timeout may cut off an attempt.
    pub(crate) fn times_out(&self) -> bool {
        (self
            .attempt_timeout
            .or(self.total_timeout)
            .or(self.idle_timeout))
        .is_some()
    }

    /// When an attempt that began at `attempt` is cut off, in a request that began at `request`.
    pub(crate) fn cutoff(&self, request: Instant, attempt: Instant) -> Option<Instant> {
        let total = self.total_timeout.map(|timeout| after(request, timeout));
        let own = self.attempt_timeout.map(|timeout| after(attempt, timeout));
        earlier(total, own)
    }

    /// Where a request stands that is safe to repeat and has no limits of its own.
    pub(super) fn plain_progress(
        &self,
        attempts: u32,
        verdict: Verdict,
        elapsed: Duration,
    ) -> Progress {
        let (verdict, hint, _) = verdict.split();
        Progress {
            attempts,
            step: attempts.max(1),
            verdict,
            elapsed,
            repeatable: true,
            veto: None,
            hint,
            limit: self.limit(self.deadline),
        }
    }
}
