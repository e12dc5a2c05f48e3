//! The HTTP protocol, gRPC included: keeps a request, replays its body, classifies its results and
//! reads the server's hints.

mod classify;
mod client_types;
mod deadline;
mod endpoint_url;
mod exchange;
mod forwarding;
mod grpc;
mod grpc_timeout;
mod handover;
mod libraries;
mod memory;
mod request;
mod response;
mod roster;
mod route;
mod upload;

pub(crate) use classify::error::{Evidence, classify_error, reclassify_error};
pub(crate) use client_types::ClientTypes;
pub use deadline::Deadline;
pub(crate) use endpoint_url::{ClientSetup, EndpointUrl, port};
pub use exchange::HttpExchange;
pub(crate) use forwarding::Forwarding;
pub(crate) use handover::{Held, Unresumed};
pub(crate) use libraries::{Inner, Libraries};
pub(crate) use memory::Memory;
pub(crate) use request::head::host_of;
pub(crate) use request::options::{Extras, Options};
pub use response::body::ResponseBody;
pub(crate) use response::body::Resumable;
pub use response::error::BodyError;
pub(crate) use response::idle::{Idle, stalled};
pub use response::reported::Reported;
pub(crate) use roster::{Member, Roster, Via};
pub(crate) use route::{HttpRoute, HttpSettings};
pub use upload::body::Body;
pub(crate) use upload::body_fn::Keeper;
pub use upload::body_fn::{BodyFn, KeepsBody};
pub use upload::kept::RequestBody;
#[allow(unused_imports, reason = "the features decide which are used")]
pub(crate) use {
    classify::error_text::recognise as recognise_text,
    classify::hint::Advice,
    client_types::WasRedirected,
    libraries::Finding,
    request::proof::{Connection, Guard},
    upload::kept::{Rebuild, Repeat, boxed_body},
};
