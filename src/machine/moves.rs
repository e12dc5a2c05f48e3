//! The moves that take the next attempt from its wait to the inner service.

use std::time::{Duration, Instant};

use super::message::{Action, Sending};
use super::state::{Machine, Next};
use crate::destination::Admission;
use crate::report::{Role, StopReason};
use crate::time::{SleepKind, after, earlier};

/// A request that waits looks this often for an endpoint or an address that is new or has come back, or
/// for a token for its hedge.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

impl Machine {
    pub(crate) fn poll(&mut self, now: Instant) -> Action {
        let (role, late) = (self.attempts.next_role(), self.allows(now).err());
        let timed_out = self.cutoff().filter(|(_, due)| *due <= now);
        match (self.next, timed_out, late) {
            (Next::Stop(reason), ..) => return Action::Stop(reason),
            (_, Some((number, _)), _) => return Action::TimeOut(number),
            (Next::None, ..) => return Action::Sleep,
            (Next::Wait(due), ..) if due > now => return Action::Sleep,
            (Next::Decide, ..) => return Action::Decide,
            (Next::CallOff, ..) => {
                self.next = if role == Role::Hedge {
                    self.next_hedge(now)
                } else {
                    Next::Decide
                };
                return Action::CallOff;
            }
            (Next::Yield, ..) => {
                self.next = Next::Admit;
                return Action::Yield;
            }
            (Next::Admit | Next::Claim, ..) if self.is_past_callers_limit(now) => {
                self.on_abort(now, StopReason::CallerDeadline)
            }
            (Next::Claim, ..) => {
                self.next = Next::Send;
                return Action::Claim(self.next_number(), role);
            }
            (Next::Queued { reason, .. }, _, Some(late)) if role != Role::First => self.on_abort(
                now,
                if reason == StopReason::Deadline {
                    late
                } else {
                    reason
                },
            ),
            (next, _, Some(late)) if role != Role::First || next == Next::Send => {
                self.on_abort(now, late)
            }
            (Next::Wait(_), ..) => self.next = Next::Admit,
            (Next::Edit, ..) => match self.previous() {
                Some(previous) => return Action::Edit(*previous),
                None => self.next = Next::Claim,
            },
            (Next::Admit | Next::Queued { .. }, ..) => return Action::Admit,
            (Next::Send, ..) => return Action::Send,
        }
        self.poll(now)
    }

    /// When to poll again if nothing else happens, and what the time until then is for.
    pub(crate) fn wakeup(&self) -> Option<(Instant, SleepKind)> {
        let deadline = self.limit().map(|limit| after(self.began, limit.at));
        let (due, kind) = match self.next {
            Next::Wait(due) if self.attempts.next_role() != Role::Hedge => {
                (Some(due), SleepKind::Wait)
            }
            Next::Wait(due) => (Some(due), SleepKind::Timeout),
            Next::Queued { until, .. } => (earlier(Some(until), deadline), SleepKind::Wait),
            Next::Edit | Next::Send => (deadline, SleepKind::Timeout),
            _ => (None, SleepKind::Timeout),
        };
        Some((earlier(due, self.cutoff().map(|(_, due)| due))?, kind))
    }

    /// The answer that the next attempt's endpoint has given already, so that its destination need not be asked.
    pub(crate) fn hindrance(&self, now: Instant) -> Option<Admission> {
        let free_at = self
            .not_before(self.place)
            .max(self.cool_until)
            .filter(|at| *at > now);
        match (self.bar(self.place), free_at) {
            (Some(reason), _) => Some(Admission::Refused(reason)),
            (_, Some(at))
                if self.attempts.next_role() == Role::Hedge || self.allows(at).is_err() =>
            {
                Some(Admission::Refused(StopReason::HintTooLong))
            }
            (_, at) => at.map(|at| Admission::Queued(StopReason::RateLimited, at)),
        }
    }

    /// Returns whether the attempt now waits in line.
    pub(crate) fn on_admission(&mut self, now: Instant, admission: Admission) -> bool {
        let is_first = self.attempts.next_role() == Role::First;
        let latest = self
            .limit()
            .filter(|_| is_first)
            .map(|limit| after(self.began, limit.latest()));
        match admission {
            Admission::Queued(reason, until) if latest.is_none_or(|latest| now < latest) => {
                let since = if let Next::Queued { since, .. } = self.next {
                    since
                } else {
                    now
                };
                let look =
                    (self.may_move || self.place.index.is_some()).then(|| after(now, LOOK_AGAIN));
                let until = [look, latest]
                    .into_iter()
                    .flatten()
                    .fold(until, Instant::min);
                self.next = Next::Queued {
                    reason,
                    since,
                    until,
                };
            }
            Admission::Refused(reason) if !is_first => self.on_refused(now, reason),
            // A first attempt that cannot wait is sent.
            _ => {
                self.leave_queue(now);
                self.next = Next::Edit;
            }
        }
        matches!(self.next, Next::Queued { .. })
    }

