//! Which policy a request gets.

mod index;
mod matcher;
mod paths;
mod pattern;
mod set;
mod specificity;

pub use matcher::Match;
pub(crate) use set::Entry;
pub use set::{Routes, RoutesBuilder};
