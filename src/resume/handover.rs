//! Gives a response that can be resumed a body that continues itself.

use std::mem::take;

use bytes::Bytes;
use http_body::Body;
use tower::Service;

use super::body::{Held, ResumingBody};
use super::download::Download;
use crate::driver::{Continuation, Handover, Rest};
use crate::http::{HttpExchange, ResponseBody, Source, Wire};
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
    Res: Wire<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
{
    type Response = Res::Output;

    #[inline(always)]
    fn pass(&mut self, response: Res, rest: Rest<'_, S>) -> Res::Output {
        let Some(download) = Download::of(response.head()).filter(|_| self.may_resume()) else {
            return self.pass_whole(response);
        };
        let report = Report::first_try(Answer::Status(response.head().0.as_u16()), None);
        let source = response.source().map(|path| self.resource(path));
        let response = response.open().map(ResponseBody::new);
        resume::<S, F, E, B, W, Res, R>(self, response, (download, source), report, rest)
    }

    fn finish(
        &mut self,
        result: Result<Held<R>, Error>,
        report: &Report,
        rest: Rest<'_, S>,
    ) -> Result<Res::Output, Error> {
        let may_resume = self.may_resume() && report.stop_reason() == StopReason::Succeeded;
        let response = self.conclude(result, report)?;
        Ok(
            match Download::of((response.status(), response.headers())) {
                Some(download) if may_resume => {
                    let source = response.extensions().get();
                    let download = (download, source.map(|Source(path)| self.resource(path)));
                    resume::<S, F, E, B, W, Res, R>(self, response, download, report.clone(), rest)
                }
                _ => self.close::<Res>(response, report),
            },
        )
    }
}

fn resume<S, F, E, B, W, Res, R>(
    exchange: &mut HttpExchange<B, Resuming, W>,
    mut response: Held<R>,
    (download, source): (Download, Option<u64>),
    mut report: Report,
    rest: Rest<'_, S>,
) -> Res::Output
where
    S: Service<Res::Request, Future = F, Error = E> + Clone + Send + 'static,
    F: Future<Output = Result<Res, E>> + Send + 'static,
    E: Into<BoxError>,
    B: Send + 'static,
    W: 'static,
    Res: Wire<B, Body = R>,
    R: Body<Data = Bytes, Error: Into<BoxError> + Send> + Send + 'static,
{
    // A layer further in may have changed the body and left its length in the head.
    let (hint, len) = (
        response.body().size_hint(),
        download.missing.end - download.missing.start,
    );
    if hint.lower() > len || hint.upper().is_some_and(|upper| upper < len) {
        return exchange.close::<Res>(response, &report);
    }
    if let Some(began) = rest.began.filter(|_| report.is_first_try()) {
        let took = exchange.now().saturating_duration_since(began);
        report = Report::first_try(Answer::Status(response.status().as_u16()), Some(took));
    }
    let took = report.decisive().and_then(|attempt| attempt.duration);
    let origin = (took.unwrap_or_default(), source);
    let request = Continuation::new(exchange.take(), report, rest);
    let body = ResumingBody::new(request, download, take(response.body_mut()), origin);
    *response.body_mut() = ResponseBody::resuming(Box::new(body));
    Res::close(response)
}
