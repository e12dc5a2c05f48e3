//! Whether a destination or an endpoint is up, and when it is probed if it is not.

use std::time::{Duration, Instant};

/// This many failures in a row, from more than one request, are more than chance.
pub(super) const FAILURES: u32 = 3;
/// The pause before the first probe is that of the default backoff. Each later one is this many
/// times longer, up to the longest time that we accept for noticing a recovery.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_GROWTH: u32 = 4;
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(9);
/// A failure this old says nothing of the present.
pub(super) const MEMORY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Health {
    pub run: Option<Run>,
    /// When the latest attempt that was answered had been sent.
    pub answered: Option<Instant>,
}

/// The failures since the last answer.
pub(super) struct Run {
    pub since: Instant,
    /// When its first failure had been sent.
    pub began: Instant,
    /// When an attempt last failed, or a probe last went.
    pub last: Instant,
    pub failures: u32,
    /// How many of them were first attempts.
    pub requests: u32,
    pub probes: u32,
    /// Attempts that were in flight together are one piece of evidence. This counts the failures
    /// that were sent after the one before was heard, and has the time when the last of them was.
    rounds: (u32, Instant),
    /// While all the failures are of one request, the number of that request's last attempt.
    only_request: Option<u32>,
}

impl Health {
    /// Notes that a request's attempt with this `number` was `sent` then and has failed.
    pub(super) fn note_failure(&mut self, number: u32, sent: Instant, now: Instant) {
        let run = self.run.get_or_insert(Run {
            since: now,
            began: sent,
            last: now,
            failures: 0,
            requests: 0,
            probes: 0,
            rounds: (0, sent),
            only_request: Some(number.saturating_sub(1)),
        });
        run.only_request = (run.only_request == Some(number.saturating_sub(1))).then_some(number);
        (run.last, run.failures) = (now, run.failures.saturating_add(1));
        run.requests = run.requests.saturating_add((number == 1).into());
        if sent >= run.rounds.1 {
            run.rounds = (run.rounds.0.saturating_add(1), now);
        }
    }

    /// Notes an answer to an attempt that was `sent` then, and gives the run that this ends. A
    /// server that `may_restart` may still finish the work that it took before, so only newer attempts count.
    pub(super) fn note_answer(&mut self, sent: Instant, may_restart: bool) -> Option<Run> {
        self.answered = self.answered.max(Some(sent));
        let is_confirmed = self.is_confirmed();
        let is_newer = |run: &Run| sent >= if is_confirmed { run.since } else { run.began };
        self.run.take_if(|run| !may_restart || is_newer(run))
    }

    /// Whether several requests have failed, and nobody has had an answer since.
    pub(super) fn is_suspect(&self) -> bool {
        (self.run.as_ref()).is_some_and(|run| run.failures >= FAILURES && !run.is_of_one_request())
    }

    /// Whether they have failed one after the other.
    pub(super) fn is_confirmed(&self) -> bool {
        self.is_suspect()
            && self
                .run
                .as_ref()
                .is_some_and(|run| run.rounds.0 >= FAILURES)
    }

    /// Whether no attempt that was sent after this moment has been answered.
    pub(super) fn is_unanswered_since(&self, moment: Instant) -> bool {
        self.answered.is_none_or(|sent| sent <= moment)
    }
}

impl Run {
    pub(super) fn is_of_one_request(&self) -> bool {
        self.only_request.is_some()
    }

    pub(super) fn length(&self) -> Duration {
        self.last.saturating_duration_since(self.since)
    }
}

/// The pause before a probe, when this many have failed.
pub(super) fn pause(probes: u32) -> Duration {
    (FIRST_PAUSE.saturating_mul(PAUSE_GROWTH.saturating_pow(probes))).min(LONGEST_PAUSE)
}
