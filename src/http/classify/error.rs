//! Reads an error and its causes for two things: might another try work, and was this one sent?

use std::error::Error as StdError;
use std::io;

use super::error_text;
use super::hint::Advice;
use super::response::{by_advice, by_grpc_code};
use crate::http::grpc;
use crate::http::libraries::{Finding, Libraries};
use crate::machine::Classified;
use crate::policy::Settings;
use crate::report::{Error, ErrorKind, StopReason, Verdict, causes};

/// What is known of a failed attempt, apart from its error.
#[derive(Clone, Copy)]
pub(crate) struct Evidence {
    pub sends: Sends,
    /// Whether the client itself polled the request's body.
    pub body_polled: bool,
    pub grpc: bool,
}

/// Whether an error that concerns one send speaks for the whole attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sends {
    /// It does: a call of this service is one send.
    One,
    /// Nothing shows an earlier send. So it does, unless a service that we do not know wrapped it,
    /// or the attempt went on after its request may have been consumed.
    NoneSeen { outlived_request: bool },
    /// It does not.
    Unknown,
}

impl Evidence {
    /// A closure can do anything, unless its policy says otherwise.
    pub(crate) fn of_closure(settings: &Settings) -> Self {
        let declared = settings.sends_once == Some(true);
        Self {
            sends: if declared { Sends::One } else { Sends::Unknown },
            body_polled: false,
            grpc: false,
        }
    }

    fn speaks_for_attempt(self, wrapped: bool) -> bool {
        match self.sends {
            Sends::One => true,
            Sends::NoneSeen { outlived_request } => !wrapped && !outlived_request,
            Sends::Unknown => false,
        }
    }
}

