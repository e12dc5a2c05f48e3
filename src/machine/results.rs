//! What the result of an attempt means: for the caller, for its destination and for the next attempt.

use std::time::{Duration, Instant};

use super::hosts::Hint;
use super::message::{Classified, Facts, Hook};
use super::state::{Machine, Next};
use crate::destination::{Ending, Retry};
use crate::policy::Progress;
use crate::report::{Answer, Attempt, ErrorKind, StopReason, Verdict};
use crate::time::{Random, after};

impl Machine {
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
        let by_caller = result.cut_off && self.is_past_callers_limit(now);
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
        let has_failed = result.verdict.is_transient() && !result.healthy && !by_caller;
        let ending = Ending {
            healthy: result.healthy,
            repays: 0,
            failed: has_failed.then_some(counted.max(1)),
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
            // A round that follows a success is for the rest of a body.
            verdict: (self.attempts.best().and_then(|best| best.verdict))
                .filter(|verdict| *verdict != Verdict::Success)
                .unwrap_or(Verdict::Transient),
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

    /// Notes that attempt `number` was dropped before it had a result.
    pub(crate) fn on_dropped(&mut self, now: Instant, number: u32) {
        self.attempts.end(number, None, now);
    }
}
