//! Which policy and which endpoints a request gets.

mod endpoints;
mod index;
mod matcher;
mod paths;
mod pattern;
mod set;
mod specificity;

pub use endpoints::{Endpoint, Endpoints};
pub use matcher::Match;
pub(crate) use set::Entry;
pub use set::{Routes, RoutesBuilder};
