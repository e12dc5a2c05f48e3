use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use super::table::Table;
use crate::routes::Routes;
use crate::sync::{Mutex, lock};

/// Replaces a layer's routes while traffic flows. From
/// [`RetryLayer::handle`](crate::RetryLayer::handle).
#[derive(Clone)]
pub struct RoutesHandle {
    /// One table for each set of the layer's own settings that is in use.
    tables: Arc<Mutex<Vec<Weak<ArcSwap<Table>>>>>,
}

impl RoutesHandle {
    pub(super) fn new() -> Self {
        let tables = Arc::default();
        Self { tables }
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
        if let Some(table) = self.tables().first() {
            (table.settings.http.given).set(host, addresses.into_iter().collect());
        }
    }

    fn tables(&self) -> Vec<Arc<Table>> {
        let tables = lock(&self.tables);
        let live = tables.iter().filter_map(Weak::upgrade);
        live.map(|live| live.load_full()).collect()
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
