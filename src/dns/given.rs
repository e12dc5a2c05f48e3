//! The addresses that the user has given for some names, in place of lookups.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sync::lock;

#[derive(Default)]
pub(crate) struct GivenAddresses {
    lists: Mutex<HashMap<String, Vec<SocketAddr>>>,
    /// Counts the changes, so that a request can tell with no lock that there has been none.
    edition: AtomicU64,
}

impl GivenAddresses {
    pub(crate) fn set(&self, name: &str, addresses: Vec<SocketAddr>) {
        lock(&self.lists).insert(plain(name.trim()), addresses);
        self.edition.fetch_add(1, Ordering::Release);
    }

    pub(super) fn edition(&self) -> u64 {
        self.edition.load(Ordering::Acquire)
    }

    pub(super) fn get(&self, name: &str) -> Option<Vec<SocketAddr>> {
        lock(&self.lists).get(&plain(name)).cloned()
    }
}

/// A name in the one form that all its spellings have.
pub(super) fn plain(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}
