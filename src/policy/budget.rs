use std::time::Duration;

/// The token bucket that keeps retries from feeding an outage. Each destination has its own,
/// shared by the routes that have the same settings.
///
/// A retry takes a token, and gets it back if it works. So only retries that fail are paid for.
/// First attempts are never refused. The defaults suit one process or a thousand; to wait longer for
/// a restart, set [`ride_out`](crate::PolicyBuilder::ride_out) and leave these alone.
///
/// ```
/// use tower_reprise::{Budget, Policy};
///
/// let generous = Budget::default().tokens(50).per_answer(0.5);
/// let policy = Policy::builder().budget(generous).build()?;
/// # Ok::<(), tower_reprise::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Budget {
    pub(crate) tokens: u32,
    pub(crate) per_answer: f64,
    pub(crate) per_second: f64,
    pub(crate) patience: Duration,
    pub(crate) max_waiters: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            tokens: 5,
            per_answer: 0.2,
            per_second: 0.05,
            patience: Duration::from_secs(3),
            max_waiters: 16_384,
        }
    }
}

impl Budget {
    /// How many tokens a bucket starts with, and how far time refills it. Answers can earn more. Default 5.
    pub fn tokens(self, tokens: u32) -> Self {
        Self { tokens, ..self }
    }

    /// Tokens gained for each answer that is not a transient failure. Default 0.2.
    pub fn per_answer(self, per_answer: f64) -> Self {
        Self { per_answer, ..self }
    }

    /// Tokens gained each second. A fleet gains this for each of its processes. Default 0.05.
    pub fn per_second(self, per_second: f64) -> Self {
        Self { per_second, ..self }
    }

    /// How long after the bucket runs dry retries still wait for a token. Default 3 s.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How many attempts may wait for one destination at once. Default 16,384.
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        Self {
            max_waiters,
            ..self
        }
    }
}
