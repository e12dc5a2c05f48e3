//! Every setting of a policy: its field, its default, its builder method and its check.

use std::error::Error as StdError;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, StatusCode};

use super::backoff::{Backoff, Jitter};
use super::budget::Budget;
use super::invalid::BuildError;
use super::statuses::Statuses;
use super::user_fn::UserFn;
use crate::report::{Attempt, BoxError, GRPC_CODE_NAMES, Scan, Verdict};

pub(crate) type HookFuture<T> = Pin<Box<dyn Future<Output = Result<T, BoxError>> + Send>>;
type HeadClassifier = dyn Fn(StatusCode, &HeaderMap) -> Option<Verdict> + Send + Sync;
/// The flag says that no more bytes will be shown.
type BodyClassifier = dyn Fn(StatusCode, &HeaderMap, &[u8], bool) -> Scan + Send + Sync;
type ErrorClassifier = dyn Fn(&(dyn StdError + 'static)) -> Option<Verdict> + Send + Sync;
type Hook = dyn Fn(Parts, Attempt) -> HookFuture<Parts> + Send + Sync;

const RIDE_OUT: Duration = Duration::from_secs(15);
const DEADLINE: Duration = Duration::from_secs(30);
const ATTEMPTS: u32 = 5;
pub(crate) const RESUME_AFTER: Duration = Duration::from_secs(30);

/// The builder's method of the same name says what each field means.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub max_attempts: u32,
    pub backoff: Backoff,
    pub ride_out: Duration,
    pub written: Written,
    /// `build` works these three out from what was written. The second says whether a failure of an
    /// unknown kind counts as a restart.
    pub spreads: bool,
    pub unknown_is_restart: bool,
    pub deadline: Option<Duration>,
    pub attempt_timeout: Option<Duration>,
    pub total_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    /// With no `idle_timeout`, how long a download may crawl before a resume is tried beside it.
    pub resume_after: Option<Duration>,
    pub resume: bool,
    pub hedge: Option<Hedge>,
    pub budget: Option<Budget>,
    pub cooldown: bool,
    pub fail_fast: bool,
    pub inner_layer_decides: bool,
    pub statuses: Statuses,
    pub not_applied: Statuses,
    pub elsewhere: Statuses,
    /// One bit for each code that was listed.
    pub grpc_codes: u32,
    pub classify_response: Option<UserFn<HeadClassifier>>,
    pub classify_body: Option<(usize, UserFn<BodyClassifier>)>,
    pub classify_error: Option<UserFn<ErrorClassifier>>,
    pub buffer_responses: Option<usize>,
    pub idempotent: Option<bool>,
    pub trust_keys: Option<bool>,
    pub generate_key: bool,
    pub sends_once: Option<bool>,
    pub replay_limit: usize,
    pub before_retry: Option<UserFn<Hook>>,
}

/// The settings whose defaults depend on others, as they were written. `None` is "auto".
#[derive(Clone, Default)]
pub(crate) struct Written {
    pub spread: Option<bool>,
    pub deadline: Option<Option<Duration>>,
}

// Two policies that act alike look alike.
partial_debug!(Written);

impl Settings {
    /// Replaces each "auto" with its value.
    pub(super) fn resolve(mut self) -> Self {
        let has_own_ride_out = self.ride_out != RIDE_OUT;
        let has_own_schedule = !self.backoff.is_default() || self.max_attempts < ATTEMPTS;
        self.spreads = (self.written.spread).unwrap_or(has_own_ride_out || !has_own_schedule);
        self.unknown_is_restart = has_own_ride_out || self.written.spread == Some(true);
        let longest_wait = self.ride_out.max(self.attempt_timeout.unwrap_or_default());
        self.deadline =
            (self.written.deadline).unwrap_or(Some(DEADLINE.max(longest_wait.saturating_mul(2))));
        self
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_attempts: ATTEMPTS,
            backoff: Backoff::default(),
            ride_out: RIDE_OUT,
            written: Written::default(),
            spreads: true,
            unknown_is_restart: false,
            deadline: Some(DEADLINE),
            attempt_timeout: None,
            total_timeout: None,
            idle_timeout: None,
            resume_after: Some(RESUME_AFTER),
            resume: true,
            hedge: None,
            budget: Some(Budget::default()),
            cooldown: false,
            fail_fast: false,
            inner_layer_decides: true,
            statuses: Statuses::new((500..=599).chain([429])).unwrap_or_default(),
            not_applied: Statuses::default(),
            elsewhere: Statuses::default(),
            grpc_codes: 0,
            classify_response: None,
            classify_body: None,
            classify_error: None,
            buffer_responses: None,
            idempotent: None,
            trust_keys: None,
            generate_key: false,
            sends_once: None,
            replay_limit: 1 << 20,
            before_retry: None,
        }
    }
}

