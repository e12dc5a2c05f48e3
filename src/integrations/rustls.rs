//! Tells a passing TLS fault from a lasting one.

use std::error::Error as StdError;

use rustls::{
    AlertDescription::{self, *},
    Error as Tls,
};

use crate::http::Finding;
use crate::report::ErrorKind;

const PASSING: [AlertDescription; 4] = [BadRecordMac, CloseNotify, InternalError, UserCanceled];

/// TLS 1.3 refuses a client's certificate only after the handshake seemed to have worked.
const REFUSALS: [AlertDescription; 8] = [
    AccessDenied,
    BadCertificate,
    CertificateExpired,
    CertificateRequired,
    CertificateRevoked,
    CertificateUnknown,
    UnknownCA,
    UnsupportedCertificate,
];

pub(crate) fn recognise(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    let (passing, refusal) = match cause.downcast_ref::<Tls>()? {
        Tls::AlertReceived(alert) => (PASSING.contains(alert), REFUSALS.contains(alert)),
        error => (*error == Tls::DecryptError, false),
    };
    Some(match (connecting, passing, refusal) {
        (true, true, _) => Finding::Transient(ErrorKind::Tls),
        (true, false, _) | (false, _, true) => Finding::Permanent(ErrorKind::Tls),
        (false, _, false) => Finding::Transient(ErrorKind::Reset),
    })
}
