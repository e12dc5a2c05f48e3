//! What the result of an attempt means: for the caller, for its destination and for the next attempt.

use std::time::{Duration, Instant};

use super::message::{Classified, Facts};
use super::state::{Machine, Next};
use crate::destination::{Ask, AskKind, Ending, Harm, Place, Sign};
use crate::policy::Progress;
use crate::report::{Answer, ErrorKind, Role, StopReason, Verdict};
use crate::time::after;

impl Machine {
    /// Takes in the result of attempt `number`. Returns whether it replaces the result that is kept
    /// for the caller, and what its destination should be told.
    pub(crate) fn on_result(
        &mut self,
        now: Instant,
        number: u32,
        result: &Classified,
        facts: &Facts,
    ) -> (bool, Ending) {
        let (settings, place) = (self.policy.settings(), self.place_of(number));
        // No request could sit out a hint beyond the policy's deadline, and it would hide shorter ones.
        let fits = (settings.limit(settings.deadline)).is_none_or(|limit| result.hint < limit.at);
        let ending = Ending {
            number: self
                .tries_at(place.service)
                .saturating_sub(self.attempts.count() - number)
                .max(1),
            hint: if fits { result.hint } else { Duration::ZERO },
            ..Ending::new(self.sign(now, result), self.attempts.began(number))
        };
        let (veto, elsewhere) = (
            self.veto(now, result, facts),
            self.elsewhere(place, result, facts),
        );
        if let Some(record) = self.attempts.end(number, Some(result), now) {
            (record.hint, record.moves_on) = (result.hint, elsewhere.is_some());
            record.is_unapplied = elsewhere.unwrap_or(result.verdict) == Verdict::NotApplied;
            let bar = elsewhere
                .map(|_| StopReason::Permanent)
                .or(result.refused.then_some(StopReason::ServerRefused));
            record.bar = record.bar.or(bar);
            record.retry = match ending.sign {
                Sign::Throttled => AskKind::Throttled,
                Sign::Refused => AskKind::Free,
                _ => AskKind::Retry,
            };
        }
        self.attempts.veto = self.attempts.veto.or(veto);
        let keep = self.attempts.offer(number, result, elsewhere.is_some());
        let is_hindered = self.place.index.is_none() && (result.refused || !result.hint.is_zero());
        let is_worth_hedging =
            !self.has_final_answer() && self.attempts.veto.is_none() && !is_hindered;
        if result.verdict == Verdict::Success {
            (self.place, self.next) = (place, Next::Stop(StopReason::Succeeded));
        } else if self.attempts.next_role() != Role::Hedge || !is_worth_hedging {
            self.next = Next::CallOff;
        }
        (keep, ending)
    }

    /// What a `result` says of its destination.
    fn sign(&self, now: Instant, result: &Classified) -> Sign {
        let harm = match result.answer {
            Answer::Error(ErrorKind::Timeout) => Harm::Hangs,
            _ if result.elsewhere.unwrap_or(result.verdict) == Verdict::NotApplied => Harm::None,
            _ => Harm::Applied,
        };
        match result.answer {
            _ if result.verdict == Verdict::Success => Sign::Succeeded,
            // One caller's haste is no failure, but a circuit breaker must learn of a hang.
            _ if result.cut_off
                && self.is_past_callers_limit(now)
                && !self.policy.settings().fail_fast =>
            {
                Sign::Nothing
            }
            Answer::Error(ErrorKind::Request) => Sign::Nothing,
            _ if result.throttled => Sign::Throttled,
            answer if result.healthy && result.elsewhere.is_none() && answer.blames_server() => {
                Sign::Faulty
            }
            _ if result.healthy => Sign::Refused,
            _ if !result.verdict.is_transient() && result.elsewhere.is_none() => Sign::Nothing,
            answer => Sign::Failed {
                like_restart: self.policy.settings().saw_restart(answer),
                harm,
            },
        }
    }

