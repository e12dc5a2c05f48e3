//! Whether a retry may go to one destination now, and how long it waits if not. `docs/outages.md`
//! has the rules.

use std::time::{Duration, Instant};

use super::message::{Retry, Waits};
use super::streak::{LONGEST_SILENCE, Streak};
use super::tokens::Tokens;
use crate::policy::Budget;
use crate::report::StopReason;
use crate::time::{after, earlier};

/// The last probe goes this long before a wait ends, and the others then wait for its result.
const LAST_PROBE: Duration = Duration::from_millis(200);
/// How long the others wait for a probe that has been given its token to be sent.
const TIME_TO_SEND: Duration = Duration::from_secs(1);
/// A shorter outage is only a moment of an overload, and its backlog gets no extra time.
const REAL_OUTAGE: Duration = Duration::from_secs(1);
/// The backlog of a real one gets this many times its length, and at most `ride_out`.
const BACKLOG_TIME: u32 = 4;

pub(super) struct Health {
    pub budget: Budget,
    pub now: Instant,
    pub tokens: Tokens,
    pub streak: Option<Streak>,
    /// When the last real outage ended, and how long it lasted.
    recovered: Option<(Instant, Duration)>,
    /// When a retry was last given a token.
    pub lent: Instant,
    /// When a retry last went as a probe.
    probed: Option<Instant>,
    /// Since when retries that need one token, and those that need two, have found them spent.
    pub dry_since: [Option<Instant>; 2],
}

impl Health {
    pub(super) fn new(budget: Budget, now: Instant) -> Self {
        Self {
            budget,
            now,
            tokens: Tokens::new(budget),
            streak: None,
            recovered: None,
            lent: now,
            probed: None,
            dry_since: [None; 2],
        }
    }

    pub(super) fn note_answer(&mut self, began: Instant) {
        let Some(streak) = &mut self.streak else {
            return;
        };
        // Every attempt that began in this time has failed, however slow the answers are.
        let lasted = began.saturating_duration_since(streak.began);
        if lasted >= REAL_OUTAGE && streak.is_widespread() {
            (self.recovered, self.dry_since) = (Some((self.now, lasted)), [None; 2]);
            if !self.budget.per_second_is_set {
                self.tokens.raise_to(2);
            }
        }
        streak.note_older_answer(self.now);
        if began >= streak.began {
            self.streak = None;
        }
    }

    /// Whether the first in line may go now. If so, this provides its token.
    pub(super) fn make_way(&mut self, retry: &Retry) -> bool {
        let (needs, is_held_back) = (self.needs(retry), self.is_held_back(retry));
        if !is_held_back && self.can_pay(retry) {
            // With a token to spare for a later retry, first retries are not going short.
            self.dry_since[0].take_if(|_| needs > 1);
            self.tokens.raise_to(needs);
            return true;
        }
        let is_probe = self.probe_time(retry).is_some_and(|at| at <= self.now);
        if is_probe {
            self.streak.iter_mut().for_each(|s| s.note_probe(self.now));
            self.probed = Some(self.now);
            self.tokens.raise_to(1);
        }
        is_probe
    }

    /// What `retry` is waiting for, and when it gives up if nothing changes.
    pub(super) fn outlook(&mut self, retry: &Retry) -> (StopReason, Option<Instant>) {
        let is_spent = !self.tokens.may_have(self.needs(retry));
        let dry_since = &mut self.dry_since[usize::from(self.needs(retry) > 1)];
        *dry_since = dry_since.or(is_spent.then_some(self.now));
        let reason = match (dry_since.is_some(), self.is_held_back(retry)) {
            (_, true) => StopReason::DestinationDown,
            (true, false) => StopReason::BudgetEmpty,
            (false, false) => StopReason::Deadline,
        };
        (reason, self.gives_up(retry))
    }

    /// Nobody gives up on a destination that is down while a probe of it is still out.
    fn gives_up(&self, retry: &Retry) -> Option<Instant> {
        let is_probing = self.is_closed(retry) && !self.tokens.is_idle();
        // A retry may never use its token, as when its body's reader has stopped polling.
        let sent_by = self.now.min(after(self.lent, TIME_TO_SEND));
        let result_due = (self.tokens.next_proof()).unwrap_or(after(sent_by, LAST_PROBE));
        let end = self.end_of_wait(retry)?;
        Some(if is_probing { end.max(result_due) } else { end })
    }

    fn end_of_wait(&self, retry: &Retry) -> Option<Instant> {
        let patience = self.patience(retry);
        let limit = if retry.saw_restart {
            retry.ride_out
        } else {
            patience
        };
        let concerns_it = |s: &&Streak| s.is_outage() || s.covers(retry);
        let for_answer = self.streak.as_ref().filter(concerns_it).map(|streak| {
            // Whatever this request saw, others may have seen the destination go down.
            let since = streak.unanswered_since;
            let down = streak
                .down_since
                .map(|at| after(at.max(since), retry.ride_out));
            let working = streak.progress.map(|at| after(at, patience));
            down.max(working).unwrap_or(since).max(after(since, limit))
        });
        match retry.waits {
            Waits::UntilDeadline | Waits::Forever => None,
            Waits::AsBudgeted if self.is_closed(retry) => for_answer,
            Waits::AsBudgeted => {
                let for_token = after(
                    self.dry_since[usize::from(self.needs(retry) > 1)]?,
                    patience,
                );
                let backlog = |(at, lasted): (_, Duration)| {
                    after(at, limit.min(lasted.saturating_mul(BACKLOG_TIME)))
                };
                let is_first = retry.attempts == 1 && !self.budget.patience_is_set;
                let longer = [
                    for_answer.filter(|_| retry.saw_restart),
                    self.recovered.map(backlog),
                    is_first.then(|| after(retry.failing_since, patience / 6)),
                    self.saved_until(retry),
                ];
                Some(longer.into_iter().flatten().fold(for_token, Instant::max))
            }
        }
    }

