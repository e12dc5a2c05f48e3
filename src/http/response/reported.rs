//! How a response carries its report, and how an error becomes a response.

use http::{HeaderMap, Response, StatusCode};

use crate::http::classify::hint;
use crate::http::grpc;
use crate::report::{Answer, Error, Report};

/// Attaches `report`, unless [`Reported::report`] says as much without it.
pub(crate) fn attach<B>(response: &mut Response<B>, report: &Report) {
    let has_inner = response.extensions().get::<Report>().is_some();
    let needless = match report.is_first_try() {
        true => has_inner || failure(response.status(), response.headers()).is_none(),
        false => has_inner && report.defers_to_inner(),
    };
    if !needless {
        response.extensions_mut().insert(report.clone());
    }
}

/// What a gateway answers in place of the missing response: an empty 504 after a timeout, and
/// an empty 502 otherwise. A gRPC call gets `DEADLINE_EXCEEDED` or `UNAVAILABLE` instead. It
/// carries the report, and the layer's exhaustion marker.
impl<B: Default> From<Error> for Response<B> {
    fn from(error: Error) -> Self {
        let (mut response, is_grpc) = (Response::new(B::default()), error.0.grpc);
        match (is_grpc, error.is_timeout()) {
            (true, timed_out) => *response.headers_mut() = grpc::failure_headers(timed_out),
            (false, true) => *response.status_mut() = StatusCode::GATEWAY_TIMEOUT,
            (false, false) => *response.status_mut() = StatusCode::BAD_GATEWAY,
        }
        if error.0.marked {
            mark_exhausted(response.headers_mut(), is_grpc);
        }
        response.extensions_mut().insert(error.report().clone());
        response
    }
}

/// Tells the receiver not to retry, in the way that its protocol has for that.
pub(crate) fn mark_exhausted(headers: &mut HeaderMap, is_grpc: bool) {
    if is_grpc {
        grpc::mark_exhausted(headers);
    } else {
        hint::mark_exhausted(headers);
    }
}

/// The failure that a response shows by itself, if any.
fn failure(status: StatusCode, headers: &HeaderMap) -> Option<Answer> {
    match grpc::stated_code(headers) {
        Some(code @ 1..) => Some(Answer::Grpc(code)),
        _ => (status.as_u16() >= 400).then_some(Answer::Status(status.as_u16())),
    }
}

/// A response that came through the layer.
pub trait Reported {
    /// What it took to get this response.
    ///
    /// The report is in the response's extensions, except after a first-try success, where nothing
    /// is attached and the report made here has no duration. A failure that carries no report, such
    /// as one that never passed the layer, gives [`Unreported`](crate::StopReason::Unreported).
    fn report(&self) -> Report;
}

impl<B> Reported for Response<B> {
    fn report(&self) -> Report {
        Report::of(self.status(), self.headers(), self.extensions())
    }
}

impl Report {
    pub(crate) fn of(status: StatusCode, headers: &HeaderMap, attached: &http::Extensions) -> Self {
        let unattached = || match failure(status, headers) {
            Some(answer) => Self::unreported(answer),
            None => Self::first_try(Answer::Status(status.as_u16()), None),
        };
        attached.get().cloned().unwrap_or_else(unattached)
    }
}
