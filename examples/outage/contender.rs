//! The real retry libraries, each around the same service.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use tower::retry::backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff};
use tower::retry::budget::{Budget, TpsBudget};
use tower::util::BoxCloneService;
use tower::util::rng::Rng;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_reprise::{RetryLayer, Routes};

pub type Request = http::Request<String>;
pub type Response = http::Response<String>;
pub type Backend = BoxCloneService<Request, Response, Infallible>;
/// Says whether the request succeeded.
pub type Client = BoxCloneService<Request, bool, Infallible>;

#[derive(Clone)]
pub enum Contender {
    NoRetries,
    /// `tower::retry`: its default `TpsBudget`, 4 attempts, jittered backoff from 50 ms.
    Tower,
    /// `backon`'s default exponential backoff: 4 attempts, from 1 s.
    Backon,
    /// `tower::hedge` at the 95th percentile.
    TowerHedge,
    Reprise(Routes),
    /// The same, behind a concurrency limit.
    Limited(Routes, usize),
}

impl Contender {
    pub fn name(&self) -> &'static str {
        match self {
            Self::NoRetries => "no retries",
            Self::Tower => "tower::retry",
            Self::Backon => "backon",
            Self::TowerHedge => "tower::hedge",
            Self::Reprise(_) | Self::Limited(..) => "tower-reprise",
        }
    }

    pub fn client(&self, backend: Backend, seed: u64) -> Client {
        let reprise = |routes: &Routes| RetryLayer::new(routes.clone()).with_seed(seed);
        match self {
            Self::NoRetries => scored(backend),
            Self::Tower => scored(tower::retry::Retry::new(TowerPolicy::new(seed), backend)),
            Self::Backon => scored(tower::service_fn(move |request: Request| {
                let backend = backend.clone();
                let send = move || {
                    let check = |r: Response| {
                        if r.status().is_success() {
                            Ok(r)
                        } else {
                            Err(())
                        }
                    };
                    let sent = backend.clone().oneshot(request.clone());
                    async move { sent.await.map_err(|_| ()).and_then(check) }
                };
                send.retry(backon::ExponentialBuilder::default())
            })),
            Self::TowerHedge => {
                let period = Duration::from_secs(2);
                let hedge = tower::hedge::Hedge::new(backend, Always, 32, 0.95, period);
                scored(tower::buffer::Buffer::new(hedge, 1024))
            }
            Self::Reprise(routes) => scored(reprise(routes).layer(backend)),
            Self::Limited(routes, limit) => {
                let limited = ServiceBuilder::new().concurrency_limit(*limit);
                scored(limited.layer(reprise(routes)).service(backend))
            }
        }
    }
}

pub fn scored<S, B>(service: S) -> Client
where
    S: tower::Service<Request, Response = http::Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: 'static,
    B: 'static,
{
    let succeeded = |result: Result<http::Response<B>, _>| {
        Ok(result.is_ok_and(|response| response.status().is_success()))
    };
    BoxCloneService::new(tower::service_fn(move |request| {
        futures_util::FutureExt::map(service.clone().oneshot(request), succeeded)
    }))
}

#[derive(Clone)]
pub struct TowerPolicy {
    /// The statuses that it retries, if not all failures.
    only: Option<[u16; 2]>,
    budget: Arc<TpsBudget>,
    retries_left: u32,
    backoff: ExponentialBackoff<SharedRng>,
}

impl TowerPolicy {
    pub fn new(seed: u64) -> Self {
        let (min, max) = (Duration::from_millis(50), Duration::from_secs(10));
        let rng = SharedRng(Arc::new(fastrand::Rng::with_seed(seed).into()));
        let mut maker = ExponentialBackoffMaker::new(min, max, 0.99, rng).expect("valid bounds");
        Self {
            only: None,
            budget: Arc::default(),
            retries_left: 3,
            backoff: maker.make_backoff(),
        }
    }

    pub fn only(mut self, statuses: [u16; 2]) -> Self {
        self.only = Some(statuses);
        self
    }
}

impl<E> tower::retry::Policy<Request, Response, E> for TowerPolicy {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, _: &mut Request, result: &mut Result<Response, E>) -> Option<Self::Future> {
        let is_final = |r: &Response| {
            self.only.map_or(r.status().is_success(), |only| {
                !only.contains(&r.status().as_u16())
            })
        };
        if result.as_ref().is_ok_and(is_final) {
            self.budget.deposit();
            return None;
        }
        self.retries_left = self.retries_left.checked_sub(1)?;
        self.budget.withdraw().then(|| self.backoff.next_backoff())
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }
}

/// tower clones the policy for each request, and a cloned generator would repeat its jitter.
#[derive(Clone, Debug)]
struct SharedRng(Arc<std::sync::Mutex<fastrand::Rng>>);

impl Rng for SharedRng {
    fn next_u64(&mut self) -> u64 {
        self.0.lock().expect("no holder panics").u64(..)
    }
}

#[derive(Clone)]
struct Always;

impl tower::hedge::Policy<Request> for Always {
    fn clone_request(&self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }

    fn can_retry(&self, _: &Request) -> bool {
        true
    }
}
