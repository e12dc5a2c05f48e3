use std::hash::{BuildHasher, Hash};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::http::{Body, Options};
use crate::policy::Policy;
use crate::report::BoxError;
use crate::time::earlier;

/// Settings for one request. Put it in the request's extensions, or for a closure give it to
/// [`RetryLayer::with_override`](crate::RetryLayer::with_override).
///
/// ```
/// use std::time::Duration;
/// use tower_reprise::Override;
///
/// let request = http::Request::post("http://search.internal/query")
///     .extension(Override::new().idempotent(true).deadline(Duration::from_secs(2)))
///     .body(())?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Override {
    pub(super) policy: Option<Policy>,
    pub(super) until: Option<Instant>,
    pub(super) options: Options,
}

impl Override {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this policy in place of the route's.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Declares the request harmless to repeat, or not, whatever its method, headers and policy.
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.options.idempotent = Some(idempotent);
        self
    }

    /// Uses this deadline in place of the policy's.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.options.deadline = Some(deadline);
        self
    }

    /// Sets a hard limit, such as a handler's [`Deadline`](crate::Deadline). No attempt starts from
    /// then on, not even the first, and one that is in flight is cut off, as is a client's response body.
    /// The policy's own limits hold too. It is a time on the layer's clock.
    pub fn until(mut self, limit: impl Into<Instant>) -> Self {
        self.until = Some(limit.into());
        self
    }

    /// Gives the request the budget and the cooldown of `key` at its destination, so that one
    /// tenant's failures cost the others nothing. Only a hash of the key is kept.
    pub fn budget_key(mut self, key: impl Hash) -> Self {
        let hash = foldhash::quality::FixedState::default().hash_one(key);
        self.options.budget_key = Some(NonZeroU64::MIN | hash);
        self
    }

    /// Makes a streamed body anew for each retry, so that an upload of any size can be retried and
    /// none of it is kept in memory. It must give the same bytes as the request's own body. Such a
    /// request is not hedged.
    pub fn body_factory(
        mut self,
        make: impl Fn() -> Result<Body, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.options.factory = Some(Arc::new(make));
        self
    }

    /// These settings, and those of `other` that they leave out. The earlier hard limit holds.
    pub(super) fn or(&self, other: &Self) -> Self {
        let (own, others) = (self.options.clone(), other.options.clone());
        Self {
            policy: self.policy.clone().or(other.policy.clone()),
            until: earlier(self.until, other.until),
            options: Options {
                idempotent: own.idempotent.or(others.idempotent),
                deadline: own.deadline.or(others.deadline),
                factory: own.factory.or(others.factory),
                budget_key: own.budget_key.or(others.budget_key),
            },
        }
    }
}

partial_debug!(Override, |own|
    policy: own.policy, idempotent: own.options.idempotent, deadline: own.options.deadline,
    until: own.until);
