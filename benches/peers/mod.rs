//! The requests, the inner service, and tower's policy for the same job as ours.

use std::hint::black_box;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, StatusCode};
use http_body_util::Full;
use tower::retry::budget::{Budget, TpsBudget};

pub type Request = http::Request<Full<Bytes>>;
pub type Response = http::Response<Full<Bytes>>;
pub type Failure = std::io::Error;

const HEADERS: [(&str, &str); 8] = [
    ("accept", "application/json"),
    ("user-agent", "inventory-service/4.12.0"),
    ("accept-encoding", "gzip, br"),
    ("authorization", "Bearer 0123456789abcdef0123456789abcdef"),
    ("x-request-id", "7f3c9a52-1b4e-4d8a-9c21-5e6f7a8b9c0d"),
    (
        "traceparent",
        "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
    ),
    ("accept-language", "en-GB"),
    ("cache-control", "no-cache"),
];

/// How a benchmark's GET is made.
#[derive(Clone, Copy)]
pub struct Shape {
    pub headers: usize,
    /// Whether the URI and the values are built for the request, and not static.
    pub fresh: bool,
    pub extensions: bool,
}

impl Shape {
    pub const USUAL: Self = Self {
        headers: 8,
        fresh: false,
        extensions: false,
    };

    pub fn request(self) -> Request {
        const URI: &str = "http://inventory.internal:8080/v2/items/48151623?fields=name,price";
        static MORE: std::sync::LazyLock<Vec<HeaderName>> = std::sync::LazyLock::new(|| {
            (0..64)
                .map(|n| HeaderName::from_static(format!("x-extra-{n}").leak()))
                .collect()
        });
        let mut request = Request::default();
        *request.uri_mut() = if self.fresh {
            URI.parse().unwrap()
        } else {
            http::Uri::from_static(URI)
        };
        for (index, (name, value)) in HEADERS.into_iter().cycle().take(self.headers).enumerate() {
            let name = if index < 8 {
                HeaderName::from_static(name)
            } else {
                MORE[index].clone()
            };
            let value = if self.fresh {
                value.parse().unwrap()
            } else {
                HeaderValue::from_static(value)
            };
            request.headers_mut().insert(name, value);
        }
        if self.extensions {
            request.extensions_mut().insert(7_u64);
            request
                .extensions_mut()
                .insert(std::net::Ipv4Addr::LOCALHOST);
        }
        request
    }
}

/// Is pending once, as a real service's future is, and then makes its answer.
pub struct Later<T>(bool, u16, std::marker::PhantomData<fn() -> T>);

pub trait Answer {
    fn with(status: u16) -> Self;
}

impl Answer for Response {
    fn with(status: u16) -> Self {
        let mut response = Self::default();
        *response.status_mut() = StatusCode::from_u16(status).unwrap();
        response
    }
}

impl Answer for u16 {
    fn with(status: u16) -> Self {
        status
    }
}

pub fn later<T>(request: impl Sized, status: u16) -> Later<T> {
    drop(black_box(request));
    Later(false, black_box(status), std::marker::PhantomData)
}

impl<T: Answer> Future for Later<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if black_box(std::mem::replace(&mut self.0, true)) {
            return Poll::Ready(Ok(T::with(self.1)));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

pub trait Judged {
    fn is_transient(&self) -> bool;
}

impl<B> Judged for http::Response<B> {
    fn is_transient(&self) -> bool {
        self.status().as_u16().is_transient()
    }
}

impl Judged for u16 {
    fn is_transient(&self) -> bool {
        matches!(self, 429 | 500..600)
    }
}

pub fn is_transient<T: Judged, E>(result: &Result<T, E>) -> bool {
    result.as_ref().map_or(true, T::is_transient)
}

/// Five attempts and a fixed delay, with such of our protections as tower's `Policy` can give.
#[derive(Clone)]
pub struct TowerPolicy<D> {
    budget: Option<Arc<TpsBudget>>,
    deadline: D,
    retries_left: u32,
    delay: Duration,
}

/// A type of its own for "none", so that a policy without a deadline pays nothing for one.
pub trait Deadline {
    fn start(&mut self) {}

    fn allows(&self, _delay: Duration) -> bool {
        true
    }
}

impl Deadline for () {}

impl Deadline for Instant {
    fn start(&mut self) {
        *self = Self::now();
    }

    fn allows(&self, delay: Duration) -> bool {
        self.elapsed() + delay < Duration::from_secs(30)
    }
}

impl TowerPolicy<Instant> {
    /// With a budget and a deadline.
    pub fn new(delay: Duration) -> Self {
        // Roomy, so that no benchmark's retries are refused.
        let budget = TpsBudget::new(Duration::from_secs(10), 1 << 20, 0.2);
        Self {
            budget: Some(Arc::new(budget)),
            deadline: Instant::now(),
            retries_left: 4,
            delay,
        }
    }

    pub fn without_deadline(self, budget: bool) -> TowerPolicy<()> {
        TowerPolicy {
            budget: self.budget.filter(|_| budget),
            deadline: (),
            retries_left: self.retries_left,
            delay: self.delay,
        }
    }
}

impl<D: Deadline, Req: Clone, Res: Judged, E> tower::retry::Policy<Req, Res, E> for TowerPolicy<D> {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, _: &mut Req, result: &mut Result<Res, E>) -> Option<Self::Future> {
        if !is_transient(result) {
            self.budget.iter().for_each(|budget| budget.deposit());
            return None;
        }
        self.retries_left = self.retries_left.checked_sub(1)?;
        let allowed = self.deadline.allows(self.delay) && self.budget.iter().all(|b| b.withdraw());
        allowed.then(|| tokio::time::sleep(self.delay))
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        if self.retries_left == 4 {
            self.deadline.start();
        }
        Some(request.clone())
    }
}