    /// Why no attempt may follow this `result`, at any endpoint.
    fn veto(&self, now: Instant, result: &Classified, facts: &Facts) -> Option<StopReason> {
        let settings = self.policy.settings();
        let out_of_time = (settings.total_timeout).is_some_and(|total| self.elapsed(now) >= total);
        match result.cut_off {
            _ if result.verdict == Verdict::Success => None,
            _ if result.inner_decided && settings.inner_layer_decides => {
                Some(StopReason::InnerLayer)
            }
            _ if facts.cannot_resend == Some(StopReason::BodyFailed) => facts.cannot_resend,
            true if self.is_past_callers_limit(now) => Some(StopReason::CallerDeadline),
            true if out_of_time && !result.refused && self.bar(self.place).is_none() => {
                Some(StopReason::TotalTimeout)
            }
            // Another attempt would make the inner layer start its retries over.
            true => (result.inner_is_retrying && settings.inner_layer_decides)
                .then_some(StopReason::InnerLayer),
            false => None,
        }
    }

    /// If a `result` is permanent only at this `place`, how another endpoint must regard it.
    fn elsewhere(&self, place: Place, result: &Classified, facts: &Facts) -> Option<Verdict> {
        // A fallback is not sent the caller's credentials and may lack the resource, as a replica may lack a file.
        let is_foreign =
            (place.service > 0 && result.answer.is_refusal()) || self.attempts.delivering.is_some();
        let refuses = result.verdict == Verdict::Permanent
            && result.is_response
            && is_foreign
            && facts.repeatable;
        place
            .index
            .and(result.elsewhere.or(refuses.then_some(Verdict::Transient)))
    }

    /// Asks the policy what follows a round that failed. Returns the backoff, if one has begun.
    /// `refusal` says whether the destination would refuse a retry now, and `draw` is from 0 to 1.
    pub(crate) fn decide(
        &mut self,
        now: Instant,
        facts: &Facts,
        refusal: impl FnOnce(Ask) -> Option<StopReason>,
        draw: f64,
    ) -> Option<Duration> {
        let (settings, best) = (self.policy.settings(), self.attempts.best());
        let free_at = self
            .not_before(self.place)
            .max(self.cool_until)
            .unwrap_or(now);
        let progress = Progress {
            attempts: self.counted(),
            step: if self.skips_backoff {
                0
            } else {
                self.tries().max(1)
            },
            verdict: match best {
                _ if self.has_final_answer() => Verdict::Permanent,
                Some(best) if best.is_unapplied => Verdict::NotApplied,
                _ => Verdict::Transient,
            },
            elapsed: self.elapsed(now),
            repeatable: facts.repeatable,
            veto: self.attempts.veto.or(self.bar(self.place)),
            hint: free_at.saturating_duration_since(now),
            limit: self.limit(),
        };
        let saving = settings.saving(
            &progress,
            self.attempts.telling_answer(self.place.service),
            draw,
        );
        let reserve =
            (self.ask().kind == AskKind::Throttled).then(|| settings.reserve(&progress, draw));
        let delay =
            (settings.delay(&progress, draw)).map(|delay| delay.max(reserve.unwrap_or_default()));
        self.saved_until = delay
            .is_ok_and(|delay| saving > delay)
            .then(|| after(now, saving));
        let delay = delay.and_then(|delay| facts.cannot_resend.map_or(Ok(delay), Err));
        match delay.is_ok().then(|| refusal(self.ask())).flatten() {
            Some(reason) => self.on_refused(now, reason),
            None => return self.wait(now, delay),
        }
        None
    }

    /// Notes that attempt `number` was dropped before it had a result. Says whether a later attempt
    /// at another endpoint has overtaken it.
    pub(crate) fn on_dropped(&mut self, now: Instant, number: u32) -> bool {
        let has_lost =
            self.next == Next::Stop(StopReason::Succeeded) && number < self.attempts.kept;
        self.attempts
            .end(number, None, now)
            .is_some_and(|record| has_lost && record.place != self.place)
    }
}
