//! Workers that share a list of jobs, against a rate limit. Times are in seconds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use tower_reprise::Policy;

use super::limit::{Limit, Limiter, Rule, log_uniform};
use super::world::{Fault, Outcome, Traffic, World};

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub name: &'static str,
    pub limit: Limit,
    pub jobs: usize,
    pub workers: usize,
    pub processes: usize,
    pub success: f64,
}

/// The policy that the manual gives for a batch.
pub fn policy() -> Policy {
    let policy = Policy::builder()
        .cooldown(true)
        .deadline(Duration::from_secs(600));
    policy.build().expect("a valid policy")
}

impl Batch {
    pub fn all() -> [Self; 10] {
        let batch = |name, (rule, rate, hints), jobs, workers| Self {
            name,
            limit: Limit::new(rule, rate, hints),
            jobs,
            workers,
            processes: 1,
            success: 0.05,
        };
        let (bucket, minute) = (Rule::Bucket(100.0), Rule::Fixed(60.0));
        let mut raised = batch(
            "20/s, then 200/s",
            (Rule::Bucket(20.0), 20.0, false),
            20_000,
            64,
        );
        raised.limit.change = Some((60.0, 10.0));
        [
            batch("100/s", (bucket, 100.0, false), 10_000, 64),
            batch("100/s, hints", (bucket, 100.0, true), 10_000, 64),
            Self {
                success: 4.0,
                ..batch(
                    "8/s, 4 s answers",
                    (Rule::Bucket(480.0), 8.0, true),
                    5000,
                    200,
                )
            },
            batch("600 a minute", (minute, 10.0, false), 6000, 16),
            batch("600/min, hints", (minute, 10.0, true), 6000, 16),
            batch("0.5/s, burst 5", (Rule::Bucket(5.0), 0.5, false), 1000, 8),
            Self {
                success: 0.5,
                ..batch("20 at once", (Rule::AtOnce(0.5), 40.0, false), 5000, 64)
            },
            raised,
            Self {
                processes: 10,
                ..batch("10 processes", (bucket, 100.0, false), 20_000, 160)
            },
            batch("all at once", (bucket, 100.0, true), 10_000, 10_000),
        ]
    }

    /// A batch from a seed, with a limit from one a minute to 3,000 a second.
    pub fn draw(seed: u64) -> Self {
        let rng = &mut fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut limit = Limit::draw(log_uniform(rng, 1.0 / 60.0, 3000.0), rng);
        // It lasts a few of the longest windows, and no worker's wait for its turn passes the deadline.
        let jobs = (limit.rate * 240.0).clamp(1000.0, 30_000.0) as usize;
        let workers = (log_uniform(rng, 4.0, 256.0).max(limit.rate * 0.15))
            .min(limit.rate * 120.0)
            .max(1.0) as usize;
        let (mut name, mut processes) = ("steady", 1);
        match rng.u8(..5) {
            0 => (name, limit.change) = ("dropping", Some((jobs as f64 / limit.rate / 3.0, 0.5))),
            1 => (name, processes) = ("shared", workers.min(log_uniform(rng, 2.0, 40.0) as usize)),
            2 => (name, limit.noise) = ("noisy", log_uniform(rng, 0.003, 0.03)),
            _ => {}
        }
        Self {
            name,
            limit,
            jobs,
            workers,
            processes,
            success: 0.05,
        }
    }

    pub fn world(&self, seed: u64) -> World {
        World {
            seed,
            traffic: Traffic::Workers(self.workers),
            requests: self.jobs,
            clients: self.processes,
            hosts: (1, 1),
            success: self.success,
            failure: 0.01,
            spread: 0.0,
            fault: Fault::Limited(self.limit),
            broken: 0.0,
        }
    }

    /// The refusals for each 100 jobs, beyond one for each worker.
    pub fn later_refusals(&self, outcome: &Outcome) -> f64 {
        (outcome.refusals - 100.0 * self.workers as f64 / self.jobs as f64).max(0.0)
    }

    /// How long it takes a caller who knows the limit, and sends each job as soon as it would be accepted.
    pub fn best_time(&self) -> f64 {
        let (mut limiter, mut now) = (Limiter::new(self.limit), 0.0_f64);
        let mut free = BinaryHeap::from(vec![Reverse(Duration::ZERO); self.workers]);
        for _ in 0..self.jobs {
            now = now.max(free.pop().map_or(0.0, |at| at.0.as_secs_f64()));
            while let Err(wait) = limiter.take(now) {
                now += wait.max(1e-6);
            }
            free.push(Reverse(Duration::from_secs_f64(now + self.success)));
        }
        now + self.success
    }
}
