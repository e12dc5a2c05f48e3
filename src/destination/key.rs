use std::hash::BuildHasher;
use std::num::NonZeroU64;

use foldhash::fast::FixedState;
use http::uri::{Authority, Scheme};

/// A hash of a destination's name, so that no name is stored or allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

/// Whose request it is: where it is addressed to, and the hash of its own budget key.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Account {
    pub origin: Key,
    pub tenant: Option<NonZeroU64>,
}

impl Key {
    /// A scheme, a host and a port, however they are written.
    #[inline]
    pub(crate) fn origin(scheme: Option<&Scheme>, authority: &Authority) -> Self {
        // The bit that sets case. The other bytes it merges are not both legal in an authority.
        const LOWER: u64 = u64::from_ne_bytes([0x20; 8]);
        let (is_secure, mut bytes) = (
            scheme == Some(&Scheme::HTTPS),
            authority.as_str().as_bytes(),
        );
        if bytes.contains(&b'@') {
            bytes = bytes.rsplit(|byte| *byte == b'@').next().unwrap_or(bytes);
        }
        let usual_port: &[u8] = if is_secure { b":443" } else { b":80" };
        let bytes = bytes.strip_suffix(usual_port).unwrap_or(bytes);
        let mix = |hash: u64, word: u64| FixedState::default().hash_one((hash, word | LOWER));
        let tail = match bytes.last_chunk::<8>() {
            Some(word) => u64::from_ne_bytes(*word),
            None => bytes.iter().fold(0, |word, b| word << 8 | u64::from(*b)),
        };
        let (words, _) = bytes.as_chunks::<8>();
        let words = words.iter().copied().map(u64::from_ne_bytes);
        Self(words.fold(
            mix((bytes.len() as u64) << 1 | u64::from(is_secure), tail),
            mix,
        ))
    }

    /// The part of this destination that `name` stands for: a route, an endpoint or a tenant.
    pub(crate) fn and(self, name: impl std::hash::Hash) -> Self {
        Self(FixedState::default().hash_one((self.0, name)))
    }

    /// This destination's share for a `tenant`, under the budget settings that `variant` stands for.
    #[inline]
    pub(super) fn share(self, tenant: Option<NonZeroU64>, variant: Self) -> Self {
        Self(tenant.map_or(self, |tenant| self.and(tenant)).0 ^ variant.0)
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
