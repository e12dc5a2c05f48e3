//! HTTP for the loop: classify a result, keep a request, replay its body, read the server's hints.

mod adapter;
mod body_error;
mod diagnose;
mod error_text;
mod exchange;
mod grpc;
mod head;
mod hint;
mod in_memory;
mod libraries;
mod memory;
mod pairs;
mod prefix;
mod request_body;
mod response_body;
mod rules;
mod safety;
mod statuses;
mod tape;
mod trace;
mod wire;

pub use adapter::Body;
pub use body_error::BodyError;
pub use diagnose::{Evidence, Sends, diagnose};
#[cfg(feature = "hyper")]
pub use error_text::recognise as recognise_text;
pub use exchange::{HttpExchange, Options};
pub use grpc::CODE_NAMES;
pub use head::host_of;
#[cfg(feature = "reqwest")]
pub use in_memory::InMemory;
#[cfg(any(feature = "hyper", feature = "rustls"))]
pub use libraries::Finding;
pub use libraries::Libraries;
pub use memory::Memory;
pub use request_body::{Guard, RequestBody};
#[cfg(any(feature = "axum", feature = "reqwest", feature = "tonic"))]
pub use request_body::{Rebuild, Repeat};
pub use response_body::ResponseBody;
pub use rules::{BoundRules, Boundary, Rules};
pub use statuses::Statuses;
#[cfg(feature = "hyper")]
pub use trace::Connection;
pub use wire::{ClientWire, Reported, ServerWire, Wire};
