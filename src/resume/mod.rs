//! A response body that continues itself with range requests.
//!
//! `download` says which responses can be resumed and which answers fit them. `body` reads the parts,
//! and has the driver fetch each one. `handover` puts that body into a response.

mod body;
mod content_range;
mod download;
mod fields;
mod handover;
mod part;
mod request;
mod timers;
mod validator;

pub use handover::Resuming;
