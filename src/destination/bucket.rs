//! Who may retry one destination now, who waits, and who gives up. `docs/outages.md` has the rules.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::message::{Admission, Ending, Retry, Waits};
use super::streak::{LONGEST_MEMORY, LONGEST_SILENCE, Streak};
use super::tokens::{Flight, Tokens};
use crate::policy::Budget;
use crate::report::StopReason;
use crate::time::{after, earlier};

/// The last probe goes this long before a wait ends, and the others then wait for its result.
const LAST_PROBE: Duration = Duration::from_millis(200);
/// A shorter outage is only a moment of an overload, and its backlog gets no extra time.
const REAL_OUTAGE: Duration = Duration::from_secs(1);
/// The backlog of a real one gets this many times its length, and at most `ride_out`.
const BACKLOG_TIME: u32 = 4;
/// After this many healthy answers in a row, a destination needs no record of what it has earned.
const RECOVERED: u32 = 100;
/// A retry that works lets in one more for each of these that it took, so that a backlog drains
/// about as soon at a slow server as at a fast one.
const GROWTH_STEP: Duration = Duration::from_millis(50);
const MOST_GROWTH: u128 = 8;

/// A place in line: a request's attempts so far, and a ticket that no other place has had.
type Place = (u32, u64);

/// What an attempt holds of a bucket.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Held {
    #[default]
    Nothing,
    /// A place that is no longer in the line has been given a token.
    Place(Place),
    Token(u64),
    Flight(Flight),
    HedgeToken,
}

/// One destination's state. Only the first in line sets a timer for what time alone will change,
/// and it is woken when it becomes the first.
pub(super) struct Bucket {
    budget: Budget,
    now: Instant,
    tokens: Tokens,
    streak: Option<Streak>,
    /// When the last real outage ended, and how long it lasted.
    recovered: Option<(Instant, Duration)>,
    /// When a retry last went as a probe.
    probed: Option<Instant>,
    /// The healthy answers since the last failure or hedge.
    answers: u32,
    /// Since when retries that need one token, and those that need two, have found them spent.
    dry_since: [Option<Instant>; 2],
    line: BTreeMap<Place, (Retry, Waker)>,
    /// The waiter whose timer is up to date, as the first in line.
    watcher: Option<Place>,
    pub(super) cool_until: Option<Instant>,
    /// Recent uses, halved at each sweep of the table.
    pub(super) uses: u32,
    /// The wakers to call once the table's lock is released.
    pub(super) wake: Vec<Waker>,
}

/// What happens to the bucket.
impl Bucket {
    pub(super) fn new(budget: Budget, now: Instant) -> Self {
        Self {
            budget,
            now,
            tokens: Tokens::new(budget),
            streak: None,
            recovered: None,
            probed: None,
            answers: RECOVERED,
            dry_since: [None; 2],
            line: BTreeMap::new(),
            watcher: None,
            cool_until: None,
            uses: 0,
            wake: Vec::new(),
        }
    }

