//! Glue for other libraries, one feature each. The layer is handed what they recognise and observe.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "tonic")]
mod tonic;
#[cfg(feature = "tracing")]
mod tracing;

use std::sync::Arc;

use crate::engine::Observer;
use crate::http::Recogniser;

pub const RECOGNISERS: &[Recogniser] = &[
    #[cfg(feature = "reqwest")]
    reqwest::recognise,
    #[cfg(feature = "tonic")]
    tonic::recognise,
];

/// The observers that the enabled features give a route.
pub fn telemetry(#[allow(unused_variables)] route: &Arc<str>) -> Vec<Arc<dyn Observer>> {
    vec![
        #[cfg(feature = "tracing")]
        Arc::new(tracing::Tracing),
        #[cfg(feature = "metrics")]
        Arc::new(metrics::Metrics::new(route)),
    ]
}
