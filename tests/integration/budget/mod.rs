//! What requests to one destination share: tokens, health and a pace.

mod pacing;
mod ride_out;
mod storms;
pub mod tokens;
mod worlds;
