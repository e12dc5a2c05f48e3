//! Choosing among replicas, beside tower's p2c balancer inside its retry.

use std::time::Instant;

use tokio::runtime::Runtime;
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::{Layer, Service, ServiceExt, buffer::Buffer};
use tower_reprise::{Endpoints, Match, Policy, RetryLayer, Routes};

use crate::first_try::{inner, tower};
use crate::peers::*;
use crate::race::*;

const PEER: &str = "tower p2c + retry";

/// `tower::retry` needs a `Clone` service, so the balancer is behind a `Buffer`, whose task needs a runtime.
fn on_runtime<'a>(runtime: &'a Runtime, mut service: impl Service<Request> + 'a) -> Batch<'a> {
    Box::new(move || {
        let requests = [(); 64].map(|()| Shape::USUAL.request());
        runtime.block_on(async {
            let start = Instant::now();
            for request in requests {
                let ready = service.ready().await.ok().unwrap();
                assert!(ready.call(request).await.is_ok());
            }
            start.elapsed().as_nanos() as f64 / 64.0
        })
    })
}

pub fn run(runtime: &Runtime) {
    let table = Table::new("Added to a success", &[OURS, PEER]);
    let inner = inner::<Request, Response>;
    for count in [3, 100] {
        table.race(&format!("GET, to one of {count} replicas"), || {
            let hosts = (0..count).map(|n| format!("10.0.0.{n}:8080"));
            let replicas = Endpoints::replicas(hosts.clone().map(|host| format!("http://{host}")));
            let routes = Routes::builder(Policy::default()).route_to(
                Match::host("inventory.internal"),
                Policy::default(),
                replicas,
            );
            let at = |host: String| {
                let authority = http::uri::Authority::try_from(host).unwrap();
                inner().map_request(move |mut request: Request| {
                    let mut uri = std::mem::take(request.uri_mut()).into_parts();
                    uri.authority = Some(authority.clone());
                    *request.uri_mut() = uri.try_into().unwrap();
                    request
                })
            };
            let hosts = ServiceList::new(Vec::from_iter(hosts.map(at)));
            let balance = Balance::new(PendingRequestsDiscover::new(
                hosts,
                CompleteOnResponse::default(),
            ));
            vec![
                ("bare", on_runtime(runtime, inner())),
                (
                    OURS,
                    on_runtime(
                        runtime,
                        RetryLayer::new(routes.build().unwrap()).layer(inner()),
                    ),
                ),
                (PEER, on_runtime(runtime, tower(Buffer::new(balance, 1024)))),
            ]
        });
    }
}
