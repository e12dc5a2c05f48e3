//! Each kind of inner service, and its errors.

mod closures;
mod connections;
mod grpc;
mod middleware;
mod plain;
mod proof;
mod stacks;
mod transport;
