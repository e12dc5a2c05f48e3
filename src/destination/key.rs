use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::policy::Budget;

/// Whose bucket a request draws on: a hash of the name, so that nothing is stored or allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Destination(u64);

impl Destination {
    /// A URI's authority, whatever its letter case.
    #[inline]
    pub(crate) fn authority(authority: &str) -> Self {
        // The bit that sets case. The other bytes it merges are not both legal in an authority.
        const LOWER: u64 = u64::from_ne_bytes([0x20; 8]);
        let bytes = authority.as_bytes();
        let mix = |hash: u64, word: u64| FixedState::default().hash_one((hash, word | LOWER));
        let tail = match bytes.last_chunk::<8>() {
            Some(word) => u64::from_ne_bytes(*word),
            None => bytes.iter().fold(0, |word, b| word << 8 | u64::from(*b)),
        };
        let (words, _) = bytes.as_chunks::<8>();
        let words = words.iter().copied().map(u64::from_ne_bytes);
        Self(words.fold(mix(bytes.len() as u64, tail), mix))
    }

    /// A route, by the text of what it matches, so that its bucket survives a reload.
    pub(crate) fn route(description: &str) -> Self {
        Self(FixedState::default().hash_one(description))
    }

    /// The endpoint of this route that has this URL.
    pub(crate) fn at(self, url: &str) -> Self {
        Self(FixedState::default().hash_one((self.0, url)))
    }

    /// The share of this destination that a request's own budget key names.
    pub(crate) fn keyed(self, key: Option<u64>) -> Self {
        key.map_or(self, |key| {
            Self(FixedState::default().hash_one((self.0, key)))
        })
    }

    /// Stands for one set of budget settings. That of the defaults leaves a destination as it is.
    pub(super) fn variant(budget: Budget) -> u64 {
        let hash = |b: Budget| {
            let rates = [b.per_answer, b.per_second].map(f64::to_bits);
            let set = (b.tokens_is_set, b.per_second_is_set, b.patience_is_set);
            FixedState::default().hash_one((b.tokens, rates, b.patience, b.max_waiters, set))
        };
        hash(budget) ^ hash(Budget::default())
    }

    #[inline]
    pub(super) fn under(self, variant: u64) -> Self {
        Self(self.0 ^ variant)
    }

    #[inline]
    pub(super) fn bits(self) -> u64 {
        self.0
    }

    /// Its place in a table of `len` slots.
    #[inline]
    pub(crate) fn slot(self, len: usize) -> usize {
        (((self.0 >> 32) * len as u64) >> 32) as usize
    }
}
