use std::any::Any;
use std::error::Error as StdError;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Body;

use super::response::body::ResponseBody;
use super::route::HttpRoute;

/// The URL that a response came from. The layer puts it in the extensions of a response that it holds.
#[derive(Clone)]
pub(crate) struct FinalUrl(pub Box<str>);

/// Marks a response that came after a redirect, which may have led back to the same URL.
#[derive(Clone)]
pub(crate) struct WasRedirected;

/// The response type of an inner service whose request bodies have type `B`. It says how that
/// service's types map to those of `http`.
pub(crate) trait ClientTypes<B>: Sized {
    type Request;
    type Body: Body<Data = Bytes>;
    /// The response that the caller gets.
    type Output;

    fn request(request: Request<B>) -> Option<Self::Request>;

    fn head(&self) -> (StatusCode, &HeaderMap);

    fn open(self) -> Response<Self::Body>;

    fn close(response: Response<ResponseBody<Self::Body>>) -> Self::Output;

    /// Hands over a response that has not been touched. If its body fails, `route` may be told.
    fn pass(self, route: &Arc<HttpRoute>) -> Self::Output;

    /// Whether a body's `error` is the end of a time limit that the caller has set on the client.
    fn is_callers_limit(_error: &(dyn StdError + 'static)) -> bool {
        false
    }

    /// The URL that the response came from, if the client follows redirects and tells where they led.
    fn source(&self) -> Option<&str> {
        None
    }

    /// Whether this inner service is known to leave every body as the server encoded it.
    fn never_decodes(_service: &dyn Any) -> bool {
        false
    }

    /// The response in a form that the layer can read from.
    fn hold(self) -> Response<ResponseBody<Self::Body>> {
        let source = self.source().map(|url| FinalUrl(url.into()));
        let mut response = self.open().map(ResponseBody::new);
        source.map(|source| response.extensions_mut().insert(source));
        response
    }
}

impl<B, R: Body<Data = Bytes>> ClientTypes<B> for Response<R> {
    type Request = Request<B>;
    type Body = R;
    type Output = Response<ResponseBody<R>>;

    fn request(request: Request<B>) -> Option<Request<B>> {
        Some(request)
    }

    #[inline]
    fn head(&self) -> (StatusCode, &HeaderMap) {
        (self.status(), self.headers())
    }

    fn open(self) -> Self {
        self
    }

    fn close(response: Self::Output) -> Self::Output {
        response
    }

    #[inline]
    fn pass(self, route: &Arc<HttpRoute>) -> Self::Output {
        self.map(|body| ResponseBody::passed(body, route))
    }
}
