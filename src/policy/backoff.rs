use std::fmt;
use std::time::Duration;

use super::user_fn::UserFn;

/// How delays are spread, so that requests which failed together do not retry together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jitter {
    /// The exact delay.
    None,
    /// Between half and all of the delay.
    #[default]
    Equal,
    /// Between none and all of the delay.
    Full,
}

#[derive(Clone)]
pub(crate) struct Backoff {
    pub base: Duration,
    pub factor: f64,
    /// The user's own delays, which take the place of `base` and `factor`.
    pub custom: Option<UserFn<dyn Fn(u32) -> Duration + Send + Sync>>,
    pub cap: Option<Duration>,
    pub jitter: Jitter,
}

impl fmt::Debug for Backoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.custom {
            Some(_) => f.write_str("custom")?,
            None => write!(f, "{:?} x {}", self.base, self.factor)?,
        }
        write!(f, " up to {:?}, jitter {:?}", self.cap(), self.jitter)
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self {
            base: Duration::from_millis(200),
            factor: 2.0,
            custom: None,
            cap: None,
            jitter: Jitter::Equal,
        }
    }
}

impl Backoff {
    /// Whether its delays are the default ones, before jitter.
    pub(super) fn is_default(&self) -> bool {
        let delays = |of: &Self| (of.base, of.factor, of.cap());
        self.custom.is_none() && delays(self) == delays(&Self::default())
    }

    fn cap(&self) -> Duration {
        self.cap.unwrap_or(match self.custom {
            Some(_) => Duration::MAX,
            None => self.base.max(Duration::from_secs(10)),
        })
    }

    /// The capped delay after failed attempt `attempt`, before jitter: as a duration, and as the
    /// seconds it was computed in, which have not been rounded to nanoseconds.
    pub(crate) fn nominal(&self, attempt: u32) -> (Duration, f64) {
        let exact = |delay: Duration| (delay, seconds(delay));
        match &self.custom {
            Some(delay) => exact(delay(attempt).min(self.cap())),
            // Zero times an overflowed power would be NaN.
            None if self.base.is_zero() => exact(Duration::ZERO),
            None => {
                let grown =
                    seconds(self.base) * self.factor.powf(f64::from(attempt.saturating_sub(1)));
                match Duration::try_from_secs_f64(grown) {
                    Ok(delay) if delay < self.cap() => (delay, grown),
                    _ => exact(self.cap()),
                }
            }
        }
    }

    /// The delay after failed attempt `attempt`. A `draw` of 1 gives the longest.
    pub(crate) fn delay(&self, attempt: u32, draw: f64) -> Duration {
        let (delay, _) = self.nominal(attempt);
        match self.jitter {
            Jitter::Full => self.below(delay, delay, draw),
            _ => self.below(delay, delay - delay / 2, draw),
        }
    }

    /// `wait`, jittered downward by at most `most`.
    pub(crate) fn below(&self, wait: Duration, most: Duration, draw: f64) -> Duration {
        match self.jitter {
            Jitter::None => wait,
            _ => wait - most + share(most, draw),
        }
    }

    /// A wait that the server asked for, jittered upward by at most a fifth, and by at most half
    /// of the `slack` between it and the deadline.
    pub(crate) fn above(&self, hint: Duration, slack: Duration, draw: f64) -> Duration {
        match self.jitter {
            Jitter::None => hint,
            _ => hint.saturating_add(share((hint / 5).min(slack / 2), draw)),
        }
    }
}

/// One division, so that 1.0025 s comes back as the float that `1.0025` is.
fn seconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e9
}

/// `draw` of `whole`. A draw outside 0 to 1 is clamped, and NaN counts as 1.
fn share(whole: Duration, draw: f64) -> Duration {
    if draw < 1.0 {
        Duration::try_from_secs_f64(seconds(whole) * draw.max(0.0))
            .map_or(whole, |part| part.min(whole))
    } else {
        whole
    }
}