    /// Lets time pass.
    pub(super) fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.now);
        self.now = self.now.max(now);
        self.tokens.refill(elapsed);
        self.cool_until.take_if(|until| *until <= now);
        let is_idle = self.is_idle();
        (self.streak).take_if(|streak| is_idle && after(streak.last, LONGEST_MEMORY) <= now);
        self.serve();
    }

    /// Gives a token to each waiter whose turn it is.
    pub(super) fn serve(&mut self) {
        while !self.line.is_empty()
            && let Some(sent) = self.tokens.release_proven(self.now)
        {
            self.streak
                .iter_mut()
                .for_each(|s| s.progress = Some(self.now));
            self.pass_on(sent);
        }
        while let Some(retry) = self.first()
            && self.make_way(&retry)
        {
            self.admit_first();
        }
        if self.line.is_empty() {
            // An emptied map keeps its last node.
            self.line.clear();
        }
        match self.line.first_key_value() {
            Some((first, (_, waker))) if self.watcher != Some(*first) => {
                self.watcher = Some(*first);
                self.wake.push(waker.clone());
            }
            None if self.tokens.compare_with_half().is_ge() => self.dry_since = [None; 2],
            _ => {}
        }
    }

    /// Answers a retry that holds `held` so far, and updates that.
    pub(super) fn ask(&mut self, retry: Retry, held: &mut Held, waker: &Waker) -> Admission {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let place = match *held {
            Held::Place(place) => place,
            _ => {
                if let Some(reason) = self.refusal(&retry) {
                    return Admission::Refused(reason);
                }
                let place = (retry.attempts, TICKETS.fetch_add(1, Ordering::Relaxed));
                self.line.insert(place, (retry, Waker::noop().clone()));
                self.serve();
                place
            }
        };
        let (reason, gives_up) = self.outlook(&retry);
        let Some((_, known)) = self.line.get_mut(&place) else {
            *held = Held::Token(place.1);
            return Admission::Granted;
        };
        if !known.will_wake(waker) {
            self.wake.push(std::mem::replace(known, waker.clone()));
        }
        *held = Held::Place(place);
        if gives_up.is_some_and(|at| at <= self.now) {
            self.give_back(std::mem::take(held));
            return Admission::Refused(reason);
        }
        Admission::Queued(reason, self.next_look(place, &retry, gives_up))
    }

    pub(super) fn take_for_hedge(&mut self) -> bool {
        let granted = self.tokens.has(1) && self.tokens.compare_with_half().is_gt();
        self.answers = 0;
        self.tokens.gain(-f64::from(u8::from(granted)));
        granted
    }

    pub(super) fn note_sent(&mut self, flight: Flight) {
        if self.tokens.note_sent(flight) {
            self.watcher = None;
        }
    }

    /// Takes back what an attempt held when it was dropped. One that was sent has spent its token.
    pub(super) fn give_back(&mut self, held: Held) {
        match held {
            Held::Nothing => {}
            Held::Place(place) if self.line.contains_key(&place) => {
                self.wake
                    .extend(self.line.remove(&place).map(|(_, waker)| waker));
            }
            Held::Place(_) | Held::Token(_) => self.tokens.settle(true),
            Held::Flight(flight) => _ = self.tokens.land(flight, false),
            Held::HedgeToken => self.tokens.gain(1.0),
        }
    }

    /// Counts an attempt that has ended. If it was a retry, that was its `flight`.
    pub(super) fn record(&mut self, ending: Ending, flight: Option<Flight>) {
        let now = self.now;
        let landed = flight.filter(|flight| self.tokens.land(*flight, ending.healthy));
        if let Some(number) = ending.failed {
            self.answers = 0;
            let starts_anew = number == 1 && self.is_idle();
            self.streak
                .take_if(|streak| starts_anew && streak.is_stale(now));
            let streak = self.streak.get_or_insert(Streak::new(number, now));
            streak.note_failure(number, &ending, now);
            let took = ending.began.map(|at| now.saturating_duration_since(at));
            self.tokens.note_failure_time(took.unwrap_or_default());
        } else if ending.healthy {
            self.tokens.gain(self.budget.per_answer);
            self.answers = self.answers.saturating_add(1);
            self.note_answer(ending.began.unwrap_or(now));
            landed.inspect(|(sent, _)| self.pass_on(*sent));
        }
    }

    fn note_answer(&mut self, began: Instant) {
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
            (self.streak, self.watcher) = (None, None);
        }
    }

    /// A retry that was `sent` then has worked. The next takes its place, and unless failures have
    /// overdrawn the bucket, more follow.
    fn pass_on(&mut self, sent: Instant) {
        let steps = self.now.saturating_duration_since(sent).as_nanos() / GROWTH_STEP.as_nanos();
        let growth = steps.min(MOST_GROWTH) * u128::from(self.tokens.may_have(0));
        for _ in 0..=growth {
            if self.first().is_some_and(|retry| !self.is_held_back(&retry)) {
                self.admit_first();
            }
        }
    }

    /// Whether the first in line may go now. If so, this provides its token.
    fn make_way(&mut self, retry: &Retry) -> bool {
        let (needs, is_held_back) = (self.needs(retry), self.is_held_back(retry));
        if !is_held_back && (self.tokens.has(needs) || self.is_exempt(retry)) {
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

    fn admit_first(&mut self) {
        self.wake
            .extend(self.line.pop_first().map(|(_, (_, waker))| waker));
        self.tokens.lend();
    }
}

/// What the bucket makes of a retry.
impl Bucket {
    /// Why this retry would be refused if it asked now, if it would.
    pub(super) fn refusal(&mut self, retry: &Retry) -> Option<StopReason> {
        let is_free = self.tokens.has(self.needs(retry)) || self.is_exempt(retry);
        let (reason, gives_up) = self.outlook(retry);
        let is_closed = self.is_closed(retry) && retry.saw_restart;
        if retry.waits == Waits::Forever || (is_free && !self.is_held_back(retry)) {
            None
        } else if gives_up.is_some_and(|at| at <= self.now) && (is_closed || !is_free) {
            Some(reason)
        } else {
            (self.line.len() >= self.budget.max_waiters).then_some(StopReason::TooManyWaiting)
        }
    }

    /// What `retry` is waiting for, and when it gives up if nothing changes.
    fn outlook(&mut self, retry: &Retry) -> (StopReason, Option<Instant>) {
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
        let result_due = self
            .tokens
            .next_proof()
            .unwrap_or(after(self.now, LAST_PROBE));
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
        let concerns_it = |s: &&Streak| s.is_outage() || s.began <= retry.failing_since;
        let for_answer = self.streak.as_ref().filter(concerns_it).map(|streak| {
            // Whatever this request saw, others may have seen the destination go away.
            let since = streak.unanswered_since;
            let away = streak
                .away_since
                .map(|at| after(at.max(since), retry.ride_out));
            let working = streak.progress.map(|at| after(at, patience));
            away.max(working).unwrap_or(since).max(after(since, limit))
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
    fn next_look(&self, place: Place, retry: &Retry, gives_up: Option<Instant>) -> Duration {
        let soon = after(self.now, self.patience(retry).max(REAL_OUTAGE));
        let saved = self.saved_until(retry).filter(|_| !self.is_closed(retry));
        let mut due = earlier(gives_up, saved.or(Some(soon)));
        if self.watcher == Some(place) {
            let needs = [1, self.needs(retry), self.probe_needs()].into_iter();
            let lacking = needs.filter(|needs| !self.tokens.has(*needs)).min();
            let refill = lacking.and_then(|needs| self.tokens.time_until(needs));
            let refill = refill.map(|time| after(self.now, time));
            let times = [refill, self.probe_time(retry), self.tokens.next_proof()];
            due = times.into_iter().fold(due, earlier);
        }
        due.unwrap_or(soon).saturating_duration_since(self.now)
    }

    fn is_held_back(&self, retry: &Retry) -> bool {
        self.is_closed(retry) || self.saved_until(retry).is_some()
    }

    fn is_closed(&self, retry: &Retry) -> bool {
        !retry.ride_out.is_zero() && self.streak.as_ref().is_some_and(Streak::is_closed)
    }

    /// A retry is saved for later only while its request has seen nobody get an answer.
    fn saved_until(&self, retry: &Retry) -> Option<Instant> {
        let is_unanswered = self.streak.as_ref()?.began <= retry.failing_since;
        retry
            .saved_until
            .filter(|until| is_unanswered && *until > self.now)
    }

    /// A later retry leaves a token for a first one.
    fn needs(&self, retry: &Retry) -> u32 {
        1 + u32::from(retry.attempts > 1 && !self.budget.tokens_is_set)
    }

    /// A request that is alone follows the user's own schedule, whatever the default bucket holds.
    fn is_exempt(&self, retry: &Retry) -> bool {
        let is_alone = |s: &Streak| s.is_of_one_request() && s.began <= retry.failing_since;
        let follows = retry.has_own_schedule && retry.attempts > 1 && !self.budget.tokens_is_set;
        follows && self.streak.as_ref().is_some_and(is_alone)
    }

    fn patience(&self, retry: &Retry) -> Duration {
        match self.budget.patience_is_set {
            true => self.budget.patience,
            false => self.budget.patience.min(retry.ride_out),
        }
    }

    fn is_idle(&self) -> bool {
        self.line.is_empty() && self.tokens.is_idle()
    }

    fn first(&self) -> Option<Retry> {
        self.line.first_key_value().map(|(_, (retry, _))| *retry)
    }

    /// Whether it holds nothing that a new bucket would not.
    pub(super) fn is_blank(&self) -> bool {
        let is_at_rest = self.tokens.missing() == 0 && self.tokens.is_idle();
        let is_at_rest = is_at_rest && (self.answers >= RECOVERED || self.budget.tokens_is_set);
        is_at_rest && self.streak.is_none() && self.line.is_empty() && self.cool_until.is_none()
    }

    /// How much would be lost with it. Buckets with waiters must be kept, and have no rank.
    pub(super) fn rank(&self) -> Option<(bool, u64)> {
        let weight = self.tokens.missing() + u64::from(self.uses);
        let is_dry =
            self.dry_since != [None; 2] || self.streak.as_ref().is_some_and(Streak::is_outage);
        self.line.is_empty().then_some((is_dry, weight))
    }
}
