//! What the integrations know about other crates, in a form that this module can use without
//! naming their types.

use std::any::TypeId;
use std::error::Error as StdError;

use http::Extensions;

use super::trace::WatchConnection;
use crate::engine::{BoxError, ErrorKind};

pub struct Libraries {
    pub recognisers: &'static [Recogniser],
    /// Whether a service whose future has this type is a client itself, with no layer around it.
    pub is_bare_client: fn(TypeId) -> bool,
    pub watch_connection: Option<WatchConnection>,
    /// The whole path of a request from which a nested router has removed a prefix.
    pub original_path: fn(&Extensions) -> Option<&str>,
    /// An error that a gRPC client will read as a timeout.
    pub grpc_timeout: fn() -> Option<BoxError>,
}

/// Knows the errors of one library. The flag says that the error arose while connecting.
pub type Recogniser = fn(&(dyn StdError + 'static), bool) -> Option<Finding>;

/// What one error in a chain of causes shows.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "which variants are made depends on the features")]
pub enum Finding {
    /// Nothing, and it adds no send of its own to the causes below.
    Transparent,
    /// The causes below arose while connecting.
    Connecting,
    /// The causes below arose on a connection that was open.
    Connected,
    /// The client did not begin to send the request. The causes below say why.
    Unstarted,
    /// The server's GOAWAY, which the client may also give a request that did go out.
    GoAway,
    /// The stream was reset with this HTTP/2 error code.
    StreamReset(u32),
    /// If the causes below show nothing, the error is this permanent one.
    PermanentUnlessCaused(ErrorKind),
    Transient(ErrorKind),
    Permanent(ErrorKind),
    /// A response with this status was turned into an error.
    Status(u16),
    /// So was a reply with this gRPC code.
    Grpc(u8),
    /// A gRPC client made this error from the causes below.
    FromGrpc,
}
