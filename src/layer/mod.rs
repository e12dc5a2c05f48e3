//! What users stack: the layer, its service, closures and settings for one request.

mod advice;
mod closure;
mod handle;
mod overrides;
mod retry_layer;
mod service;
mod snapshot;
mod table;
mod typed;

pub use advice::{Reusable, TakesHttp};
pub use closure::Work;
pub use handle::RoutesHandle;
pub use overrides::Override;
pub use retry_layer::RetryLayer;
pub use service::{Client, Retry, Server};
pub(crate) use table::LayerSettings;
pub use typed::Lent;
