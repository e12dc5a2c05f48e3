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
}

impl Verdict {
    /// Whether another try might work.
    pub const fn is_transient(self) -> bool {
        matches!(self, Self::Transient | Self::NotApplied)
    }

    /// The name used in reports, logs and metrics.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Permanent => "permanent",
            Self::Transient => "transient",
            Self::NotApplied => "not_applied",
        }
    }
}
