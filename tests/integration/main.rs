//! Behaviour, one module a topic.

mod bodies;
mod budget;
mod clients;
mod clock;
mod config;
mod connections;
mod engine;
mod grpc;
mod heads;
mod hedging;
mod hints;
mod invariants;
mod nesting;
mod plain;
mod proof;
mod recycling;
mod responses;
mod rig;
mod routes;
mod safety;
mod schedule;
mod server;
mod soak;
mod storms;
mod telemetry;
mod transport;
