//! The clients that a layer builds, on loopback, beside the bare ones and reqwest-retry.

use std::time::Duration;

use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::runtime::Runtime;
use tower_reprise::{Endpoints, Match, Policy, RetryLayer, Routes};

use crate::loopback::{Load, app, serve};
use crate::race::*;

fn row(case: &str, mut entries: Vec<(&str, Batch<'_>)>) {
    if is_wanted(case) {
        let times = time(&mut entries, Duration::from_secs(3));
        let share = |at| {
            times
                .get(at)
                .map(|added| format!("{:+.1}%", 100.0 * added / times[0]))
        };
        let cells = [1, 2, 3].map(|at| share(at).unwrap_or_default());
        println!("| {case} | {} | {} |", nanos(times[0]), cells.join(" | "));
    }
}

pub fn run(runtime: &Runtime) {
    heading(
        "A built client",
        &["bare", OURS, "ours with `dns`", "reqwest-retry"],
    );
    let base = &serve(runtime, app()).replace("127.0.0.1", "localhost");
    let spread = Routes::builder(Policy::default());
    let spread = spread.route_to(
        Match::host("localhost"),
        Policy::default(),
        Endpoints::dns(),
    );
    let layers = [Policy::default().into(), spread.build().unwrap()]
        .map(|routes: Routes| RetryLayer::new(routes));
    layers[1]
        .handle()
        .set_addresses("localhost", [([127, 0, 0, 1], 0).into()]);

    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    let hyper = Client::builder(TokioExecutor::new()).build(tcp);
    let reqwest = &reqwest::Client::builder().no_proxy().build().unwrap();
    let backoff = reqwest_retry::policies::ExponentialBackoff::builder().build_with_max_retries(4);
    let peer = &reqwest_middleware::ClientBuilder::new(reqwest.clone())
        .with(reqwest_retry::RetryTransientMiddleware::new_with_policy(
            backoff,
        ))
        .build();

    for (size, load) in [("small", Load(0, 0)), ("64 KiB down", Load(0, 64 << 10))] {
        let built =
            |at: usize| load.through(runtime, base, |body| body, layers[at].hyper(|_, tcp| tcp));
        let bare = load.through(runtime, base, |body| body, hyper.clone());
        row(
            &format!("built hyper, {size}"),
            vec![("bare", bare), (OURS, built(0)), ("dns", built(1))],
        );

        macro_rules! through {
            ($client:expr) => {{
                let client = $client;
                load.batch(runtime, async move || {
                    let (head, _) = load.request(base, drop).into_parts();
                    let request = client.get(head.uri.to_string()).headers(head.headers);
                    let mut response = request.send().await.unwrap();
                    while response.chunk().await.unwrap().is_some() {}
                })
            }};
        }
        let built = |at: usize| through!(layers[at].reqwest(|builder| builder.no_proxy()).unwrap());
        let entries = vec![
            ("bare", through!(reqwest)),
            (OURS, built(0)),
            ("dns", built(1)),
            ("peer", through!(peer)),
        ];
        row(&format!("built reqwest, {size}"), entries);
    }
}
