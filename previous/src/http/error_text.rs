//! Errors that only their text identifies, because their type is private, belongs to a crate that
//! we do not depend on, or is hidden by a wrapper such as `anyhow`.
//!
//! Text can say that an error is permanent. It never proves that a request was not sent.

use std::error::Error as StdError;
use std::io;

use super::libraries::Finding;
use crate::engine::ErrorKind;

/// How the errors of hyper-util's and hyper-rustls's connectors begin.
const CONNECTOR: [(&str, Finding); 7] = [
    ("dns error", Finding::Transient(ErrorKind::Dns)),
    ("invalid url", Finding::Permanent(ErrorKind::Request)),
    ("unsupported scheme", Finding::Permanent(ErrorKind::Request)),
    ("missing scheme", Finding::Permanent(ErrorKind::Request)),
    (
        "tunnel error: missing destination host",
        Finding::Permanent(ErrorKind::Request),
    ),
    (
        "tunnel error: proxy authorization required",
        Finding::Permanent(ErrorKind::Connect),
    ),
    (
        "socks error: credentials not accepted",
        Finding::Permanent(ErrorKind::Connect),
    ),
];

/// How reqwest's errors begin.
const REQWEST: [(&str, Finding); 3] = [
    ("builder error", Finding::Permanent(ErrorKind::Request)),
    (
        "error following redirect",
        Finding::Permanent(ErrorKind::Request),
    ),
    (
        "error decoding response body",
        Finding::PermanentUnlessCaused(ErrorKind::ResponseBody),
    ),
];

/// How rustls, OpenSSL and the systems' own libraries name a refused certificate.
const REFUSED_CERTIFICATE: [&str; 5] = [
    "certificate",
    "unknownca",
    "unknown ca",
    "accessdenied",
    "access denied",
];

pub fn recognise(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    let text = cause.to_string().to_ascii_lowercase();
    let starts = if connecting { &CONNECTOR[..] } else { &REQWEST };
    let listed = starts.iter().find(|(start, _)| text.starts_with(start));
    // TLS 1.3 refuses a client's certificate with an alert after the handshake seemed to work.
    let from_tls = connecting || (cause.is::<io::Error>() && text.contains("alert"));
    if let Some((_, finding)) = listed {
        Some(*finding)
    } else if from_tls && REFUSED_CERTIFICATE.iter().any(|word| text.contains(word)) {
        Some(Finding::Permanent(ErrorKind::Tls))
    } else {
        status(&text).map(Finding::Status)
    }
}

/// The status in the error that reqwest's `error_for_status` makes.
fn status(text: &str) -> Option<u16> {
    let starts = ["http status client error (", "http status server error ("];
    let rest = starts.iter().find_map(|start| text.strip_prefix(start))?;
    let status = rest.get(..3)?.parse().ok();
    status.filter(|status| (400..600).contains(status))
}
