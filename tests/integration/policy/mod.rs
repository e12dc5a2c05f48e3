//! When one request is sent again, and when it stops.

mod attempts;
mod clock;
mod deadlines;
mod hedging;
mod hints;
mod invariants;
mod nesting;
mod safety;
mod schedule;