pub(crate) fn classify_error(
    error: &(dyn StdError + 'static),
    settings: &Settings,
    libraries: &Libraries,
    evidence: Evidence,
) -> Classified {
    let recognised = recognise(error, settings, libraries, evidence);
    reclassify_error(error, settings, recognised)
}

/// `result`, unless the user's classifier has a verdict on `error`.
pub(crate) fn reclassify_error(
    error: &(dyn StdError + 'static),
    settings: &Settings,
    mut result: Classified,
) -> Classified {
    let classifier = settings.classify_error.as_deref();
    if let Some(verdict) = classifier.and_then(|classify| classify(error)) {
        let own = Classified::answered(verdict, result.answer);
        // An error shows that the destination is well only if the classifier says so.
        let healthy = own.healthy
            && (result.healthy || own.verdict.is_transient() || own.elsewhere.is_some());
        result = Classified {
            healthy,
            hint: own.hint.max(result.hint),
            refused: result.refused,
            ..own
        };
    }
    result
}

fn recognise(
    error: &(dyn StdError + 'static),
    settings: &Settings,
    libraries: &Libraries,
    mut evidence: Evidence,
) -> Classified {
    let (mut connecting, mut connected, mut unstarted) = (false, false, false);
    // Whether an error that we do not know stands above the ones that say something.
    let mut wrapped = false;
    // What the error is if no deeper cause says better, and whether it is transient.
    let mut found = (ErrorKind::Other, true);
    let (mut grpc_code, mut advice) = (grpc::UNAVAILABLE, Advice::default());
    let mut chain = causes(error).peekable();
    while let Some(cause) = chain.next() {
        if let Some(inner) = cause.downcast_ref::<Error>() {
            return of_inner_layer(inner, evidence.speaks_for_attempt(wrapped));
        }
        let mut recognisers = libraries.recognisers.iter();
        let finding = (recognisers.find_map(|recognise| recognise(cause, connecting)))
            .or_else(|| tower_error(cause))
            .or_else(|| error_text::recognise(cause, connecting));
        let Some(finding) = finding else {
            match io_error(cause, connecting, connected) {
                Some(io) => found = io,
                None => {
                    wrapped |= chain.peek().is_some() && !(connecting || connected || unstarted)
                }
            }
            continue;
        };
        match finding {
            // A channel hands the request to another task, which may drop it at any moment.
            Finding::Channel => {
                if let Sends::NoneSeen { outlived_request } = &mut evidence.sends {
                    *outlived_request = false;
                }
            }
            Finding::Redirected => evidence.sends = Sends::Unknown,
            Finding::FromGrpc => (evidence.grpc, wrapped) = (true, true),
            Finding::Connecting => (connecting, found) = (true, (ErrorKind::Connect, true)),
            Finding::Unstarted => (unstarted, found) = (true, (ErrorKind::Refused, true)),
            Finding::Connected if connecting => {}
            Finding::Connected => (connected, found) = (true, (ErrorKind::Reset, true)),
            Finding::PermanentUnlessCaused(kind) => (wrapped, found) = (true, (kind, false)),
            Finding::Advice(given) => advice = given,
            Finding::Status(status) => return by_advice(settings, status, advice),
            Finding::Grpc(code) => return by_grpc_code(settings, code),
            // hyper also gives a GOAWAY to a request that it has just queued and will still send,
            // but then it drops the body without polling it.
            Finding::GoAway if evidence.body_polled => found = (ErrorKind::Refused, true),
            Finding::GoAway => found = (ErrorKind::Reset, true),
            Finding::StreamReset(reason) => {
                (grpc_code, found) = (grpc::code_of_reset(reason), (ErrorKind::Reset, true))
            }
            Finding::Transient(kind) | Finding::Permanent(kind) => {
                found = (kind, matches!(finding, Finding::Transient(_)));
                break;
            }
        }
    }
    let (kind, transient) = match found {
        (ErrorKind::Reset, true) if unstarted => (ErrorKind::Refused, true),
        found => found,
    };
    let unsent =
        (connecting || unstarted || kind.is_unsent()) && evidence.speaks_for_attempt(wrapped);
    match (transient, unsent) {
        // A refused certificate or login is the fault of one host.
        (false, _) if kind.is_unsent() => Classified {
            elsewhere: Some(if unsent {
                Verdict::NotApplied
            } else {
                Verdict::Transient
            }),
            ..Classified::error(Verdict::Permanent, kind)
        },
        (false, _) => Classified::error(Verdict::Permanent, kind),
        (true, true) => Classified::error(Verdict::NotApplied, kind),
        // gRPC gives a broken stream a status code, and the route says which codes to retry.
        (true, false) if evidence.grpc && kind == ErrorKind::Reset => {
            Classified::error(by_grpc_code(settings, grpc_code).verdict, kind)
        }
        (true, false) => Classified::error(Verdict::Transient, kind),
    }
}

/// A layer further in has classified the error already, and knew more about it.
fn of_inner_layer(inner: &Error, speaks_for_attempt: bool) -> Classified {
    let Some(attempt) = inner.report().decisive() else {
        return Classified::error(Verdict::Permanent, ErrorKind::Other);
    };
    let stop = inner.report().stop_reason();
    let unsent = speaks_for_attempt && !inner.report().earlier_possibly_applied();
    let verdict = match attempt.verdict {
        Some(Verdict::NotApplied) if unsent => Verdict::NotApplied,
        Some(Verdict::Permanent) => Verdict::Permanent,
        _ => Verdict::Transient,
    };
    Classified {
        answer: attempt.answer,
        hint: (inner
            .report()
            .hint()
            .filter(|_| stop == StopReason::HintTooLong))
        .unwrap_or_default(),
        refused: stop == StopReason::ServerRefused,
        ..Classified::error(verdict, ErrorKind::Other)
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

fn tower_error(cause: &(dyn StdError + 'static)) -> Option<Finding> {
    if cause.is::<tower::load_shed::error::Overloaded>() {
        return Some(Finding::Transient(ErrorKind::Overloaded));
    }
    let elapsed =
        cause.is::<tower::timeout::error::Elapsed>() || cause.is::<tokio::time::error::Elapsed>();
    elapsed.then_some(Finding::Transient(ErrorKind::Timeout))
}