/// When to start a further attempt beside one that is slow.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Hedge {
    /// After this long.
    After(Duration),
    /// After this percentile (between 0 and 100) of the route's recent successes. Nothing is hedged
    /// until 32 of them have been seen.
    Percentile(f64),
}

/// Builds a [`Policy`](crate::Policy). Settings that can be off take a value or `None`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PolicyBuilder {
    pub(crate) settings: Settings,
    /// A status and a gRPC code that the settings have no room for. `build` refuses them.
    bad_status: Option<(&'static str, u16)>,
    bad_code: Option<i32>,
}

/// How often and how soon.
impl PolicyBuilder {
    /// The most attempts for one request, the first and any hedges included. Default 5.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.max_attempts = attempts;
        self
    }

    /// The delay after the first failure. Default 200 ms. Zero yields without a timer.
    pub fn base(mut self, base: Duration) -> Self {
        (self.settings.backoff.base, self.settings.backoff.custom) = (base, None);
        self
    }

    /// How much each delay grows over the one before. Default 2.
    pub fn factor(mut self, factor: f64) -> Self {
        (self.settings.backoff.factor, self.settings.backoff.custom) = (factor, None);
        self
    }

    /// The longest delay, unless a server asks for more. Default 10 s, or the base if that is longer.
    pub fn cap(mut self, cap: Duration) -> Self {
        self.settings.backoff.cap = Some(cap);
        self
    }

    /// The same delay after every failure, before jitter.
    pub fn constant(self, delay: Duration) -> Self {
        self.base(delay).factor(1.0)
    }

    /// Your own delay for each failed attempt's number, from 1. Jitter applies, and so does a
    /// [`cap`](Self::cap) that you set.
    pub fn delay_fn(mut self, delay: impl Fn(u32) -> Duration + Send + Sync + 'static) -> Self {
        self.settings.backoff.custom = Some(UserFn(Arc::new(delay)));
        self
    }

    /// How delays are spread, after the cap. Default [`Jitter::Equal`].
    pub fn jitter(mut self, jitter: Jitter) -> Self {
        self.settings.backoff.jitter = jitter;
        self
    }

    /// How long requests wait for a destination that is down: it gives nobody a healthy answer, and
    /// fails as in a restart. Past that, failures return at once until it answers. Default 15 s.
    ///
    /// Zero turns this waiting off.
    pub fn ride_out(mut self, ride_out: Duration) -> Self {
        self.settings.ride_out = ride_out;
        self
    }

    /// Whether a request that meets a restart alone spreads its last attempts over
    /// [`ride_out`](Self::ride_out), in place of its backoff. By default it does, unless the backoff is
    /// your own or there are fewer than 5 attempts, and `ride_out` is its default.
    pub fn spread(mut self, spread: bool) -> Self {
        self.settings.written.spread = Some(spread);
        self
    }

    /// No attempt starts this long after the first, or later. It cuts off nothing that is in flight.
    /// Default 30 s, or twice [`ride_out`](Self::ride_out) or [`attempt_timeout`](Self::attempt_timeout) if that is longer.
    pub fn deadline(mut self, deadline: impl Into<Option<Duration>>) -> Self {
        self.settings.written.deadline = Some(deadline.into());
        self
    }

    /// Cuts off an attempt that has no response after this long. Default none.
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.settings.attempt_timeout = timeout.into();
        self
    }

    /// Cuts off the request this long after it began, waits included. Default none.
    pub fn total_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.settings.total_timeout = timeout.into();
        self
    }

    /// Cuts off a client's upload or response body when the peer has let nothing move for this long.
    /// Time spent waiting for the upload's source or the response's reader does not count.
    /// By default nothing is cut off, and a download that crawls for 30 s is [resumed](crate::RetryLayer::resuming) if it can be.
    pub fn idle_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        (self.settings.idle_timeout, self.settings.resume_after) = (timeout.into(), None);
        self
    }

    /// Starts a further attempt beside a slow one, for requests that are safe to repeat. The first
    /// success wins and the rest are dropped. Default none.
    pub fn hedge(mut self, hedge: impl Into<Option<Hedge>>) -> Self {
        self.settings.hedge = hedge.into();
        self
    }

    /// The bucket that retries draw on. Default [`Budget::default`]. With `None`, retries can
    /// multiply the load on a failing destination by `max_attempts`.
    pub fn budget(mut self, budget: impl Into<Option<Budget>>) -> Self {
        self.settings.budget = budget.into();
        self
    }

    /// Whether first attempts wait too, for a destination's hints, for the pace that its rate limit
    /// allows, and while it is down. Turn it on for a batch. Default off.
    pub fn cooldown(mut self, shared: bool) -> Self {
        self.settings.cooldown = shared;
        self
    }

    /// Whether first attempts are refused once their destination has been down for
    /// [`ride_out`](Self::ride_out), apart from one probe a second. This is a circuit breaker. To notice a
    /// hang it needs a timeout, such as [`attempt_timeout`](Self::attempt_timeout). Default off.
    pub fn fail_fast(mut self, fail_fast: bool) -> Self {
        self.settings.fail_fast = fail_fast;
        self
    }

    /// Whether an attempt is the last if another retry layer gave up inside it. Default on. Turn it
    /// off for a job that should start over after its own calls have failed; the attempts then multiply.
    pub fn inner_layer_decides(mut self, decides: bool) -> Self {
        self.settings.inner_layer_decides = decides;
        self
    }
}