    /// Notes that the hook has run. What it has done may have ruled out the attempt's endpoint.
    pub(crate) fn on_edited(&mut self, now: Instant) {
        match self.bar(self.place) {
            Some(reason) => self.on_refused(now, reason),
            None => self.next = Next::Claim,
        }
    }

    /// The attempt to send now that the inner service is ready, unless it is too late for that.
    pub(crate) fn sending(&self, now: Instant) -> Result<Sending, StopReason> {
        let attempt = self.attempts.next(self.place);
        if attempt.role != Role::First {
            self.allows(now)?;
        } else if self.is_past_callers_limit(now) {
            return Err(StopReason::CallerDeadline);
        }
        Ok(Sending {
            attempt,
            cause: self.previous().map(|previous| previous.answer),
            elapsed: self.elapsed(now),
            is_final: self.attempts_left() <= 1 && attempt.role != Role::Hedge,
        })
    }

    /// Notes that the next attempt has been sent, and plans its hedge.
    pub(crate) fn on_sent(&mut self, now: Instant, hedge_after: Option<Duration>) {
        self.attempts.begin(self.place, now);
        let due = hedge_after.map(|delay| after(now, delay));
        self.saved_until = None;
        self.next = (due.filter(|due| self.allows(*due).is_ok())).map_or(Next::None, Next::Wait);
    }

    /// The same for a first attempt that went out when the request began. It is `timed` unless that
    /// moment is only a guess.
    pub(crate) fn on_first_sent(&mut self, timed: bool, hedge_after: Option<Duration>) {
        self.attempts.first_untimed = !timed;
        self.on_sent(self.began, hedge_after);
    }

    /// Gives up the next attempt. That ends the request, unless it is only a hedge.
    pub(crate) fn on_abort(&mut self, now: Instant, reason: StopReason) {
        self.leave_queue(now);
        self.next = match self.attempts.next_role() {
            Role::Hedge => Next::CallOff,
            _ => Next::Stop(reason),
        };
    }

    /// Whether a pause would call off the next attempt. A first attempt is called off only if it waits.
    pub(crate) fn is_pausable(&self) -> bool {
        match self.next {
            Next::None | Next::CallOff | Next::Decide | Next::Stop(_) => false,
            Next::Queued { .. } => true,
            _ => self.attempts.next_role() != Role::First,
        }
    }

    pub(crate) fn on_paused(&mut self, now: Instant) {
        if let (Next::Wait(due), false) = (self.next, self.attempts.next_role() == Role::Hedge) {
            self.attempts
                .shorten_wait(due.saturating_duration_since(now));
        }
        self.attempts.veto.get_or_insert(StopReason::Paused);
        self.on_abort(now, StopReason::Paused);
    }

    /// A hedge to another endpoint may be the only way out of a hang, so it does not give up at the
    /// first refusal.
    fn next_hedge(&self, now: Instant) -> Next {
        let is_hedged = self.place.index.is_some() && self.policy.settings().hedge.is_some();
        let is_open = self.attempts.veto.is_none() && !self.has_final_answer();
        let due = after(now, LOOK_AGAIN);
        if is_hedged && is_open && self.allows(due).is_ok() {
            Next::Wait(due)
        } else {
            Next::None
        }
    }

    /// The next attempt's destination has refused it. A retry may still go to another.
    pub(super) fn on_refused(&mut self, now: Instant, reason: StopReason) {
        self.on_abort(now, reason);
        if self.place.index.is_some() && self.next != Next::CallOff {
            self.rule_out(self.place.service, reason);
            self.next = Next::CallOff;
        }
    }

    /// Begins a wait, or gives up for the reason that there is none.
    pub(super) fn wait(
        &mut self,
        now: Instant,
        wait: Result<Duration, StopReason>,
    ) -> Option<Duration> {
        match wait {
            Ok(Duration::ZERO) => self.next = Next::Yield,
            Ok(wait) => self.next = Next::Wait(after(now, wait)),
            Err(reason) => self.on_abort(now, reason),
        }
        wait.ok().inspect(|wait| self.attempts.add_wait(*wait))
    }

    fn leave_queue(&mut self, now: Instant) {
        if let Next::Queued { since, .. } = self.next {
            self.attempts.add_wait(now.saturating_duration_since(since));
        }
    }
}
