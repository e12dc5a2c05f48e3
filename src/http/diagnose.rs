//! Reads an error and its causes for two things: might another try work, and was this one sent?

use std::error::Error as StdError;
use std::io;

use super::BoundRules;
use crate::engine::{Error, ErrorKind, Judgement, causes};
use crate::schedule::Verdict;

/// What one link in a chain of causes shows.
#[derive(Clone, Copy, Debug)]
pub enum Finding {
    /// The causes below arose while connecting.
    #[cfg_attr(not(feature = "hyper"), allow(dead_code))]
    Connecting,
    /// The causes below arose on a connection that was open.
    #[cfg_attr(not(feature = "hyper"), allow(dead_code))]
    Connected,
    /// The call may have made several sends, and the causes below concern only the last. If they
    /// show nothing, the error is this permanent one.
    #[cfg_attr(not(feature = "reqwest"), allow(dead_code))]
    Compound(Option<ErrorKind>),
    Transient(ErrorKind),
    Permanent(ErrorKind),
    /// A response with this status was turned into an error.
    #[cfg_attr(not(feature = "reqwest"), allow(dead_code))]
    Status(u16),
    /// So was one with this gRPC code.
    #[cfg_attr(not(feature = "tonic"), allow(dead_code))]
    Grpc(u8),
}

