//! Compares two routes that match one request by different forms of its path.

use super::matcher::Match;
use super::pattern::Segment;

/// How narrowly a route matches.
pub(crate) struct Specificity {
    /// An exact host ranks above any wildcard, and a longer wildcard above a shorter one.
    host: usize,
    /// Empty for any path, and otherwise ends in `Leftovers` or `End`.
    path: Vec<Rank>,
    has_methods: bool,
}

/// The kinds of segment, from the least specific to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Leftovers,
    /// With the lengths of its prefix and suffix.
    Parameter(usize, usize),
    Literal,
    End,
}

impl Specificity {
    pub(crate) fn new(requests: &Match, segments: Option<&[Segment]>) -> Self {
        let rank = |segment: &Segment| match segment {
            Segment::Leftovers => Rank::Leftovers,
            Segment::Parameter((prefix, suffix)) => Rank::Parameter(prefix.len(), suffix.len()),
            Segment::Literal(_) => Rank::Literal,
        };
        let mut path: Vec<_> = segments.unwrap_or_default().iter().map(rank).collect();
        if path.last().is_some_and(|last| *last != Rank::Leftovers) {
            path.push(Rank::End);
        }
        Self {
            host: match requests.host.as_deref() {
                None | Some("*") => 0,
                Some(wildcard) if wildcard.starts_with('*') => wildcard.len(),
                Some(_) => usize::MAX,
            },
            path,
            has_methods: requests.methods.is_some(),
        }
    }

    /// A key that orders routes as a lookup does, leaving out the first `skip` segments.
    pub(crate) fn past(&self, skip: usize) -> (usize, &[Rank], bool) {
        let skip = skip.min(self.path.len().saturating_sub(1));
        (self.host, &self.path[skip..], self.has_methods)
    }
}
