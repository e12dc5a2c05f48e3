use std::sync::Arc;
use std::time::Duration;

use super::PolicyBuilder;
use crate::engine::Timing;
use crate::http::{Rules, Statuses};
use crate::schedule::{Decision, SimulateError, Simulation, Verdict, simulate};

/// What to retry, how often and how soon. An immutable value, cheap to clone; state such as the
/// budget's tokens lives in the layer.
///
/// The default makes up to 5 attempts within 30 s, backing off from 200 ms, on 429, any 5xx and
/// transient transport errors, and only where repeating the request is safe.
///
/// ```
/// use std::time::Duration;
/// use tower_reprise::{Decision, Policy, Verdict};
///
/// let policy = Policy::builder().max_attempts(8).deadline(Duration::from_secs(300)).build()?;
/// assert_eq!(policy.classify(503), Verdict::Transient);
/// assert_eq!(
///     policy.decide(3, Verdict::Transient, Duration::ZERO, 1.0),
///     Decision::Retry(Duration::from_millis(800)),
/// );
/// # Ok::<(), tower_reprise::BuildError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Policy {
    pub(super) timing: Arc<Timing>,
    pub(super) rules: Arc<Rules>,
}

impl Policy {
    /// A builder that starts from the defaults.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// One attempt. Requests are not copied or recorded.
    pub fn never() -> Self {
        Self::builder().max_attempts(1).assemble()
    }

    /// The verdict on an HTTP status, going by the policy's `statuses` alone.
    pub fn classify(&self, status: u16) -> Verdict {
        self.rules.statuses.classify(status)
    }

    /// What follows when attempt number `attempt` of a request that is safe to repeat ends with
    /// `verdict`, `elapsed` after the first began. `draw`, from 0 to 1, places the delay within
    /// its jitter; 1 gives the longest.
    pub fn decide(&self, attempt: u32, verdict: Verdict, elapsed: Duration, draw: f64) -> Decision {
        let progress = self.timing.schedule.progress(attempt, verdict, elapsed);
        self.timing.schedule.decide(&progress, draw)
    }

    /// What the policy does when a request that is safe to repeat gets these statuses, the last of
    /// which repeats. Attempts take no time, and there is no jitter and no budget.
    ///
    /// ```
    /// let run = tower_reprise::Policy::default().simulate(&[503, 503, 200])?;
    /// assert_eq!((run.attempts, run.delays), (3, vec![0.2, 0.4]));
    /// # Ok::<(), tower_reprise::SimulateError>(())
    /// ```
    pub fn simulate(&self, statuses: &[u16]) -> Result<Simulation, SimulateError> {
        Statuses::new(statuses.iter().copied()).map_err(SimulateError::Status)?;
        let verdicts: Vec<_> = statuses.iter().map(|s| self.classify(*s)).collect();
        simulate(&self.timing.schedule, &verdicts)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::builder().assemble()
    }
}
