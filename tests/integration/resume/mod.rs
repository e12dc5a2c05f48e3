//! Downloads that break or stall.

pub mod clients;
mod generated;
mod heads;
pub mod ranges;
mod versions;
