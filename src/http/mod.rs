//! HTTP for the loop: classify a result, keep a request, replay its body, read the server's hints.

mod adapter;
mod diagnose;
mod dialect;
mod exchange;
mod head;
mod hint;
mod pairs;
mod request_body;
mod response_body;
mod rules;
mod safety;
mod statuses;
mod tape;
mod wire;

pub use adapter::Body;
#[cfg(any(feature = "reqwest", feature = "tonic"))]
pub use diagnose::Finding;
pub use diagnose::{Recogniser, diagnose};
pub use dialect::{Dialect, Http};
pub use exchange::{HttpExchange, Options};
#[cfg(feature = "tonic")]
pub use head::Head;
pub use head::host_of;
#[cfg(any(feature = "axum", feature = "reqwest", feature = "tonic"))]
pub use request_body::Rebuild;
pub use request_body::RequestBody;
pub use response_body::ResponseBody;
pub use rules::{BoundRules, Boundary, Rules};
pub use statuses::Statuses;
pub use tape::ReplayMemory;
pub use wire::{ClientWire, Reported, ServerWire, Wire};
