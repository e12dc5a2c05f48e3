//! A scripted service for each host, behind one client.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use http::{Request, Response};
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, service_fn};
use tower_reprise::testing::{Script, Seen, Step};
use tower_reprise::{
    Body, BoxError, Endpoints, Match, Policy, PolicyBuilder, Report, RetryLayer, Routes,
};

use crate::support::rig::*;

/// Hosts that have not been given a script answer 200.
#[derive(Clone, Default)]
pub struct Fleet(Arc<Mutex<HashMap<String, Script>>>);

impl Fleet {
    pub fn with(self, host: &str, steps: impl IntoIterator<Item = impl Into<Step>>) -> Self {
        self.set(host, steps);
        self
    }

    /// Gives `host` a new script, with an empty record.
    pub fn set(&self, host: &str, steps: impl IntoIterator<Item = impl Into<Step>>) {
        self.0
            .lock()
            .unwrap()
            .insert(host.to_owned(), script(steps));
    }

    pub fn seen(&self, host: &str) -> Vec<Seen> {
        self.host(host).seen()
    }

    pub fn counts<const N: usize>(&self, hosts: [&str; N]) -> [usize; N] {
        hosts.map(|host| self.seen(host).len())
    }

    pub fn client(&self) -> BoxCloneSyncService<Request<Body>, Response<Body>, BoxError> {
        let fleet = self.clone();
        BoxCloneSyncService::new(service_fn(move |request: Request<Body>| {
            fleet
                .host(request.uri().host().unwrap_or("none"))
                .call(request)
        }))
    }

    pub fn send(
        &self,
        layer: &RetryLayer,
        request: Request<Body>,
    ) -> impl Future<Output = Report> + use<> {
        let sent = layer.layer(self.client()).call(request).with_report();
        async { sent.await.1 }
    }

    fn host(&self, host: &str) -> Script {
        let mut hosts = self.0.lock().unwrap();
        hosts
            .entry(host.to_owned())
            .or_insert_with(|| script([200]))
            .clone()
    }
}

pub fn routes(policy: PolicyBuilder, endpoints: Endpoints) -> Routes {
    let routes = Routes::builder(Policy::default());
    routes
        .route_to(Match::host("host.test"), policy.build().unwrap(), endpoints)
        .build()
        .unwrap()
}

pub fn routed(policy: PolicyBuilder, endpoints: Endpoints) -> RetryLayer {
    RetryLayer::new(routes(policy, endpoints)).with_seed(1)
}

/// A layer that gives every tie to the first endpoint.
pub fn in_order(policy: PolicyBuilder, endpoints: Endpoints) -> RetryLayer {
    routed(policy, endpoints).with_random(|| 0.0)
}

pub fn replicas(hosts: &[&str]) -> Endpoints {
    Endpoints::replicas(hosts.iter().map(|host| format!("http://{host}")))
}

pub fn fallbacks(hosts: &[&str]) -> Endpoints {
    Endpoints::fallbacks(hosts.iter().map(|host| format!("http://{host}")))
}

/// Each attempt's endpoint, and the milliseconds of any wait after it.
pub fn way(report: &Report) -> String {
    let step = |attempt| match (
        report.endpoint(attempt).unwrap(),
        attempt.wait.unwrap_or_default().as_millis(),
    ) {
        (endpoint, 0) => endpoint.to_owned(),
        (endpoint, wait) => format!("{endpoint} {wait}"),
    };
    report
        .history()
        .iter()
        .map(step)
        .collect::<Vec<_>>()
        .join(" ")
}
