//! When an attempt in a destination's line has its turn, and when it gives up.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::health::{LONGEST_PAUSE, pause};
use super::line::{Ticket, needs_token};
use super::message::{Admission, Ask, AskKind, Waits};
use super::pace::{Pace, TICK};
use super::state::{Claim, Destination, LATER_RETRY, SHORTEST_OUTAGE};
use crate::policy::Budget;
use crate::report::StopReason;
use crate::time::{after, earlier};

/// A bucket this full has tokens to spare: hedges may start, and it no longer counts as empty.
const HALF: f64 = 0.5;
/// A first retry waits this long for a token however long the bucket has been empty, since a URL
/// that always fails keeps it empty.
const FIRST_RETRY_WAIT: Duration = Duration::from_millis(500);
/// The last probe goes this long before a wait ends, so that its answer still helps the others.
const MOMENT: Duration = Duration::from_millis(300);
/// While answers are slow, the line moves fast enough to be empty in this time.
const DRAIN_TIME: Duration = Duration::from_millis(500);
/// New requests are the usual probes. A retry is one only after this many of their usual gaps.
const SILENT_GAPS: u32 = 8;

impl Destination {
    /// Lets each waiter go whose turn it is.
    pub(super) fn serve(&mut self) {
        let due = |own: &Self, (ticket, ask): (Ticket, Ask)| {
            Some((ticket, ask, own.turn(&ask).filter(|at| *at <= own.now)?))
        };
        while !self.line.is_empty()
            && let Some((ticket, ask, turn)) = self
                .line
                .firsts()
                .into_iter()
                .flatten()
                .find_map(|first| due(self, first))
        {
            if self.is_held(&ask) || !self.can_pay(&ask) {
                let now = self.now;
                self.health
                    .run
                    .iter_mut()
                    .for_each(|run| (run.last, run.probes) = (now, run.probes.saturating_add(1)));
            }
            if needs_token(ticket) {
                self.tokens.raise_to(1);
                self.tokens.lend();
                self.served = turn.max(self.now.checked_sub(TICK).unwrap_or(turn));
            }
            if let Some((pace, _)) = &mut self.pace {
                pace.note_sent(self.line.len() > 1 || turn > ask.failed_at, self.now);
            }
            self.line.remove(ticket);
            self.change.1 = false;
        }
        self.line.wake_firsts(false);
        if self.line.is_empty() && self.tokens.fullness() >= HALF {
            self.dry_since = None;
        }
    }

    /// Answers an attempt that has this `claim` so far, and updates that.
    pub(super) fn ask(&mut self, ask: Ask, claim: &mut Claim, waker: &Waker) -> Admission {
        let ticket = match (*claim, ask.kind) {
            (Claim::Ticket(ticket), _) => ticket,
            (_, AskKind::Hedge) => {
                let is_paced = self
                    .pace
                    .as_ref()
                    .is_some_and(|(pace, _)| ask.shares_pace && pace.turn(None) > self.now);
                if is_paced || !self.tokens.has(1) || !self.tokens.is_above(HALF) {
                    return Admission::Refused(StopReason::BudgetEmpty);
                }
                self.tokens.gain(-1.0);
                (*claim, self.failed) = (Claim::Hedge, self.now);
                return Admission::Granted;
            }
            _ => {
                if let Some(reason) = self.refusal(&ask) {
                    return Admission::Refused(reason);
                }
                if self.line.is_empty() {
                    self.served = self.now;
                }
                let ticket = self.line.join(ask);
                self.serve();
                ticket
            }
        };
        *claim = Claim::Ticket(ticket);
        if !self.line.register(ticket, waker) {
            return Admission::Granted;
        }
        let (reason, gives_up) = self.outlook(&ask);
        if gives_up.is_some_and(|at| at <= self.now) {
            self.give_back(std::mem::take(claim));
            return Admission::Refused(reason);
        }
        // Others' results can shorten a wait without waking it, so a waiter looks now and then.
        let saved = ask
            .saved_until
            .filter(|_| self.is_saved(&ask) && !self.is_held(&ask));
        let soon = saved.unwrap_or(after(
            self.now,
            self.tokens.budget.patience.max(SHORTEST_OUTAGE),
        ));
        let turn = self
            .line
            .is_first(ticket)
            .then(|| earlier(self.turn(&ask), self.tokens.next_proof()));
        Admission::Queued(
            reason,
            [gives_up, turn.flatten()]
                .into_iter()
                .flatten()
                .fold(soon, Instant::min),
        )
    }

