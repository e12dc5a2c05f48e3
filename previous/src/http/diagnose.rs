//! Reads an error and its causes for two things: might another try work, and was this one sent?

use std::error::Error as StdError;
use std::io;

use super::libraries::Finding;
use super::{BoundRules, error_text, grpc};
use crate::engine::{Error, ErrorKind, Judgement, causes};
use crate::schedule::Verdict;

/// What is known of a failed attempt, apart from its error.
#[derive(Clone, Copy)]
pub struct Evidence {
    pub sends: Sends,
    /// Whether the client itself polled the request's body.
    pub body_polled: bool,
    pub grpc: bool,
}

/// Whether an error that concerns one send speaks for the whole attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sends {
    /// It does: a call of this service is one send.
    One,
    /// A trace shows no earlier send, so it does unless a service that we do not know wrapped it.
    NoneSeen,
    /// There is no trace, so it does only if it is a bare I/O error, which is the service's own.
    Untraced,
    /// It does not.
    Unknown,
}

/// Classifies `error`.
pub fn diagnose(
    error: &(dyn StdError + 'static),
    rules: &BoundRules,
    evidence: Evidence,
) -> Judgement {
    let judgement = recognise(error, rules, evidence);
    rules.policy.reclassify_error(error, judgement)
}

fn recognise(
    error: &(dyn StdError + 'static),
    rules: &BoundRules,
    mut evidence: Evidence,
) -> Judgement {
    let (mut connecting, mut connected, mut unstarted) = (false, false, false);
    // Whether an error that we do not know stands above the ones that say something.
    let mut wrapped = false;
    let speaks_for_attempt = |wrapped: bool| match evidence.sends {
        Sends::One => true,
        Sends::NoneSeen => !wrapped,
        Sends::Untraced => !wrapped && error.is::<io::Error>(),
        Sends::Unknown => false,
    };
    // What the error is if no deeper cause says better, and whether it is transient.
    let mut found = (ErrorKind::Other, true);
    let mut grpc_code = grpc::UNAVAILABLE;
    let mut chain = causes(error).peekable();
    while let Some(cause) = chain.next() {
        if let Some(inner) = cause.downcast_ref::<Error>() {
            return of_inner_layer(inner, speaks_for_attempt(wrapped));
        }
        let mut recognisers = rules.layer.libraries.recognisers.iter();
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
            Finding::Transparent => {}
            Finding::FromGrpc => (evidence.grpc, wrapped) = (true, true),
            Finding::Connecting => (connecting, found) = (true, (ErrorKind::Connect, true)),
            Finding::Unstarted => (unstarted, found) = (true, (ErrorKind::Refused, true)),
            Finding::Connected if connecting => {}
            Finding::Connected => (connected, found) = (true, (ErrorKind::Reset, true)),
            Finding::PermanentUnlessCaused(kind) => (wrapped, found) = (true, (kind, false)),
            Finding::Status(status) => return rules.policy.classify_status(status),
            Finding::Grpc(code) => return rules.policy.classify_grpc(code),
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
    let unsent = (connecting || unstarted || kind.is_unsent()) && speaks_for_attempt(wrapped);
    match (transient, unsent) {
        (false, _) => Judgement::error(Verdict::Permanent, kind),
        (true, true) => Judgement::error(Verdict::NotApplied, kind),
        // gRPC gives a broken stream a status code, and the route says which codes to retry.
        (true, false) if evidence.grpc && kind == ErrorKind::Reset => {
            Judgement::error(rules.policy.classify_grpc(grpc_code).verdict, kind)
        }
        (true, false) => Judgement::error(Verdict::Transient, kind),
    }
}

/// A layer further in has classified the error already, and knew more about it.
fn of_inner_layer(inner: &Error, speaks_for_attempt: bool) -> Judgement {
    let Some(attempt) = inner.report().decisive() else {
        return Judgement::error(Verdict::Permanent, ErrorKind::Other);
    };
    let unsent = speaks_for_attempt && !inner.report().earlier_possibly_applied();
    let verdict = match attempt.verdict {
        Some(Verdict::NotApplied) if unsent => Verdict::NotApplied,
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

fn tower_error(cause: &(dyn StdError + 'static)) -> Option<Finding> {
    if cause.is::<tower::load_shed::error::Overloaded>() {
        return Some(Finding::Transient(ErrorKind::Overloaded));
    }
    let elapsed =
        cause.is::<tower::timeout::error::Elapsed>() || cause.is::<tokio::time::error::Elapsed>();
    elapsed.then_some(Finding::Transient(ErrorKind::Timeout))
}
