//! What a body that falls short, stalls or is read late does to its request.

use std::time::{Duration, Instant};

use super::attempts::Attempts;
use super::message::{Classified, Shortfall};
use super::state::{Machine, Next};
use crate::destination::Place;
use crate::report::{Attempt, Report, StopReason, Verdict};
use crate::time::{SleepKind, after};

impl Machine {
    /// Takes over the attempts in the `report` of a response that has been handed over.
    pub(crate) fn continue_from(&mut self, report: &Report, place: impl Fn(&Attempt) -> Place) {
        self.attempts = Attempts::of(report, place, self.began);
        self.place = self.place_of(self.attempts.kept);
        self.next = Next::Stop(StopReason::Succeeded);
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
        self.next = Next::Yield;
        let number = self.attempts.reopen();
        let record = self.attempts.get_mut(number)?;
        match shortfall {
            Shortfall::Part => None,
            Shortfall::Broke(result) => Some((number, result)),
            Shortfall::Unusable(reason) => {
                record.bar = Some(reason);
                Some((
                    number,
                    Classified::answered(Verdict::Transient, record.attempt.answer),
                ))
            }
        }
    }

    /// Notes that the body of the latest success is the one that is being read.
    pub(crate) fn on_taken_over(&mut self) {
        self.attempts.delivering = self.attempts.best().copied().map(Box::new);
    }

    /// Ends the round, because the body that had stalled is still being read. The next round has
    /// limits of its own.
    pub(crate) fn go_back(&mut self, now: Instant) {
        self.place = self.attempts.go_back().unwrap_or(self.place);
        self.next = Next::Stop(StopReason::Succeeded);
        self.renew(now);
    }

    /// An endpoint that has another version, or no such file, will still have that.
    fn renew(&mut self, now: Instant) {
        (self.began, self.attempts.forgiven) = (now, self.attempts.count().saturating_sub(1));
        let refusals = self.refusals.iter().copied();
        self.refusals = refusals
            .filter(|(_, reason)| *reason == StopReason::Unsendable)
            .collect();
    }

    /// Notes that attempt `number` is about to be cut off as stalled. A resume's stall does not use up
    /// the deadline, which by default is no longer than the stall.
    pub(crate) fn on_stalled(&mut self, now: Instant, number: u32) {
        if let (Some(_), Some(began)) = (&self.attempts.delivering, self.attempts.began(number)) {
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
        let sums = self.attempts.sums.get_or_insert_default();
        sums.resumes = sums.resumes.saturating_add(1);
    }
}
