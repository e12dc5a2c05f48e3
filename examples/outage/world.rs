//! Worlds that nobody has tuned to: traffic, clients, servers and a fault, all drawn from a seed.
//! Times are in seconds.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tower::ServiceExt;
use tower_reprise::{Endpoints, Match, Policy, Routes};

use super::contender::{Backend, Contender, Request};
use super::limit::{Limit, Limiter, log_uniform};
use super::trial::{paused, response};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Family {
    OneHost,
    /// Replicas that share the fault.
    Replicas,
    /// Replicas of which some have it.
    SomeFaulty,
}

#[derive(Clone, Copy, Debug)]
pub enum Traffic {
    /// So many a second.
    Poisson(f64),
    /// So many, each of which waits for its last answer.
    Workers(usize),
    AtOnce,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// This share of attempts gets this status.
    Flaky(f64, u16),
    Down(Range<f64>),
    Limited(Limit),
}

#[derive(Clone, Debug)]
pub struct World {
    pub seed: u64,
    pub traffic: Traffic,
    pub requests: usize,
    pub clients: usize,
    /// How many hosts there are, and how many of them have the fault.
    pub hosts: (usize, usize),
    pub success: f64,
    pub failure: f64,
    /// An attempt takes up to this share more or less than those times.
    pub spread: f64,
    pub fault: Fault,
    /// The share of requests that is for a URL which always gives 500. They are not scored.
    pub broken: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The percentage of requests that failed.
    pub failed: f64,
    /// Attempts for each request, and 429s for each 100 requests.
    pub load: f64,
    pub refusals: f64,
    /// When the last request ended.
    pub took: f64,
}

impl World {
    /// The world of this `seed`. Only with `limits` can its fault be a rate limit.
    pub fn new(seed: u64, family: Family, limits: bool) -> Self {
        let rng = &mut fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let whole = |rng: &mut _, low: f64, high: f64| log_uniform(rng, low, high + 1.0) as usize;
        let (requests, success) = (whole(rng, 300.0, 4000.0), log_uniform(rng, 0.005, 20.0));
        let (traffic, length) = match (
            rng.u8(..3),
            log_uniform(rng, 0.5, 1000.0),
            whole(rng, 1.0, 256.0),
        ) {
            (0, rate, _) => (Traffic::Poisson(rate), requests as f64 / rate),
            (1, _, workers) => (
                Traffic::Workers(workers),
                (requests / workers) as f64 * success,
            ),
            _ => (Traffic::AtOnce, 0.0),
        };
        let fault = match rng.u8(..if limits { 3 } else { 2 }) {
            0 => Fault::Flaky(
                log_uniform(rng, 0.03, 0.3),
                if rng.bool() { 503 } else { 500 },
            ),
            1 => {
                let start = length * rng.f64() * 0.8;
                Fault::Down(start..start + log_uniform(rng, 0.1, 12.0))
            }
            _ => {
                // All at once, the demand is that of a batch that is wanted in ten seconds.
                let demand = requests as f64 / if length > 0.0 { length } else { 10.0 };
                Fault::Limited(Limit::draw(demand * log_uniform(rng, 0.1, 1.2), rng))
            }
        };
        let (replicas, share) = (whole(rng, 2.0, 50.0), rng.f64());
        Self {
            seed,
            traffic,
            requests,
            clients: whole(rng, 1.0, 50.0),
            hosts: match family {
                Family::OneHost => (1, 1),
                Family::Replicas => (replicas, replicas),
                Family::SomeFaulty => (replicas, 1 + (share * (replicas - 1) as f64) as usize),
            },
            success,
            failure: if rng.bool() {
                0.01
            } else {
                (success / 2.0).min(6.0)
            },
            spread: if rng.bool() { 0.0 } else { 0.2 },
            fault,
            broken: if rng.u8(..4) == 0 { 0.05 } else { 0.0 },
        }
    }

    /// Our layer with this `policy`, over the world's hosts.
    pub fn ours(&self, policy: &Policy) -> Contender {
        let replicas =
            Endpoints::replicas((0..self.hosts.0).map(|host| format!("http://{host}.test")));
        let routes = match self.hosts.0 {
            1 => Ok(policy.clone().into()),
            _ => Routes::builder(policy.clone())
                .route_to(Match::host("service.test"), policy.clone(), replicas)
                .build(),
        };
        Contender::Reprise(routes.expect("valid routes"))
    }

