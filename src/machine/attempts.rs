//! The one record of a request's attempts: where each went, and how it ended.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::message::Classified;
use crate::destination::{AskKind, Place};
use crate::report::{Answer, Attempt, ErrorKind, Report, Role, StopReason, Sums, Verdict};

/// A record that reaches this length loses the attempts in this range.
const LONGEST_HISTORY: usize = 1000;
const UNLISTED: Range<usize> = 500..750;

#[derive(Clone, Copy)]
pub(super) struct Record {
    /// What the report shows of it.
    pub attempt: Attempt,
    pub place: Place,
    /// When it began or, once it has ended, when it did that.
    pub at: Instant,
    pub is_running: bool,
    /// The wait that its server asked for, or why that endpoint must not be asked again.
    pub hint: Duration,
    pub bar: Option<StopReason>,
    /// What kind of retry it calls for, and whether it had no effect.
    pub retry: AskKind,
    pub is_unapplied: bool,
    /// Whether its failure is permanent only at this endpoint.
    pub moves_on: bool,
}

/// Attempts run in rounds: the first attempt or a retry, and its hedges. A success ends the request.
/// Otherwise the round goes on until all its attempts have failed, and its best result counts.
#[derive(Default)]
pub(super) struct Attempts {
    records: Vec<Record>,
    /// The attempt with the best result of this round, and its rank.
    best: u32,
    rank: Option<Merit>,
    /// The attempt whose result the caller gets. It is the best, unless that is another endpoint's refusal.
    pub kept: u32,
    /// The first thing in this round that rules out a retry at any endpoint.
    pub veto: Option<StopReason>,
    /// Whether nobody noted when the first attempt began.
    pub first_untimed: bool,
    /// Once a response has been handed over: the attempt whose body gave the last bytes, as it was
    /// when it succeeded. The attempts before `forgiven` no longer count against the policy.
    pub delivering: Option<Box<Record>>,
    pub forgiven: u32,
    /// Few requests have any.
    pub sums: Option<Box<Sums>>,
}

/// How good a result is for the caller, worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Merit {
    /// Beside other attempts, this is usually a hedge that lost the body.
    PermanentError,
    Refusal,
    TransientError,
    FailedResponse,
    FirmAnswer,
    Success,
}

impl Record {
    pub(super) fn new(attempt: Attempt, place: Place, at: Instant) -> Self {
        Self {
            attempt,
            place,
            at,
            is_running: false,
            hint: Duration::ZERO,
            bar: None,
            retry: AskKind::Retry,
            is_unapplied: false,
            moves_on: false,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.attempt
            .verdict
            .is_some_and(|verdict| verdict != Verdict::Success)
    }
}

impl Attempts {
    /// Those of a request whose response has been handed over with this `report`.
    pub(super) fn of(report: &Report, place: impl Fn(&Attempt) -> Place, now: Instant) -> Self {
        let record = |attempt: &Attempt| Record::new(*attempt, place(attempt), now);
        let won = report.decisive().map_or(0, |attempt| attempt.number);
        Self {
            records: report.history().iter().map(record).collect(),
            best: won,
            kept: won,
            delivering: report.decisive().map(record).map(Box::new),
            sums: Some(Box::new(report.sums)),
            ..Self::default()
        }
    }

    pub(super) fn all(&self) -> impl DoubleEndedIterator<Item = &Record> + Clone {
        self.records.iter()
    }

    /// Those that count against the policy.
    pub(super) fn counted(&self) -> impl DoubleEndedIterator<Item = &Record> + Clone {
        self.records[self.index(self.forgiven + 1).unwrap_or_else(|at| at)..].iter()
    }

    /// Oldest first. A retry waits for its round to end, so none is before the last retry.
    pub(super) fn running(&self) -> impl Iterator<Item = &Record> {
        let round = self
            .records
            .iter()
            .rposition(|record| record.attempt.role != Role::Hedge);
        self.records[round.unwrap_or(0)..]
            .iter()
            .filter(|record| record.is_running)
    }

    pub(super) fn count(&self) -> u32 {
        self.records
            .last()
            .map_or(0, |record| record.attempt.number)
    }

    pub(super) fn get(&self, number: u32) -> Option<&Record> {
        self.records.get(self.index(number).ok()?)
    }

    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut Record> {
        let index = self.index(number).ok()?;
        self.records.get_mut(index)
    }

    fn index(&self, number: u32) -> Result<usize, usize> {
        self.records
            .binary_search_by_key(&number, |record| record.attempt.number)
    }

    pub(super) fn best(&self) -> Option<&Record> {
        self.get(self.best)
    }

    /// The latest answer that shows what is wrong with a service, which a timeout does not.
    pub(super) fn telling_answer(&self, service: u16) -> Answer {
        let records = self.best().into_iter().chain(self.all().rev());
        let mut answers = records
            .filter(|record| record.place.service == service)
            .map(|record| record.attempt.answer);
        answers
            .find(|answer| *answer != Answer::Error(ErrorKind::Timeout))
            .unwrap_or(Answer::Unanswered)
    }

