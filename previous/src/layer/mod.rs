//! What users build: policies, routes, and the layer that binds them to a service.

mod builder;
mod closure;
mod handle;
mod invalid;
mod matching;
mod overrides;
mod plain;
mod policy;
mod protocol;
mod retry_layer;
mod routes;
mod service;
mod table;

pub use builder::PolicyBuilder;
pub use handle::RoutesHandle;
pub use invalid::BuildError;
pub use overrides::Override;
pub use plain::Plain;
pub use policy::Policy;
#[cfg(feature = "reqwest")]
pub use protocol::begin_http;
pub use protocol::{Client, Protocol, Server};
pub use retry_layer::RetryLayer;
pub use routes::{Match, Routes, RoutesBuilder};
pub use service::Retry;
#[cfg(feature = "reqwest")]
pub use table::Table;
