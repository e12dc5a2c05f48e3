//! Limits on the bytes that all the requests of a layer keep at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Memory that requests share.
#[derive(Debug)]
pub(crate) struct Memory {
    limit: usize,
    /// What each request may keep however full the layer is.
    exempt: usize,
    used: AtomicUsize,
}

impl Memory {
    /// For recorded request bodies. Small requests stay retryable when it is full.
    pub(crate) fn for_requests(limit: usize) -> Arc<Self> {
        Self::new(limit, 16 * 1024)
    }

    /// For the bodies of failed responses. It is apart, so that they never cost an upload its retry.
    pub(crate) fn for_responses() -> Arc<Self> {
        Self::new(16 << 20, 1024)
    }

    fn new(limit: usize, exempt: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            exempt,
            used: AtomicUsize::new(0),
        })
    }
}

/// One request's share of a [`Memory`]. Dropping it gives the share back.
pub(crate) struct Charge {
    held: usize,
    limit: usize,
    /// It takes no more once the layer's requests hold this much together.
    ceiling: usize,
    memory: Arc<Memory>,
}

impl Charge {
    /// An empty share, which may grow to `limit`.
    pub(crate) fn new(limit: usize, memory: &Arc<Memory>) -> Self {
        Self {
            held: 0,
            limit,
            ceiling: memory.limit,
            memory: memory.clone(),
        }
    }

    /// A share for bytes that will probably not be needed. It leaves three quarters of the memory
    /// to the others.
    pub(crate) fn with_low_priority(mut self) -> Self {
        self.ceiling /= 4;
        self
    }

    pub(crate) fn allows_nothing(&self) -> bool {
        self.limit == 0
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Adds `cost`, if both the request's limit and the layer's allow it.
    pub(crate) fn try_add(&mut self, cost: usize) -> bool {
        let held = self.held.saturating_add(cost);
        let extra = self.counted(held) - self.counted(self.held);
        let add = |used: usize| used.checked_add(extra).filter(|sum| *sum <= self.ceiling);
        let reserve = || self.memory.used.fetch_update(Relaxed, Relaxed, add).is_ok();
        let fits = held <= self.limit && (extra == 0 || reserve());
        if fits {
            self.held = held;
        }
        fits
    }

    pub(crate) fn release(&mut self, cost: usize) {
        let held = self.held.saturating_sub(cost);
        let freed = self.counted(self.held) - self.counted(held);
        if freed != 0 {
            self.memory.used.fetch_sub(freed, Relaxed);
        }
        self.held = held;
    }

    /// How much of `held` counts against the layer's limit.
    fn counted(&self, held: usize) -> usize {
        held.saturating_sub(self.memory.exempt)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.release(self.held);
    }
}
