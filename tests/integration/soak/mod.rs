//! Many requests on several threads, against real servers that misbehave.

mod endpoints;
pub mod one_host;
mod recycling;
