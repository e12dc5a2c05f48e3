//! reqwest's client as an inner service, and the ways to call the layer from reqwest's own API.

mod builder;
mod client;
mod errors;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod redirects;
mod send;
mod service;
mod setup;
mod types;

pub use builder::ReqwestBuilder;
pub use client::ReqwestClient;
pub(crate) use errors::recognise;
pub use errors::{ResponseExt, StatusError};
pub use send::RequestBuilderExt;
