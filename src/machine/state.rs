//! What the machine keeps of one request. `docs/design.md` draws the states of [`Next`].

use std::time::{Duration, Instant};

use super::attempts::Attempts;
use super::message::Facts;
use crate::destination::Place;
use crate::policy::Policy;
use crate::report::{Attempt, Report, Role, StopReason, Verdict};

pub(crate) struct Machine {
    pub(super) policy: Policy,
    pub(super) began: Instant,
    /// The request's deadline, which may differ from its policy's, and its caller's hard limit.
    pub(super) deadline: Option<Duration>,
    pub(super) until: Option<Instant>,
    pub(super) attempts: Attempts,
    /// The services that cannot take the request, or whose budgets have refused it.
    pub(super) refusals: Box<[(u16, StopReason)]>,
    pub(super) next: Next,
    /// Where the next attempt goes, until when a cooldown holds that endpoint, and whether it needs no backoff.
    pub(super) place: Place,
    pub(super) cool_until: Option<Instant>,
    pub(super) skips_backoff: bool,
    /// If nobody gets an answer, the next attempt waits until then.
    pub(super) saved_until: Option<Instant>,
    /// Whether another endpoint or address may turn up while it waits.
    pub(super) may_move: bool,
}

/// How far the next attempt has come. It is a hedge if others are running, and else a retry or,
/// under a cooldown, the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// None is planned while the running attempts last.
    None,
    /// What was secured for it must be given back.
    CallOff,
    /// The round has failed, and the policy has yet to say whether there is a retry.
    Decide,
    /// It waits until then: for its delay as a hedge, or for a backoff or a hint.
    Wait(Instant),
    /// It waits for no time, but lets other tasks run.
    Yield,
    Admit,
    /// It has waited in its destination's line `since` then, and asks again at `until` at the latest.
    /// If time runs out there, this is the `reason`.
    Queued {
        reason: StopReason,
        since: Instant,
        until: Instant,
    },
    /// It has been admitted, and the hook is running.
    Edit,
    Claim,
    /// It waits for the inner service to be ready.
    Send,
    Stop(StopReason),
}

impl Machine {
    /// A request that `began` then, and has made no attempt. Its first is for this `place`.
    pub(crate) fn new(policy: Policy, place: Place, facts: &Facts, began: Instant) -> Self {
        Self {
            policy,
            began,
            deadline: facts.deadline,
            until: facts.until,
            attempts: Attempts::default(),
            refusals: Box::default(),
            next: Next::Admit,
            place,
            cool_until: None,
            skips_backoff: false,
            saved_until: None,
            may_move: facts.may_move,
        }
    }

    /// Where the next attempt goes or, after a success, where that came from.
    pub(crate) fn place(&self) -> Place {
        self.place
    }

    pub(crate) fn attempt(&self, number: u32) -> Option<&Attempt> {
        Some(&self.attempts.get(number)?.attempt)
    }

    /// Where attempt `number` went.
    pub(crate) fn place_of(&self, number: u32) -> Place {
        self.attempts
            .get(number)
            .map_or(self.place, |record| record.place)
    }

    /// Whether an attempt has gone to the endpoint with this index.
    pub(crate) fn has_tried(&self, index: usize) -> bool {
        let mut records = self
            .attempts
            .all()
            .chain(self.attempts.delivering.as_deref());
        records.any(|record| record.attempt.endpoint_index() == Some(index))
    }

    /// Notes that it has new endpoints or addresses, which are worth the attempt that it was saving.
    pub(crate) fn on_changed(&mut self) {
        self.saved_until = None;
    }

    /// When the oldest attempt that is running began.
    pub(crate) fn round_began(&self) -> Instant {
        self.attempts
            .running()
            .next()
            .map_or(self.began, |oldest| oldest.at)
    }

    /// The attempt that leads to the next: the slow one for a hedge, and the best for a retry.
    pub(crate) fn previous(&self) -> Option<&Attempt> {
        let record = match self.attempts.next_role() {
            Role::Hedge => self.attempts.all().next_back(),
            _ => self.attempts.best(),
        };
        Some(&record?.attempt)
    }

    /// Whether the round has a result that no retry would follow.
    pub(crate) fn has_final_answer(&self) -> bool {
        (self.attempts.best())
            .is_some_and(|best| best.attempt.verdict == Some(Verdict::Permanent) && !best.moves_on)
    }

    /// Whether the next attempt's result will take the place of the kept one, whatever it is. Another
    /// endpoint's might be a refusal.
    pub(crate) fn outdates_kept(&self) -> bool {
        self.attempts.next_role() != Role::Hedge && self.place_of(self.attempts.kept) == self.place
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.attempts.count().saturating_add(1)
    }

    /// Keeps the request away from a service.
    pub(crate) fn rule_out(&mut self, service: u16, reason: StopReason) {
        if self.refusals.iter().all(|(other, _)| *other != service) {
            self.refusals = [&self.refusals[..], &[(service, reason)]].concat().into();
        }
    }

    /// The report of a request that has stopped for this `reason`.
    pub(crate) fn report(&self, reason: StopReason) -> Report {
        let history = self.attempts.all().map(|record| record.attempt).collect();
        let mut report = Report::new(history, self.attempts.kept, reason);
        report.hint = self
            .attempts
            .all()
            .map(|record| record.hint)
            .rfind(|hint| !hint.is_zero());
        report.sums = self.attempts.sums.as_deref().copied().unwrap_or_default();
        report
    }
}
