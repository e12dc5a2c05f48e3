//! The faults, and the server that suffers them. Times are in seconds.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// This share of attempts fails.
    Share(f64),
    /// Down during the scored window.
    Down,
    /// Down for one second in every twenty.
    Blinks,
    /// It can serve a quarter more than the usual rate, and twice the rate arrives for this long.
    /// Refusing a request costs 0.3 of serving one.
    Overload(f64),
    /// Host 0 of 4 is dead, and the others fail 5%. Failures are scored on those.
    DeadHost,
    /// Ten seconds' worth arrives at once. What exceeds the rate gets 429 with `Retry-After: 1`.
    Batch,
    /// One attempt in a hundred takes a second; the others at least 6 ms, and 10 on average.
    SlowTail,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub fault: Fault,
    /// Poisson arrivals a second.
    pub rate: f64,
    /// Requests that arrive in it are scored, and attempts that start in it are counted.
    pub window: Range<f64>,
    /// When arrivals end.
    pub end: f64,
}

/// Traffic runs this long before the window, so that budgets which are earned have been, and this
/// long after it, so that its last requests are not alone.
const MARGIN: f64 = 5.0;

impl Scenario {
    pub fn new(name: &'static str, fault: Fault, rate: f64, scored: f64) -> Self {
        let window = match fault {
            Fault::Batch => 0.0..scored,
            _ => MARGIN..MARGIN + scored,
        };
        let end = window.end + MARGIN;
        Self {
            name,
            fault,
            rate,
            window,
            end,
        }
    }

    pub fn all() -> [Self; 8] {
        [
            Self::new("flaky", Fault::Share(0.05), 200.0, 60.0),
            Self::new("brownout", Fault::Share(0.3), 200.0, 60.0),
            Self::new("restart", Fault::Down, 200.0, 2.0),
            Self::new("outage", Fault::Down, 200.0, 60.0),
            Self::new("overload", Fault::Overload(10.0), 200.0, 75.0),
            Self::new("quiet", Fault::Blinks, 0.5, 10_000.0),
            Self::new("dead host", Fault::DeadHost, 200.0, 60.0),
            Self::new("batch", Fault::Batch, 100.0, 30.0),
        ]
    }

    /// Each request's time and host.
    pub fn arrivals(&self, rng: &mut fastrand::Rng) -> Vec<(f64, usize)> {
        if let Fault::Batch = self.fault {
            return vec![(0.0, 0); (self.rate * 10.0) as usize];
        }
        let hosts = if let Fault::DeadHost = self.fault {
            4
        } else {
            1
        };
        let mut now = 0.0;
        std::iter::from_fn(|| {
            let surge =
                matches!(self.fault, Fault::Overload(s) if (MARGIN..MARGIN + s).contains(&now));
            now -= (1.0 - rng.f64()).ln() / (self.rate * if surge { 2.0 } else { 1.0 });
            (now < self.end).then(|| (now, rng.usize(..hosts)))
        })
        .collect()
    }

    pub fn scores(&self, host: usize) -> bool {
        !matches!((self.fault, host), (Fault::DeadHost, 0))
    }
}

pub struct Server {
    scenario: Scenario,
    rng: fastrand::Rng,
    /// Requests that it could serve right now, and when that was worked out.
    room: (f64, f64),
}

impl Server {
    pub fn new(scenario: Scenario, rng: fastrand::Rng) -> Self {
        let room = (scenario.rate, 0.0);
        Self {
            scenario,
            rng,
            room,
        }
    }

    /// The status of an attempt that starts `now`, and how many milliseconds it takes.
    pub fn answer(&mut self, now: f64, host: usize) -> (u16, u64) {
        let Scenario { fault, rate, .. } = self.scenario;
        let (room, then) = self.room;
        let fails = match fault {
            Fault::Share(share) => self.rng.f64() < share,
            Fault::Down => self.scenario.window.contains(&now),
            Fault::Blinks => now % 20.0 < 1.0,
            Fault::DeadHost => host == 0 || self.rng.f64() < 0.05,
            Fault::Overload(_) => {
                // It can run a fifth of a second's work ahead, or behind.
                let (capacity, slack) = (rate * 1.25, rate * 0.25);
                let room = (room + (now - then) * capacity).clamp(-slack, slack);
                self.room = (room - if room >= 1.0 { 1.0 } else { 0.3 }, now);
                room < 1.0
            }
            Fault::Batch => {
                let room = if now.floor() > then.floor() {
                    rate
                } else {
                    room
                };
                self.room = (room - 1.0, now);
                return (if room >= 1.0 { 200 } else { 429 }, 10);
            }
            Fault::SlowTail if self.rng.f64() < 0.01 => return (200, 1000),
            Fault::SlowTail => return (200, 6 + (-4.5 * (1.0 - self.rng.f64()).ln()) as u64),
        };
        (if fails { 503 } else { 200 }, 10)
    }
}
