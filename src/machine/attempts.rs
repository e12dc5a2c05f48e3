use std::ops::Range;
use std::time::Instant;

use super::message::Classified;
use crate::destination::Destination;
use crate::report::{Answer, Attempt, ErrorKind, Role, StopReason, Verdict};
use crate::report::{Report, Sums};

/// The attempts of one request.
///
/// They run in rounds: the first attempt or a retry, and its hedges. A success ends the request.
/// Otherwise the round goes on until all its attempts have failed, and its best result counts.
#[derive(Default)]
pub(super) struct Attempts {
    pub history: Vec<Attempt>,
    /// The number, start and destination of each that is running, oldest first.
    pub running: Vec<(u32, Instant, Destination)>,
    /// The number and rank of this round's best result. Zero and `None` before it has one.
    best: u32,
    rank: Option<Rank>,
    /// The first thing in this round that rules out a retry at any destination.
    pub veto: Option<StopReason>,
    /// Whether nobody noted when the first attempt began.
    pub first_untimed: bool,
    /// Whether a response has been handed over, so that later attempts resume its body.
    pub resuming: bool,
}

/// A history that reaches this length loses the attempts in this range.
const LONGEST_HISTORY: usize = 1000;
const UNLISTED: Range<usize> = 500..750;

/// How good a result is for the caller, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// Beside other attempts, this is usually a hedge that lost the body.
    PermanentError,
    TransientError,
    FailedResponse,
    FirmAnswer,
    Success,
}

impl Attempts {
    /// Those of a request whose response has been handed over with this `report`.
    pub(super) fn of(report: &Report) -> Self {
        Self {
            history: report.history().to_vec(),
            best: report.decisive().map_or(0, |attempt| attempt.number),
            resuming: true,
            ..Self::default()
        }
    }

    pub(super) fn count(&self) -> u32 {
        self.history.last().map_or(0, |attempt| attempt.number)
    }

    pub(super) fn get(&self, number: u32) -> Option<&Attempt> {
        self.history.get(self.index(number)?)
    }

    fn index(&self, number: u32) -> Option<usize> {
        (self
            .history
            .binary_search_by_key(&number, |attempt| attempt.number))
        .ok()
    }

    /// The attempt with this round's best result so far.
    pub(super) fn best(&self) -> Option<&Attempt> {
        self.get(self.best)
    }

    /// The latest answer that shows what is wrong with the destination, which a timeout does not.
    pub(super) fn telling_answer(&self) -> Answer {
        let attempts = self.best().into_iter().chain(self.history.iter().rev());
        let mut answers = attempts.map(|attempt| attempt.answer);
        let telling = answers.find(|answer| *answer != Answer::Error(ErrorKind::Timeout));
        telling.unwrap_or(Answer::Unanswered)
    }

    /// What the next attempt would be.
    pub(super) fn next_role(&self) -> Role {
        match (self.count(), self.running.is_empty()) {
            (0, _) => Role::First,
            (_, true) => Role::Retry,
            (_, false) => Role::Hedge,
        }
    }

    pub(super) fn next(&self) -> Attempt {
        let role = match self.next_role() {
            Role::Retry if self.resuming => Role::Resume,
            role => role,
        };
        Attempt::begun(self.count().saturating_add(1), role)
    }

    pub(super) fn begin(&mut self, to: Destination, endpoint: Option<usize>, now: Instant) {
        let attempt = self.next().at(endpoint);
        if self.running.is_empty() {
            (self.best, self.rank) = (0, None);
        }
        // A request may wait for long after its first attempt, so no room is kept for later ones.
        self.history.reserve_exact(usize::from(attempt.number == 1));
        self.history.push(attempt);
        self.running.push((attempt.number, now, to));
    }

    pub(super) fn is_full(&self) -> bool {
        self.history.len() >= LONGEST_HISTORY
    }

    /// Shortens a history that is full, and adds what it leaves out to `sums`.
    pub(super) fn shorten(&mut self, sums: &mut Sums) {
        let is_needed = |n| n == self.best || self.running.iter().any(|running| running.0 == n);
        for attempt in self.history.extract_if(UNLISTED, |a| !is_needed(a.number)) {
            sums.unlisted_wait =
                (sums.unlisted_wait).saturating_add(attempt.wait.unwrap_or_default());
            sums.unlisted_applied |= attempt.verdict != Some(Verdict::NotApplied);
        }
    }

    /// Makes the attempt that succeeded a running one again, and gives its number.
    pub(super) fn reopen(&mut self, to: Destination, now: Instant) -> u32 {
        self.running.push((self.best, now, to));
        self.rank = None;
        self.best
    }

    /// Makes `attempt`, as it was when it succeeded, the best again.
    pub(super) fn restore(&mut self, attempt: Attempt) {
        match self
            .history
            .binary_search_by_key(&attempt.number, |other| other.number)
        {
            Ok(at) => {
                self.history[at] = Attempt {
                    wait: self.history[at].wait,
                    ..attempt
                }
            }
            Err(at) => self.history.insert(at, attempt),
        }
        self.best = attempt.number;
    }

    /// When the running attempt `number` began, if that was noted.
    pub(super) fn began(&self, number: u32) -> Option<Instant> {
        let (_, began, _) = self.running.iter().find(|running| running.0 == number)?;
        (number > 1 || !self.first_untimed).then_some(*began)
    }

    /// Ends attempt `number`, with no `result` if it was dropped.
    pub(super) fn end(&mut self, number: u32, result: Option<&Classified>, now: Instant) {
        let began = self.began(number);
        self.running.retain(|running| running.0 != number);
        self.running.shrink_to_fit();
        if let Some(attempt) = self.index(number).map(|index| &mut self.history[index]) {
            attempt.verdict = result.map(|result| result.verdict);
            attempt.answer = result.map_or(Answer::Unanswered, |result| result.answer);
            let took = began.map(|began| now.saturating_duration_since(began));
            // An attempt that was reopened keeps the time that its head took.
            attempt.duration = attempt.duration.or(took);
        }
    }

    /// Makes the result of attempt `number` the round's best, unless there is a better one.
    pub(super) fn offer(&mut self, number: u32, result: &Classified) -> bool {
        let rank = Some(match result.verdict {
            Verdict::Success => Rank::Success,
            _ if result.healthy => Rank::FirmAnswer,
            _ if result.is_response => Rank::FailedResponse,
            Verdict::Permanent => Rank::PermanentError,
            _ => Rank::TransientError,
        });
        if self.rank <= rank {
            (self.best, self.rank) = (number, rank);
        }
        self.best == number
    }
}
