//! What is known of each destination: its budget and its cooldown. Time is passed in.
//!
//! An attempt asks [`Ledger::admit`] before it starts, and tells [`Ledger::record`] how it ended.
//! If its route has endpoints, a [`Pool`] first says which of them is its destination.

mod bucket;
mod failures;
mod health;
mod key;
mod ledger;
mod message;
mod pool;
mod standing;
mod streak;
mod table;
mod tally;
mod tokens;

pub(crate) use key::Destination;
pub(crate) use ledger::{Ledger, Permit};
pub(crate) use message::{Admission, Ask, Ending, Retry, Waits};
pub(crate) use pool::{Pool, Standings};
pub(crate) use standing::{Harm, Look, Sign, Visit};
pub(crate) use table::Table;
