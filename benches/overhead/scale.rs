//! Costs that must not grow with the number of routes or hosts, and those that may.

use std::fmt::Write;
use std::time::Duration;

use tower::{Layer, Service, service_fn};
use tower_reprise::{Config, Policy, RetryLayer, Routes};

use crate::first_try::inner;
use crate::peers::*;
use crate::race::*;

/// One row: a time for each size, and the last as a multiple of the first.
fn row<'a>(case: &str, sizes: [usize; 3], bare: Batch<'a>, batch: impl Fn(usize) -> Batch<'a>) {
    if !is_wanted(case) {
        return;
    }
    let entries = sizes.map(|size| (OURS, batch(size)));
    let mut entries: Vec<_> = [("bare", bare)].into_iter().chain(entries).collect();
    let times = time(&mut entries, Duration::from_millis(700));
    let cells: Vec<_> = times[1..].iter().map(|time| nanos(*time)).collect();
    println!(
        "| {case} {sizes:?} | {} | **{:.2}** |",
        cells.join(" | "),
        times[3] / times[1]
    );
}

fn config(routes: usize) -> String {
    (0..routes).fold(String::new(), |mut text, n| {
        let host = if n % 2 == 0 {
            "*.internal"
        } else {
            "api.internal"
        };
        _ = writeln!(
            text,
            "[[route]]\nhost = '{host}'\npath = '/service-{n}/items/{{id}}'\nmax_attempts = 3"
        );
        text
    })
}

fn routes(config: &str) -> Routes {
    toml::from_str::<Config>(config).unwrap().build().unwrap()
}

/// GETs to `uri(n)`, for a random `n` below `count`.
fn spread(count: usize, uri: fn(usize) -> String) -> impl FnMut() -> Request {
    move || {
        let mut request = Shape::USUAL.request();
        *request.uri_mut() = uri(fastrand::usize(..count)).parse().unwrap();
        request
    }
}

pub fn run() {
    heading("Growth", &["small", "medium", "large", "large / small"]);
    let inner = inner::<Request, Response>;
    let path = |n| format!("http://api.internal/service-{n}/items/48151623");
    let host = |n| format!("http://host-{n}.internal/v2/items/48151623");
    let bare = |uri| calls(16, spread(10, uri), inner());
    let nothing = || each(1, || (), drop);

    row(
        "success, all on one of these routes:",
        [10, 1000, 10_000],
        bare(path),
        |count| {
            calls(
                16,
                spread(1, path),
                RetryLayer::new(routes(&config(count))).layer(inner()),
            )
        },
    );
    row(
        "success, each on a random one of these routes:",
        [10, 1000, 10_000],
        bare(path),
        |count| {
            calls(
                16,
                spread(count, path),
                RetryLayer::new(routes(&config(count))).layer(inner()),
            )
        },
    );
    row(
        "success, hosts, of which one in twenty has failed:",
        [1, 1000, 100_000],
        bare(host),
        |count| {
            let policy = Policy::builder().base(Duration::ZERO).max_attempts(2);
            let layer = RetryLayer::new(policy.build().unwrap());
            let mut failing = layer.layer(service_fn(|request: Request| {
                later::<Response>(request, 503)
            }));
            for n in (0..count).step_by(20) {
                spin(
                    failing.call(
                        http::Request::get(host(n))
                            .body(Default::default())
                            .unwrap(),
                    ),
                )
                .unwrap();
            }
            calls(16, spread(count, host), layer.layer(inner()))
        },
    );
    row(
        "read TOML and swap, routes:",
        [10, 1000, 10_000],
        nothing(),
        |count| {
            let (text, layer) = (config(count), RetryLayer::new(Policy::default()));
            each(1, || (), move |()| layer.handle().replace(routes(&text)))
        },
    );
    row(
        "simulate, attempts:",
        [5, 1000, 100_000],
        nothing(),
        |attempts| {
            let policy = Policy::builder()
                .max_attempts(attempts as u32)
                .factor(1.01)
                .deadline(None);
            let policy = policy.build().unwrap();
            each(
                8,
                || (),
                move |()| _ = std::hint::black_box(policy.simulate(&[503])),
            )
        },
    );
}