    /// Why this attempt would be refused if it asked now, if it would.
    pub(super) fn refusal(&mut self, ask: &Ask) -> Option<StopReason> {
        let (reason, gives_up) = self.outlook(ask);
        let may_go = !self.is_held(ask) && self.turn(ask).is_some_and(|at| at <= self.now);
        if ask.waits == Waits::Forever || (may_go && ask.kind == AskKind::Retry) {
            None
        } else if gives_up.is_some_and(|at| at <= self.now) {
            Some(reason)
        } else {
            (!may_go && self.line.len() >= self.tokens.budget.max_waiters)
                .then_some(StopReason::TooManyWaiting)
        }
    }

    /// When the first waiter may go, unless it must wait for something other than time.
    fn turn(&self, ask: &Ask) -> Option<Instant> {
        let usual = match ask.kind {
            _ if self.is_held(ask) => None,
            AskKind::Retry if !self.is_spared(ask) => {
                let free = (self.tokens.time_until_free(self.needs(ask)))
                    .map(|wait| after(self.now, wait));
                let drains = self.tokens.presumed > 0 && self.can_pay(ask);
                let gap = DRAIN_TIME / u32::try_from(self.line.len().max(1)).unwrap_or(u32::MAX);
                earlier(free, drains.then(|| after(self.served, gap)))
            }
            _ => Some(ask.failed_at),
        };
        let saved = ask.saved_until.filter(|_| self.is_saved(ask));
        let is_new = self.change.1 && self.allows_free_probe(ask);
        let turn = earlier(
            earlier(usual, self.next_probe(ask)).map(|at| at.max(saved.unwrap_or(at))),
            earlier(self.last_probe(ask), is_new.then_some(self.now)),
        )?;
        Some(
            self.pace_for(ask)
                .map_or(turn, |pace| turn.max(pace.turn(ask.latest))),
        )
    }

    /// What a waiter is waiting for, and when it gives up if nothing changes.
    fn outlook(&mut self, ask: &Ask) -> (StopReason, Option<Instant>) {
        if ask.kind == AskKind::Retry && !self.can_pay(ask) {
            self.dry_since.get_or_insert(self.now);
        }
        let pace = self
            .pace_for(ask)
            .filter(|pace| pace.turn(ask.latest) > self.now);
        if pace.is_some_and(|pace| ask.latest.is_some_and(|latest| pace.closed_until > latest)) {
            return (StopReason::RateLimited, Some(self.now));
        }
        let reason = match ask.kind {
            _ if self.is_held(ask) || self.is_saved(ask) => StopReason::DestinationDown,
            AskKind::Retry if self.dry_since.is_some() => StopReason::BudgetEmpty,
            _ if pace.is_some() => StopReason::RateLimited,
            _ => StopReason::Deadline,
        };
        // Nobody gives up on a destination that is down while a probe of it is still out.
        let is_probing = self.is_held(ask) && self.tokens.is_lending();
        let result = self
            .tokens
            .next_proof()
            .unwrap_or(after(self.served, SHORTEST_OUTAGE));
        (
            reason,
            self.end_of_wait(ask)
                .map(|end| if is_probing { end.max(result) } else { end }),
        )
    }

    fn end_of_wait(&self, ask: &Ask) -> Option<Instant> {
        let patience = self.tokens.budget.patience;
        let limit = |like_restart| {
            if like_restart {
                ask.ride_out
            } else {
                patience.min(ask.ride_out)
            }
        };
        match (&self.health.run, ask.waits) {
            (_, Waits::UntilDeadline | Waits::Forever) => None,
            // One probe that fails may be chance, so the others wait for the next.
            _ if self.is_held(ask) && !self.health.is_confirmed() && self.tokens.has(1) => None,
            (Some(run), _) if self.is_held(ask) => Some(after(
                run.since,
                limit(ask.saw_restart || self.is_restarting),
            )),
            _ if ask.kind != AskKind::Retry || self.can_pay(ask) => None,
            _ => {
                let dry = after(self.dry_since?, patience);
                // Answers that are on their way will bring tokens.
                if self.tokens.presumed > 0 && self.heard.is_none_or(|sent| sent < dry) {
                    return None;
                }
                let rides_out = ask.saw_restart && self.health.is_unanswered_since(ask.failed_at);
                let longer = [
                    self.patient_until,
                    rides_out.then(|| after(ask.failing_since, ask.ride_out)),
                    (ask.attempts == 1)
                        .then(|| after(ask.failed_at, patience.min(FIRST_RETRY_WAIT))),
                ];
                Some(longer.into_iter().flatten().fold(dry, Instant::max))
            }
        }
    }

