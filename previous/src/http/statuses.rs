use std::fmt;
use std::ops::RangeInclusive;

use crate::schedule::Verdict;

/// The statuses that are worth another try.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Statuses([u64; 10]);

impl Statuses {
    pub const VALID: RangeInclusive<u16> = 100..=599;

    /// The set of `statuses`, or the first that is not valid.
    pub fn new(statuses: impl IntoIterator<Item = u16>) -> Result<Self, u16> {
        let mut set = Self::default();
        for status in statuses {
            if !Self::VALID.contains(&status) {
                return Err(status);
            }
            set.0[usize::from(status / 64)] |= 1 << (status % 64);
        }
        Ok(set)
    }

    #[inline]
    pub fn classify(&self, status: u16) -> Verdict {
        let word = self.0.get(usize::from(status / 64)).unwrap_or(&0);
        if word >> (status % 64) & 1 == 1 {
            Verdict::Transient
        } else if status < 400 {
            Verdict::Success
        } else {
            Verdict::Permanent
        }
    }
}

impl fmt::Debug for Statuses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = Self::VALID.filter(|status| self.classify(*status).is_transient());
        let listed: Vec<_> = listed.collect();
        let runs = listed.chunk_by(|a, b| a + 1 == *b);
        f.debug_list()
            .entries(runs.filter_map(|run| Some(run.first()?..=run.last()?)))
            .finish()
    }
}
