use std::time::Duration;

/// The token bucket that keeps retries from feeding an outage. Each destination has its own,
/// shared by the routes that have the same settings.
///
/// A retry takes a token, and gets it back if the destination answers it properly. So retries that
/// work are free, and failed ones never exceed
/// `tokens + per_second × seconds + per_answer × healthy answers`. First attempts are never refused.
///
/// ```
/// use tower_reprise::{Budget, Policy};
///
/// let one_of_many_replicas = Budget::default().tokens(4).per_second(0.2);
/// let policy = Policy::builder().budget(one_of_many_replicas).build()?;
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
            tokens: 20,
            per_answer: 0.15,
            per_second: 1.0,
            patience: Duration::from_secs(5),
            max_waiters: 4096,
        }
    }
}

impl Budget {
    /// How many tokens a full bucket holds. Default 20.
    pub fn tokens(self, tokens: u32) -> Self {
        Self { tokens, ..self }
    }

    /// Tokens gained for each answer that is not a transient failure. Default 0.15.
    pub fn per_answer(self, per_answer: f64) -> Self {
        Self { per_answer, ..self }
    }

    /// Tokens gained each second, which is how often a dead host is probed. Default 1.
    pub fn per_second(self, per_second: f64) -> Self {
        Self { per_second, ..self }
    }

    /// How long after the bucket runs dry retries still wait for recovery. Default 5 s.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How many retries may wait for a token at once. Default 4,096.
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        Self {
            max_waiters,
            ..self
        }
    }
}
