//! One destination: whose turn it is, who gives up, and what each ending changes.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::health::{Health, LONGEST_PAUSE, Run, pause};
use super::line::{Line, Ticket, needs_token, next_number};
use super::message::{Admission, Ask, AskKind, Ending, Sign, Waits};
use super::pace::{Pace, TICK};
use super::tokens::{Flight, Tokens};
use crate::policy::Budget;
use crate::report::StopReason;
use crate::time::{after, earlier};

/// A failure this old says nothing of the present.
const MEMORY: Duration = Duration::from_secs(30);
/// A pace that has held nobody back for this long is forgotten. Limits are often set for a minute.
const PACE_MEMORY: Duration = Duration::from_secs(120);
/// Failures that last for less than this are a moment of an overload, and not an outage.
const SHORTEST_OUTAGE: Duration = Duration::from_secs(1);
/// The backlog of an outage may wait for tokens this many times as long as the outage lasted, up to
/// the default `ride_out`. A server with a quarter to spare needs that long to work it off.
const BACKLOG_TIME: u32 = 4;
const LONGEST_BACKLOG: Duration = Duration::from_secs(15);
/// The tokens that a later retry needs: its own, and one that it leaves for another request's first.
const LATER_RETRY: u32 = 2;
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

/// What an attempt holds of a destination.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Claim {
    #[default]
    Nothing,
    /// A ticket that is no longer in the line has had its turn.
    Ticket(Ticket),
    Hedge,
    /// It has been sent. The flag says whether it pays a token if it fails.
    Flight(Flight, bool),
}

pub(super) struct Destination {
    now: Instant,
    health: Health,
    /// The run that an attempt ended by outliving the failures. It goes on if that attempt fails after all.
    doubted: Option<Run>,
    tokens: Tokens,
    pub line: Line,
    /// It has one after a rate limit. The flag says that more than one request has met that limit.
    pace: Option<(Pace, bool)>,
    /// Whether a failure of the present run looked like a restart.
    is_restarting: bool,
    /// Since when retries have found the bucket empty, and until when a backlog waits all the same.
    dry_since: Option<Instant>,
    patient_until: Option<Instant>,
    /// When the latest attempt that has really been answered was sent.
    heard: Option<Instant>,
    /// When a retry last had its turn, and when an attempt last failed.
    served: Instant,
    failed: Instant,
    /// The latest change of its endpoints or addresses, and whether a probe has yet to try them.
    change: (u64, bool),
}

impl Destination {
    pub(super) fn new(budget: Budget, now: Instant) -> Self {
        Self {
            now,
            health: Health::default(),
            doubted: None,
            tokens: Tokens::new(budget),
            line: Line::default(),
            pace: None,
            is_restarting: false,
            dry_since: None,
            patient_until: None,
            heard: None,
            served: now,
            failed: now,
            change: (0, false),
        }
    }

    /// Lets time pass.
    pub(super) fn advance(&mut self, now: Instant) {
        self.tokens.advance(now.saturating_duration_since(self.now));
        self.now = self.now.max(now);
        if self.line.is_empty() && !self.tokens.is_lending() {
            // A brief run is soon out of date.
            let memory = |length: Duration| length.saturating_mul(2).clamp(SHORTEST_OUTAGE, MEMORY);
            self.health
                .run
                .take_if(|run| after(run.last, memory(run.length())) <= now);
            self.pace
                .take_if(|(pace, _)| after(pace.used.max(pace.turn(None)), PACE_MEMORY) <= now);
        }
        while let Some(sent) = self.tokens.presume(self.now) {
            self.doubted = self.note_answer(sent).or(self.doubted.take());
        }
    }

