//! Counts the latest answers of destinations that have no entry. In a burst all the answers may come
//! before the first failure, and they must still pay for its retries.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::destination::key::Key;

/// Each thread writes to its own cache line, as far as these last. A collision only loses some answers.
const LINES: usize = 8;
const SLOTS: usize = 8;
/// A slot holds a part of its key, then the second in which its attempts were sent, and then their count.
const SECOND: u64 = 1 << 20;
const KEY: u64 = 1 << 44;

#[derive(Default)]
#[repr(align(128))]
struct CacheLine([AtomicU64; SLOTS]);

pub(crate) struct RecentAnswers {
    lines: [CacheLine; LINES],
    epoch: Instant,
}

impl RecentAnswers {
    pub(super) fn new(epoch: Instant) -> Self {
        Self {
            lines: Default::default(),
            epoch,
        }
    }

    /// Counts an answer to an attempt that was `sent` then.
    #[inline]
    pub(crate) fn note(&self, key: Key, sent: Instant) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static LINE: usize = THREADS.fetch_add(1, Relaxed) % LINES);
        let slot = &self.lines[LINE.with(|line| *line)].0[key.slot(SLOTS)];
        let (known, first) = (slot.load(Relaxed), self.tag(key, sent));
        let is_same = is_since(known, first);
        slot.store(
            if is_same {
                known + u64::from(known % SECOND < SECOND - 1)
            } else {
                first + 1
            },
            Relaxed,
        );
    }

    /// Takes out the answers to attempts that were sent in the same second as `sent`, or soon after.
    pub(crate) fn take(&self, key: Key, sent: Instant) -> u32 {
        let first = self.tag(key, sent);
        let take = |line: &CacheLine| {
            let is_own = |known: u64| is_since(known, first).then_some(0);
            (line.0[key.slot(SLOTS)].fetch_update(Relaxed, Relaxed, is_own))
                .map_or(0, |known| (known % SECOND) as u32)
        };
        self.lines.iter().map(take).sum()
    }

    #[inline]
    fn tag(&self, key: Key, sent: Instant) -> u64 {
        let second = sent.saturating_duration_since(self.epoch).as_secs() % (KEY / SECOND);
        key.bits().wrapping_mul(KEY) + second * SECOND
    }
}

/// Whether a slot is of the same key as `tag`, and of the same second or of one in the next minute.
/// The seconds wrap, so a slot that seems later than that is old.
#[inline]
fn is_since(slot: u64, tag: u64) -> bool {
    slot.wrapping_sub(tag) < 60 * SECOND
}
