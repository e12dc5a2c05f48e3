use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, StatusCode};

use super::{BuildError, Policy};
use crate::budget::Budget;
use crate::engine::{Attempt, BoxError, Hedge, Timing};
use crate::http::{CODE_NAMES, Rules, Statuses};
use crate::schedule::{Backoff, Curve, Jitter, Schedule, Verdict};

/// Builds a [`Policy`]. Settings that can be off take a value or `None`.
#[derive(Clone, Debug)]
#[must_use]
pub struct PolicyBuilder {
    max_attempts: u32,
    base: Duration,
    factor: f64,
    custom: Option<Curve>,
    cap: Option<Duration>,
    jitter: Jitter,
    deadline: Option<Duration>,
    attempt_timeout: Option<Duration>,
    total_timeout: Option<Duration>,
    hedge: Option<Hedge>,
    pub(crate) budget: Option<Budget>,
    cooldown: bool,
    statuses: Result<Statuses, u16>,
    grpc_codes: Result<u32, i32>,
    rules: Rules,
}

impl Default for PolicyBuilder {
    fn default() -> Self {
        Self {
            max_attempts: 5,
            base: Duration::from_millis(200),
            factor: 2.0,
            custom: None,
            cap: None,
            jitter: Jitter::Equal,
            deadline: Some(Duration::from_secs(30)),
            attempt_timeout: None,
            total_timeout: None,
            hedge: None,
            budget: Some(Budget::default()),
            cooldown: false,
            statuses: Statuses::new((500..=599).chain([429])),
            grpc_codes: Ok(0),
            rules: Rules {
                replay_limit: 1 << 20,
                ..Rules::default()
            },
        }
    }
}

/// How often and how soon.
impl PolicyBuilder {
    /// The most attempts for one request, the first and any hedges included. Default 5.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// The delay after the first failure. Default 200 ms. Zero yields without a timer.
    pub fn base(mut self, base: Duration) -> Self {
        (self.base, self.custom) = (base, None);
        self
    }

    /// How much each delay grows over the one before. Default 2.
    pub fn factor(mut self, factor: f64) -> Self {
        (self.factor, self.custom) = (factor, None);
        self
    }

    /// The longest delay, unless a server asks for more. Default 10 s, or the base if that is longer.
    pub fn cap(mut self, cap: Duration) -> Self {
        self.cap = Some(cap);
        self
    }

    /// The same delay after every failure, before jitter.
    pub fn constant(self, delay: Duration) -> Self {
        self.base(delay).factor(1.0)
    }

    /// Your own delay for each failed attempt's number, from 1. Jitter applies, and so does a
    /// [`cap`](Self::cap) that you set.
    pub fn delay_fn(mut self, delay: impl Fn(u32) -> Duration + Send + Sync + 'static) -> Self {
        self.custom = Some(Curve::Custom(Arc::new(delay)));
        self
    }

    /// How delays are spread, after the cap. Default [`Jitter::Equal`].
    pub fn jitter(mut self, jitter: Jitter) -> Self {
        self.jitter = jitter;
        self
    }

    /// No attempt starts this long after the first, or later. It cuts off nothing that is in
    /// flight. Default 30 s.
    pub fn deadline(mut self, deadline: impl Into<Option<Duration>>) -> Self {
        self.deadline = deadline.into();
        self
    }

    /// Cuts off an attempt that has no response after this long. Default none.
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.attempt_timeout = timeout.into();
        self
    }

    /// Cuts off the request this long after it began, waits included. Default none.
    pub fn total_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.total_timeout = timeout.into();
        self
    }

    /// Starts a further attempt beside a slow one, for requests that are safe to repeat. The first
    /// success wins and the rest are dropped. Default none.
    pub fn hedge(mut self, hedge: impl Into<Option<Hedge>>) -> Self {
        self.hedge = hedge.into();
        self
    }

    /// The bucket that retries draw on. Default [`Budget::default`]. With `None`, retries can
    /// multiply the load on a failing destination by `max_attempts`.
    pub fn budget(mut self, budget: impl Into<Option<Budget>>) -> Self {
        self.budget = budget.into();
        self
    }

    /// After a destination asks one request to wait, others to it wait too, if that fits their
    /// deadline. Default off.
    pub fn cooldown(mut self, shared: bool) -> Self {
        self.cooldown = shared;
        self
    }
}

