//! Replicas and fallbacks.

mod blame;
mod config;
mod downloads;
mod fallbacks;
mod health;
mod moving;
mod order;
mod requests;
