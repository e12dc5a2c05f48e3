//! What the integrations know about other crates, in a form that this module can use without
//! naming their types.

use std::error::Error as StdError;

use http::{Extensions, HeaderMap};

use super::classify::hint::Advice;
use super::request::proof::WatchConnection;
use crate::report::{BoxError, ErrorKind};

pub(crate) struct Libraries {
    pub recognisers: &'static [Recogniser],
    /// Knows a client by the name of its type.
    pub client_named: fn(&str) -> Inner,
    pub watch_connection: Option<WatchConnection>,
    /// The whole path of a request from which a nested router has removed a prefix.
    pub original_path: fn(&Extensions) -> Option<&str>,
    /// An error that a gRPC client will read as a timeout.
    pub grpc_timeout: fn() -> Option<BoxError>,
    /// The status in a reply's headers as such an error, if the request's extensions show a generated client.
    pub grpc_status: fn(&Extensions, &HeaderMap) -> Option<BoxError>,
}

/// What a layer is wrapped around.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "which variants are made depends on the features")]
pub(crate) enum Inner {
    Handlers,
    /// These three are the clients themselves, with no layer around them.
    Hyper,
    Channel,
    Reqwest,
    /// A reqwest client that the layer has built, whose errors tell of any redirect before them.
    OwnReqwest,
    /// Other layers around reqwest's client.
    ReqwestStack,
    /// Layers whose type shows that one of them follows redirects.
    Redirects,
    /// Any other service.
    Stack,
}

impl Inner {
    /// Whether it is layers around a client that takes `http`'s requests.
    #[inline]
    pub(crate) fn is_stack(self) -> bool {
        matches!(self, Self::Stack | Self::Redirects)
    }
}

/// Knows the errors of one library. The flag says that the error arose while connecting.
pub(crate) type Recogniser = fn(&(dyn StdError + 'static), bool) -> Option<Finding>;

/// What one error in a chain of causes shows.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "which variants are made depends on the features")]
pub(crate) enum Finding {
    /// The causes below arose in a gRPC channel, which makes one send for each call.
    Channel,
    /// The causes below arose after a redirect, so the request itself was sent.
    Redirected,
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
    /// The response that the causes below stand for had these hints.
    Advice(Advice),
    /// A gRPC client made this error from the causes below.
    FromGrpc,
}
