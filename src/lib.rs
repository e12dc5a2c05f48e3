//! Retry middleware for [tower] that is safe to leave on. One line never repeats an unsafe
//! request and never feeds an outage.
//!
//! ```no_run
//! use tower::ServiceExt;
//! use tower_reprise::{Policy, Reported, RetryLayer};
//!
//! # async fn example() -> Result<(), tower_reprise::BoxError> {
//! let client = RetryLayer::new(Policy::default()).hyper(|_builder, tcp| tcp);
//!
//! let request = http::Request::get("http://localhost:8080/").body(String::new())?;
//! let response = client.oneshot(request).await?;
//! println!("{:#}", response.report());
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | build a client, or wrap one, handlers, any service or a closure | [`RetryLayer`] |
//! | choose what is retried, how often and how soon | [`PolicyBuilder`], [`Budget`] |
//! | choose by host, path and method, or for one request | [`Routes`], [`Override`] |
//! | retry at a replica or a fallback | [`Endpoints`] |
//! | send a stream | [`Body`] |
//! | resume a download | [`RetryLayer::resuming`] |
//! | learn why it did or did not retry | [`Report`], [`Event`] |
//! | see what is in trouble, pause retries or swap routes | [`RoutesHandle`] |
//! | test without sleeping | [`MockClock`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `hyper` (default) | builds hyper clients, and recognises the errors of hyper, hyper-util and h2 |
//! | `rustls` | tells a passing TLS fault from a lasting one |
//! | `axum` | axum's request body, and [`Error`] as a response |
//! | `reqwest` | builds reqwest clients, and retries the requests of your own |
//! | `reqwest-middleware` | the layer as a `Middleware` |
//! | `tonic` | gRPC over a `Channel` |
//! | `serde` | serializes a [`Report`] |
//! | `config` | `Config`: routes from a file |
//! | `tracing`, `metrics` | spans, events and counters, with no further setup |
//! | `testing` | `testing::Script`, a scripted service |

#![warn(unreachable_pub, unnameable_types)]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

#[macro_use]
mod macros;

#[cfg(feature = "config")]
mod config;
mod destination;
mod dns;
mod driver;
mod http;
mod integrations;
mod layer;
mod machine;
mod plain;
mod policy;
mod rare;
mod report;
mod resume;
mod routes;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod time;
mod wiring;

#[cfg(feature = "config")]
pub use crate::config::Config;
pub use crate::driver::{ResponseFuture, WithReport};
pub use crate::http::{Body, BodyError, Deadline, Reported, RequestBody, ResponseBody};
#[cfg(feature = "hyper")]
pub use crate::integrations::{HyperClient, Resolver};
#[cfg(feature = "reqwest")]
pub use crate::integrations::{
    RequestBuilderExt, ReqwestBuilder, ReqwestClient, ResponseExt, StatusError,
};
pub use crate::layer::{Client, Lent, Override, Retry, RetryLayer, RoutesHandle, Server};
pub use crate::plain::Plain;
pub use crate::policy::{
    Budget, BuildError, Decision, Hedge, Jitter, Policy, PolicyBuilder, SimulateError, Simulation,
};
pub use crate::report::{
    Answer, Attempt, BoxError, DestinationState, DestinationStatus, Error, ErrorKind, Event,
    EventKind, Outcome, Report, Role, Scan, StopReason, TypedError, Verdict, Wait,
};
pub use crate::resume::Resuming;
pub use crate::routes::{Endpoint, Endpoints, Match, Routes, RoutesBuilder};
pub use crate::time::{Clock, InvalidDue, MockClock, Sleep, SleepKind, TokioClock, due_jobs};

/// The parameters and bounds of a layer and of a [`ResponseFuture`]. You need them only to write a type down.
pub mod future {
    pub use crate::http::{BodyFn, HttpExchange, KeepsBody};
    #[cfg(feature = "hyper")]
    pub use crate::integrations::Dialer;
    #[cfg(feature = "axum")]
    pub use crate::integrations::NeverFails;
    pub use crate::layer::{Reusable, TakesHttp, Work};
    pub use crate::plain::{ByError, PlainExchange, PlainHook};
}

/// Compiles and runs the snippets in the README and the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/bodies.md")]
    mod bodies {}
    #[doc = include_str!("../docs/clients.md")]
    mod clients {}
    #[doc = include_str!("../docs/rate-limits.md")]
    mod rate_limits {}
    #[doc = include_str!("../docs/config.md")]
    mod config {}
    #[doc = include_str!("../docs/migrating.md")]
    mod migrating {}
    #[doc = include_str!("../docs/observing.md")]
    mod observing {}
    #[doc = include_str!("../docs/recipes.md")]
    mod recipes {}
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
}
