//! The switch that stops a layer's retries, for all hosts or for some.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use foldhash::HashMap;

use crate::sync::lock;

#[derive(Default)]
pub(crate) struct Pauses {
    paused: Mutex<Paused>,
    /// Whether anything is paused. It is written under the lock, which a request takes before it reads this.
    is_any: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Paused {
    pub all: bool,
    /// In lower case, each with or without a port.
    pub hosts: BTreeSet<String>,
    /// The requests that have gone past their first attempt, by the address of their box.
    requests: HashMap<usize, Waker>,
}

impl Pauses {
    /// Makes a `change`, and has every request look at it.
    pub(crate) fn change(&self, change: impl FnOnce(&mut Paused)) {
        let mut paused = lock(&self.paused);
        change(&mut paused);
        self.is_any
            .store(paused.all || !paused.hosts.is_empty(), Relaxed);
        let requests = std::mem::take(&mut paused.requests);
        // Waking or dropping a waker can run a task's destructor, which may come back here.
        drop(paused);
        requests.into_values().for_each(Waker::wake);
    }

    /// Wakes a `request` at the next change.
    pub(super) fn watch(&self, request: usize, waker: &Waker) {
        let mut paused = lock(&self.paused);
        if !(paused.requests.get(&request)).is_some_and(|known| known.will_wake(waker)) {
            let _old = paused.requests.insert(request, waker.clone());
            drop(paused);
        }
    }

    pub(super) fn unwatch(&self, request: usize) {
        let mut paused = lock(&self.paused);
        let _old = paused.requests.remove(&request);
        let left = paused.requests.len();
        if left < paused.requests.capacity() / 8 {
            paused.requests.shrink_to(left * 2);
        }
        drop(paused);
    }

    /// Whether retries are paused for the destination that has this `name`, such as `host:port`.
    pub(super) fn holds(&self, name: impl FnOnce() -> String) -> bool {
        self.is_any.load(Relaxed) && {
            let (name, paused) = (name().to_ascii_lowercase(), lock(&self.paused));
            let host = name.rsplit_once(':').map_or("", |(host, _)| host);
            paused.all || paused.hosts.contains(&name) || paused.hosts.contains(host)
        }
    }
}
