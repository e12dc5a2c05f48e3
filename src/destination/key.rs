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
    #[inline(always)]
    pub(crate) fn origin(scheme: Option<&Scheme>, authority: &Authority) -> Self {
        let (is_secure, text) = (scheme == Some(&Scheme::HTTPS), authority.as_str());
        match Self::of_authority(is_secure, text.as_bytes()) {
            (key, false) => key,
            (_, true) => Self::without_login(is_secure, text),
        }
    }

    #[cold]
    fn without_login(is_secure: bool, authority: &str) -> Self {
        let host = authority.rsplit('@').next().unwrap_or_default();
        Self::of_authority(is_secure, host.as_bytes()).0
    }

    /// Also says whether it holds a login. A search of its own for the `@` would cost as much as the hash.
    #[inline(always)]
    fn of_authority(is_secure: bool, bytes: &[u8]) -> (Self, bool) {
        const fn each(byte: u8) -> u64 {
            u64::from_ne_bytes([byte; 8])
        }
        let without_port = if is_secure {
            bytes.strip_suffix(b":443")
        } else {
            bytes.strip_suffix(b":80")
        };
        let bytes = without_port.unwrap_or(bytes);
        let mix = |(hash, has_login): (u64, bool), word: u64| {
            // An ASCII byte that is zero is the only one that borrows from its high bit.
            let has_at = (word ^ each(b'@')).wrapping_sub(each(1)) & each(0x80) != 0;
            // This bit sets case. The other bytes that it merges are not both legal in an authority.
            (
                FixedState::default().hash_one((hash, word | each(0x20))),
                has_login | has_at,
            )
        };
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
        let seed = (bytes.len() as u64) << 1 | u64::from(is_secure);
        let (hash, has_login) = words.fold(mix((seed, false), tail), mix);
        (Self(hash), has_login)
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
