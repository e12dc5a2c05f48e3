//! One destination, and what each attempt that is sent or ends changes in it.

use std::time::{Duration, Instant};

use super::health::{FAILURES, Health, MEMORY, Run};
use super::line::{Line, Ticket, needs_token, next_number};
use super::message::{Ending, Label, Sign, Summary};
use super::outage::Outage;
use super::pace::Pace;
use super::tokens::{Flight, Tokens};
use crate::policy::Budget;
use crate::time::after;

/// A pace that has held nobody back for this long is forgotten. Limits are often set for a minute.
const PACE_MEMORY: Duration = Duration::from_secs(120);
/// Failures that last for less than this are a moment of an overload, and not an outage.
pub(super) const SHORTEST_OUTAGE: Duration = Duration::from_secs(1);
/// The backlog of an outage may wait for tokens this many times as long as the outage lasted, up to
/// the default `ride_out`. A server with a quarter to spare needs that long to work it off.
const BACKLOG_TIME: u32 = 4;
const LONGEST_BACKLOG: Duration = Duration::from_secs(15);
/// The tokens that a later retry needs: its own, and one that it leaves for another request's first.
pub(super) const LATER_RETRY: u32 = 2;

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
    pub now: Instant,
    /// It is given one with its first failure.
    pub label: Option<Label>,
    pub health: Health,
    pub outage: Option<Outage>,
    /// The run that an attempt ended by outliving the failures. It goes on if that attempt fails after all.
    doubted: Option<Run>,
    pub tokens: Tokens,
    pub line: Line,
    /// It has one after a rate limit. The flag says that more than one request has met that limit.
    pub pace: Option<(Pace, bool)>,
    /// Whether a failure of the present run looked like a restart.
    pub is_restarting: bool,
    /// Since when retries have found the bucket empty, and until when a backlog waits all the same.
    pub dry_since: Option<Instant>,
    pub patient_until: Option<Instant>,
    /// When the latest attempt that has really been answered was sent.
    pub heard: Option<Instant>,
    /// When a retry last had its turn, and when an attempt last failed.
    pub served: Instant,
    pub failed: Instant,
    /// The latest change of its endpoints or addresses, and whether a probe has yet to try them.
    pub change: (u64, bool),
}

impl Destination {
    pub(super) fn new(budget: Budget, now: Instant) -> Self {
        Self {
            now,
            health: Health::default(),
            doubted: None,
            label: None,
            outage: None,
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
            let ended = self.note_answer(sent);
            self.doubted = self.doubted.take().or(ended);
        }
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
                    self.tokens.earn(1);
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
        self.follow_outage(ending.sign, sent);
    }

    /// An outage begins once failures have lasted, and only a real answer to a newer attempt ends it.
    fn follow_outage(&mut self, sign: Sign, sent: Instant) {
        match (sign, &mut self.outage, &self.health.run) {
            (Sign::Failed { .. }, Some(outage), _) => outage.note_failure(self.now),
            (Sign::Failed { .. }, None, Some(run)) => {
                let has_lasted = run.failures >= FAILURES && run.length() >= SHORTEST_OUTAGE;
                let is_general = self.is_restarting || !run.is_of_one_request();
                self.outage = (has_lasted && is_general).then(|| Outage::new(run.since, self.now));
            }
            (Sign::Overtaken | Sign::Nothing, ..) => {}
            _ => _ = self.outage.take_if(|outage| sent >= outage.since),
        }
    }

    pub(super) fn summary(&self) -> Option<Summary> {
        let run = self.health.run.as_ref();
        let dry_since = self
            .dry_since
            .filter(|_| !self.tokens.has(1) || !self.line.is_empty());
        Some(Summary {
            label: self.label.clone()?,
            down_since: self.outage.as_ref().map(|outage| outage.since),
            failing_since: run.map(|run| run.since).or(dry_since),
            pace: self.pace.as_ref().map(|(pace, _)| (pace.since, pace.rate)),
            tokens: self.tokens.free(),
            waiters: self.line.len(),
        })
    }

    /// Gives the run of failures that the answer ends, if it ends one.
    fn note_answer(&mut self, sent: Instant) -> Option<Run> {
        let run = self.health.note_answer(sent, self.is_restarting)?;
        // Every attempt that began in this time has failed, however slow the answers are.
        let lasted = sent.saturating_duration_since(run.began);
        if lasted >= SHORTEST_OUTAGE && (self.is_restarting || run.requests > 1) {
            if run.requests > 1 {
                // A short outage that the backlog itself causes must not end its wait sooner.
                let wait = lasted.saturating_mul(BACKLOG_TIME).min(LONGEST_BACKLOG);
                self.patient_until = self.patient_until.max(Some(after(self.now, wait)));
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
            || (self.outage.as_ref()).is_some_and(|outage| outage.is_current(self.now))
    }

    /// Whether it holds nothing that a new one would not.
    pub(super) fn is_blank(&self) -> bool {
        let is_at_rest =
            !self.is_watching() && self.tokens.is_idle() && self.tokens.fullness() >= 1.0;
        is_at_rest && self.outage.is_none() && after(self.failed, MEMORY) <= self.now
    }

    /// How much would be lost with it. One that attempts are waiting for must be kept, and has no worth to compare.
    pub(super) fn worth(&self) -> Option<(bool, Instant)> {
        let is_in_trouble = self.dry_since.is_some()
            || self.health.is_suspect()
            || self.pace.is_some()
            || self.outage.is_some();
        (self.line.is_empty() && self.tokens.is_idle()).then_some((
            is_in_trouble,
            self.heard.unwrap_or(self.failed).max(self.failed),
        ))
    }
}
