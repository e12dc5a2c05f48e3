//! Gives a response its verdict, from its head and from as much of its body as the policy asks for.

use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use http_body::Body;

use super::hint::Advice;
use crate::driver::{Received, Unread};
use crate::http::grpc;
use crate::http::response::body::ResponseBody;
use crate::machine::Classified;
use crate::policy::Settings;
use crate::report::{Answer, ErrorKind, Scan, Verdict};

#[inline]
pub(crate) fn by_status(settings: &Settings, status: u16) -> Classified {
    Classified::answered(settings.classify(status), Answer::Status(status))
}

/// The verdict on a failed `status` whose headers give this `advice`.
pub(crate) fn by_advice(settings: &Settings, status: u16, advice: Advice) -> Classified {
    let verdict = match settings.classify(status) {
        // This is how GitHub refuses a caller that is over its limit.
        Verdict::Permanent if status == 403 && advice.shows_limit => {
            settings.classify(429).rate_limited()
        }
        Verdict::Permanent if advice.should_retry == Some(true) => Verdict::Transient,
        verdict => verdict,
    };
    let mut result = Classified::answered(verdict, Answer::Status(status));
    advice.add_to(&mut result);
    result
}

pub(crate) fn by_grpc_code(settings: &Settings, code: u8) -> Classified {
    let listed = match settings.grpc_codes {
        0 => 1 << grpc::UNAVAILABLE,
        listed => listed,
    };
    let verdict = match listed.checked_shr(code.into()) {
        _ if code == 0 => Verdict::Success,
        Some(bits) if bits & 1 == 1 => Verdict::Transient,
        _ => Verdict::Permanent,
    };
    Classified::answered(verdict, Answer::Grpc(code))
}

/// The verdict that the status or the gRPC code gives.
#[inline]
pub(crate) fn by_head(
    settings: &Settings,
    is_grpc: bool,
    (status, headers): (StatusCode, &HeaderMap),
) -> Classified {
    match is_grpc.then(|| grpc::code(status, headers)) {
        None => match by_status(settings, status.as_u16()) {
            // Only whether there is a wait counts here, so the time of day does not matter.
            result if result.verdict == Verdict::Permanent => {
                let advice = Advice::of(headers, SystemTime::UNIX_EPOCH);
                by_advice(
                    settings,
                    status.as_u16(),
                    Advice {
                        wait: None,
                        ..advice
                    },
                )
            }
            result => result,
        },
        Some(Some(code)) => by_grpc_code(settings, code),
        Some(None) => Classified::answered(Verdict::Success, Answer::Status(200)),
    }
}

/// Asks the user's classifiers and buffers a success. The body is read only if `reads_body`.
pub(crate) fn poll_further<R: Body<Data = Bytes>>(
    settings: &Settings,
    reads_body: bool,
    received: &mut Received<Response<ResponseBody<R>>>,
    cx: &mut Context<'_>,
) -> Poll<()> {
    let (Ok(response), result) = (&mut received.result, &mut received.classified) else {
        return Poll::Ready(());
    };
    let answer = result.answer;
    let mut overrule = |verdict| *result = Classified::answered(verdict, answer);
    if received.unread == Unread::Head {
        let classifier = settings.classify_response.as_deref();
        let verdict = classifier.and_then(|f| f(response.status(), response.headers()));
        received.unread =
            (verdict.map(&mut overrule)).map_or(Unread::BodyPrefix, |()| Unread::Body);
    }
    if let (true, Unread::BodyPrefix, Some((limit, classify))) =
        (reads_body, received.unread, &settings.classify_body)
    {
        while let Some(bytes) = response.body().prefix(*limit) {
            let (seen, is_all) = (
                bytes.len(),
                bytes.len() >= *limit || !response.body().has_unread(),
            );
            match classify(response.status(), response.headers(), bytes, is_all) {
                Scan::NeedMore if !is_all => {
                    ready!(response.body_mut().poll_read(seen + 1, *limit, cx))
                }
                Scan::Verdict(verdict) => {
                    overrule(verdict);
                    break;
                }
                _ => break,
            }
        }
    }
    received.unread = Unread::Body;
    if reads_body && result.verdict == Verdict::Success {
        if let Some(limit) = settings.buffer_responses {
            // One byte more, so that a body of just the limit is read to its end.
            let limit = limit.saturating_add(1);
            ready!(response.body_mut().poll_read(limit, limit, cx));
        }
        if response.body().prefix(0).is_none() {
            *result = Classified::error(Verdict::Transient, ErrorKind::ResponseBody);
        }
    }
    Poll::Ready(())
}
