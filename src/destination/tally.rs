//! Counts healthy answers with no lock, for buckets in which an answer changes nothing but the tokens.

use super::key::Destination;
use crate::sync::{AtomicU64, Ordering::Relaxed};

const SLOTS: usize = 16;

/// Each slot has most of a key's bits, and in its low byte how many more answers it may count.
pub(super) struct Tally([AtomicU64; SLOTS]);

impl Tally {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }

    /// Counts an answer, if the bucket of `key` has left room for one.
    #[inline]
    pub(super) fn count(&self, key: Destination) -> bool {
        let less = |slot: u64| (room(slot, key)? > 0).then(|| slot - 1);
        self.0[key.slot(SLOTS)]
            .fetch_update(Relaxed, Relaxed, less)
            .is_ok()
    }

    /// Leaves room for this many answers, unless another bucket has the slot. Only under the table's lock.
    pub(super) fn open(&self, key: Destination, room: u8) -> bool {
        let slot = &self.0[key.slot(SLOTS)];
        slot.compare_exchange(0, tag(key) | u64::from(room), Relaxed, Relaxed)
            .is_ok()
    }

    /// Frees the slot that `key` has opened, and gives the room that is left. Only under the table's lock.
    pub(super) fn close(&self, key: Destination) -> u8 {
        self.0[key.slot(SLOTS)].swap(0, Relaxed) as u8
    }
}

/// Never zero, which is a free slot.
fn tag(key: Destination) -> u64 {
    key.bits() << 9 | 1 << 8
}

fn room(slot: u64, key: Destination) -> Option<u8> {
    (slot & !0xff == tag(key)).then_some(slot as u8)
}