    /// What the next attempt would be.
    pub(super) fn next_role(&self) -> Role {
        match (self.count(), self.running().next()) {
            (0, _) => Role::First,
            (_, Some(_)) => Role::Hedge,
            _ if self.delivering.is_some() => Role::Resume,
            _ => Role::Retry,
        }
    }

    pub(super) fn next(&self, place: Place) -> Attempt {
        Attempt::begun(self.count().saturating_add(1), self.next_role()).at(place.index)
    }

    pub(super) fn begin(&mut self, place: Place, now: Instant) {
        if self.records.len() >= LONGEST_HISTORY {
            let is_needed = |r: &Record| {
                r.is_running
                    || r.bar.is_some()
                    || [self.best, self.kept].contains(&r.attempt.number)
            };
            for Record { attempt, .. } in self
                .records
                .extract_if(UNLISTED, |record| !is_needed(record))
            {
                let sums = self.sums.get_or_insert_default();
                sums.unlisted_wait =
                    (sums.unlisted_wait).saturating_add(attempt.wait.unwrap_or_default());
                sums.unlisted_applied |= attempt.verdict != Some(Verdict::NotApplied);
            }
        }
        let attempt = self.next(place);
        if attempt.role != Role::Hedge {
            (self.best, self.rank) = (0, None);
        }
        // A request may wait for long after its first attempt, so no room is kept for later ones.
        self.records.reserve_exact(usize::from(attempt.number == 1));
        self.records.push(Record {
            is_running: true,
            ..Record::new(attempt, place, now)
        });
    }

    /// Makes the attempt whose body gave the last bytes the best again.
    pub(super) fn go_back(&mut self) -> Option<Place> {
        let mut record = **self.delivering.as_ref()?;
        match self.index(record.attempt.number) {
            Ok(at) => {
                record.attempt.wait = self.records[at].attempt.wait;
                self.records[at] = record;
            }
            Err(at) => self.records.insert(at, record),
        }
        (self.best, self.kept) = (record.attempt.number, record.attempt.number);
        Some(record.place)
    }

    /// Opens a round for the attempt that had succeeded, and gives its number.
    pub(super) fn reopen(&mut self) -> u32 {
        (self.rank, self.veto) = (None, None);
        self.best
    }

    /// When the running attempt `number` began, if that was noted.
    pub(super) fn began(&self, number: u32) -> Option<Instant> {
        let record = self.get(number).filter(|record| record.is_running)?;
        (number > 1 || !self.first_untimed).then_some(record.at)
    }

    /// Ends attempt `number`, with no `result` if it was dropped.
    pub(super) fn end(
        &mut self,
        number: u32,
        result: Option<&Classified>,
        now: Instant,
    ) -> Option<&mut Record> {
        let took = self
            .began(number)
            .map(|began| now.saturating_duration_since(began));
        let record = self.get_mut(number)?;
        let answer = result.map_or(Answer::Unanswered, |result| result.answer);
        // An attempt whose body has failed keeps the time that its head took.
        record.attempt = (record.attempt).ended(
            answer,
            result.map(|r| r.verdict),
            record.attempt.duration.or(took),
        );
        (record.at, record.is_running) = (now, false);
        Some(record)
    }

    /// Makes the result of attempt `number` the round's best, unless there is a better one. Says
    /// whether it is also the one for the caller. The failure of a request's own service is worth
    /// more to its caller than another endpoint's refusal.
    pub(super) fn offer(&mut self, number: u32, result: &Classified, moves_on: bool) -> bool {
        let place = self.get(number).map(|record| record.place);
        let rank = Some(match result.verdict {
            Verdict::Success => Merit::Success,
            _ if moves_on => Merit::Refusal,
            Verdict::Permanent if result.healthy => Merit::FirmAnswer,
            _ if result.is_response => Merit::FailedResponse,
            Verdict::Permanent => Merit::PermanentError,
            _ => Merit::TransientError,
        });
        if self.rank <= rank {
            (self.best, self.rank) = (number, rank);
            if !moves_on
                || self
                    .get(self.kept)
                    .is_none_or(|kept| Some(kept.place) == place || self.delivering.is_some())
            {
                self.kept = number;
            }
        }
        self.kept == number
    }

    /// Takes back the part of a backoff that was not waited.
    pub(super) fn shorten_wait(&mut self, left: Duration) {
        if let Some(wait) = self
            .records
            .last_mut()
            .and_then(|last| last.attempt.wait.as_mut())
        {
            *wait = wait.saturating_sub(left);
        }
    }

    pub(super) fn add_wait(&mut self, wait: Duration) {
        let total = match self.records.last_mut() {
            Some(last) => last.attempt.wait.get_or_insert_default(),
            None => &mut self.sums.get_or_insert_default().cooldown,
        };
        *total = total.saturating_add(wait);
    }
}
