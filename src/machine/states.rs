//! The states of a request's next attempt, and the moves between them. `docs/design.md` draws them.

use std::time::{Duration, Instant};

use super::attempts::Attempts;
use super::hosts::{Hint, Host, Hosts};
use super::message::{Classified, Facts, Hook, Place, Sending, Shortfall, Step};
use crate::destination::{Admission, Ask, Destination, Ending, Retry, Waits};
use crate::policy::{Limit, Policy, Progress};
use crate::report::{Answer, Attempt, ErrorKind, Report, Role, StopReason, Sums, Verdict};
use crate::time::{Random, SleepKind, after, earlier};

/// If an attempt waits longer than this after the hook has run, the hook runs once more, so that a
/// signature or a token from it is still fresh.
const EDIT_LASTS: Duration = Duration::from_secs(5);

const SHORTEST_HEDGE_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Machine {
    policy: Policy,
    began: Instant,
    /// Where the next attempt goes.
    destination: Destination,
    attempts: Attempts,
    next: Next,
    /// Boxed, because most requests need none of it and may back off for long.
    notes: Option<Box<Notes>>,
}

/// How far the next attempt has come. It is a hedge if others are running, and else a retry or,
/// after a cooldown, the first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    /// None is planned while the running attempts last.
    None,
    /// What was secured for it must be given back.
    CallOff,
    /// The round has failed, and the policy has yet to say whether there is a retry.
    Decide,
    /// It waits until then: for its delay as a hedge, or for a backoff, a hint or a cooldown.
    Wait(Instant),
    /// It waits for no time, but lets other tasks run.
    Yield,
    /// Its wait is over.
    Due,
    /// The hook is running, to say where it goes.
    Locate,
    Admit,
    /// It waits in its destination's line. If time runs out there, this is the reason.
    Queued(StopReason),
    /// It has been admitted, and the hook is running.
    Edit,
    Claim,
    /// It waits for the inner service to be ready.
    Send,
    Stop(StopReason),
}

#[derive(Default)]
struct Notes {
    /// The request's deadline, if that is not its policy's.
    deadline: Option<Duration>,
    until: Option<Instant>,
    hook: Hook,
    hosts: Hosts,
    last_hint: Option<Duration>,
    /// If the route has endpoints: the next attempt's, and whether that may do without a backoff.
    endpoint: Option<usize>,
    is_promising: bool,
    /// If the route has endpoints, a hedge that is refused asks again after this long.
    hedge_after: Option<Duration>,
    /// How many attempts no longer count against the policy, because the body has made progress.
    forgiven: u32,
    sums: Sums,
    /// Since when the next attempt has waited for a token, and when it asks again at the latest.
    queued_since: Option<Instant>,
    queued_until: Option<Instant>,
    /// If nobody gets an answer, the next attempt waits until then.
    saved_until: Option<Instant>,
    /// When the hook ran for the next attempt, and whether it may run once more.
    edited: Option<(Instant, bool)>,
}

impl Machine {
    /// A request that `began` then, and has made no attempt.
    pub(crate) fn new(policy: Policy, to: Destination, facts: &Facts, began: Instant) -> Self {
        let (deadline, hook, endpoint) = (facts.deadline, facts.hook, facts.endpoint);
        let is_unusual = deadline != policy.settings().deadline
            || hook != Hook::None
            || endpoint.is_some()
            || facts.until.is_some();
        Self {
            notes: is_unusual.then(|| {
                Box::new(Notes {
                    deadline,
                    until: facts.until,
                    hook,
                    endpoint,
                    ..Notes::default()
                })
            }),
            policy,
            began,
            destination: to,
            attempts: Attempts::default(),
            next: Next::Admit,
        }
    }

    /// Takes over the attempts in the `report` of a response that has been handed over.
    pub(crate) fn continue_from(&mut self, report: &Report) {
        self.attempts = Attempts::of(report);
        (self.notes().sums, self.next) = (report.sums, Next::Stop(StopReason::Succeeded));
    }

