use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What a request may record however full the layer is, so that small ones stay retryable.
const EXEMPT: usize = 16 * 1024;

/// The memory that all the recordings of one layer share.
#[derive(Debug)]
pub struct ReplayMemory {
    limit: usize,
    used: AtomicUsize,
}

impl ReplayMemory {
    pub fn new(limit: usize) -> Self {
        let used = AtomicUsize::new(0);
        Self { limit, used }
    }
}

/// One recording's share, given back as its frames are freed.
pub struct Charge {
    held: usize,
    limit: usize,
    memory: Arc<ReplayMemory>,
}

impl Charge {
    pub fn new(limit: usize, memory: Arc<ReplayMemory>) -> Self {
        Self {
            held: 0,
            limit,
            memory,
        }
    }

    pub fn memory(&self) -> &Arc<ReplayMemory> {
        &self.memory
    }

    /// Adds `cost`, if both the request's limit and the layer's allow it.
    pub fn try_add(&mut self, cost: usize) -> bool {
        let held = self.held.saturating_add(cost);
        let extra = counted(held) - counted(self.held);
        let add = |used: usize| {
            used.checked_add(extra)
                .filter(|sum| *sum <= self.memory.limit)
        };
        let used = &self.memory.used;
        let fits = held <= self.limit
            && (extra == 0
                || used
                    .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
                    .is_ok());
        if fits {
            self.held = held;
        }
        fits
    }

    pub fn release(&mut self, cost: usize) {
        let held = self.held.saturating_sub(cost);
        let freed = counted(self.held) - counted(held);
        if freed != 0 {
            self.memory.used.fetch_sub(freed, Ordering::Relaxed);
        }
        self.held = held;
    }
}

/// How much of `held` counts against the layer's limit.
fn counted(held: usize) -> usize {
    held.saturating_sub(EXEMPT)
}
