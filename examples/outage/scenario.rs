//! The faults, and the server that suffers them. Times are in seconds.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// This share of attempts fails.
    Share(f64),
    /// Down during the scored window.
    Down,
    /// Down for this long. It can serve half as much again as the usual rate, as in an overload.
    DownThenBusy(f64),
    /// Down for the first of these times in every stretch of the second.
    Blinks(f64, f64),
    /// Five seconds' worth arrives at once, and fails.
    Burst,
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
    /// How many milliseconds a success takes. A failure takes 10.
    pub success_ms: u64,
    /// The share of requests that always get a 500. They are not scored.
    pub broken: f64,
}

/// Where a request goes.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub host: usize,
    pub is_broken: bool,
}

/// Traffic runs this long before the window, so that budgets which are earned have been, and at least
/// this long after it, so that its last requests are not alone.
const MARGIN: f64 = 5.0;

impl Scenario {
    pub fn new(name: &'static str, fault: Fault, rate: f64, scored: f64) -> Self {
        let window = match fault {
            Fault::Batch | Fault::Burst => 0.0..scored,
            _ => MARGIN..MARGIN + scored,
        };
        let end = window.end
            + if let Fault::Down = fault {
                20.0
            } else {
                MARGIN
            };
        Self {
            name,
            fault,
            rate,
            window,
            end,
            success_ms: 10,
            broken: 0.0,
        }
    }

    /// Traffic starts earlier by the time of an answer, so that the window finds it flowing.
    pub fn with_success_ms(mut self, success_ms: u64) -> Self {
        self.success_ms = success_ms;
        self.with_lead(success_ms as f64 / 1e3)
    }

    /// Traffic starts two minutes earlier, so that the broken requests have drained every budget.
    pub fn with_broken_tenth(mut self) -> Self {
        self.broken = 0.1;
        self.with_lead(120.0)
    }

    /// Traffic starts this many seconds earlier.
    pub fn with_lead(mut self, lead: f64) -> Self {
        if self.window.start > 0.0 {
            self.window = self.window.start + lead..self.window.end + lead;
            self.end += lead;
        }
        self
    }

    pub fn all() -> [Self; 15] {
        let usual = |name, fault, scored| Self::new(name, fault, 200.0, scored);
        [
            usual("flaky", Fault::Share(0.05), 60.0),
            usual("brownout", Fault::Share(0.3), 60.0),
            usual("restart", Fault::Down, 2.0),
            usual("long restart", Fault::Down, 12.0),
            usual("slow restart", Fault::Down, 3.0).with_success_ms(2000),
            usual("busy restart", Fault::DownThenBusy(5.0), 45.0),
            usual("restart, bad URL", Fault::Down, 2.0).with_broken_tenth(),
            usual("flaky, bad URL", Fault::Share(0.05), 60.0).with_broken_tenth(),
            usual("slow burst", Fault::Burst, 60.0).with_success_ms(2000),
            usual("outage", Fault::Down, 60.0),
            usual("overload", Fault::Overload(10.0), 75.0),
            Self::new("quiet", Fault::Blinks(1.0, 20.0), 0.5, 10_000.0),
            Self::new("lone", Fault::Blinks(12.0, 100.0), 0.02, 250_000.0),
            usual("dead host", Fault::DeadHost, 60.0),
            Self::new("batch", Fault::Batch, 100.0, 30.0),
        ]
    }

    /// Each request's time and target.
    pub fn arrivals(&self, rng: &mut fastrand::Rng) -> Vec<(f64, Target)> {
        let target = |rng: &mut fastrand::Rng| Target {
            host: if let Fault::DeadHost = self.fault {
                rng.usize(..4)
            } else {
                0
            },
            is_broken: self.broken > 0.0 && rng.f64() < self.broken,
        };
        let mut at_once = |seconds| vec![(0.0, target(rng)); (self.rate * seconds) as usize];
        match self.fault {
            Fault::Batch => return at_once(10.0),
            Fault::Burst => return at_once(5.0),
            _ => {}
        }
        let (start, mut now) = (self.window.start, 0.0);
        std::iter::from_fn(|| {
            let surge =
                matches!(self.fault, Fault::Overload(s) if (start..start + s).contains(&now));
            now -= (1.0 - rng.f64()).ln() / (self.rate * if surge { 2.0 } else { 1.0 });
            (now < self.end).then(|| (now, target(rng)))
        })
        .collect()
    }

    pub fn scores(&self, target: Target) -> bool {
        !target.is_broken && !matches!((self.fault, target.host), (Fault::DeadHost, 0))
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
    pub fn answer(&mut self, now: f64, target: Target) -> (u16, u64) {
        let Scenario { fault, rate, .. } = self.scenario;
        let ((room, then), start) = (self.room, self.scenario.window.start);
        if target.is_broken {
            return (500, 10);
        }
        let fails = match fault {
            Fault::Share(share) => self.rng.f64() < share,
            Fault::Down => self.scenario.window.contains(&now),
            Fault::Blinks(down, every) => now % every < down,
            Fault::Burst => now < 0.005,
            Fault::DownThenBusy(down) if (start..start + down).contains(&now) => true,
            Fault::DownThenBusy(_) => !self.has_room(now, rate * 1.5),
            Fault::DeadHost => target.host == 0 || self.rng.f64() < 0.05,
            Fault::Overload(_) => !self.has_room(now, rate * 1.25),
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
        if fails {
            (503, 10)
        } else {
            (200, self.scenario.success_ms)
        }
    }

    /// Serves or refuses an attempt. It can run a fifth of a second's work ahead, or behind.
    fn has_room(&mut self, now: f64, capacity: f64) -> bool {
        let ((room, then), slack) = (self.room, (capacity / 5.0).max(2.0));
        let room = (room + (now - then) * capacity).clamp(-slack, slack);
        self.room = (room - if room >= 1.0 { 1.0 } else { 0.3 }, now);
        room >= 1.0
    }
}