    /// Goes on with a request whose body has fallen short. Time did not run while the body was
    /// `held` by its reader, and if it made `progress`, the limits start anew. If the attempt counts
    /// as failed, this returns its number and result, which must be given to `on_result`.
    pub(crate) fn on_shortfall(
        &mut self,
        now: Instant,
        shortfall: Shortfall,
        (held, progress): (Duration, bool),
    ) -> Option<(u32, Classified)> {
        self.began = after(self.began, held).min(now);
        if progress {
            (self.began, self.notes().forgiven) = (now, self.attempts.count().saturating_sub(1));
            self.notes().hosts.renew();
        }
        (self.attempts.veto, self.next) = (None, Next::Yield);
        let result = match shortfall {
            Shortfall::Part => return None,
            Shortfall::Broke(result) => {
                self.notes().hosts.home = Some(self.destination);
                result
            }
            Shortfall::Unusable(reason) => {
                self.bar(self.destination, reason);
                Classified::answered(Verdict::Transient, self.attempts.best()?.answer)
            }
        };
        self.note_at(self.destination, |host| host.tries = host.tries.max(1));
        Some((self.attempts.reopen(self.destination, now), result))
    }

    /// Notes that attempt `number` is about to be cut off as stalled. A resume's stall does not use up
    /// the deadline, which by default is no longer than the stall.
    pub(crate) fn on_stalled(&mut self, now: Instant, number: u32) {
        if let (true, Some(began)) = (self.attempts.resuming, self.attempts.began(number)) {
            self.began = after(self.began, now.saturating_duration_since(began)).min(now);
        }
    }

    /// Notes a poll by a body's reader. If that comes after a wait has ended, the delay is the reader's.
    pub(crate) fn on_read(&mut self, now: Instant) {
        if let Some((due, SleepKind::Wait)) = self.wakeup() {
            self.began = after(self.began, now.saturating_duration_since(due)).min(now);
        }
    }

    /// How many resumes have failed between the last progress and the latest attempt.
    pub(crate) fn failed_resumes(&self) -> u32 {
        self.counted().saturating_sub(2)
    }

    /// Counts a resume that has worked.
    pub(crate) fn on_resumed(&mut self) {
        let sums = &mut self.notes().sums;
        sums.resumes = sums.resumes.saturating_add(1);
    }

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

    /// Takes in the result of attempt `number`. Returns whether it replaces the result that is kept
    /// for the caller, and what its destination should be told.
    pub(crate) fn on_result(
        &mut self,
        now: Instant,
        number: u32,
        mut result: Classified,
        facts: &Facts,
    ) -> (bool, Ending) {
        let (from, _) = self.origin_of(number);
        if let (Some(verdict), Some(_)) = (result.elsewhere, self.endpoint()) {
            result.verdict = verdict;
            self.bar(from, StopReason::Permanent);
        }
        let settings = self.policy.settings();
        let out_of_time = (settings.total_timeout).is_some_and(|total| self.elapsed(now) >= total);
        // That says nothing of the destination.
        let by_caller = result.cut_off && self.until().is_some_and(|until| until <= now);
        let veto = match result.cut_off {
            _ if result.verdict == Verdict::Success => None,
            _ if result.inner_decided && settings.inner_layer_decides => {
                Some(StopReason::InnerLayer)
            }
            _ if facts.cannot_resend == Some(StopReason::BodyFailed) => facts.cannot_resend,
            true if by_caller => Some(StopReason::CallerDeadline),
            true if out_of_time && !self.is_barred() => Some(StopReason::TotalTimeout),
            // Another attempt would make the inner layer start its retries over.
            true => (result.inner_is_retrying && settings.inner_layer_decides)
                .then_some(StopReason::InnerLayer),
            false => None,
        };
        if veto == Some(StopReason::BodyFailed) {
            result.verdict = Verdict::Permanent;
            if let Answer::Error(kind) = &mut result.answer {
                *kind = ErrorKind::Request;
            }
        }
        // No request could sit out a hint beyond the policy's deadline, and it would hide shorter ones.
        let fits = (settings.limit(settings.deadline)).is_none_or(|limit| result.hint < limit.at);
        let hint = (!result.hint.is_zero()).then(|| after(now, result.hint));
        let counted = match self.endpoint() {
            Some(_) => self.host(from).tries,
            None => number.saturating_sub(self.forgiven()),
        };
        let ending = Ending {
            healthy: result.healthy,
            repays: 0,
            failed: (result.verdict.is_transient() && !by_caller).then_some(counted.max(1)),
            saw_restart: settings.saw_restart(result.answer),
            began: self.attempts.began(number),
            hint: result.hint,
            cools: hint.is_some() && settings.cooldown && fits,
        };
        if let Some(until) = hint {
            (self.notes().hosts).change(from, |host| host.add_hint(Hint::NotBefore(until)));
            self.notes().last_hint = Some(result.hint);
        }
        if result.refused {
            self.bar(from, StopReason::ServerRefused);
        }
        self.note_at(from, |host| {
            host.failing_since = host.failing_since.or(Some(now))
        });
        self.attempts.end(number, Some(&result), now);
        self.attempts.veto = self.attempts.veto.or(veto);
        let keep = self.attempts.offer(number, &result);
        let verdict = self.attempts.best().and_then(|best| best.verdict);
        let is_worth_hedging = verdict.is_some_and(Verdict::is_transient)
            && self.attempts.veto.is_none()
            && (self.hint().is_none() || self.endpoint().is_some());
        if verdict == Some(Verdict::Success) {
            self.destination = from;
            let endpoint = self.attempts.get(number).and_then(Attempt::endpoint_index);
            self.notes
                .iter_mut()
                .for_each(|notes| notes.endpoint = endpoint);
            self.next = Next::Stop(StopReason::Succeeded);
        } else if self.attempts.running.is_empty() || !is_worth_hedging {
            self.next = Next::CallOff;
        }
        (keep, ending)
    }

