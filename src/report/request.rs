use std::fmt;
use std::time::Duration;

use super::attempt::{Answer, Attempt, EndpointNames, ErrorKind, Role};
use super::stop::{Outcome, Protocol, StopReason};
use super::verdict::Verdict;

/// What became of one request: each attempt, and why there was no other.
///
/// Get it from a response with [`Reported::report`](crate::Reported::report), from an error with
/// [`Error::report`](crate::Error::report), or from any call with
/// [`ResponseFuture::with_report`](crate::ResponseFuture::with_report). It holds no path, query, header or
/// body, so it is safe to log. With the `serde` feature it serializes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    history: History,
    /// The number of the attempt whose result the caller got, or 0.
    decisive: u32,
    stop: StopReason,
    pub(crate) hint: Option<Duration>,
    pub(crate) sums: Sums,
    pub(crate) protocol: Protocol,
    pub(crate) endpoints: Option<EndpointNames>,
    /// The index of each endpoint that could not take the request, and the cause.
    pub(crate) skipped: Box<[(usize, String)]>,
}

/// What a report knows beside its history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sums {
    /// The wait before the first attempt.
    pub cooldown: Duration,
    /// The waits of the attempts that a long history leaves out, and whether any may have taken effect.
    pub unlisted_wait: Duration,
    pub unlisted_applied: bool,
    pub resumes: u32,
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
            sums: Sums::default(),
            protocol: Protocol::Http,
            endpoints: None,
            skipped: Box::default(),
        }
    }

    pub(crate) fn first_try(answer: Answer, duration: Option<Duration>) -> Self {
        let attempt =
            Attempt::begun(1, Role::First).ended(answer, Some(Verdict::Success), duration);
        Self {
            history: History::Only([attempt]),
            ..Self::new(Vec::new(), 1, StopReason::Succeeded)
        }
    }

    /// This report of a first-try success, at the endpoint with this index among these names.
    pub(crate) fn at(mut self, index: usize, names: &EndpointNames) -> Self {
        if let History::Only([only]) = &mut self.history {
            *only = only.at(index.try_into().ok());
        }
        self.endpoints = Some(names.clone());
        self
    }

    /// For a failed response that carries no report.
    pub(crate) fn unreported(answer: Answer) -> Self {
        let attempt = Attempt::begun(1, Role::First).ended(answer, None, None);
        Self::new(vec![attempt], 1, StopReason::Unreported)
    }

    /// This report, after the body of its response has failed with no way to resume it.
    pub(crate) fn broken(mut self, kind: ErrorKind, reason: StopReason) -> Self {
        // It failed while the layer was reading it, and this says why no retry followed.
        if self
            .decisive()
            .is_some_and(|last| matches!(last.answer, Answer::Error(_)))
        {
            return self;
        }
        let mut history = self.history().to_vec();
        for attempt in history.iter_mut().filter(|a| a.number == self.decisive) {
            (attempt.answer, attempt.verdict) = (Answer::Error(kind), Some(Verdict::Transient));
        }
        (self.history, self.stop) = (History::All(history), reason);
        self
    }

    /// How many attempts were made, hedges and resumes included.
    pub fn attempts(&self) -> u32 {
        self.history().last().map_or(0, |attempt| attempt.number)
    }

    /// How often the response's body broke off and was continued. Only the report of a
    /// [body](crate::ResponseBody::report) or of its error counts these.
    pub fn resumes(&self) -> u32 {
        self.sums.resumes
    }

    /// Each attempt, in the order they started. Of more than 1,000, it has the first 500 and at least
    /// the last 250.
    pub fn history(&self) -> &[Attempt] {
        match &self.history {
            History::Only(only) => only,
            History::All(all) => all,
        }
    }

    /// The attempt whose result the caller got: the last, unless a hedge was running beside it.
    pub fn decisive(&self) -> Option<&Attempt> {
        self.history().iter().rfind(|a| a.number == self.decisive)
    }

    /// The host and port of the endpoint that one of its attempts went to, if the route has
    /// [`Endpoints`](crate::Endpoints).
    pub fn endpoint(&self, attempt: &Attempt) -> Option<&str> {
        attempt.endpoint_in(self.endpoints.as_ref())
    }

    /// The endpoints that could not be sent the request as it was, each with the cause. The cause may
    /// name a header or a query parameter, and holds no value.
    pub fn skipped(&self) -> impl Iterator<Item = (&str, &str)> {
        let name = |index: usize| Some(&**self.endpoints.as_ref()?.get(index)?);
        (self.skipped.iter()).filter_map(move |(index, cause)| Some((name(*index)?, &**cause)))
    }

    /// The waits that followed the attempts in the [history](Self::history), in order.
    pub fn delays(&self) -> Vec<Duration> {
        self.waits().collect()
    }

    /// All the time spent waiting: the delays, and a shared cooldown before the first attempt.
    pub fn total_wait(&self) -> Duration {
        let waits = self.waits().chain([self.sums.unlisted_wait]);
        waits.fold(self.sums.cooldown, Duration::saturating_add)
    }

    /// Whether an attempt other than the [decisive](Self::decisive) one may have taken effect. If
    /// so, a 404 from a DELETE may be that attempt's doing.
    pub fn earlier_possibly_applied(&self) -> bool {
        let mut others = self.history().iter().filter(|a| a.number != self.decisive);
        self.sums.unlisted_applied || others.any(|a| a.verdict != Some(Verdict::NotApplied))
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
            NotResumable | Changed | BadRange => false,
            BudgetEmpty | DestinationDown | TooManyWaiting | RateLimited | FailedFast | Paused => {
                true
            }
            HintTooLong | ServerRefused | Unsafe | InnerLayer => true,
            CallerDeadline if self.hint.is_some() => true,
            Deadline | TotalTimeout | CallerDeadline if !self.total_wait().is_zero() => true,
            _ => self.attempts() > 1,
        }
    }

    /// Whether a layer further in, if there is one, has the report that says it all.
    pub(crate) fn defers_to_inner(&self) -> bool {
        self.attempts() == 1 && matches!(self.stop, StopReason::InnerLayer | StopReason::Permanent)
    }

    /// Whether the first attempt went out at once and succeeded, and there is nothing more to say.
    pub(crate) fn is_first_try(&self) -> bool {
        let is_plain = self.sums.cooldown.is_zero() && self.endpoints.is_none();
        self.attempts() == 1 && self.stop == StopReason::Succeeded && is_plain
    }

    /// What would have changed the stop reason, where that depends on the request.
    pub(super) fn advice(&self) -> &'static str {
        match (
            self.stop,
            self.decisive().map(|attempt| attempt.answer),
            self.protocol,
        ) {
            (StopReason::Permanent, Some(Answer::Status(_)), _) => {
                "; if it would, list it in `statuses`"
            }
            (StopReason::Permanent, Some(Answer::Grpc(_)), _) => {
                "; if it would, list it in `grpc_codes`"
            }
            (StopReason::Unsafe, Some(Answer::Status(429)), Protocol::Http) => {
                "; if this server does nothing before it answers 429, list that in `not_applied`"
            }
            (StopReason::Unsafe, _, Protocol::Http) => {
                "; if a repeat is harmless, make its policy `idempotent`, or send an `Idempotency-Key` (a \
                 server or gateway must also `trust_keys`); a conditional write needs `Override::idempotent`"
            }
            (StopReason::Unsafe, _, Protocol::Grpc) => {
                "; if a repeat is harmless, list its route's `grpc_codes`"
            }
            (StopReason::Unsafe, _, Protocol::Plain) => {
                "; if a repeat is harmless, declare it `idempotent`"
            }
            _ => "",
        }
    }

    fn waits(&self) -> impl Iterator<Item = Duration> {
        self.history().iter().filter_map(|attempt| attempt.wait)
    }
}

