use std::sync::Arc;
use std::time::Duration;

use super::decision::Decision;
use super::invalid::BuildError;
use super::settings::{PolicyBuilder, Settings};
use super::simulate::{SimulateError, Simulation, simulate};
use super::statuses::Statuses;
use crate::report::Verdict;

/// What to retry, how often and how soon. An immutable value, cheap to clone; state such as the
/// budget's tokens lives in the layer.
///
/// The default makes up to 5 attempts within 30 s, backing off from 200 ms, on 429, any 5xx and
/// transient transport errors, and only where repeating the request is safe. It waits up to 15 s for a
/// destination that is restarting.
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
#[derive(Clone, Debug, Default)]
pub struct Policy(Arc<Settings>);

impl Policy {
    /// A builder that starts from the defaults.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// A builder that starts from this policy.
    pub fn to_builder(&self) -> PolicyBuilder {
        let mut builder = Self::builder();
        builder.settings.clone_from(&self.0);
        builder
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.0
    }

    /// One attempt. Headers are not copied, and bodies are not recorded.
    pub fn never() -> Self {
        Self(Arc::new(Self::builder().max_attempts(1).settings.resolve()))
    }

    /// The verdict on an HTTP status, going by the policy's lists of statuses alone.
    pub fn classify(&self, status: u16) -> Verdict {
        self.0.classify(status)
    }

    /// What follows when attempt number `attempt` of a request that is safe to repeat ends with
    /// `verdict`, `elapsed` after the first began. `draw`, from 0 to 1, places the delay within
    /// its jitter; 1 gives the longest. This is the backoff, without any wait for `ride_out`.
    pub fn decide(&self, attempt: u32, verdict: Verdict, elapsed: Duration, draw: f64) -> Decision {
        let progress = self.0.plain_progress(attempt, verdict, elapsed);
        (self.0.delay(&progress, draw)).map_or_else(Decision::Stop, Decision::Retry)
    }

    /// What the policy does when a request that is safe to repeat gets these statuses, the last of
    /// which repeats. The request is alone, attempts take no time, and there is no jitter and no budget.
    ///
    /// ```
    /// let run = tower_reprise::Policy::default().simulate(&[503, 503, 200])?;
    /// assert_eq!((run.attempts, run.delays), (3, vec![0.2, 0.4]));
    /// # Ok::<(), tower_reprise::SimulateError>(())
    /// ```
    pub fn simulate(&self, statuses: &[u16]) -> Result<Simulation, SimulateError> {
        Statuses::new(statuses.iter().copied()).map_err(SimulateError::Status)?;
        simulate(&self.0, statuses)
    }
}

impl PolicyBuilder {
    /// The policy, or the first setting that is not valid.
    pub fn build(self) -> Result<Policy, BuildError> {
        self.check()?;
        Ok(Policy(Arc::new(self.settings.resolve())))
    }
}