/// What is worth another try.
impl PolicyBuilder {
    /// The transient HTTP statuses, in place of the default: 429 and every 5xx.
    pub fn statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.settings.statuses = self.checked("statuses", statuses);
        self
    }

    /// The statuses with which your server says that it did nothing, so that even a POST is retried.
    /// Default none, since a 429 or a 503 can follow a partial write.
    pub fn not_applied(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.settings.not_applied = self.checked("not_applied", statuses);
        self
    }

    /// The statuses that get [`Verdict::Elsewhere`], such as a 404 from a mirror that may lack a file. Default none.
    pub fn elsewhere(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.settings.elsewhere = self.checked("elsewhere", statuses);
        self
    }

    fn checked(
        &mut self,
        field: &'static str,
        statuses: impl IntoIterator<Item = u16>,
    ) -> Statuses {
        self.bad_status.take_if(|(other, _)| *other == field);
        Statuses::new(statuses)
            .inspect_err(|bad| self.bad_status = Some((field, *bad)))
            .unwrap_or_default()
    }

    /// The transient gRPC codes, such as `tonic::Code::Unavailable`. Listing any declares the
    /// route's calls safe to repeat. With none listed, only `UNAVAILABLE` is transient.
    pub fn grpc_codes(mut self, codes: impl IntoIterator<Item = impl Into<i32>>) -> Self {
        let failures = 1..GRPC_CODE_NAMES.len() as i32;
        let add = |set, code| match failures.contains(&code) {
            true => Ok(set | 1 << code),
            false => Err(code),
        };
        let codes = codes.into_iter().map(Into::into).try_fold(0, add);
        (self.settings.grpc_codes, self.bad_code) = (codes.unwrap_or_default(), codes.err());
        self
    }

    /// Classifies a response by its status and headers. `None` leaves it to the default.
    pub fn classify_response(
        mut self,
        classify: impl Fn(StatusCode, &HeaderMap) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.settings.classify_response = Some(UserFn(Arc::new(classify)));
        self
    }

    /// Classifies a response by up to `limit` bytes of its body, which the caller still gets whole.
    /// `None` leaves it to the default.
    ///
    /// Every response that [`classify_response`](Self::classify_response) does not decide is held
    /// until that much has arrived. For a stream, use [`classify_stream`](Self::classify_stream).
    pub fn classify_body(
        mut self,
        limit: usize,
        classify: impl Fn(StatusCode, &HeaderMap, &[u8]) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        let scan = move |status, headers: &HeaderMap, bytes: &[u8], is_all| match is_all {
            true => classify(status, headers, bytes).map_or(Scan::HandOver, Scan::Verdict),
            false => Scan::NeedMore,
        };
        self.settings.classify_body = Some((limit, UserFn(Arc::new(scan))));
        self
    }

    /// Classifies a response by the start of its body, as that arrives. It takes the place of a
    /// [`classify_body`](Self::classify_body).
    ///
    /// `classify` first sees no bytes, and then all the bytes so far whenever more have come. If it
    /// still needs more at `limit` bytes or at the body's end, the default verdict stands. The wait
    /// counts towards `attempt_timeout`, and the caller gets the body whole.
    pub fn classify_stream(
        mut self,
        limit: usize,
        classify: impl Fn(StatusCode, &HeaderMap, &[u8]) -> Scan + Send + Sync + 'static,
    ) -> Self {
        let scan =
            move |status, headers: &HeaderMap, bytes: &[u8], _| classify(status, headers, bytes);
        self.settings.classify_body = Some((limit, UserFn(Arc::new(scan))));
        self
    }

    /// Classifies an error of the inner service. `None` leaves it to the default.
    pub fn classify_error(
        mut self,
        classify: impl Fn(&(dyn StdError + 'static)) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        self.settings.classify_error = Some(UserFn(Arc::new(classify)));
        self
    }

    /// Reads a successful response up to this many bytes before handing it over, so that a failure
    /// in mid-body can be retried. The rest of a longer one streams. Default none.
    pub fn buffer_responses(mut self, limit: impl Into<Option<usize>>) -> Self {
        self.settings.buffer_responses = limit.into();
        self
    }
}

/// What is safe to send again, and how.
impl PolicyBuilder {
    /// Declares requests harmless to repeat, or not, whatever their method.
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.settings.idempotent = Some(idempotent);
        self
    }

    /// Whether an `Idempotency-Key` on a request makes it safe to repeat. By default it does on a
    /// client, and does not where the key is someone else's: on [`server`](crate::RetryLayer::server)
    /// and after [`distrust_keys`](crate::RetryLayer::distrust_keys).
    pub fn trust_keys(mut self, trust: bool) -> Self {
        self.settings.trust_keys = Some(trust);
        self
    }

    /// Gives each request that has neither an idempotent method nor an `Idempotency-Key` a random
    /// key, the same for all its attempts. Only for servers that honour the header. Default off.
    pub fn generate_key(mut self, generate: bool) -> Self {
        self.settings.generate_key = generate;
        self
    }

    /// Declares whether one call of the inner service, or of a closure, sends one request and
    /// follows no redirect. With `true`, a connect error or a refusal proves that nothing was sent.
    /// With `false`, no error does. By default the layer looks for proof itself, which it cannot
    /// find for reqwest or a closure.
    pub fn sends_once(mut self, once: bool) -> Self {
        self.settings.sends_once = Some(once);
        self
    }

    /// The most bytes of a streamed request body that are kept for a retry. A longer one goes out
    /// whole, once. Default 1 MiB.
    pub fn replay_limit(mut self, bytes: usize) -> Self {
        self.settings.replay_limit = bytes;
        self
    }

    /// Whether a layer that is [`resuming`](crate::RetryLayer::resuming) continues a body that ends
    /// early. Default on.
    pub fn resume(mut self, resume: bool) -> Self {
        self.settings.resume = resume;
        self
    }

    /// Runs before each retry or hedge of an HTTP request, with its head and the attempt before.
    /// The head it returns is used from then on. An error ends the request, or for a hedge only
    /// calls that off. It does not run for closures.
    ///
    /// It runs once for each attempt, just before that is sent. The budget and the hints are those of
    /// the request's own host, so to retry at another, use [`Endpoints`](crate::Endpoints).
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
        self.settings.before_retry = Some(UserFn(Arc::new(move |head, last| {
            Box::pin(hook(head, last))
        })));
        self
    }
}

