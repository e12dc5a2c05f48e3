//! The layer around a service that takes reqwest's requests.

use std::mem::{replace, take};
use std::pin::Pin;
use std::task::{Context, Poll};

use reqwest::{Request, Response};
use tower::Service;

use super::setup;
use crate::driver::{ResponseFuture, Start, impl_future, reset};
use crate::http::{ClientSetup, Held, HttpExchange, Inner};
use crate::layer::{Client, Retry};
use crate::report::{BoxError, Error};
use crate::resume::Resuming;

pub(super) type Kept<P> = HttpExchange<reqwest::Body, P, reqwest::Client>;

/// Implements `Service` for a layer with this marker, around a service `S` with the future `F`.
macro_rules! service {
    ($marker:ty, $($bounds:tt)*) => {
        impl<S, F> Service<Request> for Retry<S, $marker>
        where
            S: Service<Request, Response = Response, Future = F, Error: Into<BoxError>> + Clone + 'static,
            F: Future<Output = Result<Response, S::Error>>,
            $($bounds)*
        {
            type Response = Response;
            type Error = Error;
            type Future = ResponseFuture<S, F, Kept<$marker>, Held<reqwest::Body>>;

            fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
                self.get_mut().poll_ready(cx).map_err(Error::not_ready)
            }

            fn call(&mut self, mut request: Request) -> Self::Future {
                let begun = self.begin_reqwest(&mut request, |client| client.map_or(setup::UNSEEN, |client| setup::of(client)));
                self.start(begun, request)
            }
        }

        impl_future! {
            impl[S, F, E] for <S, F, Kept<$marker>, Held<reqwest::Body>> -> Result<Response, Error>,
            reset: reset, on_error: Err,
            where
                S: Service<Request, Future = F, Error = E> + Clone,
                F: Future<Output = Result<Response, E>>,
                E: Into<BoxError>,
                $($bounds)*
        }
    };
}

service!(Client,);
service!(Resuming, S: Send + 'static, F: Send + 'static);

impl<S, P> Retry<S, P> {
    // Lends the request's parts to one of `http`'s type, and takes them back. The conversion back
    // parses the URL again, so it is used only when there are extensions, which need it.
    pub(super) fn begin_reqwest<M>(
        &mut self,
        request: &mut Request,
        setup: fn(Option<&S>) -> ClientSetup,
    ) -> (Kept<M>, (Start, bool)) {
        let (headers, body) = (take(request.headers_mut()), request.body_mut().take());
        let (has_body, version) = (body.is_some(), request.version());
        let bare = Request::new(request.method().clone(), request.url().clone());
        // This fails only for a URL that reqwest will refuse, unless a later middleware mends it.
        let lent = http::Request::try_from(replace(request, bare));
        let (has_bad_url, mut lent) = (lent.is_err(), lent.unwrap_or_default());
        (*lent.headers_mut(), *lent.body_mut()) = (headers, body.unwrap_or_default());
        let inner = match self.kind {
            Inner::Reqwest | Inner::OwnReqwest => self.kind,
            _ => Inner::ReqwestStack,
        };
        let mut begun: (Kept<M>, _) = self.begin(&mut lent, (inner, ()), setup);
        let (headers, body) = (take(lent.headers_mut()), take(lent.body_mut()));
        if has_bad_url {
            begun.0.note_bad_url(true);
        } else if !lent.extensions().is_empty() || begun.0.has_endpoints() {
            match lent.try_into() {
                Ok(changed) => *request = changed,
                Err(_) => {
                    begun.0.note_bad_url(false);
                    begun.1 = (Start::nowhere(), false);
                }
            }
        }
        // A missing body has become an empty stream if that is needed to stop reqwest's resends.
        let has_body = has_body || body.as_bytes().is_none();
        (*request.headers_mut(), *request.body_mut()) = (headers, has_body.then_some(body));
        *request.version_mut() = version;
        begun
    }
}
