//! Two replicas of which one fails, after the scenarios that Palantir publishes for its Dialogue
//! client. Ten clients send evenly spaced requests. 429 and 503 are retried, and 500 is not.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwmaDiscover, PendingRequestsDiscover};
use tower::util::rng::HasherRng;
use tower::{Layer, ServiceExt, buffer::Buffer};
use tower_reprise::{Endpoints, Hedge, Match, Policy, RetryLayer, Routes};

use super::contender::{Backend, Client, Request, Response, TowerPolicy, scored};

const CLIENTS: usize = 10;
const HOSTS: [&str; 2] = ["http://a.test", "http://b.test"];
const PATHS: [&str; 2] = ["/one", "/two"];
/// When the fault begins, in seconds.
const ONSET: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// One host never answers again.
    BlackHole,
    /// The same with GETs, which our client hedges at the 95th percentile.
    BlackHoleForGets,
    /// One host takes 10 s, until 10 s.
    Slowdown,
    /// One host answers 503 at once, until 60 s.
    Fast503s,
    /// The same with 400, which is not retried.
    Fast400s,
    /// Each host answers 500 on a different route.
    OneRouteDies,
}

impl Trouble {
    pub const ALL: [(&str, Self); 6] = [
        ("black hole", Self::BlackHole),
        ("black hole, GETs", Self::BlackHoleForGets),
        ("slowdown", Self::Slowdown),
        ("fast 503s", Self::Fast503s),
        ("fast 400s", Self::Fast400s),
        ("one route dies", Self::OneRouteDies),
    ];

    /// Requests a second, and for how many seconds.
    fn load(self) -> (u32, u32) {
        match self {
            Self::BlackHole | Self::BlackHoleForGets => (200, 10),
            Self::Slowdown => (200, 20),
            Self::Fast503s | Self::Fast400s => (500, 90),
            Self::OneRouteDies => (250, 10),
        }
    }

