//! Tells a passing TLS fault from a lasting one.

use std::error::Error as StdError;

use rustls::{AlertDescription as Alert, Error as Tls};

use crate::engine::ErrorKind;
use crate::http::Finding;

pub fn recognise(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    let error = cause.downcast_ref::<Tls>()?;
    let passing = matches!(
        error,
        Tls::DecryptError
            | Tls::AlertReceived(
                Alert::BadRecordMac
                    | Alert::CloseNotify
                    | Alert::InternalError
                    | Alert::UserCanceled
            )
    );
    // TLS 1.3 refuses a client's certificate only after the handshake seemed to have worked.
    let refusal = matches!(
        error,
        Tls::AlertReceived(
            Alert::AccessDenied
                | Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRequired
                | Alert::CertificateRevoked
                | Alert::CertificateUnknown
                | Alert::UnknownCA
                | Alert::UnsupportedCertificate
        )
    );
    Some(match (connecting, passing, refusal) {
        (true, true, _) => Finding::Transient(ErrorKind::Tls),
        (true, false, _) | (false, _, true) => Finding::Permanent(ErrorKind::Tls),
        (false, _, false) => Finding::Transient(ErrorKind::Reset),
    })
}
