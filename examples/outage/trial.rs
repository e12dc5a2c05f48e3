//! Runs a contender through a scenario on tokio's paused clock, and scores it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tower::ServiceExt;

use super::contender::{Backend, Contender, Request, Response};
use super::scenario::{Scenario, Server, Target};

const HOSTS: [&str; 4] = [
    "http://a.test/",
    "http://b.test/",
    "http://c.test/",
    "http://d.test/",
];

/// Everything that happened in one run.
#[derive(Default)]
pub struct Trial {
    pub requests: Vec<Fate>,
    pub attempts: Vec<Sent>,
}

pub struct Sent {
    pub at: f64,
    pub succeeded: bool,
    pub is_repeat: bool,
}

pub struct Fate {
    pub arrived: f64,
    pub took: f64,
    pub succeeded: bool,
    pub target: Target,
}

/// Means over the seeds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The percentage of requests that failed.
    pub failed: f64,
    /// Attempts for each request.
    pub load: f64,
    /// Seconds that a failed request took.
    pub time_to_fail: f64,
    /// Seconds that a successful request took.
    pub time_to_succeed: f64,
    /// Retries that failed, in the whole run.
    pub wasted: f64,
    /// The 99.9th percentile of seconds that a request took.
    pub tail: f64,
}

/// One run, with the requests spread over this many independent `clients`.
pub fn run(scenario: &Scenario, contender: &Contender, clients: usize, seed: u64) -> Trial {
    paused(async {
        let mut rng = fastrand::Rng::with_seed(seed);
        let arrivals = scenario.arrivals(&mut rng);
        let start = Instant::now();
        let state = (Server::new(scenario.clone(), rng.fork()), Vec::new());
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let backend = Backend::new(tower::service_fn(move |request: Request| {
            let note = request.extensions().get::<Arc<(Target, AtomicBool)>>();
            let (target, was_sent) = &**note.expect("every request has one");
            let now = start.elapsed().as_secs_f64();
            let (server, attempts) = &mut *shared.lock().expect("no holder panics");
            let (status, millis) = server.answer(now, *target);
            attempts.push(Sent {
                at: now,
                succeeded: status == 200,
                is_repeat: was_sent.swap(true, Relaxed),
            });
            async move {
                sleep(Duration::from_millis(millis)).await;
                Ok(response(status, (status == 429).then_some(1)))
            }
        }));
        let client = |_| contender.client(backend.clone(), rng.u64(..));
        let clients: Vec<_> = (0..clients).map(client).collect();
        let uris = HOSTS.map(http::Uri::from_static);

        let mut tasks = Vec::with_capacity(arrivals.len());
        for (at, target) in arrivals {
            let due = start + Duration::from_secs_f64(at);
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let mut request = Request::default();
            *request.uri_mut() = uris[target.host].clone();
            request
                .extensions_mut()
                .insert(Arc::new((target, AtomicBool::new(false))));
            let sent = clients[rng.usize(..clients.len())].clone().oneshot(request);
            let arrived = start.elapsed().as_secs_f64();
            tasks.push(tokio::spawn(async move {
                Fate {
                    succeeded: sent.await == Ok(true),
                    took: start.elapsed().as_secs_f64() - arrived,
                    arrived,
                    target,
                }
            }));
        }
        let mut trial = Trial::default();
        for task in tasks {
            trial.requests.push(task.await.expect("no request panics"));
        }
        trial.attempts = std::mem::take(&mut state.lock().expect("no holder panics").1);
        trial
    })
}

pub fn paused<T>(work: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build();
    runtime.expect("a runtime with no I/O").block_on(work)
}

/// The result of `work` for each seed, in their order.
pub fn on_all_cores<T: Send>(seeds: Range<u64>, work: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let (seeds, results) = (Mutex::new(seeds), Mutex::new(BTreeMap::new()));
    let next = || seeds.lock().expect("no holder panics").next();
    let run = || {
        for (seed, result) in std::iter::from_fn(next).map(|seed| (seed, work(seed))) {
            results
                .lock()
                .expect("no holder panics")
                .insert(seed, result);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|threads| (0..cores).for_each(|_| drop(threads.spawn(run))));
    results
        .into_inner()
        .expect("no holder panics")
        .into_values()
        .collect()
}

pub fn response(status: u16, retry_after: Option<u64>) -> Response {
    let response = http::Response::builder().status(status);
    let response =
        (retry_after.into_iter()).fold(response, |head, wait| head.header("retry-after", wait));
    response.body(String::new()).expect("a valid response")
}

/// The mean of three seeds.
pub fn score(scenario: &Scenario, contender: &Contender, clients: usize) -> Score {
    const SEEDS: [u64; 3] = [1, 2, 3];
    let mut mean = Score::default();
    let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
    for seed in SEEDS {
        let trial = run(scenario, contender, clients, seed);
        let in_window = |at: f64| scenario.window.contains(&at);
        let attempts = trial
            .attempts
            .iter()
            .filter(|sent| in_window(sent.at))
            .count();
        let requests: Vec<_> = trial
            .requests
            .iter()
            .filter(|r| in_window(r.arrived))
            .collect();
        let scored = || requests.iter().filter(|r| scenario.scores(r.target));
        let failures: Vec<_> = scored().filter(|r| !r.succeeded).map(|r| r.took).collect();
        let mut times: Vec<_> = scored().map(|r| r.took).collect();
        times.sort_by(f64::total_cmp);

        let seeds = SEEDS.len() as f64;
        mean.failed += 100.0 * share(failures.len(), times.len()) / seeds;
        mean.load += share(attempts, requests.len()) / seeds;
        mean.time_to_fail += failures.iter().sum::<f64>() * share(1, failures.len()) / seeds;
        let successes = share(1, times.len() - failures.len());
        let succeeded = scored().filter(|r| r.succeeded);
        mean.time_to_succeed += succeeded.map(|r| r.took).sum::<f64>() * successes / seeds;
        let wasted = trial
            .attempts
            .iter()
            .filter(|a| a.is_repeat && !a.succeeded);
        mean.wasted += wasted.count() as f64 / seeds;
        mean.tail += times.get(times.len() * 999 / 1000).unwrap_or(&0.0) / seeds;
    }
    mean
}
