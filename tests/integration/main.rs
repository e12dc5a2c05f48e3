//! Behaviour, one folder a topic.

mod addresses;
mod bodies;
mod budget;
mod clients;
mod endpoints;
mod incidents;
mod policy;
mod resume;
mod setup;
mod soak;
mod support;
