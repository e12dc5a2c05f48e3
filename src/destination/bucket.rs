//! The line of retries that wait for one destination, and what each event does to it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::health::Health;
use super::message::{Admission, Ending, Retry, Waits};
use super::streak::{LONGEST_MEMORY, Streak};
use super::tokens::Flight;
use crate::policy::Budget;
use crate::report::StopReason;
use crate::time::after;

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
    health: Health,
    /// The healthy answers since the last failure or hedge.
    answers: u32,
    line: BTreeMap<Place, (Retry, Waker)>,
    /// The waiter whose timer is up to date, as the first in line.
    watcher: Option<Place>,
    pub(super) cool_until: Option<Instant>,
    /// Recent uses, halved at each sweep of the table.
    pub(super) uses: u32,
    /// The room for answers that it has left in the table's tally.
    pub(super) tallied: u8,
    /// The wakers to call once the table's lock is released.
    pub(super) wake: Vec<Waker>,
}

impl Bucket {
    pub(super) fn new(budget: Budget, now: Instant) -> Self {
        Self {
            health: Health::new(budget, now),
            answers: RECOVERED,
            line: BTreeMap::new(),
            watcher: None,
            cool_until: None,
            uses: 0,
            tallied: 0,
            wake: Vec::new(),
        }
    }

