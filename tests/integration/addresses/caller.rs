//! Traffic through a built client to real pods, in the time of a mock clock.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper_rustls::HttpsConnectorBuilder;
use tokio::task::{JoinHandle, yield_now};
use tower::{ServiceExt, service_fn};
use tower_reprise::{
    Error, EventKind, MockClock, Report, Reported, RetryLayer, Routes, RoutesHandle,
};

use crate::support::pods::*;
use crate::support::rig::*;
use crate::support::server::Link;

#[derive(Clone, Copy, Debug)]
pub enum Library {
    Hyper(Link),
    /// `interop/clients` has reqwest with TLS, which would change every other test's reqwest here.
    Reqwest(Link),
}

impl Library {
    pub const ALL: [Self; 4] = [
        Self::Hyper(Link::Tls1),
        Self::Hyper(Link::Tls2),
        Self::Reqwest(Link::Http1),
        Self::Reqwest(Link::Http2),
    ];

    pub fn pods<const N: usize>(self, statuses: [u16; N]) -> [Pod; N] {
        statuses
            .map(|status| Pod::start(status, matches!(self, Self::Hyper(Link::Tls1 | Link::Tls2))))
    }
}

type Call = Box<dyn Fn(&str, u32) -> BoxFuture<'static, Report>>;

pub struct Caller {
    pub clock: MockClock,
    pub handle: RoutesHandle,
    call: Call,
    /// How many requests are on the network. The others wait for the clock.
    busy: Arc<AtomicIsize>,
    sent: Vec<(&'static str, JoinHandle<Report>)>,
    count: u32,
}

fn report(result: Result<impl Reported, Error>) -> Report {
    result.map_or_else(|error| error.report().clone(), |response| response.report())
}

fn build(layer: &RetryLayer, library: Library, dns: Dns) -> Call {
    match library {
        Library::Hyper(link) => {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(CERTIFICATE.0.clone()).unwrap();
            let tls = rustls::ClientConfig::builder_with_provider(provider());
            let tls = tls.with_safe_default_protocol_versions().unwrap();
            let tls = tls.with_root_certificates(roots).with_no_client_auth();
            let resolver = service_fn(move |_| dns.clone().answer());
            let client = layer.hyper_with_resolver(resolver, move |builder, mut tcp| {
                builder.http2_only(link.is_http2());
                tcp.enforce_http(false);
                let https = HttpsConnectorBuilder::new()
                    .with_tls_config(tls.clone())
                    .https_or_http();
                match link.is_http2() {
                    true => https.enable_http2().wrap_connector(tcp),
                    false => https.enable_http1().wrap_connector(tcp),
                }
            });
            let scheme = if matches!(link, Link::Http1 | Link::Http2) {
                "http"
            } else {
                "https"
            };
            Box::new(move |method, id| {
                let request = request(method, &format!("{scheme}://{NAME}/{id}"), "");
                client.clone().oneshot(request).map(report).boxed()
            })
        }
        Library::Reqwest(link) => {
            let client = layer.reqwest_with_resolver(dns, move |builder| match link.is_http2() {
                true => builder.no_proxy().http2_prior_knowledge(),
                false => builder.no_proxy(),
            });
            let client = client.unwrap();
            Box::new(move |method, id| {
                let request =
                    client.request(method.parse().unwrap(), format!("http://{NAME}/{id}"));
                request.send().map(report).boxed()
            })
        }
    }
}

impl Caller {
    pub fn new(library: Library, routes: impl Into<Routes>, dns: &Dns) -> Self {
        let (clock, busy) = (MockClock::new(), Arc::new(AtomicIsize::new(0)));
        let counted = busy.clone();
        let layer = RetryLayer::new(routes)
            .with_seed(1)
            .with_clock(clock.clone());
        let layer = layer.with_observer(move |event| match event.kind {
            EventKind::Resent { .. } => _ = counted.fetch_add(1, SeqCst),
            EventKind::AttemptEnded(_) => _ = counted.fetch_sub(1, SeqCst),
            _ => {}
        });
        let call = build(&layer, library, dns.clone());
        Self {
            clock,
            handle: layer.handle(),
            call,
            busy,
            sent: Vec::new(),
            count: 0,
        }
    }

    pub fn start(&mut self, method: &'static str) {
        self.busy.fetch_add(1, SeqCst);
        self.count += 1;
        self.sent
            .push((method, tokio::spawn((self.call)(method, self.count))));
    }

    /// Lets this much time pass once the network is quiet.
    pub async fn pass(&self, time: Duration) {
        for _ in 0..3 {
            yield_now().await;
            until(|| self.busy.load(SeqCst) == 0).await;
        }
        self.clock.advance(time);
    }

    /// Sends `rate` requests a second, a quarter of them POSTs, in ten bursts a second.
    pub async fn run(&mut self, rate: u32, time: Duration) {
        for _ in 0..time.as_millis() / 100 {
            self.pass(ms(100)).await;
            (0..rate / 10)
                .for_each(|_| self.start(["POST", "GET", "GET", "GET"][self.count as usize % 4]));
        }
    }

    /// The method and the report of each request since the last call, once all have ended.
    pub async fn finish(&mut self) -> Vec<(&'static str, Report)> {
        let mut reports = Vec::new();
        for (method, request) in std::mem::take(&mut self.sent) {
            self.pass(ms(0)).await;
            while !request.is_finished() {
                self.pass(ms(50)).await;
            }
            reports.push((method, request.await.unwrap()));
        }
        reports
    }

    pub async fn send(&mut self, method: &'static str) -> Report {
        self.start(method);
        self.finish().await.remove(0).1
    }
}

/// Waits for something that real sockets bring about.
pub async fn until(is_so: impl Fn() -> bool) {
    let wait = async {
        while !is_so() {
            yield_now().await;
        }
    };
    tokio::time::timeout(secs(60), wait)
        .await
        .expect("it never came about");
}

pub fn failed<'a>(reports: &'a [(&str, Report)], method: &str) -> Vec<&'a Report> {
    let own = reports
        .iter()
        .filter(|(own, _)| *own == method)
        .map(|(_, report)| report);
    own.filter(|report| report.outcome() != tower_reprise::Outcome::Success)
        .collect()
}

pub fn assert_no_post_twice(pods: &[Pod]) {
    let mut seen = HashSet::new();
    for line in pods
        .iter()
        .flat_map(Pod::seen)
        .filter(|line| line.starts_with("POST"))
    {
        assert!(seen.insert(line));
    }
    assert!(!seen.is_empty());
}