    /// Lets each waiter go whose turn it is.
    pub(super) fn serve(&mut self) {
        let due = |own: &Self, (ticket, ask): (Ticket, Ask)| {
            Some((ticket, ask, own.turn(&ask).filter(|at| *at <= own.now)?))
        };
        while let Some((ticket, ask, turn)) = self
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

    /// Notes that an attempt with this `claim` is sent now, and gives what it holds from then on.
    pub(super) fn note_sent(&mut self, claim: Claim) -> Claim {
        let (number, pays) = match claim {
            Claim::Ticket(ticket) => (ticket.1, needs_token(ticket)),
            _ => {
                self.pace
                    .iter_mut()
                    .for_each(|(pace, _)| pace.note_sent(false, self.now));
                (next_number(), false)
            }
        };
        let is_only = self.tokens.next_proof().is_none();
        self.tokens.note_sent((self.now, number), pays);
        self.line.wake_firsts(is_only);
        Claim::Flight((self.now, number), pays)
    }

    /// Lets the first waiter probe new endpoints or addresses, once for each `change`.
    pub(super) fn note_change(&mut self, change: u64) {
        if change > self.change.0 {
            self.change = (change, self.health.run.is_some());
        }
    }

    /// Takes back what an attempt held when it was dropped. A retry that was sent has spent its token.
    pub(super) fn give_back(&mut self, claim: Claim) {
        match claim {
            Claim::Ticket(ticket) if !self.line.remove(ticket) && needs_token(ticket) => {
                self.tokens.take_back()
            }
            Claim::Hedge => self.tokens.gain(1.0),
            Claim::Flight(flight, pays) => {
                self.tokens.land(flight);
                self.tokens.gain(-f64::from(u8::from(pays)));
            }
            _ => return,
        }
        self.line.wake_firsts(true);
    }

    /// Counts an attempt that has ended. With a `cooldown`, the hint of any failure holds the line.
    pub(super) fn record(&mut self, claim: Claim, ending: Ending, cooldown: bool) {
        let now = self.now;
        let (sent, pays, was_counted) = match claim {
            Claim::Flight(flight, pays) => (flight.0, pays, self.tokens.land(flight)),
            _ => (ending.began.unwrap_or(now), false, false),
        };
        match ending.sign {
            Sign::Succeeded | Sign::Refused | Sign::Faulty => {
                if !was_counted {
                    self.tokens.earn();
                }
                self.tokens.gain(ending.repays.into());
                (self.heard, self.doubted) = (self.heard.max(Some(sent)), None);
                self.note_answer(sent);
            }
            Sign::Failed { like_restart, .. } => {
                if was_counted {
                    self.health.answered = self.heard;
                    self.health.run = self.doubted.take().or(self.health.run.take());
                }
                self.tokens.gain(-f64::from(u8::from(pays)));
                self.tokens
                    .note_failure_time(now.saturating_duration_since(sent));
                self.is_restarting =
                    like_restart || (self.is_restarting && self.health.run.is_some());
                self.health.note_failure(ending.number, sent, now);
                self.failed = now;
            }
            Sign::Throttled => _ = self.note_answer(sent),
            Sign::Overtaken | Sign::Nothing => self.tokens.gain(-f64::from(u8::from(pays))),
        }
        if ending.sign == Sign::Throttled || (cooldown && !ending.hint.is_zero()) {
            let is_shared = self
                .pace
                .as_ref()
                .is_some_and(|(_, is_shared)| *is_shared || ending.number == 1);
            let mut pace = self
                .pace
                .take()
                .map_or_else(|| Pace::new(now), |(pace, _)| pace);
            pace.note_refusal(sent, ending.hint, now);
            self.pace = Some((pace, is_shared));
        }
        self.line.wake_firsts(pays || was_counted);
    }

    /// Gives the run of failures that the answer ends, if it ends one.
    fn note_answer(&mut self, sent: Instant) -> Option<Run> {
        let run = self.health.note_answer(sent)?;
        // Every attempt that began in this time has failed, however slow the answers are.
        let lasted = sent.saturating_duration_since(run.since);
        if lasted >= SHORTEST_OUTAGE && (self.is_restarting || run.requests > 1) {
            if run.requests > 1 {
                self.patient_until = Some(after(
                    self.now,
                    lasted.saturating_mul(BACKLOG_TIME).min(LONGEST_BACKLOG),
                ));
                self.dry_since = None;
            }
            if self.tokens.budget.per_second > 0.0 {
                self.tokens.raise_to(LATER_RETRY);
            }
        }
        self.line.wake_firsts(true);
        Some(run)
    }

    /// Whether first attempts must be noted, because they tell the waiters something or take a turn.
    pub(super) fn is_watching(&self) -> bool {
        self.health.run.is_some()
            || self.pace.is_some()
            || !self.line.is_empty()
            || self.tokens.presumed > 0
    }

    /// Whether it holds nothing that a new one would not.
    pub(super) fn is_blank(&self) -> bool {
        let is_at_rest =
            !self.is_watching() && self.tokens.is_idle() && self.tokens.fullness() >= 1.0;
        is_at_rest && after(self.failed, MEMORY) <= self.now
    }

    /// How much would be lost with it. One that attempts are waiting for must be kept, and has no worth to compare.
    pub(super) fn worth(&self) -> Option<(bool, Instant)> {
        let is_in_trouble =
            self.dry_since.is_some() || self.health.is_suspect() || self.pace.is_some();
        (self.line.is_empty() && self.tokens.is_idle()).then_some((
            is_in_trouble,
            self.heard.unwrap_or(self.failed).max(self.failed),
        ))
    }
}
