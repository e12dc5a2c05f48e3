//! What can be seen of one attempt on its way through the inner service.
//!
//! An error such as "connection refused" describes one send. A service that follows redirects makes
//! several sends in a call, so the error proves that the request was never sent only if nothing
//! shows an earlier send. The trace collects those signs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use http::Extensions;

/// The connection that a client will give a request.
pub trait Connection: Send + Sync {
    /// Whether the request has been given one.
    fn is_assigned(&self) -> bool;

    /// Keeps later requests off it. Those that are using it go on.
    fn retire(&self);
}

/// Asks the client, through a request's extensions, to tell which connection the request gets.
/// `None` if that cannot be asked.
pub type WatchConnection = fn(&mut Extensions) -> Option<Arc<dyn Connection>>;

#[derive(Default)]
pub struct Trace {
    connection: Option<Arc<dyn Connection>>,
    /// Whether a client that we know could have given the request a connection without telling.
    unwatched: bool,
    /// How often the inner service has copied the request's extensions.
    copies: AtomicUsize,
    body_polled: AtomicBool,
}

/// The trace, as an extension of the request.
struct Marker(Arc<Trace>);

impl Clone for Marker {
    fn clone(&self) -> Self {
        self.0.copies.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Trace {
    /// Starts to trace the request that has these extensions.
    pub fn attach(extensions: &mut Extensions, watch: Option<WatchConnection>) -> Arc<Self> {
        // A client tells only one watcher, so a retry layer inside another shares the outer one's.
        let connection = match extensions.get::<Marker>() {
            Some(outer) => outer.0.connection.clone(),
            None => watch.and_then(|watch| watch(extensions)),
        };
        let trace = Arc::new(Self {
            unwatched: watch.is_some() && connection.is_none(),
            connection,
            ..Self::default()
        });
        extensions.insert(Marker(trace.clone()));
        trace
    }

    /// Whether the request got no connection, and was not rebuilt for a second send. One copy is
    /// no sign of that: a service that might resend makes it before the first send.
    pub fn shows_no_send(&self) -> bool {
        !self.unwatched && self.connection().is_none() && self.copies.load(Relaxed) <= 1
    }

    /// The connection that the request got, if that is known.
    pub fn connection(&self) -> Option<&dyn Connection> {
        self.connection.as_deref().filter(|c| c.is_assigned())
    }

    pub fn note_body_polled(&self) {
        self.body_polled.store(true, Relaxed);
    }

    pub fn was_body_polled(&self) -> bool {
        self.body_polled.load(Relaxed)
    }
}