/// Knows the errors of one library. The flag says that the link arose while connecting.
pub type Recogniser = fn(&(dyn StdError + 'static), bool) -> Option<Finding>;

const BUILT_IN: &[Recogniser] = &[
    #[cfg(feature = "hyper")]
    hyper_error,
    #[cfg(feature = "rustls")]
    rustls_error,
    tower_error,
];

/// Classifies `error`. `compound` says that the call is not known to be a single send.
pub fn diagnose(error: &(dyn StdError + 'static), rules: &BoundRules, compound: bool) -> Judgement {
    let mut judgement = recognise(error, rules, compound);
    let classifier = rules.policy.classify_error.as_ref();
    if let Some(verdict) = classifier.and_then(|classify| classify(error)) {
        judgement.verdict = verdict;
        judgement.healthy &= !verdict.is_transient();
    }
    judgement
}

fn recognise(
    error: &(dyn StdError + 'static),
    rules: &BoundRules,
    mut compound: bool,
) -> Judgement {
    let (mut connecting, mut connected) = (false, false);
    // What the error is if no deeper cause says better.
    let mut found = (ErrorKind::Other, true);
    for cause in causes(error) {
        if let Some(inner) = cause.downcast_ref::<Error>() {
            return of_inner_layer(inner, compound && !rules.policy.sends_once);
        }
        let mut recognisers = rules.layer.recognisers.iter().chain(BUILT_IN);
        match recognisers.find_map(|recognise| recognise(cause, connecting)) {
            Some(Finding::Connecting) => (connecting, found) = (true, (ErrorKind::Connect, true)),
            Some(Finding::Connected) if connecting => {}
            Some(Finding::Connected) => (connected, found) = (true, (ErrorKind::Reset, true)),
            Some(Finding::Compound(otherwise)) => {
                compound = true;
                found = otherwise.map_or(found, |kind| (kind, false));
            }
            Some(Finding::Status(status)) => return rules.policy.classify_status(status),
            Some(Finding::Grpc(code)) => return rules.policy.classify_grpc(code),
            Some(Finding::Transient(kind)) => {
                found = (kind, true);
                break;
            }
            Some(Finding::Permanent(kind)) => {
                found = (kind, false);
                break;
            }
            None => found = io_error(cause, connecting, connected).unwrap_or(found),
        }
    }
    let (kind, transient) = found;
    let unsent = (connecting || kind.is_unsent()) && (!compound || rules.policy.sends_once);
    let verdict = match (transient, unsent) {
        (false, _) => Verdict::Permanent,
        (true, false) => Verdict::Transient,
        (true, true) => Verdict::NotApplied,
    };
    Judgement::error(verdict, kind)
}

/// A layer further in has classified the error already, and knew more about it.
fn of_inner_layer(inner: &Error, compound: bool) -> Judgement {
    let Some(attempt) = inner.report().decisive() else {
        return Judgement::error(Verdict::Permanent, ErrorKind::Other);
    };
    let doubtful = compound || inner.report().earlier_possibly_applied();
    let verdict = match attempt.verdict {
        Some(Verdict::NotApplied) if !doubtful => Verdict::NotApplied,
        Some(Verdict::Permanent) => Verdict::Permanent,
        _ => Verdict::Transient,
    };
    Judgement {
        answer: attempt.answer,
        ..Judgement::error(verdict, ErrorKind::Other)
    }
}

/// An I/O error's kind, and whether it is transient. What it wraps may know better.
fn io_error(
    cause: &(dyn StdError + 'static),
    connecting: bool,
    connected: bool,
) -> Option<(ErrorKind, bool)> {
    use io::ErrorKind as Io;
    Some(match cause.downcast_ref::<io::Error>()?.kind() {
        // The kind that TLS adapters give a failed handshake.
        Io::InvalidData if connecting => (ErrorKind::Tls, false),
        _ if connecting => return None,
        // Only `connect` fails this way.
        Io::ConnectionRefused if !connected => (ErrorKind::Connect, true),
        Io::TimedOut => (ErrorKind::Timeout, true),
        Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe | Io::UnexpectedEof => {
            (ErrorKind::Reset, true)
        }
        _ => return None,
    })
}

fn tower_error(cause: &(dyn StdError + 'static), _: bool) -> Option<Finding> {
    if cause.is::<tower::load_shed::error::Overloaded>() {
        return Some(Finding::Transient(ErrorKind::Overloaded));
    }
    let elapsed =
        cause.is::<tower::timeout::error::Elapsed>() || cause.is::<tokio::time::error::Elapsed>();
    elapsed.then_some(Finding::Transient(ErrorKind::Timeout))
}

#[cfg(feature = "hyper")]
fn hyper_error(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    use Finding::{Connected, Connecting, Permanent, Transient};

    if let Some(error) = cause.downcast_ref::<hyper_util::client::legacy::Error>() {
        if error.is_connect() {
            return Some(Connecting);
        }
        // Its kinds are private. Those for a request it cannot send show as `User…`.
        let unusable = error.source().is_none() && error.to_string().contains("(User");
        return unusable.then_some(Permanent(ErrorKind::Request));
    }
    if let Some(error) = cause.downcast_ref::<hyper::Error>() {
        // HTTP/1 cancels only requests that it has not begun, and gives the connection's own error
        // as the cause. HTTP/2 can cancel one that it has queued, and the two share no other sign.
        let unstarted = |why: &(dyn StdError + 'static)| {
            why.is::<hyper::Error>() || why.to_string() == "connection was not ready"
        };
        return Some(if error.is_user() {
            // Anything deeper belongs to the request body, which may have a connection of its own.
            Permanent(ErrorKind::Request)
        } else if error.is_canceled() && error.source().is_some_and(unstarted) {
            Transient(ErrorKind::Refused)
        } else if error.is_timeout() {
            Transient(ErrorKind::Timeout)
        } else {
            Connected
        });
    }
    if let Some(error) = cause.downcast_ref::<h2::Error>() {
        // Only streams above the server's last-processed id get its GOAWAY as their error.
        return Some(match error.reason().filter(|_| error.is_remote()) {
            Some(h2::Reason::NO_ERROR) if error.is_go_away() => Transient(ErrorKind::Refused),
            Some(_) if error.is_go_away() => Permanent(ErrorKind::Refused),
            Some(h2::Reason::REFUSED_STREAM) => Transient(ErrorKind::Refused),
            _ => Connected,
        });
    }
    // The connectors' own errors are not exported, so only their text tells them apart.
    let text = connecting.then(|| cause.to_string())?;
    let bad_url = ["invalid URL", "unsupported scheme", "missing scheme"];
    if text.starts_with("dns error") {
        Some(Transient(ErrorKind::Dns))
    } else if bad_url.iter().any(|start| text.starts_with(start)) {
        Some(Permanent(ErrorKind::Request))
    } else {
        None
    }
}

#[cfg(feature = "rustls")]
fn rustls_error(cause: &(dyn StdError + 'static), connecting: bool) -> Option<Finding> {
    use rustls::{AlertDescription as Alert, Error as Tls};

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
