use std::fmt;
use std::ops::RangeInclusive;

/// A set of statuses.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Statuses([u64; 10]);

impl Statuses {
    pub(crate) const VALID: RangeInclusive<u16> = 100..=599;

    /// The set of `statuses`, or the first that is not valid.
    pub(crate) fn new(statuses: impl IntoIterator<Item = u16>) -> Result<Self, u16> {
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
    pub(crate) fn contains(&self, status: u16) -> bool {
        self.0
            .get(usize::from(status / 64))
            .is_some_and(|word| word >> (status % 64) & 1 == 1)
    }
}

impl fmt::Debug for Statuses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = Self::VALID.filter(|status| self.contains(*status));
        let listed: Vec<_> = listed.collect();
        let runs = listed.chunk_by(|a, b| a + 1 == *b);
        f.debug_list()
            .entries(runs.filter_map(|run| Some(run.first()?..=run.last()?)))
            .finish()
    }
}
