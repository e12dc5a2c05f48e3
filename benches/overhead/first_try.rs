//! A request that succeeds at once, beside every peer.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use tower::retry::Retry;
use tower::{Layer, Service, service_fn};
use tower_reprise::{Policy, RetryLayer, Verdict};

use crate::peers::*;
use crate::race::*;

pub const TOWER: &str = "tower + budget";
const COLUMNS: &[&str] = &[
    OURS,
    TOWER,
    "tower, unprotected",
    "backon",
    "tower-resilience",
];
const DELAY: Duration = Duration::from_millis(200);

pub fn inner<Req, Res: Answer>()
-> impl Service<Req, Response = Res, Error = Failure, Future = Later<Res>> + Clone + Send {
    service_fn(|request| later(request, 200))
}

pub fn tower<S>(inner: S) -> Retry<TowerPolicy<Instant>, S> {
    Retry::new(TowerPolicy::new(DELAY), inner)
}

pub fn verdict(result: &Result<u16, Failure>) -> Verdict {
    if is_transient(result) {
        Verdict::Transient
    } else {
        Verdict::Success
    }
}

/// The bare service, `ours`, and each peer.
fn field<Req, Res>(
    size: usize,
    make: impl Fn() -> Req + Copy + 'static,
    ours: impl Service<Req> + 'static,
) -> Vec<(&'static str, Batch<'static>)>
where
    Req: Clone + Send + 'static,
    Res: Answer + Judged + Send + 'static,
{
    let inner = inner::<Req, Res>;
    let backon = move |request: Req| {
        let send = || {
            futures_util::FutureExt::map(inner().call(request.clone()), |result| {
                if is_transient(&result) {
                    Err(())
                } else {
                    Ok(result)
                }
            })
        };
        assert!(std::hint::black_box(&spin(send.retry(ExponentialBuilder::default()))).is_ok());
    };
    let resilience = tower_resilience_retry::RetryLayer::<Req, Res, Failure>::builder()
        .max_attempts(5)
        .retry_on_response(Res::is_transient)
        .budget(
            tower_resilience_retry::RetryBudgetBuilder::new()
                .token_bucket()
                .build()
                .unwrap(),
        );
    vec![
        ("bare", calls(size, make, inner())),
        (OURS, calls(size, make, ours)),
        (TOWER, calls(size, make, tower(inner()))),
        (
            COLUMNS[2],
            calls(
                size,
                make,
                Retry::new(TowerPolicy::new(DELAY).without_deadline(false), inner()),
            ),
        ),
        (COLUMNS[3], each(size, make, backon)),
        (
            COLUMNS[4],
            calls(size, make, resilience.build().layer(inner())),
        ),
    ]
}

/// Two threads at once, each with a clone of `service`. It gives the time of one thread's call.
pub fn two_threads<S: Service<Request> + Clone + Send + 'static>(service: S) -> Batch<'static> {
    const CALLS: u32 = 20_000;
    Box::new(move || {
        let gate = &Barrier::new(2);
        let run = |mut service: S| {
            let request = Shape::USUAL.request();
            gate.wait();
            let start = Instant::now();
            (0..CALLS).for_each(|_| call(&mut service, request.clone()));
            start.elapsed()
        };
        let (one, other) = (service.clone(), service.clone());
        let both = std::thread::scope(|threads| {
            let other = threads.spawn(move || run(other));
            run(one) + other.join().unwrap()
        });
        both.as_nanos() as f64 / f64::from(2 * CALLS)
    })
}

/// The field for a request that is a number. tower has a deadline only where ours does.
fn plain_field(case: &str, ours: Batch<'static>) -> Vec<(&'static str, Batch<'static>)> {
    let mut field = field::<u64, u16>(1000, || 7, inner::<_, u16>());
    field[1].1 = ours;
    if case.contains("no deadline") {
        let policy = TowerPolicy::new(DELAY).without_deadline(true);
        field[2].1 = calls(1000, || 7_u64, Retry::new(policy, inner::<_, u16>()));
    }
    field
}

pub fn run() {
    let table = Table::new("Added to a success", COLUMNS);
    let ours = |policy| RetryLayer::new(policy).layer(inner::<Request, Response>());
    for (headers, fresh, extensions) in [
        (8, false, false),
        (8, true, false),
        (8, false, true),
        (8, true, true),
        (2, false, false),
        (2, true, false),
        (40, false, false),
        (40, true, false),
    ] {
        let shape = Shape {
            headers,
            fresh,
            extensions,
        };
        let values = if fresh { "fresh" } else { "static" };
        let case = format!(
            "GET, {headers} {values} headers{}",
            if extensions { ", extensions" } else { "" }
        );
        table.race(&case, || {
            field::<_, Response>(16, move || shape.request(), ours(Policy::default()))
        });
    }
    table.race("GET from two threads", || {
        let inner = inner::<Request, Response>;
        let ours = two_threads(ours(Policy::default()));
        vec![
            ("bare", two_threads(inner())),
            (OURS, ours),
            (TOWER, two_threads(tower(inner()))),
        ]
    });
    table.race("GET on a route that never retries", || {
        let make = || Shape::USUAL.request();
        vec![
            ("bare", calls(16, make, inner::<_, Response>())),
            (OURS, calls(16, make, ours(Policy::never()))),
        ]
    });
    let unlimited = || Policy::builder().deadline(None).build().unwrap();
    for (case, policy) in [
        ("plain request, no deadline", unlimited()),
        ("plain request, default policy", Policy::default()),
    ] {
        let ours = RetryLayer::plain(policy, verdict).layer(inner());
        table.race(case, || plain_field(case, calls(1000, || 7_u64, ours)));
    }
    table.race("`run_typed`, no deadline", || {
        let layer = RetryLayer::new(unlimited());
        let ours =
            move |()| assert!(spin(layer.run_typed((), |_| later(7_u64, 200), verdict)).is_ok());
        plain_field("no deadline", each(1000, || (), ours))
    });
    table.race("closure, no deadline", || {
        let (layer, work) = (RetryLayer::new(unlimited()), || later::<u16>(7_u64, 200));
        let ours = move |()| assert!(spin(layer.run_idempotent(work)).is_ok());
        plain_field("no deadline", each(1000, || (), ours))
    });
}
