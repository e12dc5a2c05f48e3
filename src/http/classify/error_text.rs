//! Errors that only their text identifies, because their type is private, belongs to a crate that
//! we do not depend on, or is hidden by a wrapper such as `anyhow`.
//!
//! Text can say that an error is permanent. It never proves that a request was not sent.

use std::error::Error as StdError;

use crate::http::libraries::Finding;
use crate::report::ErrorKind;

const BAD_REQUEST: Finding = Finding::Permanent(ErrorKind::Request);
const BAD_LOGIN: Finding = Finding::Permanent(ErrorKind::Connect);
const UNDECODABLE: Finding = Finding::PermanentUnlessCaused(ErrorKind::ResponseBody);

/// How the errors of hyper-util's and hyper-rustls's connectors begin.
const CONNECTOR: [(&str, Finding); 7] = [
    ("dns error", Finding::Transient(ErrorKind::Dns)),
    ("invalid url", BAD_REQUEST),
    ("unsupported scheme", BAD_REQUEST),
    ("missing scheme", BAD_REQUEST),
    ("tunnel error: missing destination host", BAD_REQUEST),
    ("tunnel error: proxy authorization required", BAD_LOGIN),
    ("socks error: credentials not accepted", BAD_LOGIN),
];

/// How reqwest's errors begin.
const REQWEST: [(&str, Finding); 3] = [
    ("builder error", BAD_REQUEST),
    ("error following redirect", BAD_REQUEST),
    ("error decoding response body", UNDECODABLE),
];

/// How OpenSSL and the libraries of macOS and Windows say that they refuse a certificate.
const REFUSED_CERTIFICATE: [&str; 6] = [
    "certificate verify failed",
    "certificate chain",
    "certificate has expired",
    "certificate is not ",
    "certificate was not trusted",
    "certificate's cn name",
];

/// How rustls and OpenSSL name the alerts with which a server refuses a client's certificate. With
/// TLS 1.3 those come after the handshake seemed to have worked.
const REFUSING_ALERTS: [&str; 10] = [
    "alert: certificate",
    "alert: badcertificate",
    "alert: unsupportedcertificate",
    "alert: unknownca",
    "alert: accessdenied",
    "alert certificate",
    "alert bad certificate",
    "alert unsupported certificate",
    "alert unknown ca",
    "alert access denied",
];

pub(crate) fn recognise(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    let text = cause.to_string().to_ascii_lowercase();
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let starts = if connecting { &CONNECTOR[..] } else { &REQWEST };
    if let Some((_, finding)) = starts.iter().find(|(start, _)| text.starts_with(start)) {
        Some(*finding)
    } else if has(&REFUSING_ALERTS) || (connecting && has(&REFUSED_CERTIFICATE)) {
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
