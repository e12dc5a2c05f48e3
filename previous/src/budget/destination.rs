use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::Budget;

/// Whose bucket a request draws on: a hash of the name, so that nothing is stored or allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination(u64);

/// Stands for one set of budget settings. The defaults leave a destination as it is.
#[derive(Clone, Copy, Debug)]
pub struct Variant(u64);

impl Variant {
    pub fn of(budget: Budget) -> Self {
        let hash = |b: Budget| {
            let rates = [b.per_answer, b.per_second].map(f64::to_bits);
            FixedState::default().hash_one((b.tokens, rates, b.patience, b.max_waiters))
        };
        Self(hash(budget) ^ hash(Budget::default()))
    }
}

impl Destination {
    /// A URI's authority, whatever its letter case.
    #[inline]
    pub fn authority(authority: &str) -> Self {
        // The bit that sets case. The other bytes it merges are not both legal in an authority.
        const LOWER: u64 = u64::from_ne_bytes([0x20; 8]);
        let bytes = authority.as_bytes();
        let mix = |hash: u64, word: u64| FixedState::default().hash_one((hash, word | LOWER));
        let tail = match bytes.last_chunk::<8>() {
            Some(word) => u64::from_ne_bytes(*word),
            None => bytes.iter().fold(0, |word, b| word << 8 | u64::from(*b)),
        };
        let words = bytes
            .as_chunks::<8>()
            .0
            .iter()
            .copied()
            .map(u64::from_ne_bytes);
        Self(words.fold(mix(bytes.len() as u64, tail), mix))
    }

    /// A route, by the text of what it matches, so that its bucket survives a reload.
    pub fn route(description: &str) -> Self {
        Self(FixedState::default().hash_one(description))
    }

    /// The same destination under other settings, which have a bucket of their own: one debt
    /// cannot be measured against two sizes.
    #[inline]
    pub fn under(self, settings: Variant) -> Self {
        Self(self.0 ^ settings.0)
    }

    /// Its place in a table of `len` slots.
    #[inline]
    pub(super) fn slot(self, len: usize) -> usize {
        (((self.0 >> 32) * len as u64) >> 32) as usize
    }
}
