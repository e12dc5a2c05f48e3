//! The moves that take the next attempt from its wait to the inner service.

use std::time::{Duration, Instant};

use super::hosts::Hint;
use super::message::{Hook, Sending, Step};
use super::state::{Machine, Next};
use crate::destination::{Admission, Destination};
use crate::report::{Role, StopReason};
use crate::time::{Random, SleepKind, after, earlier};

/// If an attempt waits longer than this after the hook has run, the hook runs once more, so that a
/// signature or a token from it is still fresh.
const EDIT_LASTS: Duration = Duration::from_secs(5);

const SHORTEST_HEDGE_PAUSE: Duration = Duration::from_millis(100);

impl Machine {
    pub(crate) fn poll(&mut self, now: Instant) -> Step {
        let (role, late) = (self.attempts.next_role(), self.allows(now).err());
        let locates = self.hook() == Hook::MayMove && self.hook_has_yet_to_run();
        let timed_out = self.cutoff().filter(|(_, due)| *due <= now);
        match (self.next, timed_out, late) {
            (Next::Stop(reason), ..) => return Step::Stop(reason),
            (_, Some((number, _)), _) => return Step::TimeOut(number),
            (Next::None, ..) => return Step::Sleep,
            (Next::Wait(due), ..) if due > now => return Step::Sleep,
            (Next::Decide, ..) => return Step::Decide,
            (Next::CallOff, ..) => {
                self.notes.iter_mut().for_each(|notes| notes.edited = None);
                self.next = match role {
                    Role::Hedge => self.next_hedge(now),
                    _ => Next::Decide,
                };
                return Step::CallOff;
            }
            (Next::Yield, ..) => {
                self.next = Next::Due;
                return Step::Yield;
            }
            (Next::Admit | Next::Claim, ..) if self.is_past_callers_limit(now) => {
                self.on_abort(now, StopReason::CallerDeadline)
            }
            (Next::Claim, ..) => {
                self.next = Next::Send;
                return Step::Claim(self.next_number(), role);
            }
            (Next::Queued(StopReason::Deadline), _, Some(late)) => self.on_abort(now, late),
            (Next::Queued(reason), _, Some(_)) => self.on_abort(now, reason),
            (next, _, Some(late)) if role != Role::First || next == Next::Send => {
                self.on_abort(now, late)
            }
            (Next::Wait(_) | Next::Due, ..) if locates => self.next = Next::Locate,
            (Next::Wait(_) | Next::Due, ..) => self.next = Next::Admit,
            (Next::Locate | Next::Edit, ..) => {
                return (self.previous()).map_or(Step::Sleep, |p| Step::Edit(*p));
            }
            (Next::Admit | Next::Queued(_), ..) => return Step::Admit(self.ask()),
            (Next::Send, ..) => return Step::Send,
        }
        self.poll(now)
    }

    /// When to poll again if nothing else happens, and what the time until then is for.
    pub(crate) fn wakeup(&self) -> Option<(Instant, SleepKind)> {
        let deadline = self.limit().map(|limit| after(self.began, limit.at));
        let queued_until = self.notes.as_ref().and_then(|notes| notes.queued_until);
        let (due, kind) = match self.next {
            Next::Wait(due) if self.attempts.running.is_empty() => (Some(due), SleepKind::Wait),
            Next::Wait(due) => (Some(due), SleepKind::Timeout),
            Next::Queued(_) => (earlier(queued_until, deadline), SleepKind::Wait),
            Next::Locate | Next::Edit | Next::Send => (deadline, SleepKind::Timeout),
            _ => (None, SleepKind::Timeout),
        };
        Some((earlier(due, self.cutoff().map(|(_, due)| due))?, kind))
    }

    /// Notes that the hook has run, and may have sent the request `to` another destination. Returns
    /// the wait that the destination's hint still calls for, if any.
    pub(crate) fn on_edited(
        &mut self,
        now: Instant,
        to: Option<Destination>,
        draw: &Random,
    ) -> Option<Duration> {
        let moved = to.is_some_and(|to| to != self.destination);
        self.destination = to.unwrap_or(self.destination);
        self.notes().edited = Some((now, self.hook_has_yet_to_run()));
        match (self.hint(), self.attempts.next_role()) {
            _ if self.next == Next::Edit && !moved => self.next = Next::Claim,
            (Some(Hint::Never(reason)), _) => self.on_abort(now, reason),
            (Some(_), Role::Hedge) => self.on_abort(now, StopReason::ServerRefused),
            (Some(Hint::NotBefore(until)), _) if until > now => return self.obey(now, until, draw),
            _ => self.next = Next::Admit,
        }
        None
    }

