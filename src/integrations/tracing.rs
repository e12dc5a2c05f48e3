//! A span for each retry or hedge and an event for each decision, with OpenTelemetry's names.

use tracing::field::{DisplayValue, Empty, display};
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

use crate::report::{
    Answer, Attempt, Event, EventKind, GRPC_CODE_NAMES, Interest, Observer, Report,
};
use crate::report::{Scope, Scoped, StopReason, Verdict};

const TARGET: &str = "tower_reprise";

pub(crate) struct Tracing;

/// An event about `attempt`, with the fields that all of them share.
macro_rules! log {
    ($level:ident, $event:expr, $attempt:expr, $($rest:tt)*) => {
        tracing::event!(
            target: TARGET,
            Level::$level,
            route = $event.route,
            http.request.method = $event.method(),
            server.address = $event.host(),
            endpoint = $event.endpoint(),
            http.request.resend_count = $attempt.and_then(resend_count),
            http.response.status_code = $attempt.and_then(http_status),
            rpc.response.status_code = $attempt.and_then(grpc_status),
            "error.type" = $attempt.and_then(error_type),
            $($rest)*
        )
    };
}

impl Observer for Tracing {
    fn observe(&self, event: &Event<'_>) -> Option<Scoped> {
        let none = None::<&Attempt>;
        match event.kind {
            EventKind::Resent { attempt, .. } => {
                let role = attempt.role.as_str();
                log!(DEBUG, event, Some(attempt), role, "sending again");
                return span(event, attempt);
            }
            EventKind::Retrying { attempt, delay } => {
                let delay = delay.as_secs_f64();
                log!(INFO, event, Some(attempt), delay, "retrying");
            }
            EventKind::Queued => log!(DEBUG, event, none, "waiting in line"),
            EventKind::Cancelled => log!(DEBUG, event, none, "cancelled by the caller"),
            EventKind::Finished(report) => finished(event, report),
            EventKind::Resumed { attempt, delivered } => {
                log!(INFO, event, Some(attempt), delivered, "resumed the body");
            }
            EventKind::BodyFailed(report) => {
                let (attempts, stop_reason) = (report.attempts(), report.stop_reason().as_str());
                log!(
                    WARN,
                    event,
                    report.decisive(),
                    attempts,
                    stop_reason,
                    "the body failed: {report}"
                );
            }
            EventKind::DestinationDown(destination) => {
                log!(WARN, event, none, destination, "a destination is down")
            }
            EventKind::DestinationUp(destination) => {
                log!(INFO, event, none, destination, "a destination is back")
            }
            EventKind::EndpointAvoided(_) => log!(WARN, event, none, "avoiding an endpoint"),
            EventKind::EndpointBack(_) => log!(INFO, event, none, "an endpoint is back"),
            EventKind::EndpointSkipped { cause, .. } => {
                log!(
                    WARN,
                    event,
                    none,
                    "some requests cannot use this endpoint: {cause}"
                );
            }
            EventKind::AttemptEnded(_) | EventKind::Dequeued => {}
        }
        None
    }

    fn interest(&self) -> Interest {
        let (is_on, is_timed) = (|| LevelFilter::current() == Level::TRACE, false);
        Interest { is_on, is_timed }
    }
}

fn span(resent: &Event<'_>, attempt: &Attempt) -> Option<Scoped> {
    let span = tracing::info_span!(
        target: TARGET,
        "retry",
        route = resent.route,
        role = attempt.role.as_str(),
        http.request.method = resent.method(),
        server.address = resent.host(),
        endpoint = resent.endpoint(),
        http.request.resend_count = resend_count(attempt),
        http.response.status_code = Empty,
        rpc.response.status_code = Empty,
        "error.type" = Empty,
    );
    (!span.is_disabled()).then(|| Box::new(span) as _)
}

fn finished(event: &Event<'_>, report: &Report) {
    let (attempt, attempts) = (report.decisive(), report.attempts());
    let stop_reason = report.stop_reason().as_str();
    macro_rules! at {
        ($level:ident) => {
            log!($level, event, attempt, attempts, stop_reason, "{report}")
        };
    }
    match report.stop_reason() {
        StopReason::Succeeded if report.attempts() == 1 => at!(TRACE),
        StopReason::Succeeded => at!(INFO),
        // A 404 is the caller's business, and an inner layer has spoken for itself.
        StopReason::Permanent | StopReason::InnerLayer => at!(DEBUG),
        _ => at!(WARN),
    }
}

impl Scope for Span {
    fn enter(&self, work: &mut dyn FnMut()) {
        self.in_scope(work);
    }

    fn end(&self, attempt: &Attempt) {
        self.record("http.response.status_code", http_status(attempt));
        self.record("rpc.response.status_code", grpc_status(attempt));
        self.record("error.type", error_type(attempt));
    }
}

fn resend_count(attempt: &Attempt) -> Option<u32> {
    (attempt.number > 1).then(|| attempt.number - 1)
}

fn http_status(attempt: &Attempt) -> Option<u16> {
    match attempt.answer {
        Answer::Status(status) => Some(status),
        _ => None,
    }
}

fn grpc_status(attempt: &Attempt) -> Option<&'static str> {
    match attempt.answer {
        Answer::Grpc(code) => GRPC_CODE_NAMES.get(usize::from(code)).copied(),
        _ => None,
    }
}

fn error_type(attempt: &Attempt) -> Option<DisplayValue<String>> {
    let name = || grpc_status(attempt).map_or_else(|| attempt.answer.to_string(), str::to_owned);
    (attempt.verdict? != Verdict::Success).then(|| display(name()))
}
