//! Glue for other libraries, one feature each. The layer is handed what they recognise and observe.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "hyper")]
mod dialer;
#[cfg(feature = "hyper")]
mod hyper;
#[cfg(feature = "hyper")]
mod hyper_client;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "rustls")]
mod rustls;
#[cfg(feature = "tonic")]
mod tonic;
#[cfg(feature = "tracing")]
mod tracing;

use std::sync::Arc;

use crate::http::{Inner, Libraries};
use crate::report::Observer;

#[cfg(feature = "axum")]
pub use self::axum::NeverFails;
#[cfg(feature = "reqwest")]
pub use self::reqwest::{
    RequestBuilderExt, ReqwestBuilder, ReqwestClient, ResponseExt, StatusError,
};
#[cfg(feature = "hyper")]
pub use self::{
    dialer::{Dialer, Resolver},
    hyper_client::HyperClient,
};

pub(crate) static LIBRARIES: Libraries = Libraries {
    recognisers: &[
        #[cfg(feature = "reqwest")]
        reqwest::recognise,
        #[cfg(feature = "tonic")]
        tonic::recognise,
        #[cfg(feature = "hyper")]
        hyper::recognise,
        #[cfg(feature = "rustls")]
        rustls::recognise,
    ],
    client_named: |name| match name {
        #[cfg(feature = "hyper")]
        _ if names::<hyper_util::client::legacy::Client<(), ()>>(name) => Inner::Hyper,
        #[cfg(feature = "reqwest")]
        _ if names::<::reqwest::Client>(name) => Inner::Reqwest,
        #[cfg(feature = "tonic")]
        _ if names::<::tonic::transport::Channel>(name) => Inner::Channel,
        _ if name.contains("::FollowRedirect<") => Inner::Redirects,
        _ => Inner::Stack,
    },
    #[cfg(feature = "hyper")]
    watch_connection: Some(hyper::watch_connection),
    #[cfg(not(feature = "hyper"))]
    watch_connection: None,
    #[cfg(feature = "axum")]
    original_path: axum::original_path,
    #[cfg(not(feature = "axum"))]
    original_path: |_| None,
    #[cfg(feature = "tonic")]
    grpc_timeout: tonic::timeout_error,
    #[cfg(not(feature = "tonic"))]
    grpc_timeout: || None,
    #[cfg(feature = "tonic")]
    grpc_status: tonic::status_error,
    #[cfg(not(feature = "tonic"))]
    grpc_status: |_, _| None,
};

/// Whether `name` is that of `T`, whatever its type parameters.
#[cfg(feature = "hyper")]
fn names<T>(name: &str) -> bool {
    name.split('<').next() == std::any::type_name::<T>().split('<').next()
}

/// The observers that the enabled features give a route.
pub(crate) fn telemetry(#[allow(unused_variables)] route: &Arc<str>) -> Vec<Arc<dyn Observer>> {
    vec![
        #[cfg(feature = "tracing")]
        Arc::new(tracing::Tracing),
        #[cfg(feature = "metrics")]
        Arc::new(metrics::Metrics::new(route)),
    ]
}