    /// The status and the seconds of an attempt that starts `now` beside others `in_flight`.
    fn answer(self, now: f64, host: usize, path: usize, in_flight: u32) -> (u16, f64) {
        let is_hit = |until| host == 1 && (ONSET..until).contains(&now);
        let crowding = 1.0 + f64::from(in_flight) / 60.0;
        match self {
            Self::BlackHole | Self::BlackHoleForGets if is_hit(f64::MAX) => (200, 86_400.0),
            Self::Slowdown if is_hit(10.0) => (200, 10.0 * crowding),
            Self::Slowdown => (200, 0.06 * crowding),
            Self::Fast503s if is_hit(60.0) => (503, 0.0),
            Self::Fast400s if is_hit(60.0) => (400, 0.02),
            Self::Fast503s | Self::Fast400s => (200, 0.12),
            Self::OneRouteDies if now >= ONSET && host == path => (500, 0.6),
            _ => (200, 0.6),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Balancer {
    /// tower's p2c balancer inside `tower::retry`, by requests in flight and by peak latency.
    Pending,
    PeakEwma,
    Reprise,
}

impl Balancer {
    pub const ALL: [(&str, Self); 3] = [
        ("tower p2c, pending", Self::Pending),
        ("tower p2c, peak EWMA", Self::PeakEwma),
        ("tower-reprise", Self::Reprise),
    ];

    fn client(self, trouble: Trouble, backend: &Backend, seed: u64) -> Client {
        let at = |host: &'static str| {
            backend.clone().map_request(move |mut request: Request| {
                *request.uri_mut() = format!("{host}{}", request.uri().path())
                    .parse()
                    .expect("a valid URL");
                request
            })
        };
        let (hosts, done) = (
            ServiceList::new(HOSTS.map(at)),
            CompleteOnResponse::default(),
        );
        let rng = HasherRng::with_hasher(foldhash::quality::FixedState::with_seed(seed));
        let retry = tower::retry::RetryLayer::new(TowerPolicy::new(seed).only([429, 503]));
        match self {
            Self::Pending => {
                let hosts = PendingRequestsDiscover::new(hosts, done);
                scored(retry.layer(Buffer::new(Balance::from_rng(hosts, rng), 1024)))
            }
            Self::PeakEwma => {
                let (first, decay) = (Duration::from_millis(30), Duration::from_secs(10));
                let hosts = PeakEwmaDiscover::new::<Request>(hosts, first, decay, done);
                scored(retry.layer(Buffer::new(Balance::from_rng(hosts, rng), 1024)))
            }
            Self::Reprise => scored(
                RetryLayer::new(routes(trouble))
                    .with_seed(seed)
                    .layer(backend.clone()),
            ),
        }
    }
}

fn routes(trouble: Trouble) -> Routes {
    let hedge = (trouble == Trouble::BlackHoleForGets).then_some(Hedge::Percentile(95.0));
    let policy = Policy::builder()
        .not_applied([429, 503])
        .hedge(hedge)
        .build();
    let policy = policy.expect("a valid policy");
    let add = |routes: tower_reprise::RoutesBuilder, path| {
        routes.route_to(
            Match::host("service.test").and_path(path),
            policy.clone(),
            Endpoints::replicas(HOSTS),
        )
    };
    let routes = PATHS
        .into_iter()
        .fold(Routes::builder(Policy::default()), add);
    routes.build().expect("valid routes")
}

/// Means over the seeds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The percentage of requests that succeeded.
    pub succeeded: f64,
    /// Seconds that a request took, of those that ended.
    pub mean: f64,
    /// Attempts beyond one for each request.
    pub wasted: f64,
    /// The percentage of attempts that the second host got in the eleventh second after the fast 503s.
    pub share_after: f64,
}

#[derive(Default)]
struct Servers {
    in_flight: [u32; 2],
    /// When each attempt started, and at which host.
    attempts: Vec<(f64, usize)>,
}

fn backend(trouble: Trouble, servers: Arc<Mutex<Servers>>, start: Instant) -> Backend {
    Backend::new(tower::service_fn(move |request: Request| {
        let host = usize::from(request.uri().host() == Some("b.test"));
        let (path, now) = (
            usize::from(request.uri().path() == PATHS[1]),
            start.elapsed().as_secs_f64(),
        );
        let mut state = servers.lock().expect("no holder panics");
        let (status, seconds) = trouble.answer(now, host, path, state.in_flight[host]);
        state.in_flight[host] += 1;
        state.attempts.push((now, host));
        let servers = servers.clone();
        async move {
            sleep(Duration::from_secs_f64(seconds)).await;
            servers.lock().expect("no holder panics").in_flight[host] -= 1;
            let mut response = Response::default();
            *response.status_mut() = status.try_into().expect("a valid status");
            Ok::<_, Infallible>(response)
        }
    }))
}

async fn run(trouble: Trouble, balancer: Balancer, seed: u64) -> Score {
    let (mut rng, start, servers) = (
        fastrand::Rng::with_seed(seed),
        Instant::now(),
        Arc::default(),
    );
    let backend = backend(trouble, Arc::clone(&servers), start);
    let clients = [(); CLIENTS].map(|()| balancer.client(trouble, &backend, rng.u64(..)));
    let (rate, seconds) = trouble.load();
    let end = start + Duration::from_secs(u64::from(seconds) + 20);
    let mut tasks = Vec::new();
    for index in 0..rate * seconds {
        sleep_until(start + Duration::from_secs(index.into()) / rate).await;
        let path = PATHS[rng.usize(
            ..if trouble == Trouble::OneRouteDies {
                2
            } else {
                1
            },
        )];
        let method = if trouble == Trouble::BlackHoleForGets {
            Method::GET
        } else {
            Method::POST
        };
        let request = http::Request::builder()
            .method(method)
            .uri(format!("http://service.test{path}"));
        let request = request.body(String::new()).expect("a valid request");
        let (sent, began) = (
            clients[rng.usize(..CLIENTS)].clone().oneshot(request),
            Instant::now(),
        );
        tasks.push(tokio::spawn(timeout_at(end, async move {
            (sent.await == Ok(true), began.elapsed().as_secs_f64())
        })));
    }
    let (requests, mut ended) = (tasks.len() as f64, Vec::new());
    for task in tasks {
        ended.extend(task.await.expect("no request panics"));
    }
    let attempts = &servers.lock().expect("no holder panics").attempts;
    let after: Vec<_> = attempts
        .iter()
        .filter(|(at, _)| (70.0..71.0).contains(at))
        .collect();
    Score {
        succeeded: 100.0 * ended.iter().filter(|(succeeded, _)| *succeeded).count() as f64
            / requests,
        mean: ended.iter().map(|(_, took)| took).sum::<f64>() / ended.len() as f64,
        wasted: attempts.len() as f64 - requests,
        share_after: 100.0 * after.iter().filter(|(_, host)| *host == 1).count() as f64
            / after.len() as f64,
    }
}

pub fn score(trouble: Trouble, balancer: Balancer, seeds: &[u64]) -> Score {
    let (mut mean, count) = (Score::default(), seeds.len() as f64);
    for seed in seeds {
        let score = super::trial::paused(run(trouble, balancer, *seed));
        mean.succeeded += score.succeeded / count;
        mean.mean += score.mean / count;
        mean.wasted += score.wasted / count;
        mean.share_after += score.share_after / count;
    }
    mean
}