    /// Asks the policy what follows a round that failed. Returns the backoff, if one has begun.
    /// `refusal` says whether the destination would refuse a retry now.
    pub(crate) fn decide(
        &mut self,
        now: Instant,
        facts: &Facts,
        refusal: impl FnOnce(Retry) -> Option<StopReason>,
        draw: &Random,
    ) -> Option<Duration> {
        // What binds only this destination must wait until the hook has said where the retry goes.
        let stays = self.hook() != Hook::MayMove;
        let (count, settings) = (self.counted(), self.policy.settings());
        let (hint, refused) = match self
            .hint()
            .filter(|_| stays || count >= settings.max_attempts)
        {
            Some(Hint::NotBefore(until)) => (until.saturating_duration_since(now), None),
            Some(Hint::Never(reason)) => (Duration::ZERO, Some(reason)),
            None => (Duration::ZERO, None),
        };
        let progress = Progress {
            attempts: count,
            step: match (self.tries(), &self.notes) {
                (0, Some(notes)) if notes.is_promising => 0,
                (tries, _) => tries.max(1),
            },
            verdict: self.attempts.best()?.verdict?,
            elapsed: self.elapsed(now),
            repeatable: facts.repeatable,
            veto: self.attempts.veto.or(refused),
            hint,
            limit: self.limit(),
        };
        let draw = draw();
        let saving = settings.saving(&progress, self.attempts.telling_answer(), draw);
        let delay = settings.delay(&progress, draw);
        if delay.is_ok_and(|delay| saving > delay) {
            self.notes().saved_until = Some(after(now, saving));
        } else if let Some(notes) = &mut self.notes {
            notes.saved_until = None;
        }
        let delay = delay.and_then(|delay| facts.cannot_resend.map_or(Ok(delay), Err));
        match (delay.is_ok() && stays)
            .then(|| refusal(self.retry()))
            .flatten()
        {
            Some(reason) => self.on_refused(now, reason),
            None => return self.wait(now, delay),
        }
        None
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

    /// How much the request holds against an endpoint, where one try of it counts 2.
    pub(crate) fn objection(&self, to: Destination, now: Instant) -> u64 {
        let latest = self.limit().map(|limit| after(self.began, limit.at));
        (self.notes.as_ref()).map_or(0, |notes| notes.hosts.objection(to, now, latest))
    }

    /// Whether the next attempt is the last, and at least three came before it.
    pub(crate) fn is_last_of_several(&self) -> bool {
        self.counted() >= 3 && self.counted() == self.policy.settings().max_attempts - 1
    }

    /// Whether no hint keeps the request from going `to` an endpoint now.
    pub(crate) fn is_open(&self, to: Destination, now: Instant) -> bool {
        (self.host(to).hint)
            .is_none_or(|hint| matches!(hint, Hint::NotBefore(until) if until <= now))
    }

    /// Notes the endpoint of the next attempt. One that `is_promising` and untried needs no backoff.
    pub(crate) fn on_located(&mut self, place: Place, is_promising: bool) {
        self.destination = place.destination;
        let notes = self.notes();
        (notes.endpoint, notes.is_promising) = (Some(place.endpoint), is_promising);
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
        } else if self.until().is_some_and(|until| until <= now) {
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

    /// Notes that attempt `number` was dropped before it had a result.
    pub(crate) fn on_dropped(&mut self, now: Instant, number: u32) {
        self.attempts.end(number, None, now);
    }

    pub(crate) fn attempt(&self, number: u32) -> Option<&Attempt> {
        self.attempts.get(number)
    }

    /// The attempt that leads to the next: the slow one for a hedge, and the best for a retry.
    pub(crate) fn previous(&self) -> Option<&Attempt> {
        match self.attempts.next_role() {
            Role::Hedge => self.attempts.history.last(),
            _ => self.attempts.best(),
        }
    }

    /// Whether the result that is kept for the caller is one that no retry would follow.
    pub(crate) fn has_final_answer(&self) -> bool {
        (self.attempts.best()).is_some_and(|best| best.verdict == Some(Verdict::Permanent))
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.attempts.next().number
    }

    /// Where the next attempt goes.
    pub(crate) fn destination(&self) -> Destination {
        self.destination
    }

    /// Where the running attempt `number` went, and when the oldest that is running began.
    pub(crate) fn origin_of(&self, number: u32) -> (Destination, Instant) {
        let running = &self.attempts.running;
        let own = running.iter().find(|running| running.0 == number);
        let began = running.first().map_or(self.began, |oldest| oldest.1);
        (own.map_or(self.destination, |own| own.2), began)
    }

    /// The report of a request that has stopped for this `reason`.
    pub(crate) fn report(&self, reason: StopReason) -> Report {
        let decisive = self.attempts.best().map_or(0, |best| best.number);
        let mut report = Report::new(self.attempts.history.clone(), decisive, reason);
        if let Some(notes) = &self.notes {
            (report.hint, report.sums) = (notes.last_hint, notes.sums);
        }
        report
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
    fn on_refused(&mut self, now: Instant, reason: StopReason) {
        self.on_abort(now, reason);
        if self.endpoint().is_some() && self.attempts.next_role() == Role::Retry {
            self.bar(self.destination, reason);
            self.next = Next::CallOff;
        }
    }

    /// The next attempt, as its destination is asked about it.
    pub(crate) fn ask(&self) -> Ask {
        match self.attempts.next_role() {
            Role::First => Ask::First,
            Role::Retry | Role::Resume => Ask::Retry(self.retry()),
            Role::Hedge => Ask::Hedge,
        }
    }

    /// The next attempt as its destination sees it.
    fn retry(&self) -> Retry {
        let settings = self.policy.settings();
        let cooldown = self.notes.as_ref().map(|notes| notes.sums.cooldown);
        let first = [
            cooldown,
            self.attempts.get(1).and_then(|first| first.duration),
        ];
        let first_took = first
            .into_iter()
            .flatten()
            .filter(|_| !self.attempts.resuming)
            .sum();
        // An invited retry may wait for as long as it takes, provided that the wait has an end.
        let ends = self.limit().is_some() || settings.budget.is_some_and(|b| b.per_second > 0.0);
        Retry {
            attempts: self.tries().max(1),
            failing_since: (self.host(self.destination).failing_since)
                .unwrap_or(after(self.began, first_took)),
            ride_out: settings.ride_out,
            saw_restart: settings.saw_restart(self.attempts.telling_answer()),
            saved_until: self.notes.as_ref().and_then(|notes| notes.saved_until),
            latest: self.limit().map(|limit| after(self.began, limit.latest())),
            has_own_schedule: settings.schedule_is_set,
            waits: match self.hint() {
                _ if settings.is_endless(self.limit()) => Waits::Forever,
                Some(_) if ends => Waits::UntilDeadline,
                _ => Waits::AsBudgeted,
            },
        }
    }

    fn hook_has_yet_to_run(&self) -> bool {
        self.attempts.count() > 0 && self.notes.as_ref().is_none_or(|n| n.edited.is_none())
    }

    fn edit_is_stale(&self, now: Instant) -> bool {
        let edited = self.notes.as_ref().and_then(|notes| notes.edited);
        edited.is_some_and(|(at, may_rerun)| may_rerun && now > after(at, EDIT_LASTS))
    }

    /// The hint of the next attempt's destination.
    fn hint(&self) -> Option<Hint> {
        self.host(self.destination).hint
    }

    fn is_barred(&self) -> bool {
        matches!(self.hint(), Some(Hint::Never(_)))
    }

    /// Rules out further attempts at a destination.
    fn bar(&mut self, at: Destination, reason: StopReason) {
        (self.notes().hosts).change(at, |host| host.add_hint(Hint::Never(reason)));
    }

    fn host(&self, at: Destination) -> Host {
        (self.notes.as_ref()).map_or(Host::new(at), |notes| notes.hosts.get(at))
    }

    /// Changes what is noted of a destination, if it is an endpoint.
    fn note_at(&mut self, at: Destination, change: impl FnOnce(&mut Host)) {
        if self.endpoint().is_some() {
            self.notes().hosts.change(at, change);
        }
    }

    fn endpoint(&self) -> Option<usize> {
        self.notes.as_ref()?.endpoint
    }

    /// How many attempts count at the next one's destination.
    fn tries(&self) -> u32 {
        (self.endpoint()).map_or(self.counted(), |_| self.host(self.destination).tries)
    }

    /// Waits `until` then, as a server has asked, or gives up if that does not fit the deadline.
    fn obey(&mut self, now: Instant, until: Instant, draw: &Random) -> Option<Duration> {
        let (hint, elapsed) = (until.saturating_duration_since(now), self.elapsed(now));
        let wait = (self.policy.settings()).hinted(hint, elapsed, self.limit(), draw());
        self.wait(now, wait)
    }

    /// Begins a wait, or gives up for the reason that there is none.
    fn wait(&mut self, now: Instant, wait: Result<Duration, StopReason>) -> Option<Duration> {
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

    /// The running attempt that times out first, and when it does.
    fn cutoff(&self) -> Option<(u32, Instant)> {
        let (number, began, _) = *self.attempts.running.first()?;
        let by_policy = self.policy.settings().cutoff(self.began, began);
        Some((number, earlier(by_policy, self.until())?))
    }

    /// Whether the limits on attempts and on time allow one more attempt `at` that time.
    fn allows(&self, at: Instant) -> Result<(), StopReason> {
        (self.policy.settings()).allows(self.counted(), self.elapsed(at), self.limit())
    }

    fn limit(&self) -> Option<Limit> {
        let (settings, own) = (self.policy.settings(), self.notes.as_ref());
        let by_policy = settings.limit(own.and_then(|own| own.deadline).or(settings.deadline));
        let by_caller = self.until().map(|until| Limit {
            at: self.elapsed(until),
            reason: StopReason::CallerDeadline,
        });
        by_caller
            .into_iter()
            .chain(by_policy)
            .min_by_key(|limit| limit.at)
    }

    fn until(&self) -> Option<Instant> {
        self.notes.as_ref()?.until
    }

    /// How many attempts count against the policy.
    fn counted(&self) -> u32 {
        self.attempts.count().saturating_sub(self.forgiven())
    }

    fn forgiven(&self) -> u32 {
        self.notes.as_ref().map_or(0, |notes| notes.forgiven)
    }

    fn hook(&self) -> Hook {
        self.notes.as_ref().map_or(Hook::None, |notes| notes.hook)
    }

    fn elapsed(&self, at: Instant) -> Duration {
        at.saturating_duration_since(self.began)
    }

    fn notes(&mut self) -> &mut Notes {
        self.notes.get_or_insert_default()
    }
}
