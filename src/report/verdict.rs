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
    /// One of the last two with a wait, from [`after`](Self::after). A report shows the verdict and
    /// the wait apart, and never this.
    #[doc(hidden)]
    Later(Wait),
}

/// The contents of [`Verdict::Later`].
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wait {
    /// As bytes, so that a verdict needs no padding.
    millis: [u8; 4],
    is_not_applied: bool,
}

partial_debug!(Wait, |it| verdict: Verdict::Later(*it).split().0, wait: Verdict::Later(*it).split().1);

impl Verdict {
    /// Whether another try might work.
    pub const fn is_transient(self) -> bool {
        !matches!(self, Self::Success | Self::Permanent)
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
        let millis = u32::try_from(wait.as_nanos().div_ceil(1_000_000)).unwrap_or(u32::MAX);
        match self.split().0 {
            verdict if verdict.is_transient() => Self::Later(Wait {
                millis: millis.to_le_bytes(),
                is_not_applied: verdict == Self::NotApplied,
            }),
            verdict => verdict,
        }
    }

    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self.split().0 {
            Self::Success => "success",
            Self::Permanent => "permanent",
            Self::NotApplied => "not_applied",
            Self::Transient | Self::Later(_) => "transient",
        }
    }

    /// The verdict without its wait, and that wait or zero.
    #[inline]
    pub(crate) const fn split(self) -> (Self, Duration) {
        let Self::Later(Wait {
            millis,
            is_not_applied,
        }) = self
        else {
            return (self, Duration::ZERO);
        };
        let verdict = if is_not_applied {
            Self::NotApplied
        } else {
            Self::Transient
        };
        (
            verdict,
            Duration::from_millis(u32::from_le_bytes(millis) as u64),
        )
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
