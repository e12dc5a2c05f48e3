//! Config files, routes, telemetry and the layout of the source.

mod config;
mod routes;
mod structure;
mod telemetry;