    pub(crate) fn on_admission(&mut self, now: Instant, admission: Admission, draw: &Random) {
        match (admission, self.attempts.next_role()) {
            (Admission::Granted, _) => {
                self.leave_queue(now);
                let edits = self.hook() != Hook::None
                    && (self.hook_has_yet_to_run() || self.edit_is_stale(now));
                self.next = if edits { Next::Edit } else { Next::Claim };
            }
            (Admission::Queued(reason, most), _) => {
                self.notes().queued_since.get_or_insert(now);
                self.notes().queued_until = Some(after(now, most));
                self.next = Next::Queued(reason);
            }
            (Admission::Refused(reason), _) => self.on_refused(now, reason),
            (_, Role::Hedge) => self.on_abort(now, StopReason::ServerRefused),
            (Admission::Cooling(until), role) => {
                self.leave_queue(now);
                match (self.obey(now, until, draw), role) {
                    // A first attempt that cannot wait is sent.
                    (None, Role::First) => self.next = Next::Claim,
                    (None, _) => self.notes().last_hint = Some(until - now),
                    _ => {}
                }
            }
        }
    }

    /// The attempt to send now that the inner service is ready, unless it is too late for that.
    pub(crate) fn sending(&self, now: Instant) -> Result<Sending, StopReason> {
        let attempt = self.attempts.next().at(self.endpoint());
        if attempt.role != Role::First {
            self.allows(now)?;
        } else if self.is_past_callers_limit(now) {
            return Err(StopReason::CallerDeadline);
        }
        let is_last = self.counted().saturating_add(1) >= self.policy.settings().max_attempts;
        Ok(Sending {
            attempt,
            cause: self.previous().map(|previous| previous.answer),
            elapsed: self.elapsed(now),
            is_final: is_last && attempt.role != Role::Hedge,
        })
    }

    /// Notes that the next attempt has been sent, and plans its hedge.
    pub(crate) fn on_sent(&mut self, now: Instant, hedge_after: Option<Duration>) {
        if self.attempts.is_full() {
            (self.attempts).shorten(&mut self.notes.get_or_insert_default().sums);
        }
        self.attempts.begin(self.destination, self.endpoint(), now);
        self.note_at(self.destination, |host| {
            host.tries = host.tries.saturating_add(1)
        });
        if let Some(notes) = &mut self.notes {
            notes
                .hosts
                .change(self.destination, |host| host.hint = None);
            notes.hedge_after = hedge_after.filter(|_| notes.endpoint.is_some());
            (notes.edited, notes.saved_until) = (None, None);
        }
        let due = hedge_after.map(|delay| after(now, delay));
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

    /// A hedge to another endpoint may be the only way out of a hang, so it does not give up at the
    /// first refusal.
    fn next_hedge(&self, now: Instant) -> Next {
        let delay = self.notes.as_ref().and_then(|notes| notes.hedge_after);
        let due = delay.map(|delay| after(now, delay.max(SHORTEST_HEDGE_PAUSE)));
        let is_open = self.attempts.veto.is_none() && !self.has_final_answer();
        (due.filter(|due| is_open && self.allows(*due).is_ok())).map_or(Next::None, Next::Wait)
    }

    /// The destination's budget has refused the next attempt. A retry may still go to another endpoint.
    pub(crate) fn on_refused(&mut self, now: Instant, reason: StopReason) {
        self.on_abort(now, reason);
        if self.endpoint().is_some() && self.attempts.next_role() == Role::Retry {
            self.bar(self.destination, reason);
            self.next = Next::CallOff;
        }
    }

    fn hook_has_yet_to_run(&self) -> bool {
        self.attempts.count() > 0 && self.notes.as_ref().is_none_or(|n| n.edited.is_none())
    }

    fn edit_is_stale(&self, now: Instant) -> bool {
        let edited = self.notes.as_ref().and_then(|notes| notes.edited);
        edited.is_some_and(|(at, may_rerun)| may_rerun && now > after(at, EDIT_LASTS))
    }

    /// Waits `until` then, as a server has asked, or gives up if that does not fit the deadline.
    fn obey(&mut self, now: Instant, until: Instant, draw: &Random) -> Option<Duration> {
        let (hint, elapsed) = (until.saturating_duration_since(now), self.elapsed(now));
        let wait = (self.policy.settings()).hinted(hint, elapsed, self.limit(), draw());
        self.wait(now, wait)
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
        wait.ok().inspect(|wait| self.add_wait(*wait))
    }

    fn leave_queue(&mut self, now: Instant) {
        if let Some(since) = self.notes.as_mut().and_then(|n| n.queued_since.take()) {
            self.add_wait(now.saturating_duration_since(since));
        }
    }

    fn add_wait(&mut self, wait: Duration) {
        let total = match self.attempts.history.last_mut() {
            Some(last) => last.wait.get_or_insert_default(),
            None => &mut self.notes.get_or_insert_default().sums.cooldown,
        };
        *total = total.saturating_add(wait);
    }
}
