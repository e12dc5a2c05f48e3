use std::time::Duration;

use super::settings::Settings;
use crate::report::{Answer, Outcome};

/// Keeps the list of delays in memory when a policy retries without end.
const MOST_ATTEMPTS: u32 = 1_000_000;

/// What a policy would do, from [`Policy::simulate`](crate::Policy::simulate).
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Simulation {
    /// Attempts made, the first included.
    pub attempts: u32,
    /// The seconds waited before each retry, rounded to three decimals.
    pub delays: Vec<f64>,
    /// The sum of the rounded delays, rounded again.
    pub total_wait: f64,
    /// How the request ended.
    pub outcome: Outcome,
}

/// Why a simulation could not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SimulateError {
    /// The list of statuses was empty.
    #[error("statuses: the list is empty; give at least one status")]
    Empty,
    /// This status is outside 100 to 599.
    #[error("statuses: {0} is not a status from 100 to 599")]
    Status(u16),
    /// The policy would make more than a million attempts.
    #[error("max_attempts: a simulation is limited to {MOST_ATTEMPTS} attempts")]
    TooLong,
}

/// Runs `settings` over instant attempts with these statuses, the last of which repeats.
pub(crate) fn simulate(settings: &Settings, statuses: &[u16]) -> Result<Simulation, SimulateError> {
    let last = statuses.last().ok_or(SimulateError::Empty)?;
    let mut delays = Vec::new();
    let mut elapsed = Duration::ZERO;
    for attempts in 1..=MOST_ATTEMPTS {
        let status = *statuses.get(delays.len()).unwrap_or(last);
        let progress = settings.plain_progress(attempts, settings.classify(status), elapsed);
        match settings.delay(&progress, 1.0) {
            Ok(delay) => {
                let saving = settings.saving(&progress, Answer::Status(status), 1.0);
                elapsed = elapsed.saturating_add(delay.max(saving));
                let nominal = settings.backoff.nominal(attempts).1;
                delays.push(round(nominal.max(saving.as_secs_f64())));
            }
            Err(reason) => {
                return Ok(Simulation {
                    attempts,
                    total_wait: round(delays.iter().fold(0.0, |sum, delay| sum + delay)),
                    delays,
                    outcome: reason.outcome(),
                });
            }
        }
    }
    Err(SimulateError::TooLong)
}

/// Rounds the float's exact value to three decimals, ties to even.
fn round(seconds: f64) -> f64 {
    let millis = seconds * 1e3;
    // Scaling is itself rounded, which matters only beside a tie; formatting is exact but slow.
    if millis < 1e9 && (millis.fract() - 0.5).abs() > 1e-6 {
        millis.round() / 1e3
    } else {
        format!("{seconds:.3}").parse().unwrap_or(seconds)
    }
}
