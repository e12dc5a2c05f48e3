//! The errors of hyper, hyper-util and h2, and the connection that hyper-util's client picks.

use std::error::Error as StdError;
use std::mem::take;
use std::sync::Arc;

use http::Extensions;
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};

use crate::http::{Connection, Finding, recognise_text};
use crate::report::ErrorKind;

pub(crate) fn recognise(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    (cause.downcast_ref().map(of_client))
        .or_else(|| cause.downcast_ref().map(of_connection))
        .or_else(|| Some(of_http2(cause.downcast_ref()?, connecting)))
}

/// Its kinds are private, and show only in its text.
fn of_client(error: &legacy::Error) -> Finding {
    let text = error.to_string();
    if error.is_connect() {
        Finding::Connecting
    } else if text.contains("(User") {
        Finding::Permanent(ErrorKind::Request)
    } else if text.contains("(Canceled)") || error.connect_info().is_none() {
        // The connection handed the request back whole, or it failed before it was given one.
        Finding::Unstarted
    } else {
        Finding::Connected
    }
}

fn of_connection(error: &hyper::Error) -> Finding {
    // HTTP/1 cancels only requests that it has not begun, and gives the connection's own error as
    // the cause. HTTP/2 can also cancel one that it has queued, with the cause "connection closed".
    let unstarted = |why: &(dyn StdError + 'static)| {
        why.is::<hyper::Error>() || why.to_string() == "connection was not ready"
    };
    if error.is_user() && error.to_string() != "dispatch task is gone" {
        // Anything deeper belongs to the request body, which may have a connection of its own.
        Finding::Permanent(ErrorKind::Request)
    } else if error.is_canceled() && error.source().is_some_and(unstarted) {
        Finding::Unstarted
    } else if error.is_timeout() {
        Finding::Transient(ErrorKind::Timeout)
    } else {
        Finding::Connected
    }
}

fn of_http2(error: &h2::Error, connecting: bool) -> Finding {
    match error.reason() {
        Some(_) if error.is_go_away() && error.is_remote() => Finding::GoAway,
        Some(h2::Reason::REFUSED_STREAM) if error.is_reset() && error.is_remote() => {
            Finding::Transient(ErrorKind::Refused)
        }
        Some(reason) if error.is_reset() => Finding::StreamReset(reason.into()),
        // h2 keeps only the text of a TLS error, and does not give it as a cause.
        _ => (error.get_io())
            .and_then(|io| recognise_text(io, connecting))
            .unwrap_or(Finding::Connected),
    }
}

/// `None` if the caller captures the connection, since hyper-util tells only one watcher.
pub(crate) fn watch_connection(extensions: &mut Extensions) -> Option<Arc<dyn Connection>> {
    let mut request = http::Request::new(());
    let capture = capture_connection(&mut request);
    let callers = std::mem::replace(extensions, take(request.extensions_mut()));
    let before = callers.len();
    // The extension's type is private. If the caller has one, it replaces ours and adds no entry.
    extensions.extend(callers);
    (extensions.len() > before).then(|| Arc::new(capture) as _)
}

impl Connection for CaptureConnection {
    fn is_assigned(&self) -> bool {
        self.connection_metadata().is_some()
    }

    fn retire(&self) {
        if let Some(connection) = &*self.connection_metadata() {
            connection.poison();
        }
    }
}
