//! Who may retry now. Time is passed in; there is no clock and no timer here.

mod bucket;
mod destination;
mod ledger;
mod settings;

pub use bucket::{Take, Ticket};
pub use destination::{Destination, Variant};
pub use ledger::Ledger;
pub use settings::Budget;