impl PolicyBuilder {
    /// Finds the first setting that is not valid.
    pub(super) fn check(&self) -> Result<(), BuildError> {
        fn require<T: std::fmt::Debug>(
            field: &str,
            value: T,
            valid: impl FnOnce(&T) -> bool,
            rule: &str,
        ) -> Result<(), BuildError> {
            (valid(&value).then_some(())).ok_or_else(|| BuildError::new(field, value, rule))
        }
        let settings = &self.settings;
        let rule = "must be at least 1, since it counts the first attempt";
        require("max_attempts", settings.max_attempts, |n| *n > 0, rule)?;
        let grows = |factor: &f64| factor.is_finite() && *factor >= 1.0;
        let rule = "must be a finite number, at least 1";
        require("backoff.factor", settings.backoff.factor, grows, rule)?;
        for (field, timeout) in [
            ("attempt_timeout", settings.attempt_timeout),
            ("total_timeout", settings.total_timeout),
            ("idle_timeout", settings.idle_timeout),
        ] {
            let rule = "must be longer than zero; for no timeout, use none";
            timeout.map_or(Ok(()), |t| require(field, t, |t| !t.is_zero(), rule))?;
        }
        if let Some(Hedge::Percentile(percentile)) = settings.hedge {
            let rule = "a percentile must be above 0 and below 100";
            require("hedge.after", percentile, |p| *p > 0.0 && *p < 100.0, rule)?;
        }
        if let Some(budget) = settings.budget {
            let rule = "must be at least 1; for no retries, set max_attempts to 1";
            require("budget.tokens", budget.tokens, |n| *n > 0, rule)?;
            let is_rate = |rate: &f64| rate.is_finite() && *rate >= 0.0;
            let rule = "must be a finite number, at least 0";
            require("budget.per_answer", budget.per_answer, is_rate, rule)?;
            require("budget.per_second", budget.per_second, is_rate, rule)?;
        }
        let rule = "must be a status from 100 to 599";
        (self.bad_status).map_or(Ok(()), |(field, s)| Err(BuildError::new(field, s, rule)))?;
        let rule = "must be a gRPC code for a failure, from 1 to 16";
        (self.bad_code).map_or(Ok(()), |c| Err(BuildError::new("grpc_codes", c, rule)))
    }
}
