//! Glue for other libraries, one feature each. The layer is handed what they recognise and observe.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "hyper")]
mod hyper;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "rustls")]
mod rustls;
#[cfg(feature = "tonic")]
mod tonic;
#[cfg(feature = "tracing")]
mod tracing;

use std::any::TypeId;
use std::sync::Arc;

use crate::engine::Observer;
use crate::http::Libraries;

pub static LIBRARIES: Libraries = Libraries {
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
    is_bare_client: |future| {
        let tests: &[fn(TypeId) -> bool] = &[
            #[cfg(feature = "hyper")]
            hyper::is_client_future,
            #[cfg(feature = "reqwest")]
            reqwest::is_client_future,
            #[cfg(feature = "tonic")]
            tonic::is_client_future,
        ];
        tests.iter().any(|test| test(future))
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
};

/// The observers that the enabled features give a route.
pub fn telemetry(#[allow(unused_variables)] route: &Arc<str>) -> Vec<Arc<dyn Observer>> {
    vec![
        #[cfg(feature = "tracing")]
        Arc::new(tracing::Tracing),
        #[cfg(feature = "metrics")]
        Arc::new(metrics::Metrics::new(route)),
    ]
}
