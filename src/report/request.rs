use std::fmt;
use std::time::Duration;

use super::attempt::{Answer, Attempt, Role};
use super::stop::{Outcome, StopReason};
use super::verdict::Verdict;

/// What became of one request: each attempt, and why there was no other.
///
/// Get it from a response with [`Reported::report`](crate::Reported::report), from an error with
/// [`Error::report`](crate::Error::report), or from any call with
/// [`ResponseFuture::with_report`](crate::ResponseFuture::with_report). It holds no URL, header or
/// body, so it is safe to log. With the `serde` feature it serializes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    history: History,
    /// The number of the attempt whose result the caller got, or 0.
    decisive: u32,
    stop: StopReason,
    pub(crate) hint: Option<Duration>,
    pub(crate) cooldown: Duration,
}

/// A first-try success is reported without an allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
enum History {
    Only([Attempt; 1]),
    All(Vec<Attempt>),
}

impl Report {
    pub(crate) fn new(history: Vec<Attempt>, decisive: u32, stop: StopReason) -> Self {
        Self {
            history: History::All(history),
            decisive,
            stop,
            hint: None,
            cooldown: Duration::ZERO,
        }
    }

    pub(crate) fn first_try(answer: Answer, duration: Option<Duration>) -> Self {
        let attempt = Attempt {
            answer,
            verdict: Some(Verdict::Success),
            duration,
            ..Attempt::begun(1, Role::First)
        };
        Self {
            history: History::Only([attempt]),
            ..Self::new(Vec::new(), 1, StopReason::Succeeded)
        }
    }

    /// For a failed response that carries no report.
    pub(crate) fn unreported(answer: Answer) -> Self {
        let attempt = Attempt {
            answer,
            ..Attempt::begun(1, Role::First)
        };
        Self::new(vec![attempt], 1, StopReason::Unreported)
    }

    /// How many attempts were made, hedges included.
    pub fn attempts(&self) -> u32 {
        self.history().last().map_or(0, |attempt| attempt.number)
    }

    /// Each attempt, in the order they started.
    pub fn history(&self) -> &[Attempt] {
        match &self.history {
            History::Only(only) => only,
            History::All(all) => all,
        }
    }

    /// The attempt whose result the caller got: the last, unless a hedge was running beside it.
    pub fn decisive(&self) -> Option<&Attempt> {
        self.history().get(self.decisive.checked_sub(1)? as usize)
    }

    /// The waits that followed attempts, in order.
    pub fn delays(&self) -> Vec<Duration> {
        self.waits().collect()
    }

    /// All the time spent waiting: the delays, and a shared cooldown before the first attempt.
    pub fn total_wait(&self) -> Duration {
        self.waits().fold(self.cooldown, Duration::saturating_add)
    }

    /// Whether an attempt other than the [decisive](Self::decisive) one may have taken effect. If
    /// so, a 404 from a DELETE may be that attempt's doing.
    pub fn earlier_possibly_applied(&self) -> bool {
        let mut others = self.history().iter().filter(|a| a.number != self.decisive);
        others.any(|attempt| attempt.verdict != Some(Verdict::NotApplied))
    }

    /// The last wait that the server asked for.
    pub fn hint(&self) -> Option<Duration> {
        self.hint
    }

    /// Why no further attempt was made.
    pub fn stop_reason(&self) -> StopReason {
        self.stop
    }

    /// How the request ended.
    pub fn outcome(&self) -> Outcome {
        self.stop.outcome()
    }

    /// Whether the layer gave up on a transient failure, so that one further out must not start over.
    pub(crate) fn is_final(&self) -> bool {
        use StopReason::*;
        match self.stop {
            Succeeded | Permanent | BodyFailed | Unreported => false,
            BudgetEmpty | DestinationDown | TooManyWaiting => true,
            HintTooLong | ServerRefused | Unsafe | InnerLayer => true,
            Deadline | TotalTimeout if !self.total_wait().is_zero() => true,
            _ => self.attempts() > 1,
        }
    }

    /// Whether a layer further in, if there is one, has the report that says it all.
    pub(crate) fn defers_to_inner(&self) -> bool {
        self.attempts() == 1 && matches!(self.stop, StopReason::InnerLayer | StopReason::Permanent)
    }

    /// Whether the first attempt went out at once and succeeded.
    pub(crate) fn is_first_try(&self) -> bool {
        self.attempts() == 1 && self.stop == StopReason::Succeeded && self.cooldown.is_zero()
    }

    fn waits(&self) -> impl Iterator<Item = Duration> {
        self.history().iter().filter_map(|attempt| attempt.wait)
    }
}

/// One line; with `{:#}`, a further line for each attempt.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attempts = self.attempts();
        let plural = if attempts == 1 { "" } else { "s" };
        write!(f, "{} after {attempts} attempt{plural}", self.outcome())?;
        if let Some(attempt) = self.decisive() {
            write!(f, " ({})", attempt.answer)?;
        }
        if !self.total_wait().is_zero() {
            write!(f, " and {:.1?} of waiting", self.total_wait())?;
        }
        if self.stop != StopReason::Succeeded {
            write!(f, ": {}", self.stop)?;
            if self.stop == StopReason::Permanent && self.earlier_possibly_applied() {
                f.write_str(" (another attempt may have taken effect)")?;
            }
            if let Some(hint) = self.hint {
                write!(f, " (the server asked for {hint:?})")?;
            }
        }
        if f.alternate() {
            for attempt in self.history() {
                write!(f, "\n  {attempt}")?;
            }
        }
        Ok(())
    }
}
