//! What a body that falls short, stalls or is read late does to its request.

use std::time::{Duration, Instant};

use super::attempts::Attempts;
use super::message::{Classified, Shortfall};
use super::state::{Machine, Next};
use crate::destination::Destination;
use crate::report::{Attempt, Report, StopReason, Verdict};
use crate::time::{SleepKind, after};

impl Machine {
    /// Takes over the attempts in the `report` of a response that has been handed over.
    pub(crate) fn continue_from(&mut self, report: &Report) {
        self.attempts = Attempts::of(report);
        (self.notes().sums, self.next) = (report.sums, Next::Stop(StopReason::Succeeded));
    }

    /// Goes on with a request whose body has fallen short. Time did not run while the body was
    /// `held` by its reader, and if it made `progress`, the limits start anew. If the attempt counts
    /// as failed, this returns its number and result, which must be given to `on_result`.
    pub(crate) fn on_shortfall(
        &mut self,
        now: Instant,
        shortfall: Shortfall,
        (held, progress): (Duration, bool),
    ) -> Option<(u32, Classified)> {
        self.began = after(self.began, held).min(now);
        if progress {
            self.renew(now);
        }
        (self.attempts.veto, self.next) = (None, Next::Yield);
        let result = match shortfall {
            Shortfall::Part => return None,
            Shortfall::Broke(result) => {
                self.notes().hosts.home = Some(self.destination);
                result
            }
            Shortfall::Unusable(reason) => {
                self.bar(self.destination, reason);
                Classified::answered(Verdict::Transient, self.attempts.best()?.answer)
            }
        };
        self.note_at(self.destination, |host| host.tries = host.tries.max(1));
        Some((self.attempts.reopen(self.destination, now), result))
    }

    /// Ends the round, because the body of this `attempt`, which had stalled, is still being read.
    /// The next round has limits of its own.
    pub(crate) fn go_back_to(&mut self, attempt: Attempt, from: Destination, now: Instant) {
        self.attempts.restore(attempt);
        (self.destination, self.next) = (from, Next::Stop(StopReason::Succeeded));
        self.notes().endpoint = attempt.endpoint_index();
        self.renew(now);
    }

    fn renew(&mut self, now: Instant) {
        (self.began, self.notes().forgiven) = (now, self.attempts.count().saturating_sub(1));
        self.notes().hosts.renew();
    }

    /// Notes that attempt `number` is about to be cut off as stalled. A resume's stall does not use up
    /// the deadline, which by default is no longer than the stall.
    pub(crate) fn on_stalled(&mut self, now: Instant, number: u32) {
        if let (true, Some(began)) = (self.attempts.resuming, self.attempts.began(number)) {
            self.began = after(self.began, now.saturating_duration_since(began)).min(now);
        }
    }

    /// Notes a poll by a body's reader. If that comes after a wait has ended, the delay is the reader's.
    pub(crate) fn on_read(&mut self, now: Instant) {
        if let Some((due, SleepKind::Wait)) = self.wakeup() {
            self.began = after(self.began, now.saturating_duration_since(due)).min(now);
        }
    }

    /// How many resumes have failed between the last progress and the latest attempt.
    pub(crate) fn failed_resumes(&self) -> u32 {
        self.counted().saturating_sub(2)
    }

    /// Counts a resume that has worked.
    pub(crate) fn on_resumed(&mut self) {
        let sums = &mut self.notes().sums;
        sums.resumes = sums.resumes.saturating_add(1);
    }
}