    /// When the first in line goes as a probe, if nothing else lets it go before.
    fn probe_time(&self, retry: &Retry) -> Option<Instant> {
        let is_paid_for = self.tokens.has(1) || !self.budget.per_second_is_set;
        let probes_silence = match retry.waits {
            Waits::AsBudgeted => self.tokens.has(self.probe_needs()) && self.is_closed(retry),
            Waits::UntilDeadline => is_paid_for,
            Waits::Forever => true,
        };
        let next = self.streak.as_ref().map(Streak::next_probe);
        let quiet_since = retry
            .failing_since
            .max(self.probed.unwrap_or(retry.failing_since));
        let next = next.unwrap_or(after(quiet_since, LONGEST_SILENCE));
        let after_silence = Some(next).max(self.saved_until(retry));
        let last_chance = self.last_chance(retry).filter(|_| is_paid_for);
        earlier(after_silence.filter(|_| probes_silence), last_chance)
    }

    /// One retry goes just before the wait of all ends or its own deadline comes, unless a newer
    /// attempt has failed.
    fn last_chance(&self, retry: &Retry) -> Option<Instant> {
        let is_closed = self.is_closed(retry);
        let is_new = |at: Instant| self.streak.as_ref().is_none_or(|streak| streak.last < at);
        let is_rare = |at: Instant| (self.probed).is_none_or(|last| after(last, REAL_OUTAGE) <= at);
        let for_all = self
            .end_of_wait(retry)
            .and_then(|end| end.checked_sub(LAST_PROBE));
        let for_all = for_all.filter(|at| is_new(*at) && (is_closed || is_rare(*at)));
        // Each request has its own deadline, so only a silence and a low rate can justify these.
        let is_silent = |at: Instant| at.checked_sub(LAST_PROBE).is_some_and(is_new);
        let for_itself = retry.latest.filter(|at| is_silent(*at) && is_rare(*at));
        let is_blocked = is_closed || (retry.saw_restart && !self.tokens.has(self.needs(retry)));
        earlier(for_all, for_itself).filter(|_| is_blocked)
    }

    /// If the last probe needs a token, the earlier ones leave it one.
    fn probe_needs(&self) -> u32 {
        1 + u32::from(self.budget.per_second_is_set && self.budget.tokens > 1)
    }

    /// How long a waiter may sleep. Others' results can shorten its wait without waking it.
    pub(super) fn next_look(
        &self,
        is_first: bool,
        retry: &Retry,
        gives_up: Option<Instant>,
    ) -> Duration {
        let soon = after(self.now, self.patience(retry).max(REAL_OUTAGE));
        let saved = self.saved_until(retry).filter(|_| !self.is_closed(retry));
        let mut due = earlier(gives_up, saved.or(Some(soon)));
        if is_first {
            let needs = [1, self.needs(retry), self.probe_needs()].into_iter();
            let lacking = needs.filter(|needs| !self.tokens.has(*needs)).min();
            let refill = lacking.and_then(|needs| self.tokens.time_until(needs));
            let refill = refill.map(|time| after(self.now, time));
            let times = [refill, self.probe_time(retry), self.tokens.next_proof()];
            due = times.into_iter().fold(due, earlier);
        }
        due.unwrap_or(soon).saturating_duration_since(self.now)
    }

    pub(super) fn is_held_back(&self, retry: &Retry) -> bool {
        self.is_closed(retry) || self.saved_until(retry).is_some()
    }

    pub(super) fn is_closed(&self, retry: &Retry) -> bool {
        !retry.ride_out.is_zero() && self.streak.as_ref().is_some_and(Streak::is_closed)
    }

    /// A retry is saved for later only while its request has seen nobody get an answer.
    fn saved_until(&self, retry: &Retry) -> Option<Instant> {
        let is_unanswered = self.streak.as_ref()?.covers(retry);
        retry
            .saved_until
            .filter(|until| is_unanswered && *until > self.now)
    }

    pub(super) fn can_pay(&self, retry: &Retry) -> bool {
        self.tokens.has(self.needs(retry)) || self.is_exempt(retry)
    }

    /// A later retry leaves a token for a first one.
    fn needs(&self, retry: &Retry) -> u32 {
        1 + u32::from(retry.attempts > 1 && !self.budget.tokens_is_set)
    }

    /// A request that is alone follows the user's own schedule, whatever the default bucket holds.
    fn is_exempt(&self, retry: &Retry) -> bool {
        let is_alone = |s: &Streak| s.is_of_one_request() && s.covers(retry);
        let follows = retry.has_own_schedule && retry.attempts > 1 && !self.budget.tokens_is_set;
        follows && self.streak.as_ref().is_some_and(is_alone)
    }

    fn patience(&self, retry: &Retry) -> Duration {
        match self.budget.patience_is_set {
            true => self.budget.patience,
            false => self.budget.patience.min(retry.ride_out),
        }
    }
}
