//! What can be seen of one attempt on its way through the inner service.
//!
//! An error such as "connection refused" describes one send. A service that follows redirects makes
//! several sends in a call, so the error proves that the request was never sent only if the service
//! still had the request when it failed, and nothing shows an earlier send.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bytes::Bytes;
use http::Extensions;
use http_body::Body;
use http_body_util::{BodyExt, Full};

/// The connection that a client will give a request.
pub(crate) trait Connection: Send + Sync {
    /// Whether the request has been given one.
    fn is_assigned(&self) -> bool;

    /// Keeps later requests off it. Those that are using it go on.
    fn retire(&self);
}

/// Asks the client, through a request's extensions, to tell which connection the request gets.
/// `None` if that cannot be asked.
pub(crate) type WatchConnection = fn(&mut Extensions) -> Option<Arc<dyn Connection>>;

/// What the copy of a body should do to keep its request from running twice.
pub(crate) enum Guard<'a> {
    /// Nothing: the request is safe to repeat.
    None,
    /// Keep the client from resending it, where that changes nothing else.
    Unsafe,
    /// The same, and note in the attempt's trace when it is polled. The client is bare and follows
    /// no redirects, so it does not need the bytes in memory.
    Watch(&'a mut Option<Arc<Trace>>),
}

impl<'a> Guard<'a> {
    #[inline]
    pub(crate) fn new(
        repeatable: bool,
        is_watchable: impl FnOnce() -> bool,
        trace: &'a mut Option<Arc<Trace>>,
    ) -> Self {
        match repeatable {
            true => Self::None,
            false if is_watchable() => Self::Watch(trace),
            false => Self::Unsafe,
        }
    }

    /// `bytes` as a body that does as this guard asks.
    pub(crate) fn stream(
        self,
        bytes: Bytes,
    ) -> impl Body<Data = Bytes, Error = Infallible> + use<> {
        let trace = match self {
            Self::Watch(trace) => Some(trace.get_or_insert_default().clone()),
            _ => None,
        };
        Full::new(bytes).inspect_frame(move |_| {
            trace
                .as_ref()
                .inspect(|t| t.body_polled.store(true, Relaxed));
        })
    }
}

#[derive(Default)]
pub(crate) struct Trace {
    /// The attempt's number. An unsafe request runs one attempt at a time, and may leave it out.
    number: Option<u32>,
    connection: Option<Arc<dyn Connection>>,
    /// Whether a client that we know could have given the request a connection without telling.
    unwatched: bool,
    /// How often the inner service has copied the request's extensions.
    copies: AtomicUsize,
    /// Whether the request itself has been dropped, as a client does when it has sent the head.
    consumed: AtomicBool,
    body_polled: AtomicBool,
    /// The marker of a retry layer further out, which lives as long as this attempt.
    _outer: Option<Marker>,
}

/// The trace, as an extension of the request.
struct Marker {
    trace: Arc<Trace>,
    is_copy: bool,
}

impl Clone for Marker {
    fn clone(&self) -> Self {
        self.trace.copies.fetch_add(1, Relaxed);
        let (trace, is_copy) = (self.trace.clone(), true);
        Self { trace, is_copy }
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        self.trace.consumed.fetch_or(!self.is_copy, Relaxed);
    }
}

impl Trace {
    /// Starts to trace the request that has these extensions.
    pub(crate) fn attach(
        number: u32,
        extensions: &mut Extensions,
        watch: Option<WatchConnection>,
    ) -> Arc<Self> {
        // A client tells only one watcher, so a retry layer inside another shares the outer one's.
        let outer = extensions.remove::<Marker>();
        let connection = match &outer {
            Some(outer) => outer.trace.connection.clone(),
            None => watch.and_then(|watch| watch(extensions)),
        };
        let trace = Arc::new(Self {
            number: Some(number),
            unwatched: watch.is_some() && connection.is_none(),
            connection,
            _outer: outer,
            ..Self::default()
        });
        extensions.insert(Marker {
            trace: trace.clone(),
            is_copy: false,
        });
        trace
    }

    pub(crate) fn is_of(&self, number: u32) -> bool {
        self.number.is_none_or(|own| own == number)
    }

    /// Whether the request got no connection, and was not rebuilt for a second send. One copy is
    /// no sign of that: a service that might resend makes it before the first send.
    pub(crate) fn shows_no_send(&self) -> bool {
        !self.unwatched && self.connection().is_none() && self.copies.load(Relaxed) <= 1
    }

    /// Whether a service that might have sent the request again kept a copy, and never used it.
    pub(crate) fn was_copied_once(&self) -> bool {
        self.copies.load(Relaxed) == 1
    }

    /// Whether the connection is being watched, and there is none yet.
    pub(crate) fn awaits_connection(&self) -> bool {
        self.connection.as_ref().is_some_and(|c| !c.is_assigned())
    }

    /// The connection that the request got, if that is known.
    pub(crate) fn connection(&self) -> Option<&dyn Connection> {
        self.connection.as_deref().filter(|c| c.is_assigned())
    }

    pub(crate) fn is_consumed(&self) -> bool {
        self.consumed.load(Relaxed)
    }

    pub(crate) fn was_body_polled(&self) -> bool {
        self.body_polled.load(Relaxed)
    }
}
