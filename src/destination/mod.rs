//! What is known of each destination: its budget and its cooldown. Time is passed in.
//!
//! An attempt asks [`Ledger::admit`] before it starts, and tells [`Ledger::record`] how it ended.

mod bucket;
mod key;
mod ledger;
mod table;

pub(crate) use bucket::{Ask, Room};
pub(crate) use key::Destination;
pub(crate) use ledger::{Admission, Ending, Ledger, Permit};
pub(crate) use table::Table;
