named_enum! {
    /// What one attempt came to: whether another try might work, and whether this one took effect.
    Verdict {
        /// The attempt worked.
        Success = "success",
        /// It failed, and another try would fail too.
        Permanent = "permanent",
        /// It failed and another try might work, but it may have taken effect. Only a request that is
        /// safe to repeat is retried.
        Transient = "transient",
        /// It failed, another try might work, and it had no effect. Any request is retried.
        NotApplied = "not_applied",
    }
}

impl Verdict {
    /// Whether another try might work.
    pub const fn is_transient(self) -> bool {
        matches!(self, Self::Transient | Self::NotApplied)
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