    /// When the first waiter goes to find out whether the destination is back. It needs a token,
    /// unless the budget has no say in how long it waits.
    fn next_probe(&self, ask: &Ask) -> Option<Instant> {
        let may = ask.waits != Waits::AsBudgeted || (self.is_held(ask) && self.tokens.has(1));
        let next = match &self.health.run {
            Some(run) => {
                let by_traffic = run.length().saturating_mul(SILENT_GAPS) / run.failures;
                after(
                    run.last,
                    by_traffic.max(pause(run.probes)).min(LONGEST_PAUSE),
                )
            }
            None => after(self.served.max(ask.failed_at), LONGEST_PAUSE),
        };
        (may && !self.tokens.is_lending() && self.allows_free_probe(ask)).then_some(next)
    }

    /// One waiter goes just before its wait or its deadline ends, unless a newer attempt has failed.
    fn last_probe(&self, ask: &Ask) -> Option<Instant> {
        if self.is_saved(ask) && !self.is_held(ask) && self.can_pay(ask) {
            return None;
        }
        let is_waiting_for_answer = self.is_held(ask)
            || (ask.saw_restart && self.health.is_unanswered_since(ask.failed_at));
        let at = earlier(self.end_of_wait(ask), ask.latest)?.checked_sub(MOMENT)?;
        let last = self.health.run.as_ref().map_or(self.served, |run| run.last);
        let is_news = after(last, MOMENT) < at && !ask.ride_out.is_zero();
        (is_waiting_for_answer && is_news && self.allows_free_probe(ask)).then_some(at)
    }

    /// A budget that time does not refill pays for every retry.
    fn allows_free_probe(&self, ask: &Ask) -> bool {
        self.tokens.has(1) || self.tokens.budget.per_second > 0.0 || ask.waits == Waits::Forever
    }

    /// Whether it must wait for somebody's answer.
    fn is_held(&self, ask: &Ask) -> bool {
        self.health.is_suspect()
            && !ask.ride_out.is_zero()
            && (ask.kind == AskKind::Retry || ask.shares_pace)
    }

    /// A retry is saved for later only while its request has seen nobody get an answer.
    fn is_saved(&self, ask: &Ask) -> bool {
        ask.saved_until.is_some_and(|until| until > self.now)
            && self.health.is_unanswered_since(ask.failing_since)
    }

    fn can_pay(&self, ask: &Ask) -> bool {
        ask.kind != AskKind::Retry || self.tokens.has(self.needs(ask)) || self.is_spared(ask)
    }

    /// A later retry leaves a token for other requests' first ones.
    fn needs(&self, ask: &Ask) -> u32 {
        let is_later = ask.attempts > 1 && !self.is_alone(ask);
        (if is_later { LATER_RETRY } else { 1 }).min(self.tokens.budget.tokens)
    }

    /// The default budget does not cut short a request that is alone and has more attempts than it has tokens.
    fn is_spared(&self, ask: &Ask) -> bool {
        let budget = self.tokens.budget;
        ask.attempts > budget.tokens && budget == Budget::default() && self.is_alone(ask)
    }

    /// Whether nothing but its own attempts has ended since its first failure.
    fn is_alone(&self, ask: &Ask) -> bool {
        let is_only = self
            .health
            .run
            .as_ref()
            .is_none_or(|run| run.is_of_one_request());
        is_only && self.health.is_unanswered_since(ask.failing_since)
    }

    /// A request that meets a rate limit alone keeps to its backoff, unless it has a cooldown.
    fn pace_for(&self, ask: &Ask) -> Option<&Pace> {
        let (pace, is_shared) = self.pace.as_ref()?;
        (ask.shares_pace || (ask.kind == AskKind::Throttled && *is_shared)).then_some(pace)
    }
}
