//! The `outage` example's model of servers and traffic.

#![allow(dead_code)]

#[path = "../../../examples/outage/batch.rs"]
pub mod batch;
#[path = "../../../examples/outage/contender.rs"]
pub mod contender;
#[path = "../../../examples/outage/limit.rs"]
pub mod limit;
#[path = "../../../examples/outage/replicas.rs"]
pub mod replicas;
#[path = "../../../examples/outage/scenario.rs"]
pub mod scenario;
#[path = "../../../examples/outage/trial.rs"]
pub mod trial;
#[path = "../../../examples/outage/world.rs"]
pub mod world;
