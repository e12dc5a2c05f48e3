use std::sync::Arc;
use std::time::{Duration, Instant};

use super::libraries::Libraries;
use super::memory::Memory;
use crate::destination::Destination;
use crate::driver::Route;
use crate::policy::Settings;
use crate::sync::{Mutex, lock};

/// What holds for the HTTP requests of all the routes of a layer.
#[derive(Clone)]
pub(crate) struct HttpSettings {
    /// Whether an `Idempotency-Key` counts on routes that do not say.
    pub trust_keys: bool,
    pub mark_exhausted: bool,
    pub request_memory: Arc<Memory>,
    pub response_memory: Arc<Memory>,
    /// When a connection was last retired, for the destinations in each slot.
    pub retired: Arc<Mutex<[Option<Instant>; 32]>>,
    pub libraries: &'static Libraries,
}

/// All that a request needs of its layer, behind one pointer.
pub(crate) struct HttpRoute {
    pub core: Arc<Route>,
    pub layer: HttpSettings,
}

impl HttpRoute {
    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        self.core.settings()
    }

    /// Whether a connection `to` this destination may be retired now. One may in each second.
    pub(super) fn may_retire(&self, to: Destination) -> bool {
        let (now, mut slots) = (self.core.now(), lock(&self.layer.retired));
        let slot = to.slot(slots.len());
        let may = slots[slot].is_none_or(|last| now - last >= Duration::from_secs(1));
        may.then(|| slots[slot] = Some(now)).is_some()
    }
}
