//! Rate limits, as servers enforce them. Times are in seconds.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug)]
pub enum Rule {
    /// A token bucket that holds this many.
    Bucket(f64),
    /// The rate's worth in each fixed window of this length, or in any window of this length.
    Fixed(f64),
    Sliding(f64),
    /// The rate's worth of requests that each take this long, at once.
    AtOnce(f64),
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub rule: Rule,
    /// Requests a second, and from what time on that is multiplied by what.
    pub rate: f64,
    pub change: Option<(f64, f64)>,
    /// Whether a refusal has a `Retry-After`.
    pub hints: bool,
    /// The share of the other attempts that is refused at random.
    pub noise: f64,
}

impl Limit {
    pub const fn new(rule: Rule, rate: f64, hints: bool) -> Self {
        Self {
            rule,
            rate,
            change: None,
            hints,
            noise: 0.0,
        }
    }

    /// A limit of any kind with this `rate`.
    pub fn draw(rate: f64, rng: &mut fastrand::Rng) -> Self {
        let window = rng
            .choice([1.0, 10.0, 60.0_f64])
            .unwrap_or(1.0)
            .max(1.0 / rate);
        let rule = match rng.u8(..4) {
            0 => Rule::Fixed(window),
            1 => Rule::Sliding(window),
            // A bucket must hold what the clock's smallest step brings.
            _ => Rule::Bucket((rate * log_uniform(rng, 0.02, 20.0)).max(1.0 + rate * 0.004)),
        };
        // A window holds a whole number of requests.
        let rate = if let Rule::Bucket(_) = rule {
            rate
        } else {
            (rate * window).round() / window
        };
        Self::new(rule, rate, rng.bool())
    }
}

pub fn log_uniform(rng: &mut fastrand::Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

pub struct Limiter {
    limit: Limit,
    /// The tokens that have been taken from a bucket, and when that was worked out.
    taken: (f64, f64),
    /// When each request that counts against a window stops counting.
    counted: VecDeque<f64>,
}

impl Limiter {
    pub fn new(limit: Limit) -> Self {
        Self {
            limit,
            taken: (0.0, 0.0),
            counted: VecDeque::new(),
        }
    }

    /// Accepts a request `now`, or gives the time until it would.
    pub fn take(&mut self, now: f64) -> Result<(), f64> {
        let factor = self
            .limit
            .change
            .filter(|(from, _)| now >= *from)
            .map_or(1.0, |(_, factor)| factor);
        let rate = self.limit.rate * factor;
        let (window, until) = match self.limit.rule {
            Rule::Bucket(size) => {
                let taken = (self.taken.0 - (now - self.taken.1) * rate).max(0.0);
                let excess = taken + 1.0 - size;
                self.taken = (if excess > 1e-9 { taken } else { taken + 1.0 }, now);
                return if excess > 1e-9 {
                    Err(excess / rate)
                } else {
                    Ok(())
                };
            }
            Rule::Fixed(window) => (window, ((now / window).floor() + 1.0) * window),
            Rule::Sliding(window) | Rule::AtOnce(window) => (window, now + window),
        };
        self.counted
            .drain(..self.counted.partition_point(|end| *end <= now + 1e-9));
        match self.counted.front() {
            Some(end) if self.counted.len() as f64 + 0.5 > rate * window => Err(end - now),
            _ => {
                self.counted.push_back(until);
                Ok(())
            }
        }
    }

    /// As [`take`](Self::take), with the chance refusals, and the wait only as a `Retry-After` gives it.
    pub fn answer(&mut self, now: f64, rng: &mut fastrand::Rng) -> Result<(), Option<u64>> {
        if rng.f64() < self.limit.noise {
            return Err(None);
        }
        (self.take(now)).map_err(|wait| self.limit.hints.then_some(wait.ceil() as u64))
    }
}
