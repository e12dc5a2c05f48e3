//! Gives a response that can be resumed a body that continues itself.

use std::any::Any;
use std::mem::take;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Body;
use tower::Service;

use super::body::ResumingBody;
use super::content_range::UNKNOWN;
use super::download::Download;
use crate::driver::{Continuation, Handover, Leftovers};
use crate::http::{ClientTypes, Held, HttpExchange, ResponseBody};
use crate::report::{Answer, BoxError, Error, Report, StopReason};

/// Marks a client's [`RetryLayer`](crate::RetryLayer) that is [`resuming`](crate::RetryLayer::resuming).
#[derive(Clone, Copy, Debug)]
pub struct Resuming<K = ()>(pub(crate) K);

impl<S, F, E, B, W, Res, R> Handover<S, Res, Held<R>> for HttpExchange<B, Resuming, W>
where
    S: Service<Res::Request, Future = F, Error = E> + Clone + Send + 'static,
    F: Future<Output = Result<Res, E>> + Send + 'static,
    E: Into<BoxError>,
    B: Send + 'static,
    W: 'static,
    Res: ClientTypes<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
{
    type Response = Res::Output;

    #[inline(always)]
    fn pass(&mut self, response: Res, rest: Leftovers<'_, S>) -> Res::Output {
        let Some(download) = self.download::<Res, S>(response.head(), rest.service) else {
            return self.pass_whole(response);
        };
        let report = Report::first_try(Answer::Status(response.head().0.as_u16()), None);
        let response = response.hold();
        resume::<S, F, E, B, W, Res, R>(self, response, download, report, rest)
    }

    fn finish(
        &mut self,
        result: Result<Held<R>, Error>,
        report: &Report,
        rest: Leftovers<'_, S>,
    ) -> Result<Res::Output, Error> {
        let success =
            (result.as_ref().ok()).filter(|_| report.stop_reason() == StopReason::Succeeded);
        let download = success.and_then(|response| {
            self.download::<Res, S>((response.status(), response.headers()), rest.service)
        });
        let response = self.conclude(result, report)?;
        Ok(match download {
            Some(download) => {
                resume::<S, F, E, B, W, Res, R>(self, response, download, report.clone(), rest)
            }
            None => self.close::<Res>(response, report),
        })
    }
}

impl<B, W> HttpExchange<B, Resuming, W> {
    /// The download that a success with this `head` begins, if it can be resumed.
    #[inline(always)]
    fn download<Res: ClientTypes<B>, S: Any>(
        &self,
        head: (StatusCode, &HeaderMap),
        service: &Option<S>,
    ) -> Option<Download> {
        // Asking the client takes time, and only a body with no length needs its answer.
        let never_decodes = || {
            service
                .as_ref()
                .is_some_and(|client| Res::never_decodes(client))
        };
        let is_raw = |has_length: bool| !self.may_decode() || (!has_length && never_decodes());
        Download::of(head, is_raw, || self.wall()).filter(|_| self.may_resume())
    }
}

fn resume<S, F, E, B, W, Res, R>(
    exchange: &mut HttpExchange<B, Resuming, W>,
    mut response: Held<R>,
    mut download: Download,
    mut report: Report,
    rest: Leftovers<'_, S>,
) -> Res::Output
where
    S: Service<Res::Request, Future = F, Error = E> + Clone + Send + 'static,
    F: Future<Output = Result<Res, E>> + Send + 'static,
    E: Into<BoxError>,
    B: Send + 'static,
    W: 'static,
    Res: ClientTypes<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
{
    // A layer further in may have changed the body and left its length in the head.
    let (hint, missing) = (response.body().size_hint(), &download.missing);
    let possible = hint.lower()..=hint.upper().unwrap_or(u64::MAX);
    if missing.end != UNKNOWN && !possible.contains(&(missing.end - missing.start)) {
        return exchange.close::<Res>(response, &report);
    }
    if let Some(began) = rest.began.filter(|_| report.is_first_try()) {
        let took = exchange.now().saturating_duration_since(began);
        report = Report::first_try(Answer::Status(response.status().as_u16()), Some(took));
    }
    let took = report.decisive().and_then(|won| won.duration);
    download.source =
        (report.decisive()).and_then(|won| exchange.source(won, response.extensions()));
    let request = Continuation::new(exchange.take(), report, rest);
    let body = ResumingBody::new(
        request,
        download,
        take(response.body_mut()),
        took.unwrap_or_default(),
    );
    *response.body_mut() = ResponseBody::resuming(Box::new(body));
    Res::close(response)
}
