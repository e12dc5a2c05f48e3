use std::sync::Arc;

use crate::sync::{Mutex, lock};

/// The source of jitter: each call gives a number from 0 to 1.
pub(crate) type Random = dyn Fn() -> f64 + Send + Sync;

pub(crate) fn seeded(seed: u64) -> Arc<Random> {
    let rng = Mutex::new(fastrand::Rng::with_seed(seed));
    Arc::new(move || lock(&rng).f64())
}
