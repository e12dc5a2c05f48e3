use std::time::Duration;

/// What one attempt came to: whether another try might work, and whether this one took effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// The attempt worked.
    Success,
    /// It failed, and another try would fail too.
    Permanent,
    /// It failed and another try might work, but it may have taken effect. Only a request that is
    /// safe to repeat is retried.
    Transient,
    /// It failed, another try might work, and it had no effect. Any request is retried.
    NotApplied,
    /// The request failed and had no effect, and the destination is well, as after a deadlock or with
    /// a stale token. Any request is retried, and that takes no token. A report shows it as `NotApplied`.
    Conflict,
    /// This endpoint cannot serve the request, and did nothing. Each of the route's other
    /// [`Endpoints`](crate::Endpoints) is asked once, with no backoff. A report shows it as `Permanent`.
    Elsewhere,
    /// A transient verdict from [`after`](Self::after) or [`rate_limited`](Self::rate_limited). A report never shows this.
    #[doc(hidden)]
    Later(Wait),
}

/// The contents of [`Verdict::Later`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    /// As bytes, so that a verdict needs no padding.
    millis: [u8; 4],
    is_not_applied: bool,
    pub(crate) cause: Cause,
}

/// Why an attempt failed, beyond what a report shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    Unstated,
    Conflict,
    Elsewhere,
    RateLimit,
}

impl Verdict {
    /// Whether another try at the same destination might work.
    pub const fn is_transient(self) -> bool {
        !matches!(self, Self::Success | Self::Permanent | Self::Elsewhere)
    }

    /// This verdict, with a wait that the server has asked for in its own way. It acts as a
    /// `Retry-After` does. It is rounded up to a millisecond and cut to 49 days, and it changes
    /// nothing about a verdict that is not transient.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_reprise::{Policy, Verdict};
    ///
    /// let policy = Policy::builder().classify_response(|status, headers| {
    ///     let seconds = headers.get("x-backoff")?.to_str().ok()?.parse().ok()?;
    ///     (status == 403).then_some(Verdict::NotApplied.after(Duration::from_secs(seconds)))
    /// });
    /// ```
    #[must_use]
    pub fn after(self, wait: Duration) -> Self {
        self.with(wait, self.split().2)
    }

    /// This verdict, for a refusal by a rate limit. It acts as a 429 does: the retry takes no token,
    /// and waits for the destination's pace. It changes nothing about a verdict that is not transient.
    #[must_use]
    pub fn rate_limited(self) -> Self {
        self.with(self.split().1, Cause::RateLimit)
    }

    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self.split().0 {
            Self::Success => "success",
            Self::NotApplied => "not_applied",
            Self::Transient => "transient",
            _ => "permanent",
        }
    }

    fn with(self, wait: Duration, cause: Cause) -> Self {
        let millis = u32::try_from(wait.as_nanos().div_ceil(1_000_000))
            .unwrap_or(u32::MAX)
            .to_le_bytes();
        let is_not_applied = self.split().0 == Self::NotApplied;
        if self.is_transient() {
            Self::Later(Wait {
                millis,
                is_not_applied,
                cause,
            })
        } else {
            self
        }
    }

    /// The verdict as a report shows it, its wait or zero, and its cause.
    #[inline]
    pub(crate) const fn split(self) -> (Self, Duration, Cause) {
        match self {
            Self::Conflict => (Self::NotApplied, Duration::ZERO, Cause::Conflict),
            Self::Elsewhere => (Self::Permanent, Duration::ZERO, Cause::Elsewhere),
            Self::Later(wait) => (
                if wait.is_not_applied {
                    Self::NotApplied
                } else {
                    Self::Transient
                },
                Duration::from_millis(u32::from_le_bytes(wait.millis) as u64),
                wait.cause,
            ),
            _ => (self, Duration::ZERO, Cause::Unstated),
        }
    }
}

/// What [`classify_stream`](crate::PolicyBuilder::classify_stream) makes of the bytes so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scan {
    /// They do not decide it yet.
    NeedMore,
    /// Stop reading, and go by the status.
    HandOver,
    /// Stop reading, and go by this verdict.
    Verdict(Verdict),
}