/// What is worth another try.
impl PolicyBuilder {
    /// The transient HTTP statuses, in place of the default: 429 and every 5xx.
    pub fn statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.statuses = Statuses::new(statuses);
        self
    }

    /// The transient gRPC codes, such as `tonic::Code::Unavailable`. Listing any declares the
    /// route's calls safe to repeat. With none listed, only `UNAVAILABLE` is transient.
    pub fn grpc_codes(mut self, codes: impl IntoIterator<Item = impl Into<i32>>) -> Self {
        let failures = 1..CODE_NAMES.len() as i32;
        let add = |set, code| {
            failures
                .contains(&code)
                .then(|| set | 1 << code)
                .ok_or(code)
        };
        self.grpc_codes = codes.into_iter().map(Into::into).try_fold(0, add);
        self
    }

    /// Classifies a response by its status and headers. `None` leaves it to the default.
    pub fn classify_response(
        mut self,
        classify: impl Fn(StatusCode, &HeaderMap) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.rules.classify_head = Some(Arc::new(classify));
        self
    }

    /// Classifies a response by up to `limit` bytes of its body, which the caller still gets whole.
    /// `None` leaves it to the default.
    ///
    /// Every response that [`classify_response`](Self::classify_response) does not decide is held
    /// until that much has arrived, so decide event streams there.
    pub fn classify_body(
        mut self,
        limit: usize,
        classify: impl Fn(StatusCode, &HeaderMap, &[u8]) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.rules.classify_body = Some((limit, Arc::new(classify)));
        self
    }

    /// Classifies an error of the inner service. `None` leaves it to the default.
    pub fn classify_error(
        mut self,
        classify: impl Fn(&(dyn StdError + 'static)) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.rules.classify_error = Some(Arc::new(classify));
        self
    }

    /// Reads a successful response up to this many bytes before handing it over, so that a failure
    /// in mid-body can be retried. The rest of a longer one streams. Default none.
    pub fn buffer_responses(mut self, limit: impl Into<Option<usize>>) -> Self {
        self.rules.buffer_limit = limit.into();
        self
    }
}

/// What is safe to send again, and how.
impl PolicyBuilder {
    /// Declares requests harmless to repeat, or not, whatever their method.
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.rules.idempotent = Some(idempotent);
        self
    }

    /// Whether an `Idempotency-Key` on a request makes it safe to repeat. By default it does on a
    /// client, and does not where the key is someone else's: on [`server`](crate::RetryLayer::server)
    /// and after [`distrust_keys`](crate::RetryLayer::distrust_keys).
    pub fn trust_keys(mut self, trust: bool) -> Self {
        self.rules.trust_keys = Some(trust);
        self
    }

    /// Gives each request that has neither an idempotent method nor an `Idempotency-Key` a random
    /// key, the same for all its attempts. Only for servers that honour the header. Default off.
    pub fn generate_key(mut self, generate: bool) -> Self {
        self.rules.generate_key = generate;
        self
    }

    /// Declares whether one call of the inner service, or of a closure, sends one request and
    /// follows no redirect. With `true`, a connect error or a refusal proves that nothing was sent.
    /// With `false`, no error does. By default the layer looks for proof itself, which it cannot
    /// find for reqwest or a closure.
    pub fn sends_once(mut self, once: bool) -> Self {
        self.rules.sends_once = Some(once);
        self
    }

    /// The most bytes of a streamed request body that are kept for a retry. A longer one goes out
    /// whole, once. Default 1 MiB.
    pub fn replay_limit(mut self, bytes: usize) -> Self {
        self.rules.replay_limit = bytes;
        self
    }

    /// Runs before each retry or hedge of an HTTP request, with its head and the attempt before.
    /// The head it returns is used from then on; an error ends the request.
    ///
    /// ```
    /// use tower_reprise::{Answer, BoxError, Policy, Verdict};
    /// # async fn fresh_token() -> Result<http::HeaderValue, BoxError> { Ok("Bearer x".parse()?) }
    ///
    /// let policy = Policy::builder()
    ///     .classify_response(|status, _| (status == 401).then_some(Verdict::NotApplied))
    ///     .before_retry(|mut head, previous| async move {
    ///         if previous.answer == Answer::Status(401) {
    ///             head.headers.insert("authorization", fresh_token().await?);
    ///         }
    ///         Ok(head)
    ///     })
    ///     .build()?;
    /// # Ok::<(), tower_reprise::BuildError>(())
    /// ```
    pub fn before_retry<Fut>(
        mut self,
        hook: impl Fn(Parts, Attempt) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<Parts, BoxError>> + Send + 'static,
    {
        self.rules.hook = Some(Arc::new(move |head, last| Box::pin(hook(head, last))));
        self
    }
}

impl PolicyBuilder {
    /// The policy, or the first setting that is not valid.
    pub fn build(self) -> Result<Policy, BuildError> {
        self.check()?;
        Ok(self.assemble())
    }

    fn check(&self) -> Result<(), BuildError> {
        fn require<T: std::fmt::Debug>(
            field: &str,
            value: T,
            valid: impl FnOnce(&T) -> bool,
            rule: &str,
        ) -> Result<(), BuildError> {
            (valid(&value).then_some(())).ok_or_else(|| BuildError::new(field, value, rule))
        }
        let rule = "must be at least 1, since it counts the first attempt";
        require("max_attempts", self.max_attempts, |n| *n > 0, rule)?;
        let grows = |factor: &f64| factor.is_finite() && *factor >= 1.0;
        let rule = "must be a finite number, at least 1";
        require("backoff.factor", self.factor, grows, rule)?;
        for (field, timeout) in [
            ("attempt_timeout", self.attempt_timeout),
            ("total_timeout", self.total_timeout),
        ] {
            let rule = "must be longer than zero; for no timeout, use none";
            timeout.map_or(Ok(()), |t| require(field, t, |t| !t.is_zero(), rule))?;
        }
        if let Some(Hedge::Percentile(percentile)) = self.hedge {
            let rule = "a percentile must be above 0 and below 100";
            require("hedge.after", percentile, |p| *p > 0.0 && *p < 100.0, rule)?;
        }
        if let Some(budget) = self.budget {
            let rule = "must be at least 1; for no retries, set max_attempts to 1";
            require("budget.tokens", budget.tokens, |n| *n > 0, rule)?;
            let is_rate = |rate: &f64| rate.is_finite() && *rate >= 0.0;
            let rule = "must be a finite number, at least 0";
            require("budget.per_answer", budget.per_answer, is_rate, rule)?;
            require("budget.per_second", budget.per_second, is_rate, rule)?;
        }
        let rule = "must be a status from 100 to 599";
        (self.statuses).map_err(|status| BuildError::new("statuses", status, rule))?;
        let rule = "must be a gRPC code for a failure, from 1 to 16";
        (self.grpc_codes).map_err(|code| BuildError::new("grpc_codes", code, rule))?;
        Ok(())
    }

    /// The policy, from settings that are known to be valid.
    pub(super) fn assemble(self) -> Policy {
        let (base, factor) = (self.base, self.factor);
        let (curve, unset_cap) = match self.custom {
            Some(custom) => (custom, Duration::MAX),
            None => (
                Curve::Exponential { base, factor },
                base.max(Duration::from_secs(10)),
            ),
        };
        let backoff = Backoff {
            curve,
            cap: self.cap.unwrap_or(unset_cap),
            jitter: self.jitter,
        };
        Policy {
            timing: Arc::new(Timing {
                schedule: Schedule {
                    max_attempts: self.max_attempts,
                    backoff,
                    deadline: self.deadline,
                    total_timeout: self.total_timeout,
                },
                attempt_timeout: self.attempt_timeout,
                hedge: self.hedge,
                budget: self.budget,
                cooldown: self.cooldown,
            }),
            rules: Arc::new(Rules {
                statuses: self.statuses.unwrap_or_default(),
                grpc_codes: self.grpc_codes.unwrap_or_default(),
                ..self.rules
            }),
        }
    }
}
