//! gRPC as a dialect of HTTP, after gRFC A6: statuses, pushback, the attempt counter and timeouts.

mod codes;
#[cfg(feature = "tonic")]
mod dialect;
#[cfg(feature = "tonic")]
mod timeout;

pub use codes::CODE_NAMES;
#[cfg(feature = "tonic")]
pub use dialect::Grpc;
