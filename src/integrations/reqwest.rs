use std::error::Error as StdError;
use std::hash::BuildHasher;
use std::mem::{replace, swap, take};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Body as _;
use reqwest::{Request, RequestBuilder, Response, ResponseBuilderExt};
use tower::Service;

use crate::destination::Destination;
use crate::driver::{ResponseFuture, impl_future, reset};
use crate::http::{Body, Finding, Guard, HttpExchange, Inner, Rebuild, Repeat, Reported};
use crate::http::{HttpRoute, ResponseBody, Source, Wire};
use crate::layer::{Client, Override, Retry, RetryLayer};
use crate::report::{BoxError, Error, ErrorKind, Report, StopReason, causes};
use crate::resume::Resuming;

/// Sends a reqwest request through a [`RetryLayer`].
///
/// reqwest follows redirects inside one call, so a connect error does not prove that a POST was
/// never sent. To have those retried, build the client with `redirect::Policy::none()` and give the
/// policy [`sends_once`](crate::PolicyBuilder::sends_once).
///
/// reqwest also resends a request by itself after an HTTP/2 GOAWAY, and that request may have run.
/// The layer prevents this for an unsafe request, unless it has a body in memory and may have to
/// follow a redirect with it. `retry(reqwest::retry::never())` on the client prevents it for all.
///
/// ```no_run
/// use tower_reprise::{Policy, RequestBuilderExt, RetryLayer};
///
/// # async fn example() -> Result<(), tower_reprise::BoxError> {
/// let (client, retry) = (reqwest::Client::new(), RetryLayer::new(Policy::default()));
/// let text = client.get("http://localhost:8080/").send_with(&retry).await?.text().await?;
/// # Ok(()) }
/// ```
pub trait RequestBuilderExt {
    /// Like `send`, with retries. A download that breaks off is [resumed](RetryLayer::resuming).
    fn send_with(
        self,
        layer: &RetryLayer,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<Self>;

    /// Like [`send_with`](Self::send_with), with settings for this request alone.
    fn send_with_override(
        self,
        layer: &RetryLayer,
        own: Override,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<Self>;
}

impl RequestBuilderExt for RequestBuilder {
    fn send_with(
        self,
        layer: &RetryLayer,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        send(self, layer, None)
    }

    fn send_with_override(
        self,
        layer: &RetryLayer,
        own: Override,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        send(self, layer, Some(own))
    }
}

fn send(
    builder: RequestBuilder,
    layer: &RetryLayer,
    own: Option<Override>,
) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
    let (client, mut request) = builder.build_split();
    if let Some(own) = own {
        // reqwest shows a request's extensions only through this conversion.
        request = request.and_then(|request| {
            let mut request = http::Request::try_from(request)?;
            request.extensions_mut().insert(own);
            request.try_into()
        });
    }
    let unbuilt = |error: reqwest::Error| Error::unattempted(StopReason::Permanent, error.into());
    let mut client = layer.wrap(client, Some(Inner::Reqwest), Resuming);
    // A reqwest client is always ready.
    async move { client.call(request.map_err(unbuilt)?).await }
}

impl Reported for Response {
    fn report(&self) -> Report {
        Report::of(self.status(), self.headers(), self.extensions())
    }
}

type Kept<P> = HttpExchange<reqwest::Body, P, reqwest::Client>;
type Held = http::Response<ResponseBody<reqwest::Body>>;

/// Implements `Service` for a layer with this marker, around a service `S` with the future `F`.
macro_rules! service {
    ($marker:ty, $($bounds:tt)*) => {
        impl<S, F> Service<Request> for Retry<S, $marker>
        where
            S: Service<Request, Response = Response, Future = F, Error: Into<BoxError>> + Clone,
            F: Future<Output = Result<Response, S::Error>>,
            $($bounds)*
        {
            type Response = Response;
            type Error = Error;
            type Future = ResponseFuture<S, F, Kept<$marker>, Held>;

            fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
                self.get_mut().poll_ready(cx).map_err(Error::not_ready)
            }

            fn call(&mut self, mut request: Request) -> Self::Future {
                let begun = self.begin_reqwest(&mut request);
                self.start(begun, request)
            }
        }

        impl_future! {
            impl[S, F, E] for <S, F, Kept<$marker>, Held> -> Result<Response, Error>,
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
    fn begin_reqwest(&mut self, request: &mut Request) -> (Kept<P>, Destination) {
        let (headers, body) = (take(request.headers_mut()), request.body_mut().take());
        let (has_body, version) = (body.is_some(), request.version());
        let bare = Request::new(request.method().clone(), request.url().clone());
        // This fails only for a URL that reqwest will refuse in its turn.
        let mut lent = http::Request::try_from(replace(request, bare)).unwrap_or_default();
        (*lent.headers_mut(), *lent.body_mut()) = (headers, body.unwrap_or_default());
        let inner = match self.kind {
            Inner::Reqwest => Inner::Reqwest,
            _ => Inner::ReqwestStack,
        };
        let mut begun = self.begin(&mut lent, inner);
        let (headers, body) = (take(lent.headers_mut()), take(lent.body_mut()));
        if !lent.extensions().is_empty() || begun.0.has_endpoints() {
            match lent.try_into() {
                Ok(changed) => *request = changed,
                Err(_) => begun.0.refuse("reqwest cannot use the request's URL"),
            }
        }
        // A missing body has become an empty stream if that is needed to stop reqwest's resends.
        let has_body = has_body || body.as_bytes().is_none();
        (*request.headers_mut(), *request.body_mut()) = (headers, has_body.then_some(body));
        *request.version_mut() = version;
        begun
    }
}

impl Wire<reqwest::Body> for Response {
    type Request = Request;
    type Body = reqwest::Body;
    type Output = Self;

    fn request(request: http::Request<reqwest::Body>) -> Option<Request> {
        request.try_into().ok()
    }

    fn head(&self) -> (StatusCode, &HeaderMap) {
        (self.status(), self.headers())
    }

    /// The conversion loses the URL, and the way back finds it in an extension.
    fn open(mut self) -> http::Response<reqwest::Body> {
        let mut lent = http::Response::builder();
        lent.extensions_mut()
            .into_iter()
            .for_each(|own| swap(own, self.extensions_mut()));
        lent = lent.url(self.url().clone());
        lent.extensions_mut()
            .into_iter()
            .for_each(|own| swap(own, self.extensions_mut()));
        self.into()
    }

    fn close(response: Held) -> Self {
        response.map(reqwest::Body::wrap).into()
    }

    fn pass(self, _: &Arc<HttpRoute>) -> Self {
        self
    }

    /// The timeouts of the system and of HTTP/2's pings have causes of their own types.
    fn is_callers_limit(error: &(dyn StdError + 'static)) -> bool {
        error.downcast_ref().is_some_and(reqwest::Error::is_timeout)
            && !causes(error)
                .any(|cause| cause.is::<std::io::Error>() || cause.is::<hyper::Error>())
    }

    fn source(&self) -> Option<Source> {
        Some(Source(
            foldhash::fast::FixedState::default().hash_one(self.url().path()),
        ))
    }
}

impl Repeat for reqwest::Body {
    /// reqwest's own retry needs a body in memory, so a stream stops it. But reqwest cannot follow
    /// a 307 or a 308 with a stream either, unless that is empty.
    fn share(&mut self, guard: Guard<'_>) -> Option<Self> {
        let bytes = self.bytes()?;
        Some(match guard {
            Guard::None => bytes.into(),
            Guard::Unsafe if !bytes.is_empty() => bytes.into(),
            guard => Self::wrap(guard.stream(bytes)),
        })
    }

    fn bytes(&mut self) -> Option<Bytes> {
        let mut bytes = Bytes::new();
        if !self.as_bytes()?.is_empty() {
            // Polling is the only way to its bytes that does not copy them.
            let polled = Pin::new(&mut *self).poll_frame(&mut Context::from_waker(Waker::noop()));
            let Poll::Ready(Some(Ok(frame))) = polled else {
                return None;
            };
            bytes = frame.into_data().ok()?;
            *self = bytes.clone().into();
        }
        Some(bytes)
    }

    fn take_stream(&mut self) -> Option<(Body, Rebuild<Self>)> {
        Some((Body::wrap(take(self)), Self::wrap))
    }
}

/// An error that is left unrecognised counts as an unknown wrapper, which is right: reqwest may
/// have followed redirects before it.
pub(crate) fn recognise(cause: &(dyn StdError + 'static), _: bool) -> Option<Finding> {
    let error = cause.downcast_ref::<reqwest::Error>()?;
    Some(match error.status() {
        Some(status) => Finding::Status(status.as_u16()),
        None if error.is_builder() || error.is_redirect() => Finding::Permanent(ErrorKind::Request),
        None if error.is_timeout() && !error.is_connect() => Finding::Transient(ErrorKind::Timeout),
        // A body that broke off has a cause that says so; one that does not parse has none.
        None if error.is_decode() => Finding::PermanentUnlessCaused(ErrorKind::ResponseBody),
        None => return None,
    })
}