    /// The servers. A request that names none of them goes to each in turn.
    fn backend(
        &self,
        start: Instant,
        counts: Arc<[AtomicUsize; 2]>,
        rng: fastrand::Rng,
    ) -> Backend {
        let limiter = if let Fault::Limited(limit) = self.fault {
            Some(Limiter::new(limit))
        } else {
            None
        };
        let state = Arc::new((self.clone(), Mutex::new((rng, limiter))));
        Backend::new(tower::service_fn(move |request: Request| {
            let (world, now) = (&state.0, start.elapsed().as_secs_f64());
            let (rng, limiter) = &mut *state.1.lock().expect("no holder panics");
            let turn = counts[0].fetch_add(1, Relaxed) % world.hosts.0;
            let named = request
                .uri()
                .host()
                .and_then(|host| host.strip_suffix(".test")?.parse().ok());
            let (status, hint) = match (&world.fault, limiter) {
                _ if request.uri().path() == "/broken" => (500, None),
                _ if named.unwrap_or(turn) >= world.hosts.1 => (200, None),
                (Fault::Flaky(share, status), _) if rng.f64() < *share => (*status, None),
                (Fault::Down(window), _) if window.contains(&now) => (503, None),
                (_, Some(limiter)) => limiter
                    .answer(now, rng)
                    .map_or_else(|hint| (429, hint), |()| (200, None)),
                _ => (200, None),
            };
            counts[1].fetch_add(usize::from(status == 429), Relaxed);
            let takes = if status == 200 {
                world.success
            } else {
                world.failure
            };
            let takes = takes * (1.0 + world.spread * (2.0 * rng.f64() - 1.0));
            async move {
                sleep(Duration::from_secs_f64(takes)).await;
                Ok(response(status, hint))
            }
        }))
    }

    pub fn run(&self, contender: &Contender) -> Outcome {
        paused(async {
            let (mut rng, start, counts) = (
                fastrand::Rng::with_seed(self.seed),
                Instant::now(),
                Arc::default(),
            );
            let backend = self.backend(start, Arc::clone(&counts), rng.fork());
            let clients = Vec::from_iter(
                (0..self.clients).map(|_| contender.client(backend.clone(), rng.u64(..))),
            );
            let jobs = Vec::from_iter((0..self.requests).map(|_| rng.f64() < self.broken));
            let scored = jobs.iter().filter(|is_broken| !**is_broken).count();
            let (jobs, mut tasks, mut arrival) = (Arc::new(Mutex::new(jobs)), Vec::new(), 0.0);
            let (workers, share) = match self.traffic {
                Traffic::Workers(workers) => (workers, usize::MAX),
                _ => (self.requests, 1),
            };
            for worker in 0..workers {
                let mut client = worker % self.clients;
                if let Traffic::Poisson(rate) = self.traffic {
                    (arrival, client) = (
                        arrival - (1.0 - rng.f64()).ln() / rate,
                        rng.usize(..self.clients),
                    );
                    sleep_until(start + Duration::from_secs_f64(arrival)).await;
                }
                tasks.push(tokio::spawn(work(
                    clients[client].clone(),
                    jobs.clone(),
                    share,
                )));
            }
            let mut failed = 0;
            for task in tasks {
                failed += task.await.expect("no request panics");
            }
            let [attempts, refusals] =
                [0, 1].map(|at| counts[at].load(Relaxed) as f64 / self.requests as f64);
            let (failed, took) = (
                100.0 * failed as f64 / scored as f64,
                start.elapsed().as_secs_f64(),
            );
            Outcome {
                failed,
                load: attempts,
                refusals: 100.0 * refusals,
                took,
            }
        })
    }
}

/// Does up to this `share` of the jobs, one after the other, and counts the scored ones that fail.
async fn work(
    client: super::contender::Client,
    jobs: Arc<Mutex<Vec<bool>>>,
    share: usize,
) -> usize {
    let mut failed = 0;
    for is_broken in std::iter::from_fn(|| jobs.lock().expect("no holder panics").pop()).take(share)
    {
        let mut request = Request::default();
        *request.uri_mut() = http::Uri::from_static(if is_broken {
            "http://service.test/broken"
        } else {
            "http://service.test/"
        });
        let sent = client.clone().oneshot(request);
        failed += usize::from(sent.await != Ok(true) && !is_broken);
    }
    failed
}

/// How we fare against backon over many worlds.
#[derive(Debug, Default)]
pub struct Comparison {
    /// The seed of each world in which we lose over 2 points more than backon, and by how many, worst first.
    pub losses: Vec<(u64, f64)>,
    /// Our mean failures and our mean load, each divided by backon's.
    pub failures: f64,
    pub load: f64,
}

pub fn compare(seeds: Range<u64>, family: Family, limits: bool, policy: &Policy) -> Comparison {
    let results = super::trial::on_all_cores(seeds, |seed| {
        let world = World::new(seed, family, limits);
        (
            seed,
            world.run(&world.ours(policy)),
            world.run(&Contender::Backon),
        )
    });
    let ratio = |of: fn(&Outcome) -> f64| {
        results.iter().map(|(_, ours, _)| of(ours)).sum::<f64>()
            / results.iter().map(|(.., backon)| of(backon)).sum::<f64>()
    };
    let differences = results
        .iter()
        .map(|(seed, ours, backon)| (*seed, ours.failed - backon.failed));
    let mut losses: Vec<_> = differences.filter(|(_, points)| *points > 2.0).collect();
    losses.sort_by(|a, b| b.1.total_cmp(&a.1));
    Comparison {
        losses,
        failures: ratio(|outcome| outcome.failed),
        load: ratio(|outcome| outcome.load),
    }
}
