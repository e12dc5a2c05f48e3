//! Behaviour, one folder a topic.

mod bodies;
mod budget;
mod clients;
mod endpoints;
mod policy;
mod resume;
mod setup;
mod soak;
mod support;
