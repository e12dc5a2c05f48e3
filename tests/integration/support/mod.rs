//! What the tests share: short ways to build things, servers on loopback, and the outage model.

pub mod fleet;
pub mod model;
pub mod pods;
pub mod rig;
pub mod server;
