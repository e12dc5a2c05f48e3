//! The HTTP protocol, gRPC included: keeps a request, replays its body, classifies its results and
//! reads the server's hints.

mod address;
mod body;
mod body_error;
mod boxed;
mod classify_error;
mod classify_response;
mod deadline;
mod error_text;
mod exchange;
mod extras;
mod first_attempt;
mod forwarding;
mod grpc;
mod grpc_timeout;
mod handover;
mod head;
mod hint;
mod idle;
mod keeper;
mod kept_request;
mod libraries;
mod memory;
mod pairs;
mod prefix;
mod replay;
mod reported;
mod request_body;
mod response_body;
mod route;
mod safety;
mod trace;
mod wire;

pub(crate) use address::{Address, Addresses, ClientSetup, port};
pub use body::Body;
pub use body_error::BodyError;
pub(crate) use classify_error::{Evidence, classify_error, reclassify_error};
pub use deadline::Deadline;
pub use exchange::HttpExchange;
pub(crate) use extras::{Extras, Options};
pub(crate) use forwarding::Forwarding;
pub(crate) use handover::Unresumed;
pub(crate) use head::host_of;
pub(crate) use idle::{Idle, stalled};
pub(crate) use keeper::Keeper;
pub use keeper::{BodyFn, KeepsBody};
pub(crate) use libraries::{Inner, Libraries};
pub(crate) use memory::Memory;
pub use reported::Reported;
pub use request_body::RequestBody;
pub use response_body::ResponseBody;
pub(crate) use response_body::Resumable;
pub(crate) use route::{HttpRoute, HttpSettings};
pub(crate) use wire::Wire;
#[allow(unused_imports, reason = "the features decide which are used")]
pub(crate) use {
    error_text::recognise as recognise_text,
    hint::Advice,
    libraries::Finding,
    request_body::{Rebuild, Repeat, boxed_body},
    trace::{Connection, Guard},
};
