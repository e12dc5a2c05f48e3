//! What is known of each destination, and who may send to it now. Time is passed in.
//!
//! An attempt asks [`Gate::admit`] before it starts, and tells [`Gate::record`] how it ended.
//! `docs/outages.md`, `docs/rate-limits.md` and `docs/endpoints.md` have the rules.

mod balance;
mod endpoint;
mod gate;
mod health;
mod key;
mod line;
mod message;
mod outage;
mod pace;
mod state;
mod table;
mod tokens;
mod turns;

pub(crate) use balance::{Candidate, FirstAsk, KnownEndpoints, Pool, Seat};
pub(crate) use gate::{Gate, Permit, Witness};
pub(crate) use key::{Account, Key};
pub(crate) use line::next_number;
pub(crate) use message::{Admission, Ask, AskKind, Ending, Harm, Place, Sign, Summary, Waits};
pub(crate) use table::Destinations;
