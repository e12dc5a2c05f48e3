use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use super::snapshot;
use super::table::{LayerSettings, Table};
use crate::dns::GivenAddresses;
use crate::driver::Pauses;
use crate::report::DestinationStatus;
use crate::routes::Routes;
use crate::sync::{Mutex, lock};

/// Steers a layer and shows its state while traffic flows. From
/// [`RetryLayer::handle`](crate::RetryLayer::handle).
#[derive(Clone)]
pub struct RoutesHandle {
    /// One table for each set of the layer's own settings that is in use.
    tables: Arc<Mutex<Vec<Weak<ArcSwap<Table>>>>>,
    /// Requests in flight use these, and may outlive every table.
    pauses: Arc<Pauses>,
    given: Arc<GivenAddresses>,
}

impl RoutesHandle {
    pub(super) fn new(settings: &LayerSettings) -> Self {
        Self {
            tables: Arc::default(),
            pauses: settings.shared.pauses.clone(),
            given: settings.http.given.clone(),
        }
    }

    /// New requests use `routes`. Those in flight keep their policy, and budgets keep their tokens.
    /// A retry that is waiting goes to its route's new replicas.
    pub fn replace(&self, routes: impl Into<Routes>) {
        let routes = routes.into();
        for live in lock(&self.tables).iter().filter_map(Weak::upgrade) {
            let settings = live.load().settings.clone();
            live.store(Arc::new(Table::new(routes.clone(), settings)));
        }
    }

    /// Gives the clients that the layer builds the addresses of `host`, in place of DNS, as from
    /// Kubernetes or Consul. With none, the host is down. An address's port counts only if it is not zero
    /// and the request's URL has none.
    pub fn set_addresses(&self, host: &str, addresses: impl IntoIterator<Item = SocketAddr>) {
        self.given.set(host, addresses.into_iter().collect());
    }

    /// The destinations that are in trouble or paced, by name. The others are not listed.
    pub fn snapshot(&self) -> Vec<DestinationStatus> {
        let live: Vec<_> = lock(&self.tables)
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        snapshot::of(&Vec::from_iter(live.iter().map(|live| live.load_full())))
    }

    /// Stops all retries, hedges and resumes until [`resume`](Self::resume). Requests that are waiting
    /// return their last result at once. Attempts in flight go on, and first attempts are still sent.
    pub fn pause(&self) {
        self.pauses.change(|paused| paused.all = true);
    }

    /// Like [`pause`](Self::pause), for the requests to one `host` or `host:port`, or for the retries at one fallback.
    pub fn pause_host(&self, host: &str) {
        self.pauses
            .change(|paused| _ = paused.hosts.insert(host.trim().to_ascii_lowercase()));
    }

    /// Ends every pause.
    pub fn resume(&self) {
        self.pauses
            .change(|paused| (paused.all, paused.hosts) = Default::default());
    }

    /// Ends the pause that [`pause_host`](Self::pause_host) began for this `host`.
    pub fn resume_host(&self, host: &str) {
        self.pauses
            .change(|paused| _ = paused.hosts.remove(&host.trim().to_ascii_lowercase()));
    }

    /// Adds a table. It is made under the lock, so that it cannot miss a replacement.
    pub(super) fn join(&self, make: impl FnOnce() -> Table) -> Arc<ArcSwap<Table>> {
        let mut tables = lock(&self.tables);
        let live = Arc::new(ArcSwap::from_pointee(make()));
        if tables.len() == tables.capacity() {
            tables.retain(|table| table.strong_count() > 0);
        }
        tables.push(Arc::downgrade(&live));
        live
    }
}

partial_debug!(RoutesHandle);
