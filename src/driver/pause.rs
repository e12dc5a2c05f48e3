//! The switch that stops a layer's retries, for all hosts or for some.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use slab::Slab;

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
    /// The requests that have gone past their first attempt.
    requests: Slab<Waker>,
}

impl Pauses {
    /// Makes a `change`, and has every request look at it.
    pub(crate) fn change(&self, change: impl FnOnce(&mut Paused)) {
        let mut paused = lock(&self.paused);
        change(&mut paused);
        self.is_any
            .store(paused.all || !paused.hosts.is_empty(), Relaxed);
        let requests = Vec::from_iter(paused.requests.iter().map(|(_, waker)| waker.clone()));
        // Waking or dropping a waker can run a task's destructor, which may come back here.
        drop(paused);
        requests.into_iter().for_each(Waker::wake);
    }

    /// Wakes a request at each change. It keeps its `key`, which is short to keep a waiting request small.
    pub(super) fn watch(&self, key: &mut Option<NonZeroU32>, waker: &Waker) {
        let mut paused = lock(&self.paused);
        match key.and_then(|key| paused.requests.get_mut(key.get() as usize - 1)) {
            Some(known) if known.will_wake(waker) => {}
            Some(known) => {
                let _old = std::mem::replace(known, waker.clone());
                drop(paused);
            }
            None => *key = NonZeroU32::new(paused.requests.insert(waker.clone()) as u32 + 1),
        }
    }

    pub(super) fn unwatch(&self, key: NonZeroU32) {
        let mut paused = lock(&self.paused);
        let _old = paused.requests.try_remove(key.get() as usize - 1);
        if paused.requests.is_empty() {
            paused.requests.shrink_to_fit();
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
