//! A scripted service, for testing retries with no server and no sleeping.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_reprise::BoxError> {
//! use std::time::Duration;
//! use tower::{Layer, ServiceExt};
//! use tower_reprise::{Jitter, MockClock, Policy, RetryLayer, testing::Script};
//!
//! let (clock, secs) = (MockClock::auto(), Duration::from_secs);
//! let script = Script::new(clock.clone(), [503, 503, 200]);
//! let policy = Policy::builder().base(secs(2)).jitter(Jitter::None).build()?;
//! let client = RetryLayer::new(policy).with_clock(clock.clone()).layer(script.clone());
//!
//! let response = client.oneshot(http::Request::new(String::new())).await?;
//! assert_eq!(response.status(), 200);
//! assert_eq!(clock.waits(), [secs(2), secs(4)]);
//! # Ok(()) }
//! ```

mod script;
mod step;

pub use script::{Script, Seen};
pub use step::Step;