    /// Lets time pass.
    pub(super) fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.health.now);
        self.health.now = self.health.now.max(now);
        self.health.tokens.refill(elapsed);
        self.cool_until.take_if(|until| *until <= now);
        let is_idle = self.is_idle();
        (self.health.streak).take_if(|streak| is_idle && after(streak.last, LONGEST_MEMORY) <= now);
        self.serve();
    }

    /// Gives a token to each waiter whose turn it is.
    pub(super) fn serve(&mut self) {
        while !self.line.is_empty()
            && let Some(sent) = self.health.tokens.release_proven(self.health.now)
        {
            self.health
                .streak
                .iter_mut()
                .for_each(|s| s.progress = Some(self.health.now));
            self.pass_on(sent);
        }
        while let Some(retry) = self.first()
            && self.health.make_way(&retry)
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
            None if self.health.tokens.compare_with_half().is_ge() => {
                self.health.dry_since = [None; 2]
            }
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
        let (reason, gives_up) = self.health.outlook(&retry);
        let Some((_, known)) = self.line.get_mut(&place) else {
            *held = Held::Token(place.1);
            return Admission::Granted;
        };
        if !known.will_wake(waker) {
            self.wake.push(std::mem::replace(known, waker.clone()));
        }
        *held = Held::Place(place);
        if gives_up.is_some_and(|at| at <= self.health.now) {
            self.give_back(std::mem::take(held));
            return Admission::Refused(reason);
        }
        Admission::Queued(
            reason,
            self.health
                .next_look(self.watcher == Some(place), &retry, gives_up),
        )
    }

    pub(super) fn take_for_hedge(&mut self) -> bool {
        let granted = self.health.tokens.has(1) && self.health.tokens.compare_with_half().is_gt();
        self.answers = 0;
        self.health.tokens.gain(-f64::from(u8::from(granted)));
        granted
    }

    pub(super) fn note_sent(&mut self, flight: Flight) {
        if self.health.tokens.note_sent(flight) {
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
            Held::Place(_) | Held::Token(_) => self.health.tokens.settle(true),
            Held::Flight(flight) => _ = self.health.tokens.land(flight, false),
            Held::HedgeToken => self.health.tokens.gain(1.0),
        }
    }

    /// Counts an attempt that has ended. If it was a retry, that was its `flight`.
    pub(super) fn record(&mut self, ending: Ending, flight: Option<Flight>) {
        let now = self.health.now;
        let landed = flight.filter(|flight| self.health.tokens.land(*flight, ending.healthy));
        if let Some(number) = ending.failed {
            self.answers = 0;
            let starts_anew = number == 1 && self.is_idle();
            self.health
                .streak
                .take_if(|streak| starts_anew && streak.is_stale(now));
            let streak = self.health.streak.get_or_insert(Streak::new(number, now));
            streak.note_failure(number, &ending, now);
            let took = ending.began.map(|at| now.saturating_duration_since(at));
            self.health
                .tokens
                .note_failure_time(took.unwrap_or_default());
        } else if ending.healthy {
            let gain = self.health.budget.per_answer + f64::from(ending.repays);
            self.health.tokens.gain(gain);
            self.answers = self.answers.saturating_add(1);
            self.watcher.take_if(|_| self.health.streak.is_some());
            self.health.note_answer(ending.began.unwrap_or(now));
            landed.inspect(|(sent, _)| self.pass_on(*sent));
        }
    }

    /// How many answers could come without changing anything but the tokens.
    pub(super) fn room_for_answers(&self) -> u8 {
        let health = &self.health;
        // While time adds tokens too, it matters when each answer comes.
        let is_full = health.tokens.missing() == 0 && health.dry_since == [None; 2];
        let is_quiet = is_full && self.line.is_empty() && health.streak.is_none();
        let until_recovered = RECOVERED.saturating_sub(self.answers).saturating_sub(1);
        u8::try_from(until_recovered * u32::from(is_quiet)).unwrap_or(0)
    }

    /// Counts answers that came while it had room for them.
    pub(super) fn note_answers(&mut self, count: u8) {
        (self.health.tokens).gain(self.health.budget.per_answer * f64::from(count));
        self.answers += u32::from(count);
        self.uses = self.uses.saturating_add(count.into());
    }

    /// A retry that was `sent` then has worked. The next takes its place, and unless failures have
    /// overdrawn the bucket, more follow.
    fn pass_on(&mut self, sent: Instant) {
        let steps =
            self.health.now.saturating_duration_since(sent).as_nanos() / GROWTH_STEP.as_nanos();
        let growth = steps.min(MOST_GROWTH) * u128::from(self.health.tokens.may_have(0));
        for _ in 0..=growth {
            if self
                .first()
                .is_some_and(|retry| !self.health.is_held_back(&retry))
            {
                self.admit_first();
            }
        }
    }

    fn admit_first(&mut self) {
        self.wake
            .extend(self.line.pop_first().map(|(_, (_, waker))| waker));
        self.health.tokens.lend();
        self.health.lent = self.health.now;
    }

    /// Why this retry would be refused if it asked now, if it would.
    pub(super) fn refusal(&mut self, retry: &Retry) -> Option<StopReason> {
        let is_free = self.health.can_pay(retry);
        let (reason, gives_up) = self.health.outlook(retry);
        let is_closed = self.health.is_closed(retry) && retry.saw_restart;
        if retry.waits == Waits::Forever || (is_free && !self.health.is_held_back(retry)) {
            None
        } else if gives_up.is_some_and(|at| at <= self.health.now) && (is_closed || !is_free) {
            Some(reason)
        } else {
            (self.line.len() >= self.health.budget.max_waiters)
                .then_some(StopReason::TooManyWaiting)
        }
    }

    fn is_idle(&self) -> bool {
        self.line.is_empty() && self.health.tokens.is_idle()
    }

    fn first(&self) -> Option<Retry> {
        self.line.first_key_value().map(|(_, (retry, _))| *retry)
    }

    /// Whether it holds nothing that a new bucket would not.
    pub(super) fn is_blank(&self) -> bool {
        let health = &self.health;
        let may_forget_gains = self.answers >= RECOVERED || health.budget.tokens_is_set;
        let is_at_rest = self.is_idle() && health.tokens.missing() == 0 && may_forget_gains;
        is_at_rest && health.streak.is_none() && self.cool_until.is_none()
    }

    /// How much would be lost with it. Buckets with waiters must be kept, and have no rank.
    pub(super) fn rank(&self) -> Option<(bool, u64)> {
        let weight = self.health.tokens.missing() + u64::from(self.uses);
        let is_dry = self.health.dry_since != [None; 2]
            || self.health.streak.as_ref().is_some_and(Streak::is_outage);
        self.line.is_empty().then_some((is_dry, weight))
    }
}
