//! An endpoint's recent failures, and whether they are more than chance.

use std::collections::VecDeque;

/// The longest run that is looked at.
const LONGEST_RUN: usize = 64;
/// A run shows that something has changed if the endpoint's usual failures would make it this rare.
const CHANCE: f64 = 1e-6;
/// How many attempts the short and the long average go back.
const RECENT: f64 = 32.0;
const USUAL: f64 = 256.0;

/// Attempts are known by their tickets, which count up in the order that they were sent.
#[derive(Default)]
pub(super) struct Failures {
    /// The share of attempts that failed, of the last few and of many.
    recent: f64,
    usual: f64,
    /// The share of the last few bodies that broke.
    broken: f64,
    /// The latest attempt that was answered.
    answered: u64,
    /// The later ones that have ended, in order, and whether each counts as a failure.
    ended: VecDeque<(u64, bool)>,
}

impl Failures {
    pub(super) fn recent(&self) -> f64 {
        self.recent
    }

    pub(super) fn note_answer(&mut self, ticket: u64) {
        self.average(0.0);
        self.broken *= 0.75;
        self.answered = self.answered.max(ticket);
        self.ended.drain(..self.place(ticket));
    }

    /// Notes an attempt that got no answer. If it `failed` and that completes a run, this gives the
    /// run's first ticket. Errors are often quicker than answers, so a run has no pending attempt in it.
    pub(super) fn note_other(&mut self, ticket: u64, failed: bool) -> Option<u64> {
        let usual = self.usual;
        if failed {
            self.average(1.0);
        }
        if ticket < self.answered {
            return None;
        }
        if self.ended.len() == LONGEST_RUN {
            self.ended.pop_front();
        }
        let at = self.place(ticket);
        self.ended.insert(at, (ticket, failed));
        let adjoins = |(index, (other, _)): &(usize, &(u64, bool))| {
            other + at as u64 == ticket + *index as u64
        };
        let mut run = self
            .ended
            .iter()
            .enumerate()
            .filter(adjoins)
            .map(|(_, ended)| *ended);
        let length = run.clone().filter(|(_, failed)| *failed).count();
        let before = (usual - length.saturating_sub(1) as f64 / USUAL).max(0.0);
        let is_telling =
            length >= 2 && (before.powi(length as i32) < CHANCE || length >= LONGEST_RUN / 2);
        run.next()
            .filter(|_| failed && is_telling)
            .map(|(first, _)| first)
    }

    /// Notes that the body of an answer broke or stalled, and says whether most have lately.
    pub(super) fn note_break(&mut self) -> bool {
        // Its head has counted as an answer, so this counts double.
        self.recent = (self.recent + 2.0 / RECENT).min(1.0);
        self.broken = (self.broken + 0.25).min(1.0);
        self.broken > 0.6
    }

    fn average(&mut self, failed: f64) {
        self.recent += (failed - self.recent) / RECENT;
        self.usual += (failed - self.usual) / USUAL;
    }

    fn place(&self, ticket: u64) -> usize {
        self.ended.partition_point(|(other, _)| *other < ticket)
    }
}