/// One line; with `{:#}`, a further line for each attempt.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attempts = self.attempts();
        let plural = |count| if count == 1 { "" } else { "s" };
        write!(
            f,
            "{} after {attempts} attempt{}",
            self.outcome(),
            plural(attempts)
        )?;
        if let Some(attempt) = self.decisive() {
            write!(f, " ({})", attempt.answer)?;
        }
        if let resumes @ 1.. = self.resumes() {
            write!(f, " with {resumes} resume{}", plural(resumes))?;
        }
        if !self.total_wait().is_zero() {
            write!(f, " and {:.1?} of waiting", self.total_wait())?;
        }
        if self.stop != StopReason::Succeeded {
            write!(f, ": {}{}", self.stop, self.advice())?;
            if self.stop == StopReason::Permanent && self.earlier_possibly_applied() {
                f.write_str(" (another attempt may have taken effect)")?;
            }
            if let Some(hint) = self.hint {
                write!(f, " (the server asked for {hint:?})")?;
            }
            for (endpoint, cause) in self.skipped() {
                write!(f, "; {endpoint} was not used: {cause}")?;
            }
        }
        if f.alternate() {
            for attempt in self.history() {
                f.write_str("\n  ")?;
                (self.endpoint(attempt)).map_or(Ok(()), |endpoint| write!(f, "at {endpoint}, "))?;
                attempt.fmt(f)?;
            }
        }
        Ok(())
    }
}
